"""File operations that a kill or a power cut can't leave half done."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from onward.errors import CheckpointError, OnwardError, UsageError

DISK_REPAIR = "Free some disk space, fix the permissions, or choose another folder."
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # So says a file system that has none.


def check_storable(path: Path) -> None:
    """Raises a `UsageError` if checkpoints can't be kept under `path`.

    Orbax reads a backslash as a slash, and would put half of a checkpoint in another folder.
    """
    if "\\" in str(path.absolute()):
        raise UsageError(
            f"{path.absolute()} contains a backslash, and checkpoints can't be saved under such a path. "
            "Separate folders with /, or rename the folder that has the backslash."
        )


def scratch_path(path: Path) -> Path:
    """Returns where `path` stays while it is being made or deleted. Whatever is left there can go."""
    return path.with_name(f".{path.name}.partial")


def is_scratch(path: Path) -> bool:
    """Whether `path` is one that `scratch_path` returns."""
    return path.name.startswith(".") and path.name.endswith(".partial")


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's own cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # Some mounts can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Waits until `folder` and everything in it is on the disk."""
    for path in [*folder.rglob("*"), folder]:
        sync(path)


@contextlib.contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yields a place to make a file or folder, which becomes `path` in one step, or not at all."""
    scratch = scratch_path(path)
    discard(scratch)
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
        sync(path.parent)
    except BaseException:
        with contextlib.suppress(OSError):
            discard(scratch)
        raise


@contextlib.contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Waits until no other process is in a block with the same lock file, where the file system has locks."""
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
        yield


@contextlib.contextmanager
def writing(out: Path) -> Iterator[None]:
    """Makes the parent of a file that the user asked for, and turns an `OSError` into a `UsageError`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Could not write {out}: {error.strerror}. Choose another location.") from None


@contextlib.contextmanager
def reporting_disk_errors(folder: Path, kind: type[OnwardError] = CheckpointError) -> Iterator[None]:
    """Turns an `OSError` in a run's own folder into an error that says what to do."""
    try:
        yield
    except OSError as error:
        where = Path(error.filename) if isinstance(error.filename, str) else folder
        raise kind(f"Could not write to {where}: {error.strerror or error}. {DISK_REPAIR}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that a reader finds either its old content or all of the new."""
    with appearing(path) as scratch:
        scratch.write_bytes(content)


def remove_atomically(path: Path) -> None:
    """Deletes a file or folder. It renames first, so that nobody finds half of it under its real name."""
    scratch = scratch_path(path)
    discard(scratch)
    path.rename(scratch)
    try:
        sync(path.parent)
    finally:
        discard(scratch)


def discard(path: Path) -> None:
    """Deletes a file, link or folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Returns the folder of Onward's caches, which may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onward")


class Decoded(NamedTuple):
    """A file's text, with Unix line ends. `is_guess` tells that it was taken to be Windows-1252."""

    text: str
    is_guess: bool


def decode(content: bytes, shown: str, repair: str, encoding: str | None = None, key: str = "") -> Decoded:
    """Reads bytes in the given encoding, or else as Unicode or Windows-1252.

    Args:
        content: The bytes.
        shown: The file's name in the error message.
        repair: The advice that ends the error message.
        encoding: The name of a Python codec.
        key: The argument or config key that the error is blamed on.

    Raises:
        UsageError: The bytes are not valid in that encoding.
    """
    if encoding:
        try:
            return Decoded(_tidy_text(content.decode(encoding)), is_guess=False)
        except UnicodeError as error:
            raise UsageError(f"{shown} isn't {encoding} text: {error}. {repair}", key) from None
    # JSON and YAML share a rule for which form of Unicode a file can be, with or without a byte-order mark.
    candidates = [json.detect_encoding(content).removesuffix("-sig"), "cp1252"]
    # With no chunk to score, the first valid candidate wins. The scores are meant for prose: in a table of
    # prices, they prefer Windows-1252 to valid UTF-8.
    match = charset_normalizer.from_bytes(content, steps=1, chunk_size=0, cp_isolation=candidates).best()
    if match is None:
        raise UsageError(f"{shown} is in neither a Unicode encoding nor Windows-1252. {repair}", key)
    return Decoded(_tidy_text(str(match)), is_guess=match.encoding == "cp1252")


def _tidy_text(text: str) -> str:
    if "\r" in text:  # Looking for one character is much quicker than for two.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.removeprefix("\ufeff")
