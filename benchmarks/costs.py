"""What Onward's services cost: `python -m benchmarks.costs`. Ratios come from interleaved rounds."""

import functools
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
import psutil
from flax import nnx

import onward
from benchmarks.ratios import LEAST_ROUNDS, Ratio, spread
from onward.cpu import tuning
from onward.train.loop import Loop

Work = Callable[[], Any]

NEVER = 10**6  # As a period in steps.
MOST_SECONDS = 180  # For the rounds of one comparison.


class Wrapped(nnx.Module):
    def __init__(self, inner: nnx.Module) -> None:
        self.inner = inner

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.inner(x)


def trainer_for(*sizes: int, spare_modules: int = 0) -> onward.Trainer:
    rngs = nnx.Rngs(0)
    layers = [(nnx.Linear(*pair, rngs=rngs), nnx.relu) for pair in itertools.pairwise(sizes)]
    spare = [Wrapped(nnx.Sequential()) for _ in range(spare_modules // 2)]
    model = nnx.Sequential(*spare, *itertools.chain(*layers))
    return onward.Trainer(model, lambda model, x: (model(x) - x[:, :1]) ** 2, onward.optimizer("adam"))


def rows(count: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(count, width)).astype(np.float32)


def seconds(work: Work) -> float:
    began = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - began


def show(title: str, values: list[float], form: str) -> None:
    print(f"{title}: {spread(values, form)}", flush=True)


def lap_seconds(trainer: onward.Trainer, data: np.ndarray, steps: int, **options: Any) -> list[float]:
    """Between calls of a callback, so that a run's start and end don't count."""
    marks: list[float] = []
    timer = onward.Callback(lambda _: marks.append(time.perf_counter()), every=steps)
    with tempfile.TemporaryDirectory() as out:
        duration = trainer.steps_done + steps * options.pop("laps", 2)
        trainer.fit(data, duration=duration, out=out, callbacks=[timer], verbose=0, **options)
    return np.diff(marks).tolist()


def commands() -> None:
    with tempfile.TemporaryDirectory() as out:
        trainer_for(8, 8).fit(rows(64, 8), batch_size=8, duration=1000, out=out, verbose=0)
        for words in (["--help"], ["status", out]):
            run = functools.partial(
                subprocess.run, [sys.executable, "-m", "onward", *words], capture_output=True, check=True
            )
            show(f"onward {words[0]}, seconds", [seconds(run) for _ in range(9)], ".2f")


def logging_and_guard(sizes: tuple[int, ...], steps: int) -> None:
    """Times a run with both, with the guard alone and with neither, until the ratios are known well."""
    data = rows(6400, sizes[0])
    guarded = trainer_for(*sizes)
    unguarded = trainer_for(*sizes)

    def lap(trainer: onward.Trainer, log_every: int) -> float:
        return lap_seconds(trainer, data, steps, batch_size=64, log={"every": log_every})[0]

    with (
        mock.patch.object(tuning.Tuning, "apply_if", lambda _, __, change, state: change(state)),
        mock.patch.object(tuning, "folded_squared_norm", lambda _: np.float32(0)),
    ):
        lap(unguarded, NEVER)  # It keeps the program that it compiles here.
    lap(guarded, NEVER)

    variants = {"both": (guarded, 50), "guard": (guarded, NEVER), "neither": (unguarded, NEVER)}
    times: dict[str, list[float]] = {name: [] for name in variants}
    rng = random.Random(0)
    deadline = time.monotonic() + MOST_SECONDS
    while time.monotonic() < deadline:
        for name in rng.sample(list(variants), len(variants)):
            times[name].append(lap(*variants[name]))
        if len(times["both"]) >= LEAST_ROUNDS and Ratio.of(times["both"], times["neither"]).is_narrow:
            break
    print(f"MLP {sizes}, time over that without, after {len(times['both'])} rounds:")
    print(f"  logging: {Ratio.of(times['both'], times['guard'])}")
    print(f"  the guard: {Ratio.of(times['guard'], times['neither'])}")
    print(f"  both: {Ratio.of(times['both'], times['neither'])}", flush=True)


def checkpoint() -> None:
    trainer, save, held = trainer_for(4096, 4096, 4096), Loop.save, []
    with mock.patch.object(Loop, "save", lambda loop: held.append(1000 * seconds(lambda: save(loop)))):
        laps = lap_seconds(trainer, rows(64, 4096), 1, laps=201, batch_size=8, checkpoint={"every": 25})
    periods, size = np.reshape(laps, (-1, 25)), sum(a.nbytes for a in trainer._core.state.flatten().values())
    show(f"a checkpoint of {size / 1e6:.0f} MB, ms that the loop waits", held[:-1], ".0f")
    lost = 1000 * (periods - np.median(periods[:, -8:])).sum(1)
    show("ms lost in all, with the writer's use of the cores", lost.tolist(), ".0f")


def modules() -> None:
    batch, trainers = rows(64, 784), [trainer_for(784, 256, 10, spare_modules=count) for count in (1000, 0)]
    works = [lambda each=each: [each.step(batch) for _ in range(300)] for each in trainers]
    show(
        "step, time with 1,000 more modules",
        [seconds(works[0]) / seconds(works[1]) for _ in range(12)][1:],
        ".2f",
    )


def long_run() -> None:
    sample = onward.Callback(lambda _: {"MiB": psutil.Process().memory_info().rss / 2**20}, every=100_000)
    with tempfile.TemporaryDirectory() as out:
        history = trainer_for(16, 16, 4).fit(
            rows(6400, 16), batch_size=16, duration=10**6, out=out, callbacks=[sample], verbose=0
        )
    print("MiB after each 100,000 updates:", *(round(row["MiB"]) for row in history if "MiB" in row))


if __name__ == "__main__":
    long_run()
    commands()
    modules()
    logging_and_guard((784, 256, 10), 200)
    logging_and_guard((784, 1024, 1024, 10), 50)
    checkpoint()
