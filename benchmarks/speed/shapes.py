"""Whether the gains carry over: `python -m benchmarks.speed.shapes [NAME ...]`, on made-up data.

`fit`, `step` and the bare loop take turns in one process, which has none of the command line's settings.
"""

import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import onward
from benchmarks.ratios import spread
from benchmarks.speed import jobs, with_jax

ROUNDS = 9
Layers = list[Any]


def dense(*sizes: int) -> Layers:
    layers = [nnx.Linear(*pair, rngs=nnx.Rngs(0)) for pair in itertools.pairwise(sizes)]
    return [each for layer in layers for each in (nnx.relu, layer)][1:]


def conv(inputs: int, width: int, *window: int, **options: Any) -> Layers:
    return [nnx.Conv(inputs, width, window, rngs=nnx.Rngs(0), **options), nnx.relu]


def head(width: int) -> Layers:
    return [lambda x: x.reshape(len(x), -1, width).mean(1), *dense(width, 10)]


def attention(width: int) -> Layers:
    return [nnx.MultiHeadAttention(4, width, decode=False, rngs=nnx.Rngs(0)), *dense(width, width)]


# The layers, a batch's shape, and the steps in a round.
SHAPES: dict[str, tuple[Callable[[], Layers], tuple[int, ...], int]] = {
    "MLP 16-32-10, batch 8": (lambda: dense(16, 32, 10), (8, 16), 2000),
    "MLP of 40 layers of 64": (lambda: dense(*[64] * 40, 10), (32, 64), 200),
    "MLP 1024-1024-1024-10, batch 512": (lambda: dense(1024, 1024, 1024, 10), (512, 1024), 10),
    "MLP 2048-2048-2048-10, batch 8": (lambda: dense(2048, 2048, 2048, 10), (8, 2048), 10),
    "linear, on 50,000 inputs": (lambda: dense(50_000, 10), (64, 50_000), 50),
    "embedding of 50,000 words": (
        lambda: [lambda x: (x * 50_000).astype(int), nnx.Embed(50_000, 64, rngs=nnx.Rngs(0)), *head(64)],
        (32, 20),
        25,
    ),
    "strided convolutions": (
        lambda: [
            *conv(3, 32, 7, 7, strides=2),
            *conv(32, 64, 3, 3, strides=2),
            *conv(64, 64, 3, 3),
            *head(64),
        ],
        (16, 64, 64, 3),
        10,
    ),
    "convolutions, batch 1": (
        lambda: [*conv(3, 32, 3, 3), *conv(32, 32, 3, 3), *conv(32, 32, 3, 3), *head(32)],
        (1, 96, 96, 3),
        10,
    ),
    "depthwise convolutions": (
        lambda: [
            *conv(3, 64, 1, 1),
            *conv(64, 64, 3, 3, feature_group_count=64),
            *conv(64, 64, 1, 1),
            *head(64),
        ],
        (16, 24, 24, 3),
        5,
    ),
    "convolutions over time": (lambda: [*conv(4, 48, 5), *conv(48, 48, 5), *head(48)], (32, 200, 4), 25),
    "GRU of 64": (lambda: [nnx.RNN(nnx.GRUCell(8, 64, rngs=nnx.Rngs(0))), *head(64)], (32, 40, 8), 25),
    "attention over 256 positions": (lambda: [*attention(64), *attention(64), *head(64)], (8, 256, 64), 5),
}


def seconds(updates: Iterator[Any], steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        result = next(updates)
    jax.block_until_ready(result)
    return time.perf_counter() - began


def compare(layers: Callable[[], Layers], shape: tuple[int, ...], steps: int) -> list[np.ndarray]:
    """The speeds of `fit` and of `step` over the bare loop's, in each round."""
    rng, size = np.random.default_rng(0), 8 * shape[0]
    data = {"x": rng.random((size, *shape[1:]), np.float32), "y": rng.integers(10, size=size, dtype=np.int32)}
    job = jobs.Job("", "", "", shape[0], steps, 0)
    fitted, stepped = (
        onward.Trainer(nnx.Sequential(*layers()), with_jax.loss, onward.optimizer("adam", jobs.RATE))
        for _ in range(2)
    )
    bare = with_jax.bare(nnx.Sequential(*layers()), jobs.batches(job, data))
    stepping, laps, resumed = map(stepped.step, jobs.batches(job, data)), [], 0.0

    def take_turns(_: onward.RunView) -> None:
        nonlocal resumed
        laps.append((time.perf_counter() - resumed, seconds(stepping, steps), seconds(bare, steps)))
        resumed = time.perf_counter()

    with tempfile.TemporaryDirectory() as out, contextlib.closing(bare):
        options = {
            "log": {"every": 50},
            "callbacks": [onward.Callback(take_turns, every=steps)],
            "verbose": 0,
        }
        fitted.fit(data, batch_size=shape[0], duration=steps * (ROUNDS + 1), out=out, **options)
    *ours, theirs = np.transpose(laps[1:])  # The first round compiles.
    return [theirs / each for each in ours]


if __name__ == "__main__":
    print("| Model | Speedup of `fit` | Speedup of `step` |\n| --- | --- | --- |")
    for name, how in SHAPES.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            print(f"| {name} | {' | '.join(spread(each, '.2f') for each in compare(*how))} |", flush=True)
