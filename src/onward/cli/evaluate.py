"""`onward eval`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.options import Checkpoint, DataDir, Devices, Json, Overrides, Run, data_override
from onward.errors import UsageError
from onward.logs.formatting import format_facts, format_metrics, printable
from onward.logs.jsonl import to_json


def evaluate(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    json: Json = False,
    per_example: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each example's values, as .csv or .npz.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Evaluate each new checkpoint, until the run ends.")
    ] = False,
    log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where --watch writes. Default: RUN/evaluations.jsonl."),
    ] = None,
    patience: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long --watch waits for a stopped run. Default: 30 seconds."),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
) -> None:
    """Evaluate a checkpoint on each of the run's evaluation sets."""
    from onward.config.runtime import read_devices

    overrides, chosen = [*(overrides or []), *data_override(data_dir)], read_devices(devices)
    if watch and (per_example or checkpoint != "latest"):
        raise UsageError("--watch takes every checkpoint in turn. Remove --checkpoint and --per-example.")
    if not watch and (log or patience):
        raise UsageError("--log and --patience go with --watch. Add it, or remove them.")
    if watch:
        _watch(run, overrides, chosen, log, patience or "30 seconds", json)
        return
    from onward.config import trained

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        metrics = trained.evaluate(run, overrides, checkpoint, chosen, per_example)
    print(to_json(metrics) if json else printable(format_facts({k: _shown(v) for k, v in metrics.items()})))


def _watch(run: str, overrides: list[str], devices: Any, log: Path | None, patience: str, json: bool) -> None:
    from onward.duration import parse_span
    from onward.tools.watch import Watcher

    try:
        seconds = parse_span(patience, "second").seconds or 0
    except UsageError as error:
        raise UsageError(f"--patience: {error}") from None
    for row in Watcher(run, overrides, devices, log).rows(seconds):
        metrics = {name: value for name, value in row.items() if name != "step"}
        print(
            to_json(row) if json else printable(f"step {row['step']:,}  {format_metrics(metrics)}"),
            flush=True,
        )


def _shown(value: Any) -> str:
    import numpy as np

    if isinstance(value, float):
        return f"{value:.6g}"
    whole = np.isfinite(value).all() and (value % 1 == 0).all()
    return np.array2string(value.astype(int) if whole else value, precision=4, max_line_width=200)
