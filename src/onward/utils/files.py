"""File operations that a kill or a power cut can't leave half done."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from onward.errors import CheckpointError, OnwardError, UsageError

DISK_REPAIR = "Free some disk space, fix the permissions, or choose another folder."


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
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts can't sync a folder.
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


def decode(content: bytes, shown: str) -> str:
    """Returns a file's text with Unix line ends, or raises a `UsageError` that calls the file `shown`."""
    # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a mark. YAML has the same rule.
    for encoding in (json.detect_encoding(content), "cp1252"):
        try:
            return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise UsageError(f"{shown} isn't text in a known encoding. Save it as UTF-8.")
