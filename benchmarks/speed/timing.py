"""Runs one tool on one job in a process of its own, and reads what it reports."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.jobs import JOBS
from benchmarks.speed.with_onward import write_config
from onward.cpu.allocator import HUGE_PAGES, SETTINGS

# What `onward` sets in its own process, in the form that any program takes.
MALLOC = {variable: str(value) for variable, (_, value) in SETTINGS.items()} | {"GLIBC_TUNABLES": HUGE_PAGES}
_OFFLINE = {"KERAS_BACKEND": "jax", "TPU_SKIP_MDS_QUERY": "1"}


class Timing(NamedTuple):
    seconds_per_update: float | None  # After the first lap.
    seconds_to_start: float  # From starting the process until it first reports an update as done.
    mebibytes: float
    loss: float | None


def time_script(module: str, job: str, folder: Path, *arguments: str, tuned: bool = False) -> Timing:
    return _time([f"benchmarks.speed.{module}", job, str(folder), *arguments], job, MALLOC if tuned else {})


def time_command(job: str, folder: Path, *overrides: str, home: str | None = None) -> Timing:
    """`onward train`, with a new run and an empty compilation cache unless it gets a `home` again."""
    home = home or tempfile.mkdtemp(dir=folder)
    command = ["onward", "train", str(write_config(job, folder)), *overrides, "--out", f"{home}/run"]
    return _time(command, job, {"XDG_CACHE_HOME": home})


def _time(command: list[str], job: str, variables: dict[str, str]) -> Timing:
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", *command],
        env=os.environ | _OFFLINE | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    marks = [event for event in events if "step" in event]
    laps = [mark for mark in marks if mark["step"] >= JOBS[job].lap]
    pace = (laps[-1]["clock"] - laps[0]["clock"]) / (laps[-1]["step"] - laps[0]["step"]) if laps else None
    return Timing(pace, marks[0]["clock"] - began, marks[-1]["mebibytes"], events[-1].get("loss"))
