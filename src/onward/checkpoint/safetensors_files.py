"""Arrays by name in the safetensors format, which other libraries read too."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".
import numpy as np
import safetensors.numpy

from onward.errors import UsageError, listing
from onward.utils.files import write_atomically

_OTHER_FORMATS = {
    b"PK\x03\x04": "It is a zip archive, as PyTorch and NumPy write. Convert it to safetensors.",
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the real file with `git lfs pull`.",
}


def read_safetensors(path: Path, key: str) -> dict[str, np.ndarray]:
    """Returns a file's arrays by name, or raises a `UsageError` that is blamed on `key`."""
    try:
        with path.open("rb") as file:
            start = file.read(max(map(len, _OTHER_FORMATS)))
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}. Check its permissions.", key) from None
    try:
        return safetensors.numpy.load_file(path)
    # An unknown dtype raises one of the last two.
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        repairs = (repair for mark, repair in _OTHER_FORMATS.items() if start.startswith(mark))
        repair = next(repairs, "If the file is truncated, copy or download it again.")
        raise UsageError(f"{path} can't be read as safetensors ({error}). {repair}", key) from None


def read_index(index: Path, key: str) -> dict[str, str]:
    """Returns the shard of each array that a file such as `model.safetensors.index.json` lists.

    Raises:
        UsageError: The file isn't such an index, or names a shard outside its own folder.
    """
    try:
        shards = json.loads(index.read_bytes())["weight_map"]
    except OSError as error:
        raise UsageError(f"{index} can't be read: {error.strerror}. Check its permissions.", key) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        shards = None
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise UsageError(
            f"{index} isn't an index of safetensors shards: it needs a `weight_map` from each array's name "
            "to its file. If the file is truncated, copy or download it again.",
            key,
        )
    for shard in shards.values():
        # Links are followed, since every file in the Hub's cache is one.
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts:
            problem = f"{index} names the shard {shard!r}, which is outside its folder."
            raise UsageError(f"{problem} Put the shards beside the index, and list them by name.", key)
    return shards


def read_shards(index: Path, key: str) -> dict[str, np.ndarray]:
    """Returns the arrays of all the shards that an index lists, or raises a `UsageError`."""
    shards = read_index(index, key)
    files = sorted(set(shards.values()))
    missing = [file for file in files if not os.path.isfile(index.parent / file)]
    if missing:
        problem = f"{index} lists shards that aren't in its folder: {listing(missing, 3)}."
        raise UsageError(f"{problem} Copy or download all of the model's files.", key)
    arrays = {}
    for file in files:
        for name, array in read_safetensors(index.parent / file, key).items():
            if shards.get(name, file) == file:  # If two shards have an array, the index decides.
                arrays[name] = array
    absent = [f"{name} from {file}" for name, file in shards.items() if name not in arrays]
    if absent:
        problem = f"arrays that {index} lists are missing from their shards: {listing(absent, 3)}."
        raise UsageError(f"{problem} Use an index and shards that were saved together.", key)
    return arrays


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays by name to a file, which appears whole or not at all."""
    # The library writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(contiguous))
