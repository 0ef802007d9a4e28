"""`onward eval`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.options import Checkpoint, Json, Overrides, Run
from onward.runs.folder import RunFolder
from onward.runs.formatting import format_facts, printable
from onward.runs.logs import to_json


def evaluate(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    json: Json = False,
    per_example: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each example's values, as .csv or .npz.")
    ] = None,
) -> None:
    """Evaluate a checkpoint on each of the run's evaluation sets."""
    from onward.config import using

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        metrics = using.evaluate(RunFolder(run), overrides or [], checkpoint, per_example)
    print(to_json(metrics) if json else printable(format_facts({k: _shown(v) for k, v in metrics.items()})))


def _shown(value: Any) -> str:
    import numpy as np

    if isinstance(value, float):
        return f"{value:.6g}"
    whole = np.isfinite(value).all() and (value % 1 == 0).all()
    return np.array2string(value.astype(int) if whole else value, precision=4, max_line_width=200)
