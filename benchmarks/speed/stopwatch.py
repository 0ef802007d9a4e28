"""What a tool's process tells the benchmark: one line of JSON for each event."""

import json
import re
import sys
import time
from pathlib import Path

from benchmarks.speed.jobs import JOBS, Job


def arguments() -> tuple[Job, Path, list[str]]:
    """The job, the data's folder, and whatever else the tool was given."""
    return JOBS[sys.argv[1]], Path(sys.argv[2]), sys.argv[3:]


def is_timed(job: Job, step: int) -> bool:
    return step == 1 or step % job.lap == 0


def mark(step: int) -> None:
    """To be called once `step` updates are done, and not merely queued."""
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps({"step": step, "clock": time.monotonic(), "mebibytes": int(peak) / 1024}), flush=True)


def finish(loss: float) -> None:
    print(json.dumps({"loss": float(loss)}), flush=True)
