"""The data that a project is made for, as Onward's readers see it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.data import readers
from onward.data.readers import FORMATS, FileOptions, remote
from onward.data.readers.files import visible_files
from onward.data.readers.splits import find_splits
from onward.data.sources import Source
from onward.errors import UsageError
from onward.tools.templates.layout import Part, find_parts, format_of

KEY = "--data"

_TEXT_TABLES = (".txt", ".dat", ".tab", ".psv")


class Dataset:
    """What the user gave to `onward init`, and what has been found out about it.

    Args:
        place: A file, folder, glob or URL.
        home: The project's folder. The config refers to data inside it by a relative path.
        target: The column or field to predict, if the user named one.
        task: One of `TASKS`, if the user chose one.

    Attributes:
        format: The name of the data's format among the readers' `FORMATS`.
        parts: Where `train` is, and also `val` and `test` if the data comes with them.
        inputs: The address of the best data to try predictions on.
        notes: What was decided, as sentences for the user.
    """

    def __init__(self, place: str, home: Path, target: str | None, task: str | None) -> None:
        self.target = target
        self.task = task
        self.notes: list[str] = []
        self._home = Path(os.path.abspath(home))
        self._url = place if "://" in place else None
        local = remote.cached(place, KEY, []) if self._url else os.path.expanduser(place)
        self._root = Path(os.path.realpath(local) if ".." in Path(local).parts else os.path.abspath(local))
        readers.check_path(self._root, KEY)

        files = visible_files(self._root) if self._root.is_dir() else [self._root]
        self._is_unnamed_table = bool(target) and self._root.suffix.lower() in _TEXT_TABLES
        found = "csv" if self._is_unnamed_table else format_of(files)
        if found is None:
            raise UsageError(
                f"{self._root} has no data in a format that Onward reads. Give a table saved as CSV, TSV or "
                "Parquet, a folder of images, or arrays saved as .npz, .npy or IDX.",
                KEY,
            )
        self.format = found
        files = [file for file in files if FORMATS[found].matches(file)]
        if found == "idx":  # The reader finds the labels by itself.
            files = [file for file in files if "labels" not in file.name]
        self.parts = find_parts(self._root, files, found == "images", self.notes)
        if found == "idx" and len(files) == 1:
            self.parts = {"train": Part(files[0])}
        self.inputs = self._address(self._inputs_among(files))

    def _inputs_among(self, files: list[Path]) -> Path:
        """`onward predict` takes no `split`, so a part with several places is tried on the first of them."""
        path, split = self.parts.get("test") or self.parts["train"]
        splits = find_splits(path, files, self.format == "images") if split else None
        return path / splits.places[split][0] if splits and split else path

    @property
    def name(self) -> str:
        """How messages refer to the training data."""
        return self.parts["train"].path.name

    @functools.cached_property
    def source(self) -> Source:
        """The training data, read without any option of a template's."""
        return self.read("train")

    def read(self, part: str, **options: Any) -> Source:
        path, own_options = self._locate(part)
        return readers.read(path, FileOptions.parse(own_options | options), KEY)

    def block(self, part: str) -> dict[str, object]:
        """Returns the keys with which a config reads this part."""
        path, options = self._locate(part)
        block = {"path": path} | options
        return {key: self._address(each) if isinstance(each, Path) else each for key, each in block.items()}

    def _locate(self, part: str) -> tuple[Path, dict[str, object]]:
        path, split = self.parts[part]
        if self._is_unnamed_table:
            return path, {"format": "csv"}
        return path, {"split": split} if split else {}

    def _address(self, path: Path) -> str:
        """Returns how a config refers to a local path, whatever the working folder is."""
        if self._url and path == self._root:
            return self._url
        if self._url:
            return f"{self._url.rstrip('/')}/{path.relative_to(self._root)}"
        if not path.is_relative_to(self._home):
            return str(path)
        relative = str(path.relative_to(self._home))
        return f"./{relative}" if relative.startswith("~") else relative

    def keep_usable_parts(self, check: Callable[[Source], object]) -> None:
        """Leaves out `val` or `test` if `check` raises a `UsageError` for it, as for data without labels."""
        for part in sorted(self.parts.keys() - {"train"}):
            try:
                check(self.read(part))
            except UsageError as error:
                path = self.parts.pop(part).path
                self.notes.append(f"{path.name!r} is not used for evaluation, because {error.problem}")
