"""Arrays by name in the safetensors format, which other libraries read too."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".
import numpy as np
import safetensors.numpy

from onward.errors import UsageError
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


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays by name to a file, which appears whole or not at all."""
    # The library writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(contiguous))
