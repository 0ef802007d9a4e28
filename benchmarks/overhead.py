"""Onward's speed over a bare `jax.jit` loop's, in interleaved rounds: `python benchmarks/overhead.py`."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import onward

BATCH, EXAMPLES, ROUNDS = 64, 6400, 7
JOBS = {"MLP 784-256-10": ((784, 256, 10), 1500), "MLP 784-2048-2048-10": ((784, 2048, 2048, 10), 100)}

Layers = list[dict[str, Any]]
Data = dict[str, np.ndarray]


def loss(layers: Layers, batch: Data) -> jax.Array:
    x = batch["x"]
    for layer in layers:
        logits = x @ layer["kernel"] + layer["bias"]
        x = jax.nn.relu(logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def take(data: Data) -> Data:
    rows = np.random.randint(EXAMPLES, size=BATCH)
    return {name: field[rows] for name, field in data.items()}


def bare_loop(layers: Layers, data: Data) -> Callable[[int], None]:
    optimizer = optax.adam(1e-4)
    state = [jax.tree.map(jax.numpy.array, layers), optimizer.init(layers)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(layers: Layers, moments: Any, batch: Data) -> Any:
        updates, moments = optimizer.update(jax.grad(loss)(layers, batch), moments)
        return optax.apply_updates(layers, updates), moments

    def train(steps: int) -> None:
        for _ in range(steps):
            state[:] = update(*state, take(data))
        jax.block_until_ready(state)

    return train


def own_loop(layers: Layers, data: Data) -> Callable[[int], None]:
    trainer = onward.Trainer(layers, loss, onward.optimizer("adam", lr=1e-4))

    def train(steps: int) -> None:
        for _ in range(steps):
            metrics = trainer.step(take(data))
        jax.block_until_ready(metrics)

    return train


def managed_loop(layers: Layers, data: Data) -> Callable[[int], None]:
    trainer = onward.Trainer(layers, loss, onward.optimizer("adam", lr=1e-4))

    def train(steps: int) -> None:
        trainer.fit(data, batch_size=BATCH, duration=trainer.steps_done + steps, verbose=0)

    return train


def main() -> None:
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(EXAMPLES, 784)).astype(np.float32), "y": rng.integers(10, size=EXAMPLES)}
    for job, (widths, steps) in JOBS.items():
        layers = [
            {"kernel": rng.normal(0, 0.03, shape).astype(np.float32), "bias": np.zeros(shape[1], np.float32)}
            for shape in itertools.pairwise(widths)
        ]
        loops = {"bare": bare_loop, "Trainer.step": own_loop, "Trainer.fit": managed_loop}
        trains = {name: loop(layers, data) for name, loop in loops.items()}
        seconds: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(1 + ROUNDS):  # The first round compiles.
            for name, train in trains.items():
                began = time.perf_counter()
                train(steps)
                seconds[name].append(time.perf_counter() - began)
        bare = np.array(seconds.pop("bare")[1:])
        print(f"{job}: the bare loop takes {1000 * statistics.median(bare) / steps:.2f} ms per update")
        for name, taken in seconds.items():
            ratios = bare / taken[1:]
            print(f"  {name:<13} {statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    main()
