"""A batch script that saves on Slurm's warning, and requeues itself."""

import math
import re
import shlex
import sys
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from onward.cluster.launcher import JobRequest, Launcher, ask_scheduler, check_installed, run_scheduler
from onward.cluster.supervisor import LAUNCH_VARIABLE
from onward.duration import Span, Time
from onward.errors import UsageError
from onward.settings import Whole, describe
from onward.utils.files import DISK_REPAIR, check_storable

_RESERVED = ("signal", "requeue", "no-requeue", "wrap", "array", "chdir", "open-mode")
_LONGEST_WARNING = 65535  # Slurm's limit, in seconds.

_SCRIPT = """\
#!/bin/bash
{options}

cd {folder} || exit 2
{setup}export {launch}
# Some versions of Slurm don't pass this option on to srun, which then gives each task one core.
[ -z "${{SLURM_CPUS_PER_TASK:-}}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# Slurm signals this shell too when it ends the job, and the tasks need their time to save.
trap : TERM
srun --kill-on-bad-exit {command}
code=$?

# 143 follows the warning, and 75 is Onward's own time limit. A job that was cancelled, or that Slurm
# requeues by itself, is no longer running.
if [[ $code =~ ^(143|75)$ && $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    if (( ${{SLURM_RESTART_COUNT:-0}} < {requeues} )); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not requeued: launcher.requeues is {requeues}. Submit the job again to resume." >&2
    fi
fi
exit $code
"""


class Slurm(Launcher):
    """Submits a batch script. The block's other keys become options of `sbatch`."""

    shares_files: ClassVar[bool] = True

    warning: Time = Field(
        Span(2, "minute"),
        description="How long before the Slurm job's time limit the run is signalled to save a checkpoint.",
    )
    requeues: Whole = Field(
        100, ge=0, description="The maximum number of times that the Slurm job may requeue itself."
    )

    def render(self, request: JobRequest) -> str:
        check_storable(request.folder)
        seconds = round(self.warning.seconds or 0)
        reserved = (*_RESERVED, "job-name") if request.is_trial else _RESERVED
        given = {key.replace("_", "-"): value for key, value in self.scheduler_options(reserved).items()}
        if not 1 <= seconds <= _LONGEST_WARNING or seconds >= _time_limit(given.get("time")):
            problem = f"{self.warning} must be shorter than the job's time limit, and shorter than 18 hours."
            raise UsageError(
                f"{problem} Shorten launcher.warning, or increase launcher.time.", "launcher.warning"
            )
        # The log goes beside the run's folder, which must be empty to begin with.
        log = request.folder.absolute().parent / f"{request.folder.name}.log"
        options = {
            "job-name": request.name,
            "output": str(log).replace("%", "%%"),  # Slurm would fill in a `%j`.
            "open-mode": "append",
            "requeue": True,
            "signal": f"TERM@{seconds}",
            **given,
        }
        directives = [_directive(name, value) for name, value in options.items() if value is not False]
        arguments = [request.config, *request.arguments, f"--out={request.folder}"]
        return _SCRIPT.format(
            options="\n".join(directives),
            folder=shlex.quote(str(Path.cwd())),
            setup=self.setup.rstrip() + "\n" if self.setup else "",
            launch=f"{LAUNCH_VARIABLE}={request.launch_id}",
            command=shlex.join([sys.executable, "-P", "-m", "onward", "train", *arguments]),
            requeues=self.requeues,
        )

    def submit(self, request: JobRequest, text: str) -> None:
        check_installed("sbatch", "Run this on a login node.")
        logs = request.folder.absolute().parent
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Could not write to {logs}: {error.strerror}. {DISK_REPAIR}") from None
        run_scheduler(["sbatch"], request, text)

    def active_jobs(self) -> set[str]:
        check_installed("squeue", "Run this on a login node.")
        return set(ask_scheduler(["squeue", "--me", "--all", "--noheader", "--format=%j"]).splitlines())


def _directive(name: str, value: object) -> str:
    key = f"launcher.{name}"
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise UsageError("expected the name of an sbatch option, without its leading dashes.", key)
    if value is True:
        return f"#SBATCH --{name}"
    if not isinstance(value, str | int | float) or not str(value).isprintable():
        raise UsageError(f"expected a number or one line of text, but got {describe(value)}.", key)
    if re.fullmatch(r"[\w.,:/@%+=-]+", str(value)):
        return f"#SBATCH --{name}={value}"
    escaped = re.sub(r'(["\\])', r"\\\1", str(value))  # sbatch reads these lines, not the shell.
    return f'#SBATCH --{name}="{escaped}"'


def _time_limit(time: object) -> float:
    """Returns the seconds in Slurm's `min[:sec]`, `hours:min:sec` or `days-hours[:min[:sec]]`."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
    if not match:
        return math.inf
    days, clock = match.groups()
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or math.inf  # To Slurm, zero means no limit.
