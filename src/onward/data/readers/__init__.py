"""Data in files: one module for each family of formats."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from onward.data.readers import idx, images, numpy_files, remote, table_files, tfrecords
from onward.data.readers.tables import Table
from onward.data.settings import FileOptions
from onward.data.sources import Source
from onward.errors import UsageError, listing, suggest

_NAMES = {
    "npz": r"\.npz$",
    "npy": r"\.npy$",
    "csv": r"\.(csv|tsv)(\.gz)?$",
    "parquet": r"\.(parquet|pq)$",
    "tfrecord": r"\.tfrec(ords?)?([-.].*)?$",
    "idx": r"(idx\d|ubyte|\.idx)(\.gz)?$",
    "images": images.NAME,
}
_TABLE = {"target", "id", "drop", "categories"}
_OPTIONS = {
    "idx": {"labels"},
    "images": {"masks", "binary", "size", "channels"},
    "tfrecord": {"rename", "size", "channels"},
    "csv": {*_TABLE, "delimiter", "decimal"},
    "parquet": _TABLE,
}


def read(given: Any, options: FileOptions, key: str) -> Source:
    if hasattr(given, "columns"):
        _check_options("parquet", options, "a frame", key)
        return Table(table_files.frame_columns(given), options, key, "the frame")
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"expected a path or a pandas frame, but got a {type(given).__name__}.", key)
    notes: list[str] = []

    def local(place: Any) -> Path:
        text = os.fspath(place)
        return remote.cached(text, key, notes) if "://" in text else Path(os.path.expanduser(text)).absolute()

    path = local(given)
    partners = {name: local(place) for name in ("labels", "masks") if (place := getattr(options, name))}
    for each in (path, *partners.values()):
        check_path(each, key)
    files = [] if path.is_dir() else _matches(path)
    kind = options.format or _format_of(path, files, key)
    _check_options(kind, options, path.name, key)
    try:
        source = _open(kind, path, files, options.model_copy(update=partners), key)
    except OSError as error:
        problem = f"{error.filename or path} can't be read: {error.strerror or error}."
        raise UsageError(f"{problem} Check its permissions, or copy it again.", key) from None
    source.notes[:0] = notes
    return source


def _open(kind: str, path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    if kind == "images":
        return images.read_folder(path, files, options, key)
    if path.is_dir():
        if kind == "npy":
            return numpy_files.read_folder(path, key)
        files = [file for file in images.visible(path) if options.format or _is_named(kind, file)]
    if kind == "tfrecord":
        return tfrecords.Records(files, options, key, path.name)
    if kind in ("csv", "parquet"):
        return table_files.read(kind, files, options, key, path.name)
    if len(files) != 1:
        raise UsageError(
            f"{path} holds {len(files)} files of this kind: {listing(f.name for f in files)}. Name one.", key
        )
    return idx.read(files[0], options.labels, key) if kind == "idx" else numpy_files.read_file(files[0], key)


def _matches(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    # Only the parts that don't exist are a pattern: a project's folder may have brackets in its name.
    base = next(parent for parent in path.parents if parent.exists())
    return sorted(
        base / name for name in glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)
    )


def check_path(path: Path, key: str) -> None:
    if not _matches(path.absolute()):
        neighbours = [
            other.name for other in path.parent.glob("*") if any(_is_named(k, other) for k in _NAMES)
        ]
        repair = suggest(path.name, neighbours) if neighbours else "Correct the path."
        in_config = key.startswith("data.") and not neighbours
        override = f" To use another file, add {key}=FILE to the command." if in_config else ""
        removal = f" To leave it out, add {key}=null." if override and key.startswith("data.eval.") else ""
        raise UsageError(f"{path} doesn't exist. {repair}{override}{removal}", key)


def _is_named(kind: str, file: Path) -> bool:
    return bool(re.search(_NAMES[kind], file.name, re.IGNORECASE))


def _format_of(path: Path, files: list[Path], key: str) -> str:
    candidates = files or images.visible(path)
    counts = {kind: sum(_is_named(kind, file) for file in candidates) for kind in _NAMES}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    problem = "holds no file in a known format" if path.is_dir() else "isn't named like a known format"
    repair = "Save it as CSV." if path.suffix.lower() in (".xlsx", ".xls", ".ods") else ""
    repair = repair or f"Give `format` ({listing(_NAMES)}), or read it yourself: {{use: data.py:load}}."
    raise UsageError(f"{path} {problem}. {repair}", key)


def _check_options(kind: str, options: FileOptions, name: str, key: str) -> None:
    taken = _OPTIONS.get(kind, set())
    for option, value in options:
        if value is not None and option not in {"format", *taken}:
            others = f"It takes {listing(sorted(taken))}." if taken else "Remove it."
            raise UsageError(
                f"the reader of {name} has no use for it. {others}", f"{key}.{option}".lstrip(".")
            )
