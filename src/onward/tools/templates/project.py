"""A starter project's files, and how they are written without overwriting anything."""

import contextlib
import io
import os
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from onward.errors import UsageError, listing


@dataclass
class Project:
    """A project that is ready to be written.

    Attributes:
        files: The content of each file, by its path within the project's folder.
        inputs: Data to try `onward predict` on. A relative path starts in the project's folder.
        outputs: A suitable file name for those predictions.
        notes: What was decided, as sentences for the user.
    """

    files: dict[str, bytes]
    inputs: str
    outputs: str = "predictions.csv"
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The files and folders that are directly in the project's folder."""
        return list(dict.fromkeys(name.partition("/")[0] for name in self.files))

    def write(self, folder: Path) -> None:
        """Writes all of the files into `folder`, or raises a `UsageError` and leaves none behind."""
        taken = listing(name for name in self.names if os.path.lexists(folder / name))
        if taken:
            raise UsageError(f"{folder} already has {taken}. Nothing was written. Choose another folder.")
        try:
            with contextlib.ExitStack() as undo:
                for name, content in self.files.items():
                    _create(folder / name, content, undo)
                undo.pop_all()
        except OSError as error:
            problem = f"Could not write to {folder}: {error.strerror}."
            raise UsageError(f"{problem} Nothing was written. Choose another folder.") from None


def _create(path: Path, content: bytes, undo: contextlib.ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir()
            undo.callback(parent.rmdir)
    with path.open("xb") as file:
        undo.callback(path.unlink)
        file.write(content)


def fill(name: str, /, **values: object) -> str:
    """Returns the text of `files/NAME.txt`, with these values in place of its `$placeholders`."""
    file = resources.files("onward.tools.templates") / "files" / f"{name}.txt"
    return Template(file.read_text("utf-8")).substitute(values)


def default_project() -> Project:
    """Returns the project of a plain `onward init DIR`, which classifies points on three spirals."""
    files = {name: fill(f"spirals/{name}").encode() for name in ("config.yaml", "model.py", "data.py")}
    points = io.BytesIO()
    np.save(points, np.array([[0.5, 0.0], [0.0, 0.5], [-0.5, 0.0], [0.0, -0.5]], np.float32))
    return Project(files | {"points.npy": points.getvalue()}, inputs="points.npy")
