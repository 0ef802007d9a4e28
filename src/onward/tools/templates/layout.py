"""Finds the training, validation and test data within the file or folder that the user names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onward.data.readers import FORMATS
from onward.data.readers.splits import find_splits
from onward.errors import UsageError, listing

_PARTS = ("train", "val", "test")


class Part(NamedTuple):
    """Where the training, validation or test data is.

    Attributes:
        path: A file, a folder or a glob.
        split: The reader's `split` option, if the part has several files or folders among others.
    """

    path: Path
    split: str | None = None


def format_of(files: list[Path]) -> str | None:
    """Returns the format that most of the files are named like, as the readers do, or None."""
    counts = {name: sum(map(each.matches, files)) for name, each in FORMATS.items()}
    return max(counts, key=lambda name: counts[name]) if any(counts.values()) else None


def find_parts(path: Path, files: list[Path], are_images: bool, notes: list[str]) -> dict[str, Part]:
    """Returns `train`, and also `val` and `test` if the data comes with them.

    Args:
        path: A file, a folder or a glob.
        files: The data files below `path`, which are all of one format.
        are_images: Whether that format is images.
        notes: It gets a sentence about anything that is not used.
    """
    path = _unwrap(path, files)
    splits = find_splits(path, files, are_images) if path.is_dir() else None
    if splits is None:
        return {"train": Part(path)}
    if "train" not in splits.places:
        problem = f"{path} has the splits {listing(splits.places)}, but no training data."
        raise UsageError(f"{problem} Add a folder called train, or name the data to train on.", "--data")
    unused = [place for name, places in splits.places.items() if name not in _PARTS for place in places]
    if unused or splits.strays:
        notes.append(
            f"Not used from {path.name}: {listing(repr(str(each)) for each in unused + splits.strays)}."
        )

    parts = {}
    classes: list[str] = []
    for name in _PARTS:
        places = splits.places.get(name, [])
        if len(places) > 1:
            parts[name] = Part(path, name)
        elif places:
            parts[name] = Part(_unwrap(path / places[0], files, classes))
        if name == "train":
            classes = [each.name for each in _entries(parts[name].path, files)]
    return parts


def _entries(path: Path, files: list[Path]) -> list[Path]:
    """Lists the data files that are directly in `path`, and its folders that have any."""
    depth = len(path.parts)
    names = {file.parts[depth] for file in files if file.parts[:depth] == path.parts and file != path}
    return [path / name for name in sorted(names)]


def _unwrap(path: Path, files: list[Path], classes: Sequence[str] = ()) -> Path:
    """Steps into a folder's only subfolder, as an unpacked archive often has, unless that is a class."""
    entries = _entries(path, files)
    if len(entries) == 1 and entries[0].is_dir() and entries[0].name not in classes:
        return _unwrap(entries[0], files, classes)
    return path
