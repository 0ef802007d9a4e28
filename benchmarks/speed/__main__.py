"""Onward against hand-written loops, Keras and Lightning: `make bench`."""

import argparse
import functools
import math
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.speed import jobs
from benchmarks.speed.preparing import prepare
from benchmarks.speed.tables import BARE, ONWARD, RESTART, START, Rounds, print_summary, print_table
from benchmarks.speed.timing import Timing, time_command, time_script

# Keras stacks the batches of one execution, which buckets of different widths rule out.
KERAS_CHOICES = {"mlp": (20, 50, 250), "conv": (1, 5), "lstm": (1,), "padded": (1, 5), "gpt": (1, 10)}
LOSS_TOLERANCE = 0.1  # As a share of the loss of guessing.


def tools_for(job: str, folder: Path) -> dict[str, Callable[[], Timing]]:
    def script(module: str, *arguments: str, tuned: bool = False) -> Callable[[], Timing]:
        return functools.partial(time_script, module, job, folder, *arguments, tuned=tuned)

    choices = list(map(str, KERAS_CHOICES[job]))
    best = (
        min(choices, key=lambda count: script("with_keras", count)()[0] or 0) if choices[1:] else choices[0]
    )
    peers = {BARE: ("with_jax", "bare"), f"Keras (`steps_per_execution={best}`)": ("with_keras", best)}
    peers["Lightning"] = ("with_lightning",)
    tools = {name: script(*how) for name, how in peers.items()}
    tools[ONWARD] = functools.partial(time_command, job, folder)
    if job == "padded":
        return tools
    tools |= {f"`Trainer.{style}`": script("with_onward", style) for style in ("fit", "step")}
    tools["Flax's tutorial loop"] = script("with_jax", "tutorial")
    return tools | {f"{name}, tuned": script(*how, tuned=True) for name, how in peers.items()}


def measure(names: Sequence[str], rounds: int, folder: Path) -> dict[str, Rounds]:
    tools = {job: tools_for(job, folder) for job in names}
    timings: dict[str, Rounds] = {job: defaultdict(list) for job in names}
    for number in range(rounds):
        for job in names:
            for name in random.Random(number).sample(list(tools[job]), len(tools[job])):
                timings[job][name].append(tools[job][name]())
                print(f"round {number + 1}, {job}, {name}: {timings[job][name][-1]}", file=sys.stderr)
            home = tempfile.mkdtemp(dir=folder)
            for steps, name in enumerate((START, RESTART), start=1) if job != "padded" else ():
                timings[job][name].append(time_command(job, folder, f"duration={steps}", home=home))
                print(f"round {number + 1}, {job}, {name}: {timings[job][name][-1]}", file=sys.stderr)
    return {job: {name: timings[job][name] for name in [*tools[job], START, RESTART]} for job in names}


def matrix_product_rate() -> float:
    matrix, product, seconds = jnp.ones((2048, 2048)), jax.jit(jnp.matmul), []
    for _ in range(30):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(seconds)


def check_losses(job: jobs.Job, rounds: Rounds) -> None:
    allowed, usual = LOSS_TOLERANCE * math.log(256 if job.model == "gpt" else 10), rounds[BARE][0].loss
    for name in rounds.keys() - {START, RESTART}:
        if not all(each.loss and usual and abs(each.loss - usual) < allowed for each in rounds[name]):
            raise SystemExit(f"{job.title}: {name} ends with another loss than the bare loop's {usual}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data-dir", type=Path, help="As for the examples. Without it, the data is downloaded."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=list(jobs.JOBS), default=list(jobs.JOBS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.data_dir, folder := Path(scratch))
        rate = matrix_product_rate()
        results = measure(options.jobs, options.rounds, folder)
        rate = max(rate, matrix_product_rate())
        print(f"The peak is {rate / 1e9:.0f} GFLOP/s, on {jax.devices()[0].device_kind}.")
        print_summary(results)
        for name, rounds in results.items():
            print_table(jobs.JOBS[name], rounds, rate, folder)
        for name, rounds in results.items():
            check_losses(jobs.JOBS[name], rounds)


if __name__ == "__main__":
    main()
