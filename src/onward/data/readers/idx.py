"""The IDX format of MNIST and its kin.

A file is two zero bytes, a byte for the type, a byte for the number of axes, four bytes for the length of
each axis, and then the values.
"""

import math
from pathlib import Path

import numpy as np

from onward.data.readers import FileOptions
from onward.data.readers.files import is_gzipped, only_file, read_whole
from onward.data.sources import FileArrays, Source
from onward.errors import UsageError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SHORTEST_HEADER = 8


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads one IDX file as `x`. `y` defaults to the file beside it that is named as MNIST's labels are."""
    label_files = {_labels_beside(file) for file in files if _labels_beside(file) != file}
    file = only_file(path, [file for file in files if file not in label_files], key)
    fields = {"x": _read_array(file, key)}
    sibling = _labels_beside(file)
    if options.labels or (sibling != file and sibling.exists()):
        labels = _read_array(options.labels or sibling, key)
        are_classes = labels.ndim == 1 and labels.dtype.kind in "iu"
        fields["y"] = labels.astype(np.int32) if are_classes else labels
    return FileArrays(fields, key, file.name)


def _labels_beside(file: Path) -> Path:
    return file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1"))


def _read_array(path: Path, key: str) -> np.ndarray:
    if path.stat().st_size == 0 or is_gzipped(path):
        content = np.frombuffer(read_whole(path, key), np.uint8)
    else:
        content = np.memmap(path, np.uint8, "r")
    not_idx = f"{path} doesn't begin like an IDX file. Check its `format`, or download it again."
    if len(content) < _SHORTEST_HEADER or content[:2].any():
        raise UsageError(not_idx, key)
    type_code, axes = content[2:4].tolist()
    header_size = 4 + 4 * axes
    if type_code not in _TYPES or len(content) < header_size:
        raise UsageError(not_idx, key)
    dtype = np.dtype(_TYPES[type_code])
    shape = content[4:header_size].view(">u4").tolist()
    expected = header_size + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        problem = f"has {len(content):,} bytes, but an array of shape {shape} needs {expected:,}."
        raise UsageError(f"{path} {problem} Copy or download it again.", key)
    return content[header_size:].view(dtype).reshape(shape)
