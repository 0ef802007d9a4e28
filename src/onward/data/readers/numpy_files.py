"""NumPy's formats. A ragged field `x` is two arrays: `x.values`, end to end, and `x.lengths`."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.fields import Ragged
from onward.data.outputs import write_outputs
from onward.data.sources import ArraySource, Source, is_text
from onward.errors import UsageError
from onward.utils.files import appearing

_VALUES, _LENGTHS = ".values", ".lengths"


def save_data(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Writes an `.npz` without pickle. A field is an array, or a list of rows whose lengths may differ."""
    if Path(path).suffix.lower() != ".npz" or not isinstance(fields, Mapping):
        raise UsageError("Write it like onward.save_data('train.npz', {'x': rows, 'y': labels}).")
    source, arrays = ArraySource(fields, "fields", "the data"), dict[str, np.ndarray]()
    for name, rows in source.whole().items():
        if isinstance(rows, Ragged):
            arrays |= {name + _VALUES: rows.values, name + _LENGTHS: rows.lengths}
        else:
            arrays[name] = rows
    for name, array in arrays.items():
        if array.dtype.hasobject:
            arrays[name] = array.astype(str) if is_text(array) else np.array(array.tolist())
        if arrays[name].dtype.hasobject:
            raise source.error(f"has Python objects in its field {name!r}. Convert them to numbers or text.")
    with appearing(Path(path).expanduser().absolute()) as scratch, scratch.open("wb") as file:
        write_outputs(file, ".npz", arrays)


def read_file(path: Path, key: str) -> Source:
    """An `.npz` gives a field for each array. An `.npy` is memory-mapped, as the field `x`."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            return _mapped({"x": path}, path, key)
        with _explained(path, key, lambda: zipfile.ZipFile(file)) as archive:
            members = [entry for entry in archive.infolist() if _is_array(entry)]
            fields = {
                entry.filename[:-4]: _explained(path, key, np.lib.format.read_array, archive.open(entry))
                for entry in members
            }
    source = ArraySource(_joined(fields, path, key), key, path.name)
    # The archive's own checksums, which don't depend on when or how tightly it was packed.
    checksums = sorted((entry.filename, entry.CRC) for entry in members)
    source.checksum = f"{zlib.crc32(repr(checksums).encode()):08x}"
    return source


def read_folder(path: Path, key: str) -> Source:
    """Each `.npy` is a field, and is memory-mapped."""
    files = [file for file in sorted(path.iterdir()) if file.suffix.lower() == ".npy" and file.name[0] != "."]
    stems = [re.sub(r"\d+", "", file.stem) for file in files]
    if not files or max(map(stems.count, stems)) > 8 or (len(files) > 1 and set(stems) == {""}):
        problem = f"{path} must hold one .npy for each field, such as x.npy and y.npy."
        raise UsageError(f"{problem} For a file per example or per shard, write {{use: data.py:load}}.", key)
    return _mapped({file.stem: file for file in files}, path, key)


def _mapped(files: Mapping[str, Path], path: Path, key: str) -> Source:
    arrays = {
        name: _explained(file, key, np.lib.format.open_memmap, file, "r") for name, file in files.items()
    }
    source = ArraySource(_joined(arrays, path, key), key, path.name)
    source.checksum = source.sample_checksum()
    return source


def _explained(path: Path, key: str, read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            loaded = f"np.load({path.name!r}, allow_pickle=True)"
            fields = loaded if path.suffix.lower() == ".npz" else f"{{'x': {loaded}}}"
            problem = (
                "holds pickled Python objects, which could run code when read. If you trust it, convert it:"
            )
            raise UsageError(f"{path} {problem} onward.save_data('new.npz', {fields})", key) from None
        raise UsageError(f"{path} can't be read: {error}. Write it again with np.savez.", key) from None


def _joined(arrays: dict[str, Any], path: Path, key: str) -> dict[str, Any]:
    for name in [name.removesuffix(_VALUES) for name in arrays if name.endswith(_VALUES)]:
        if name + _LENGTHS in arrays:
            values, lengths = arrays.pop(name + _VALUES), arrays.pop(name + _LENGTHS)
            is_counts = lengths.ndim == 1 and lengths.dtype.kind in "iu" and (lengths >= 0).all()
            if not is_counts or values.shape[:1] != (lengths.sum(),):
                problem = f"{name + _LENGTHS} must be counts that add up to the length of {name + _VALUES}."
                raise UsageError(f"In {path}, {problem} Write it again with onward.save_data.", key)
            arrays[name] = Ragged(values, lengths)
    return arrays


def _is_array(entry: zipfile.ZipInfo) -> bool:
    return entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/")
