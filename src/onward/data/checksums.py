"""Checksums of a dataset's content, by which a resumed run notices that its data was edited.

Whatever takes a second or two is read in full. Of anything larger, a sample is read that is spread evenly
over it. Fixed limits decide which, and never the clock, so the same content always has the same checksum.
"""

import contextlib
import dataclasses
import hashlib
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.fields import tensor_to_numpy
from onward.utils.files import cache_folder, write_atomically

_MOST_BYTES = 512 * 2**20  # Of one array, or of one set of files.
_MOST_ITEMS = 20_000  # Files or rows, each of which takes some time however small it is.
_MOST_OBJECTS = 2_000_000  # Python objects in one array, such as strings.
_PIECE_COST = 1000  # Looking at one field of one example takes as long as hashing this many bytes.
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


def checksum_dataset(dataset: Any) -> str | None:
    """Returns a checksum of an indexed dataset, or None if reading it would run the user's code.

    Such code may be slow, or augment at random.
    """
    library = type(dataset).__module__.partition(".")[0]
    if type(dataset) is list:
        return _checksum_examples(dataset)
    if library == "torch" and hasattr(dataset, "tensors"):
        return combine(checksum_array(tensor_to_numpy(tensor)) for tensor in dataset.tensors)
    if library == "datasets" and hasattr(dataset, "__getitems__") and len(dataset) > 0:
        return _checksum_hugging_face(dataset)
    return None


def _checksum_examples(examples: Sequence[object]) -> str:
    """Returns a checksum of a list of examples, each an array or a pytree of them."""
    first = list(_pieces_of(examples[0]))
    cost = sum(_PIECE_COST + len(piece) for piece in first)
    hasher = hashlib.sha256()
    for index in spread(len(examples), max(2, _MOST_BYTES // max(1, cost))).tolist():
        for piece in _pieces_of(examples[index]):
            hasher.update(piece)
    return combine([hasher.hexdigest()])


def _pieces_of(value: Any) -> Iterator[bytes]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _pieces_of(value[name])
    elif isinstance(value, list | tuple) and set(map(type, value)) <= {bool, int, float, str}:
        yield repr(value).encode(errors="replace")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces_of(item)
    elif hasattr(value, "__array__"):
        is_tensor = hasattr(value, "requires_grad")
        array = tensor_to_numpy(value) if is_tensor else np.asarray(value)
        yield checksum_array(array).encode() if array.dtype.kind in "OT" else array.tobytes()
    else:
        yield repr(_plain_value(value)).encode(errors="replace")


def _checksum_hugging_face(dataset: Any) -> str:
    """Only its columns of numbers count. Its other columns may hold paths, which differ between machines."""
    import pyarrow as pa

    def holds_numbers(kind: Any) -> bool:
        return holds_numbers(kind.value_type) if hasattr(kind, "value_type") else pa.types.is_primitive(kind)

    names = [field.name for field in dataset.data.schema if holds_numbers(field.type)]
    if not names:
        return combine([])
    stored = dataset.with_format("arrow", columns=names)  # This leaves out any transform.
    row_bytes = max(1, stored[:1].nbytes)
    table = stored[spread(len(dataset), min(_MOST_ITEMS, max(2, _SAMPLED_BYTES // row_bytes))).tolist()]
    parts = []
    for column in table.columns:
        values = column.combine_chunks()
        while hasattr(values.type, "value_type") and hasattr(values, "flatten"):
            values = values.flatten()
        parts.append(checksum_array(values.to_numpy(zero_copy_only=False)))
    return combine(parts)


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
