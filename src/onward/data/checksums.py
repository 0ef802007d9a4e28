"""Checksums of a dataset's content, by which a resumed run notices that its data was edited.

Whatever takes a second or two is read in full. Of anything larger, a sample is read that is spread evenly
over it. Fixed limits decide which, and never the clock, so the same content always has the same checksum.
"""

import contextlib
import hashlib
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onward.utils.files import cache_folder, write_atomically

_MOST_BYTES = 512 * 2**20  # Of one array, or of one set of files.
_MOST_ITEMS = 20_000  # Files or examples, each of which takes some time however small it is.
_MOST_OBJECTS = 2_000_000  # Python objects in one array, such as strings.
_BLOCK_BYTES = 2**16
_SAMPLED_BYTES = 64 * 2**20
_LENGTH = 16

# Reading less than this is as quick as looking it up.
_BYTES_WORTH_REMEMBERING = 16 * 2**20
_FILES_WORTH_REMEMBERING = 1000

# A file system may give two writes the same time of change, if they are closer together than this.
_CLOCK_TICK_SECONDS = 2


def combine(parts: Iterable[object]) -> str:
    """Returns one checksum of other checksums, or of any values that `repr` spells out in full."""
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:_LENGTH]


def format_2_checksum_of(content: bytes) -> str:
    """Returns a checksum in the form that runs of format 2 recorded."""
    return f"{zlib.crc32(content):08x}"


def spread(count: int, most: int = _MOST_ITEMS) -> np.ndarray:
    """Returns at most `most` evenly spaced indices below `count`, including the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def checksum_array(array: np.ndarray) -> str:
    """Returns a checksum of an array's shape, dtype and values, however they are laid out in memory."""
    if array.dtype.kind in "OT":  # Their bytes are addresses.
        values = array.reshape(-1)[spread(array.size, _MOST_OBJECTS)]
        return combine([array.shape, *map(_plain_value, values.tolist())])
    hasher = hashlib.sha256()
    if array.nbytes <= _MOST_BYTES:
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:
        values_in_block = max(1, _BLOCK_BYTES // array.itemsize)
        for start in _block_starts(array.size, values_in_block, _SAMPLED_BYTES // _BLOCK_BYTES):
            hasher.update(array.flat[start : start + values_in_block].tobytes())
    return combine([array.shape, array.dtype.str, hasher.hexdigest()])


def checksum_examples(examples: Sequence[object]) -> str:
    """Returns a checksum of a list of examples, each an array or a pytree of them."""
    first_bytes = sum(array.nbytes for array in _arrays_in(examples[0]))
    most = min(_MOST_ITEMS, max(2, _MOST_BYTES // max(1, first_bytes)))
    parts: list[str] = []
    for index in spread(len(examples), most).tolist():
        parts += map(checksum_array, _arrays_in(examples[index]))
    return combine(parts)


def _arrays_in(value: object) -> Iterator[np.ndarray]:
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _arrays_in(value[name])
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for item in value:
            yield from _arrays_in(item)
    elif isinstance(value, list | tuple) or hasattr(value, "__array__"):
        yield np.asarray(value)
    else:
        yield np.asarray(_plain_value(value))


def _plain_value(value: object) -> object:
    """Another object's `repr` may hold its address, so only its type counts."""
    return value if isinstance(value, str | bytes | int | float) else type(value).__name__


def checksum_files(files: Mapping[str, Path]) -> str:
    """Returns a checksum of the files' names, sizes and content.

    If they take a while to read, the checksum is kept in the cache folder until a file's size or time of
    change differs.

    Args:
        files: The files, by names that stay the same when the dataset is moved.
    """
    stats = [path.stat() for path in files.values()]
    sizes = [stat.st_size for stat in stats]
    last_change = max((stat.st_ctime for stat in stats), default=0)
    is_large = sum(sizes) > _BYTES_WORTH_REMEMBERING or len(files) > _FILES_WORTH_REMEMBERING
    if not is_large or time.time() - last_change < _CLOCK_TICK_SECONDS:
        return _read_files(files, sizes)

    versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    memo = cache_folder() / "checksums" / combine([*files, *map(str, files.values()), *versions])
    with contextlib.suppress(OSError):
        return memo.read_text()
    checksum = _read_files(files, sizes)
    with contextlib.suppress(OSError):  # Training doesn't need a writable cache.
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, checksum.encode())
    return checksum


def _read_files(files: Mapping[str, Path], sizes: list[int]) -> str:
    paths = list(files.values())
    chosen = spread(len(paths)).tolist()
    fits = sum(sizes[index] for index in chosen) <= _MOST_BYTES
    # Each file gets an equal share, so that a small file of labels is read in full beside a huge one.
    share = _MOST_BYTES if fits else _MOST_BYTES // len(chosen)
    blocks = max(1, _SAMPLED_BYTES // _BLOCK_BYTES // max(1, len(chosen)))
    hasher = hashlib.sha256()
    for index in chosen:
        with paths[index].open("rb") as file:
            if sizes[index] <= share:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
                continue
            block_bytes = min(_BLOCK_BYTES, share)
            for start in _block_starts(sizes[index], block_bytes, blocks):
                file.seek(start)
                hasher.update(file.read(block_bytes))
    return combine([*files, *sizes, hasher.hexdigest()])


def _block_starts(length: int, block: int, count: int) -> list[int]:
    return [int(start) for start in spread(length - block + 1, count)]
