"""NumPy's formats. A ragged field `x` is two arrays: `x.values`, end to end, and `x.lengths`."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.fields import Ragged
from onward.data.outputs import write_outputs
from onward.data.readers import FileOptions
from onward.data.readers.files import common_folder, only_file
from onward.data.readers.split_names import without_split
from onward.data.readers.splits import ALL
from onward.data.sources import ArraySource, FileArrays, Source, is_text
from onward.errors import UsageError, listing
from onward.utils.files import appearing

_VALUES = ".values"
_LENGTHS = ".lengths"
_MOST_NUMBERED_FIELDS = 8  # More files whose names differ only in a number are examples or shards.


def save_data(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Saves a dataset as an `.npz` file that `load_data` and `fit` can read.

    Unlike `np.savez`, this function stores variable-length rows without pickle, so reading the file can't run
    code. The file is written atomically: an interrupted call never leaves a partial file at `path`.

    Args:
        path: The file to write. It must end in `.npz`, and its folder must exist.
        fields: A dict of the dataset's fields, each with one row per example. A field is an array, or a list
            of rows that may differ in length. A variable-length field `x` is stored as the two arrays
            `x.values` and `x.lengths`.

    Raises:
        UsageError: If the path doesn't end in `.npz`, the fields have different numbers of rows, or a field
            holds Python objects other than numbers and text.

    Examples:
        >>> import onward, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     onward.save_data(f"{folder}/tokens.npz", {"x": [[5, 3, 8], [2]], "y": [0, 1]})
        ...     onward.load_data(f"{folder}/tokens.npz")[0]["x"]
        array([5, 3, 8])
    """
    if Path(path).suffix.lower() != ".npz" or not isinstance(fields, Mapping):
        raise UsageError(
            "onward.save_data needs a path that ends in .npz and a dict of fields, for example "
            "onward.save_data('train.npz', {'x': rows, 'y': labels})."
        )
    source = ArraySource(fields, "fields", "the data")
    arrays = {}
    for name, rows in source.whole().items():
        if isinstance(rows, Ragged):
            arrays[name + _VALUES] = rows.values
            arrays[name + _LENGTHS] = rows.lengths
        else:
            arrays[name] = rows
    for name, array in arrays.items():
        if array.dtype.hasobject:
            arrays[name] = array.astype(str) if is_text(array) else np.array(array.tolist())
        if arrays[name].dtype.hasobject:
            raise source.error(f"has Python objects in its field {name!r}. Convert them to numbers or text.")
    with appearing(Path(path).expanduser().absolute()) as scratch, scratch.open("wb") as file:
        write_outputs(file, ".npz", arrays)


def read_file(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads one file. An `.npz` gives a field for each array. An `.npy` is memory-mapped as the field `x`."""
    path = only_file(path, files, key)
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            return _memory_map({"x": path}, path, key)
        with _explaining_errors(path, key), zipfile.ZipFile(file) as archive:
            members = [entry for entry in archive.infolist() if _is_array(entry.filename)]
            arrays = {}
            for entry in members:
                arrays[entry.filename.removesuffix(".npy")] = np.lib.format.read_array(archive.open(entry))
    checksums = sorted((entry.filename, entry.CRC) for entry in members)
    return FileArrays(_join_ragged(arrays, path, key), key, path.name, recorded=checksums)


def read_npy(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Memory-maps one `.npy` as `x`, or each `.npy` that is directly in a folder as a field."""
    is_split = options.split not in (None, ALL)
    if not path.is_dir() and not is_split:
        return read_file(path, files, options, key)
    files = [file for file in files if file.suffix.lower() == ".npy"]
    folder = common_folder(files) if files else path
    files = sorted(file for file in files if file.parent == folder)
    fields = [file.stem for file in files]
    if is_split:
        fields = [without_split(field) or "x" for field in fields]
    stems = [re.sub(r"\d+", "", field) for field in fields]
    are_only_numbered = len(files) > 1 and not any(stems)
    if not files or are_only_numbered or max(map(stems.count, stems)) > _MOST_NUMBERED_FIELDS:
        raise UsageError(
            f"{path} must hold one .npy file for each field, such as x.npy and y.npy. If you have one file "
            "per example or per shard, load them with your own function: {use: data.py:load}.",
            key,
        )
    by_field = dict(zip(fields, files, strict=True))
    if len(by_field) < len(files):
        names = listing(file.name for file in files)
        raise UsageError(f"{path} has several files for one field: {names}. Remove or rename one.", key)
    return _memory_map(by_field, path, key)


def _memory_map(files: Mapping[str, Path], path: Path, key: str) -> Source:
    arrays = {}
    for name, file in files.items():
        with _explaining_errors(file, key):
            arrays[name] = np.lib.format.open_memmap(file, "r")
    return FileArrays(_join_ragged(arrays, path, key), key, path.name, mapped=files)


@contextlib.contextmanager
def _explaining_errors(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            loaded = f"np.load({path.name!r}, allow_pickle=True)"
            fields = loaded if path.suffix.lower() == ".npz" else f"{{'x': {loaded}}}"
            problem = f"{path} holds pickled Python objects, which could run code when read."
            repair = f"If you trust it, convert it: onward.save_data('new.npz', {fields})"
            raise UsageError(f"{problem} {repair}", key) from None
        raise UsageError(f"{path} can't be read: {error}. Write it again with np.savez.", key) from None


def _join_ragged(arrays: dict[str, Any], path: Path, key: str) -> dict[str, Any]:
    """Replaces each pair of `x.values` and `x.lengths` by a ragged `x`."""
    names = [name.removesuffix(_VALUES) for name in arrays if name.endswith(_VALUES)]
    for name in names:
        if name + _LENGTHS in arrays:
            values = arrays.pop(name + _VALUES)
            lengths = arrays.pop(name + _LENGTHS)
            are_counts = lengths.ndim == 1 and lengths.dtype.kind in "iu" and (lengths >= 0).all()
            if not are_counts or values.shape[:1] != (lengths.sum(),):
                problem = f"{name + _LENGTHS} must be counts that add up to the length of {name + _VALUES}."
                raise UsageError(f"In {path}, {problem} Write it again with onward.save_data.", key)
            arrays[name] = Ragged(values, lengths)
    return arrays


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")
