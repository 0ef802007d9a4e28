"""`onward eval`."""

import contextlib
import sys

from onward.cli.options import Checkpoint, Json, Overrides, Run
from onward.runs.folder import RunFolder
from onward.runs.formatting import format_facts, printable
from onward.runs.logs import to_json


def evaluate(
    run: Run, overrides: Overrides = None, checkpoint: Checkpoint = "latest", json: Json = False
) -> None:
    """Evaluate a checkpoint on each of the run's evaluation sets."""
    from onward.config import using

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        metrics = using.evaluate(RunFolder(run), overrides or [], checkpoint)
    print(to_json(metrics) if json else printable(format_facts({k: f"{v:.6g}" for k, v in metrics.items()})))
