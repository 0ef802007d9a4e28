"""Files that may be gzipped, whatever they are named."""

import gzip
import zlib
from pathlib import Path

from onward.errors import UsageError


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def read_whole(path: Path, key: str) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if is_gzipped(path) else path.read_bytes()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged: {error}. Copy or download it again.", key) from None
