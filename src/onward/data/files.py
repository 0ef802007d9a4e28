"""Data sets in NumPy's file formats."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from onward.data.sources import ArraySource, Source
from onward.errors import UsageError, suggest


def read_file(path: Path, key: str) -> Source:
    """An `.npz` gives a field for each array. An `.npy` is memory-mapped, as the field `x`."""
    check_file(path, key)
    try:
        with path.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                return ArraySource({"x": np.load(path, mmap_mode="r")}, key, path.name)
            with zipfile.ZipFile(file) as archive:
                members = [entry for entry in archive.infolist() if _is_array(entry)]
                fields = {
                    entry.filename[:-4]: np.lib.format.read_array(archive.open(entry)) for entry in members
                }
    except UsageError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            problem = "holds pickled Python objects, which could run code when read. Save numbers or text"
            raise UsageError(f"{path} {problem} instead: np.savez(path, x=np.stack(rows)).", key) from None
        raise UsageError(f"{path} can't be read: {error}. Write it again with np.savez.", key) from None
    source = ArraySource(fields, key, path.name)
    # The archive's own checksums, which don't depend on when or how tightly it was packed.
    checksums = sorted((entry.filename, entry.CRC) for entry in members)
    source.checksum = f"{zlib.crc32(repr(checksums).encode()):08x}"
    return source


def check_file(path: Path, key: str) -> None:
    if not path.exists():
        neighbours = [other.name for other in path.parent.glob("*.np[yz]")]
        repair = suggest(path.name, neighbours) if neighbours else "Correct the path."
        override = f" To use another file, add {key}=FILE to the command." if key and not neighbours else ""
        removal = f" To leave it out, add {key}=null." if override and key.startswith("data.eval.") else ""
        raise UsageError(f"{path} doesn't exist. {repair}{override}{removal}", key)
    if path.suffix.lower() not in (".npz", ".npy"):
        repair = "Convert it, or read it in a function of your own: {use: data.py:load}."
        raise UsageError(f"{path} is neither an .npz nor an .npy file. {repair}", key)


def _is_array(entry: zipfile.ZipInfo) -> bool:
    return entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/")
