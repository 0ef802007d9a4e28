"""Arrays by name in the safetensors format, which other libraries read too."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy names such as "bfloat16".
import numpy as np
import safetensors.numpy

from onward.errors import UsageError
from onward.utils.files import appearing

_OTHER_FORMATS = {
    b"PK\x03\x04": "It is a zip archive, as PyTorch and NumPy write. Convert it to safetensors.",
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the real file with `git lfs pull`.",
}


def read_safetensors(path: Path, key: str) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}. Mend its permissions.", key) from None
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:  # The last two: unknown types.
        repairs = (repair for mark, repair in _OTHER_FORMATS.items() if start.startswith(mark))
        repair = next(repairs, "If it was cut short, copy or download it again.")
        raise UsageError(f"{path} can't be read as safetensors ({error}). {repair}", key) from None


def write_safetensors(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with appearing(path) as scratch:
        # The library writes an array's memory as it lies, whatever its strides.
        scratch.write_bytes(safetensors.numpy.save({n: np.asarray(a, order="C") for n, a in arrays.items()}))
