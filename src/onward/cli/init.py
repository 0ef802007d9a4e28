"""The command that writes a starter project: `init`."""

import os
import shlex
import sys
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from onward.errors import UsageError, listing

_STARTER_FILES = ("config.yaml", "model.py", "data.py")
_STARTER_INPUTS = "points.npy"


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")]) -> None:
    """Write a starter project that trains as it is."""
    import numpy as np

    names = [*_STARTER_FILES, _STARTER_INPUTS]
    taken = listing(name for name in names if os.path.lexists(folder / name))
    if taken:
        raise UsageError(f"{folder} already has {taken}. Nothing was written. Choose another folder.")
    starter = resources.files("onward.cli") / "starter"
    points = np.array([[0.5, 0.0], [0.0, 0.5], [-0.5, 0.0], [0.0, -0.5]], np.float32)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _STARTER_FILES:
            (folder / name).write_bytes((starter / f"{name}.txt").read_bytes())
        np.save(folder / _STARTER_INPUTS, points)
    except OSError as error:
        raise UsageError(f"Could not write to {folder}: {error.strerror}. Choose another folder.") from None
    command = f"onward train {shlex.quote(str(folder / 'config.yaml'))}"
    print(f"Wrote {listing(names)} to {folder}. To train: {command}", file=sys.stderr)
