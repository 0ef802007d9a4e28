"""Reads the text of a table's file, within limits that keep a small gzipped file from filling the memory."""

import gzip
import zlib
from pathlib import Path

from onward.data.readers.files import is_gzipped, read_whole
from onward.errors import UsageError
from onward.utils.files import Decoded, decode

MAX_BYTES = 2**31
MAX_LINES = 100_000_000
MAX_LINE_BYTES = 2**24
MAX_COLUMNS = 100_000
MAX_CELLS = 500_000_000

GUESS_NOTE = (
    "the file isn't in a Unicode encoding, so it is read as Windows-1252. If that is wrong, set `encoding`, "
    "for example to cp1251 or shift_jis"
)

_BLOCK_BYTES = 2**20
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Provisional:
    """A source whose file may have to be read again, with the options of the training data."""

    def confirm(self) -> None:
        """Reports what is doubtful about this reading at once, because the user is about to look at it."""
        raise NotImplementedError


def _check_limits(path: Path, key: str) -> None:
    """Raises a `UsageError` if a file, or one of its lines, is too long. It holds one block at a time."""
    too_large = f"{path} has over {MAX_BYTES // 2**30} GiB of text, or over {MAX_LINES:,} lines."
    too_large += " Save the table as Parquet, or as NumPy files."
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(too_large, key)
    size = 0
    lines = 0
    line_bytes = 0
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
            for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
                size += len(block)
                lines += block.count(b"\n") or block.count(b"\r")
                if size > MAX_BYTES or lines > MAX_LINES:
                    raise UsageError(too_large, key)
                last_break = max(block.rfind(b"\n"), block.rfind(b"\r"))
                if last_break >= 0:
                    line_bytes = 0
                line_bytes += len(block) - last_break - 1
                if line_bytes > MAX_LINE_BYTES:
                    problem = f"{path}, line {lines + 1}, is over {MAX_LINE_BYTES // 2**20} MiB long."
                    raise UsageError(f"{problem} Check that the file has one row on each line.", key)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged: {error}. Copy or download it again.", key) from None


def read_checked(path: Path, key: str) -> bytes:
    """Returns the unpacked content of a file, or raises a `UsageError` if it is past a limit."""
    _check_limits(path, key)
    return read_whole(path, key)


def decode_text(content: bytes, path: Path, encoding: str | None, key: str) -> Decoded:
    """Returns the text of the file that has this content."""
    if content.startswith(_SPREADSHEET_STARTS):
        raise UsageError(f"{path} is a spreadsheet or an archive, not a text file. Save it as CSV.", key)
    repair = "Set `encoding` to the file's own, such as cp1251 or shift_jis, or save the file as UTF-8."
    text, is_guess = decode(content, str(path), repair, encoding, key)
    return Decoded(text.rstrip("\x1a\0"), is_guess)
