"""Finds the training, validation and test data within the file or folder that the user names."""

import re
from collections.abc import Sequence
from pathlib import Path

from onward.data.readers import FORMATS
from onward.errors import UsageError, listing

_PART_WORDS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test|testing|t10k"}


def format_of(files: list[Path]) -> str | None:
    """Returns the format that most of the files are named like, as the readers do, or None."""
    counts = {name: sum(map(each.matches, files)) for name, each in FORMATS.items()}
    return max(counts, key=lambda name: counts[name]) if any(counts.values()) else None


def part_named(name: str) -> str | None:
    """Returns `train`, `val` or `test` if a name such as `seg_train` or `valid.csv` says so, or None."""
    for part, words in _PART_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(_?(set|data))?(?![a-z])", name.lower()):
            return part
    return None


def find_parts(path: Path, files: list[Path], notes: list[str]) -> dict[str, Path]:
    """Returns the path of `train`, and of `val` and `test` if the data comes with them.

    Args:
        path: A file, a folder or a glob.
        files: The data files below `path`, which are all of one format.
        notes: It gets a sentence about anything that is not used.
    """
    path = _unwrap(path, files)
    entries = _entries(path, files)
    named = {part: [each for each in entries if part_named(each.name) == part] for part in _PART_WORDS}
    parts = {part: min(found, key=lambda each: len(each.name)) for part, found in named.items() if found}
    if "train" not in parts:
        if len(parts) == len(entries) > 1:
            problem = f"{path} has {listing(each.name for each in entries)}, but no training data."
            raise UsageError(f"{problem} Add a folder called train, or name the data to train on.", "--data")
        return {"train": path}
    if parts["train"].is_dir():
        # One class among others may be called "train" too.
        is_nested = any(each.is_dir() for each in _entries(parts["train"], files))
        is_divided = is_nested or (len(parts) > 1 and 2 * len(parts) >= len(entries))
    else:
        # Several such files are shards or fields, and an image is a single example.
        is_divided = len(named["train"]) == 1 and not FORMATS["images"].matches(parts["train"])
    if not is_divided:
        return {"train": path}
    unused = [repr(each.name) for each in entries if each not in parts.values()]
    if unused:
        notes.append(f"Not used from {path.name}: {listing(unused)}.")
    classes = [each.name for each in _entries(_unwrap(parts["train"], files), files)]
    return {part: _unwrap(each, files, classes) for part, each in parts.items()}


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
