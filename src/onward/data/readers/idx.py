"""The IDX format of MNIST and its kin."""

import math
from pathlib import Path

import numpy as np

from onward.data.readers.compression import is_gzipped, read_whole
from onward.data.sources import ArraySource, Source
from onward.errors import UsageError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(path: Path, labels: Path | None, key: str) -> Source:
    """The labels default to the file beside it that is named as MNIST's are."""
    sibling = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    labels = labels or (sibling if sibling != path and sibling.exists() else None)
    fields = {"x": _array(path, key)}
    if labels:
        given = _array(labels, key)
        fields["y"] = given.astype(np.int32) if given.ndim == 1 and given.dtype.kind in "iu" else given
    source = ArraySource(fields, key, path.name)
    source.checksum = source.sample_checksum()
    return source


def _array(path: Path, key: str) -> np.ndarray:
    is_mappable = path.stat().st_size and not is_gzipped(path)
    content = (
        np.memmap(path, np.uint8, "r") if is_mappable else np.frombuffer(read_whole(path, key), np.uint8)
    )
    if (
        len(content) < 8
        or content[:2].any()
        or content[2] not in _TYPES
        or len(content) < 4 + 4 * int(content[3])
    ):
        raise UsageError(
            f"{path} doesn't begin like an IDX file. Check its `format`, or download it again.", key
        )
    start, dtype = 4 + 4 * int(content[3]), np.dtype(_TYPES[int(content[2])])
    shape = content[4:start].view(">u4").tolist()
    if (expected := start + math.prod(shape) * dtype.itemsize) != len(content):
        problem = f"has {len(content):,} bytes, but its shape of {shape} takes {expected:,}."
        raise UsageError(f"{path} {problem} Copy or download it again.", key)
    return content[start:].view(dtype).reshape(shape)
