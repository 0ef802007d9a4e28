"""Datasets in files: the table of formats, the readers' options, and the choice of a reader.

To add a format, write a module in this package with a function `read(path, files, options, key)` that
returns a `Source`, and give it an entry in `FORMATS`.
"""

import functools
import os
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat

from onward.data.readers import remote, splits
from onward.data.readers.files import expand_glob, nearest_folder, visible_files
from onward.data.readers.split_names import parse_name
from onward.data.readers.table_options import TABLE_FORMATS, CsvOptions, TokenizerOptions
from onward.errors import UsageError, listing, suggest
from onward.settings import Count, as_list

if TYPE_CHECKING:
    from onward.data.sources import Encoding, Source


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
    "tfrecord": Format(
        r"\.tfrec(ords?)?([-.].*)?$",
        "tfrecords:Records",
        ("rename", "lists", "size", "resize", "channels", "pixel_range"),
    ),
    "idx": Format(r"(idx\d|ubyte|\.idx)(\.gz)?$", "idx:read", ("labels",)),
    "images": Format(
        r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgp]m)$",
        "images:read",
        ("masks", "binary", "threshold", "size", "resize", "channels", "pixel_range"),
        takes_all_files=True,
    ),
}


def _as_pair(value: object) -> object:
    return [value, value] if isinstance(value, int) else as_list(value)


def _check_rising(ends: list[float]) -> list[float]:
    if ends[0] >= ends[1]:
        raise UsageError(f"expected the value of black and then a greater one for white, but got {ends}.")
    return ends


_Size = Annotated[list[Count], Field(min_length=2, max_length=2), BeforeValidator(_as_pair)]
_Range = Annotated[
    list[FiniteFloat],
    Field(min_length=2, max_length=2),
    BeforeValidator(as_list),
    AfterValidator(_check_rising),
]


class FileOptions(TokenizerOptions, CsvOptions):
    """The options of `load_data`, which describes them. Each reader takes some, and refuses the rest."""

    format: Literal[*FORMATS] | None = None  # type: ignore[valid-type]
    split: Annotated[str, Field(min_length=1)] | None = None
    labels: Any = None
    masks: Any = None
    binary: bool | None = None
    threshold: Annotated[int, Field(ge=0)] | None = None
    pixel_range: _Range | None = None
    size: _Size | None = None
    resize: Literal["stretch", "crop", "pad"] | None = None
    channels: Literal[1, 3] | None = None
    rename: dict[str, str] | None = None
    lists: Annotated[list[str], BeforeValidator(as_list)] | None = None


def read(place: object, options: FileOptions, key: str) -> "Source":
    """Opens a file, folder, glob or URL with the reader for its format.

    Args:
        place: Where the data is.
        options: What the user has said about reading it.
        key: The argument or config key that errors are blamed on.

    Raises:
        UsageError: The data is missing, damaged or in no known format, an option doesn't apply to it, or
            it holds several splits and nothing says which is meant.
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

    files = visible_files(path) if path.is_dir() else expand_glob(path)
    if not path.exists() and not re.search(r"[*?]", str(path)):  # Its brackets may have been meant as a name.
        notes.append(f"nothing has this name, so it is read as a glob pattern, which matches {_names(files)}")
    changes: dict[str, object] = dict(partners)
    if options.split != splits.ALL:
        path, files, changes["split"] = _one_split(path, files, options, key, notes)
    format_name = options.format or _detect_format(path, files, key)
    file_format = FORMATS[format_name]
    is_text = options.is_for_text and format_name in TABLE_FORMATS
    if not is_text:
        check_options(file_format, options, path.name, key)
    if path.is_dir() and not options.format and not file_format.takes_all_files:
        files = [file for file in files if file_format.matches(file)]
    reader = pkgutil.resolve_name(f"{__name__}.{file_format.reader}")
    options = options.model_copy(update=changes)
    as_text = functools.partial(_read_text, path, files, format_name, options)
    try:
        source: Source = as_text(key, None) if is_text else reader(path, files, options, key)
    except OSError as error:
        problem = f"{error.filename or path} can't be read: {error.strerror or error}."
        raise UsageError(f"{problem} Check its permissions, or copy it again.", key) from None
    source.notes = notes + source.notes
    if format_name in TABLE_FORMATS:
        source.as_text = as_text
    return source


def _read_text(
    path: Path,
    files: list[Path],
    format_name: str,
    options: FileOptions,
    key: str,
    training: "Encoding | None",
) -> "Source":
    from onward.data.text.opening import read_files
    from onward.data.text.records import TextPlace

    return read_files(TextPlace(path, files, format_name), options, key, training)


def _local_path(place: str | os.PathLike[str], key: str, notes: list[str]) -> Path:
    text = os.fspath(place)
    if "://" in text:
        return remote.cached(text, key, notes)
    return Path(os.path.expanduser(text)).absolute()


def _names(files: list[Path]) -> str:
    return listing((file.name for file in files), 3)


def _one_split(
    path: Path, files: list[Path], options: FileOptions, key: str, notes: list[str]
) -> tuple[Path, list[Path], str | None]:
    """Returns the path, the files and the name of the split to read. Without splits, nothing changes."""
    root = nearest_folder(path)
    format_name = options.format or _detect_format(path, files, key)
    own_files = list(filter(FORMATS[format_name].matches, files)) or files
    if format_name == "npy" and any(file.parent == path for file in own_files):
        own_files = [file for file in own_files if file.parent == path]  # Its reader skips the subfolders.
    found = splits.find_splits(root, own_files, are_images=format_name == "images")
    if not found and not options.format and format_name != "images":
        found = _splits_in_several_formats(root, files, own_files)
    if not found or (format_name == "npy" and _are_fields(path, own_files)):
        notes += splits.check_undivided(path, root, own_files, options.split, key)
        return path, files, None

    split = splits.choose_split(found, options.split, path, key, notes)
    places = found.places[split]
    if len(places) == 1 and "=" in places[0].name:  # From above, split=train would be read as a column.
        path = root / places[0]
    return path, found.files[split], split


def _are_fields(folder: Path, files: list[Path]) -> bool:
    """Tells fields such as train_mask.npy beside features.npy from splits such as x_train.npy."""
    if any(file.parent != folder for file in files) or all(parse_name(file.name).splits for file in files):
        return False
    if folder / "x.npy" in files:
        return True
    import numpy as np

    try:
        shapes = [np.load(file, mmap_mode="r").shape for file in files if not file.stem.endswith(".values")]
    except (ValueError, EOFError):
        return True  # The reader explains what is wrong with the file.
    return len({shape[:1] for shape in shapes}) == 1


def _splits_in_several_formats(root: Path, files: list[Path], own_files: list[Path]) -> splits.Splits | None:
    """Finds splits such as train.parquet beside test.csv. `own_files` are those of the commonest format."""
    names = {name for file in own_files for name in file.relative_to(root).parts}
    if not any(parse_name(name).splits for name in names):
        return None
    formats = [each for name, each in FORMATS.items() if name != "images"]
    data_files = [file for file in files if any(each.matches(file) for each in formats)]
    return splits.find_splits(root, data_files, are_images=False)


def check_path(path: Path, key: str) -> None:
    """Raises a `UsageError` unless `path` exists, or is a glob that matches something."""
    if expand_glob(path.absolute()):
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
        if value is not None and option not in ("format", "split", *taken):
            repair = f"The options for this format are {listing(taken)}." if taken else "Remove it."
            option_key = f"{key}.{option}".lstrip(".")
            raise UsageError(f"this option doesn't apply to {label}. {repair}", option_key)
