"""A tool's side of the benchmark. It trains for one turn at a time, and reports each as a line of JSON."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.speed.jobs import JOBS, Job


def arguments() -> tuple[Job, Path, str]:
    """The job, the data's folder, and which of its loops the tool is to run."""
    return JOBS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3]


def report(**values: float) -> None:
    """Adds the time and the process's peak memory. Call it once the updates are done, not merely queued."""
    clock = time.monotonic()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps({**values, "clock": clock, "mebibytes": int(peak) / 1024}), flush=True)


class Turns:
    """Times the turns, and waits between them while the other tools have theirs."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def end_turn(self) -> bool:
        """Returns whether there is another."""
        report(seconds=time.monotonic() - self._began)
        goes_on = bool(sys.stdin.readline())
        self._began = time.monotonic()
        return goes_on


def take_turns(job: Job, train: Callable[[int], None]) -> None:
    """Runs a loop, given a function that makes so many updates and waits for them."""
    turns = Turns()
    train(1)
    report(step=1)
    train(job.turn - 1)
    while turns.end_turn():
        train(job.turn)
