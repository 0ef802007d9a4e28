"""`onward init`."""

import os
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from onward.errors import UsageError, listing

_FILES = ("config.yaml", "model.py", "data.py")
_INPUTS = "points.npy"


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.", show_default=False)],
) -> None:
    """Write a starter project that trains as it is."""
    import numpy as np

    if taken := [name for name in (*_FILES, _INPUTS) if os.path.lexists(folder / name)]:
        raise UsageError(
            f"{folder} already has {listing(taken)}. Nothing was written. Choose another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes(
                resources.files("onward.cli").joinpath("starter", f"{name}.txt").read_bytes()
            )
        np.save(folder / _INPUTS, np.array([[0.5, 0.0], [0.0, 0.5], [-0.5, 0.0], [0.0, -0.5]], np.float32))
    except OSError as error:
        raise UsageError(f"Could not write to {folder}: {error.strerror}. Choose another folder.") from None
    command = f"onward train {shlex.quote(str(folder / 'config.yaml'))}"
    print(f"Wrote {listing([*_FILES, _INPUTS])} to {folder}. To train: {command}", file=sys.stderr)
