"""`onward predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import Checkpoint, Devices, Overrides, Run


def predict(
    run: Run,
    inputs: Annotated[
        str, typer.Argument(metavar="INPUT", help="A file, folder, glob or URL.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(help="An .npy, .npz or .csv file to write.", show_default=False)],
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    devices: Devices = None,
) -> None:
    """Write one prediction for each example, in input order."""
    from onward.config import trained
    from onward.config.runtime import read_devices

    rows = trained.predict(run, overrides or [], checkpoint, read_devices(devices), inputs, out)
    print(f"Wrote {rows:,} predictions to {out}.", file=sys.stderr)
