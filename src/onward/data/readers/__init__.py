"""Datasets in files: the table of formats, the readers' options, and the choice of a reader.

To add a format, write a module in this package with a function `read(path, files, options, key)` that
returns a `Source`, and give it an entry in `FORMATS`.
"""

import glob
import os
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from onward.data.readers import remote
from onward.data.readers.files import visible_files
from onward.data.readers.table_options import TABLE_FORMATS, CsvOptions
from onward.errors import UsageError, listing, suggest
from onward.settings import Count, as_list

if TYPE_CHECKING:
    from onward.data.sources import Source


class Format(NamedTuple):
    """One kind of file that Onward reads.

    Attributes:
        pattern: A regular expression that is found in the names of such files, whatever their case.
        reader: The `module:function` in this package that reads them. It is imported only when it is used,
            so that checking a config's options doesn't import JAX. It gets the local `path`, the `files`
            that this file, folder or glob stands for, the `FileOptions`, and the `key` to blame errors on.
        options: The fields of `FileOptions` that the reader takes. Any other is refused.
        takes_all_files: Whether the reader also gets a folder's files that don't match `pattern`.
    """

    pattern: str
    reader: str
    options: tuple[str, ...] = ()
    takes_all_files: bool = False

    def matches(self, file: Path) -> bool:
        return bool(re.search(self.pattern, file.name, re.IGNORECASE))


# If a folder has equally many files of two formats, the earlier one wins.
FORMATS = {
    "npz": Format(r"\.npz$", "numpy_files:read_file"),
    "npy": Format(r"\.npy$", "numpy_files:read_npy"),
    **{name: Format(*entry) for name, entry in TABLE_FORMATS.items()},
    "tfrecord": Format(r"\.tfrec(ords?)?([-.].*)?$", "tfrecords:Records", ("rename", "size", "channels")),
    "idx": Format(r"(idx\d|ubyte|\.idx)(\.gz)?$", "idx:read", ("labels",)),
    "images": Format(
        r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgp]m)$",
        "images:read",
        ("masks", "binary", "size", "channels"),
        takes_all_files=True,
    ),
}


def _as_pair(value: object) -> object:
    return [value, value] if isinstance(value, int) else as_list(value)


_Size = Annotated[list[Count], Field(min_length=2, max_length=2), BeforeValidator(_as_pair)]


class FileOptions(CsvOptions):
    """The options of `load_data`, which describes them. Each reader takes some, and refuses the rest."""

    format: Literal[*FORMATS] | None = None  # type: ignore[valid-type]
    labels: Any = None
    masks: Any = None
    binary: bool | None = None
    size: _Size | None = None
    channels: Literal[1, 3] | None = None
    rename: dict[str, str] | None = None


def read(place: object, options: FileOptions, key: str) -> "Source":
    """Opens a file, folder, glob or URL with the reader for its format.

    Args:
        place: Where the data is.
        options: What the user has said about reading it.
        key: The argument or config key that errors are blamed on.

    Raises:
        UsageError: The data is missing, damaged or in no known format, or an option doesn't apply to it.
    """
    if not isinstance(place, str | os.PathLike):
        raise UsageError(f"expected a path or a pandas DataFrame, but got a {type(place).__name__}.", key)
    notes: list[str] = []
    path = _local_path(place, key, notes)
    partners = {}
    for name in ("labels", "masks"):
        if getattr(options, name):
            partners[name] = _local_path(getattr(options, name), key, notes)
    for each in (path, *partners.values()):
        check_path(each, key)

    files = visible_files(path) if path.is_dir() else _expand_glob(path)
    file_format = FORMATS[options.format or _detect_format(path, files, key)]
    check_options(file_format, options, path.name, key)
    if path.is_dir() and not options.format and not file_format.takes_all_files:
        files = [file for file in files if file_format.matches(file)]
    reader = pkgutil.resolve_name(f"{__name__}.{file_format.reader}")
    try:
        source: Source = reader(path, files, options.model_copy(update=partners), key)
    except OSError as error:
        problem = f"{error.filename or path} can't be read: {error.strerror or error}."
        raise UsageError(f"{problem} Check its permissions, or copy it again.", key) from None
    source.notes = notes + source.notes
    return source


def _local_path(place: str | os.PathLike[str], key: str, notes: list[str]) -> Path:
    text = os.fspath(place)
    if "://" in text:
        return remote.cached(text, key, notes)
    return Path(os.path.expanduser(text)).absolute()


def _expand_glob(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    # Only the parts that don't exist are a pattern: a project's folder may have brackets in its name.
    base = next(parent for parent in path.parents if parent.exists())
    names = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)
    return sorted(base / name for name in names)


def check_path(path: Path, key: str) -> None:
    """Raises a `UsageError` unless `path` exists, or is a glob that matches something."""
    if _expand_glob(path.absolute()):
        return
    neighbours = []
    for other in path.parent.glob("*"):
        if any(file_format.matches(other) for file_format in FORMATS.values()):
            neighbours.append(other.name)
    if neighbours:
        raise UsageError(f"{path} doesn't exist. {suggest(path.name, neighbours)}", key)
    repair = "Correct the path."
    if key.startswith("data."):
        repair += f" To use another file, add {key}=FILE to the command."
    if key.startswith("data.eval."):
        repair += f" To run without this dataset, add {key}=null."
    raise UsageError(f"{path} doesn't exist. {repair}", key)


def _detect_format(path: Path, files: list[Path], key: str) -> str:
    """Returns the format that most of the files are named like."""
    counts = {name: len(list(filter(each.matches, files))) for name, each in FORMATS.items()}
    if any(counts.values()):
        return max(counts, key=lambda name: counts[name])
    problem = (
        "holds no file in a known format" if path.is_dir() else "doesn't have the extension of a known format"
    )
    repair = f"Set `format` ({listing(FORMATS)}), or load it with your own function: {{use: data.py:load}}."
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        repair = "Save it as CSV."
    raise UsageError(f"{path} {problem}. {repair}", key)


def check_options(file_format: Format, options: FileOptions, label: str, key: str) -> None:
    """Raises a `UsageError` for an option that is set, but that this format's reader doesn't take."""
    taken = sorted(file_format.options)
    for option, value in options:
        if value is not None and option not in ("format", *taken):
            repair = f"The options for this format are {listing(taken)}." if taken else "Remove it."
            option_key = f"{key}.{option}".lstrip(".")
            raise UsageError(f"this option doesn't apply to {label}. {repair}", option_key)
