"""A batch script that saves on Slurm's warning, and requeues itself."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

from pydantic import Field

from onward.cluster.launcher import Launcher, Order, Submission, check_installed, hand_over
from onward.cluster.supervisor import LAUNCH
from onward.duration import Span, Time
from onward.errors import UsageError
from onward.settings import Whole, describe
from onward.utils.files import DISK_REPAIR, check_storable

_RESERVED = ("signal", "requeue", "no-requeue", "wrap", "array", "chdir", "open-mode")
_LONGEST_WARNING = 65535

_SCRIPT = """\
#!/bin/bash
{options}

cd {folder} || exit 2
{setup}export {launch}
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
        echo "Not requeued: launcher.requeues is {requeues}. Submit it again to go on." >&2
    fi
fi
exit $code
"""


class Slurm(Launcher):
    warning: Time = Field(
        Span(2, "minute"), description="How long before the time limit the run is told to save."
    )
    requeues: Whole = Field(100, ge=0, description="How often the job may requeue itself.")

    def prepare(self, order: Order) -> Submission:
        check_storable(order.folder)
        logs, seconds = order.folder.absolute().parent, round(self.warning.seconds or 0)
        given = {key.replace("_", "-"): value for key, value in self.passed_on(_RESERVED).items()}
        if not 1 <= seconds <= _LONGEST_WARNING or seconds >= _time_limit(given.get("time")):
            problem = f"{self.warning} must be shorter than the job's time and than 18 hours."
            raise UsageError(f"{problem} Change one of them.", "launcher.warning")
        options = {
            "job-name": order.name,
            # Beside the run's folder, which must be empty to begin with. Slurm would fill in a `%j`.
            "output": str(logs / f"{order.folder.name}.log").replace("%", "%%"),
            "open-mode": "append",
            "requeue": True,
            "signal": f"TERM@{seconds}",
        }
        arguments = [*order.arguments, f"--out={order.folder}"]
        script = _SCRIPT.format(
            options="\n".join(
                _directive(*pair) for pair in (options | given).items() if pair[1] is not False
            ),
            folder=shlex.quote(str(Path.cwd())),
            setup=self.setup.rstrip() + "\n" if self.setup else "",
            launch=f"{LAUNCH}={order.launch}",
            command=shlex.join([sys.executable, "-P", "-m", "onward", "train", order.config, *arguments]),
            requeues=self.requeues,
        )

        def submit() -> None:
            check_installed("sbatch", "Run this on a login node.")
            try:
                logs.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UsageError(f"Could not write to {logs}: {error.strerror}. {DISK_REPAIR}") from None
            hand_over(["sbatch"], script)

        return Submission(script, submit)


def _directive(name: str, value: Any) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise UsageError("expected an option of sbatch's, without its dashes.", f"launcher.{name}")
    if value is True:
        return f"#SBATCH --{name}"
    if not isinstance(value, str | int | float) or not str(value).isprintable():
        raise UsageError(
            f"expected a number or one line of text, but got {describe(value)}.", f"launcher.{name}"
        )
    if re.fullmatch(r"[\w.,:/@%+=-]+", str(value)):
        return f"#SBATCH --{name}={value}"
    escaped = re.sub(r'(["\\])', r"\\\1", str(value))  # sbatch reads these lines, not the shell.
    return f'#SBATCH --{name}="{escaped}"'


def _time_limit(time: Any) -> float:
    """In seconds, from Slurm's `min[:sec]`, `hours:min:sec` or `days-hours[:min[:sec]]`."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))):
        return float("inf")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False)) or float(
        "inf"
    )
