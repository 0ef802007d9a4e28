"""One writer per run folder. The kernel holds the lock, so it ends when its owner does."""

import contextlib
import errno
import fcntl
import os
import socket
import time
import warnings
from pathlib import Path

from onward.errors import UsageError

LOCK_NAME = ".lock"
_ATTEMPTS = 10  # `is_locked` holds the lock for an instant, and must not turn a trainer away.

_held: set["Lock"] = set()


class Lock:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            self._acquire(folder)
        except BaseException:
            self.release()
            raise

    def _acquire(self, folder: Path) -> None:
        for _ in range(_ATTEMPTS):
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.02)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
                warnings.warn(f"{folder} can't be locked. Start only one run in it at a time.", stacklevel=1)
                return
        raise in_use(folder)

    def sign(self) -> None:
        """Notes who holds the lock, for the message that a second process gets."""
        os.pwrite(self._descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(300).encode(), 0)

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def in_use(folder: Path) -> UsageError:
    owner = ""
    with contextlib.suppress(OSError):
        owner = (folder / LOCK_NAME).read_text(errors="replace").strip()
    repair = "Wait for it, stop it, or choose another folder."
    return UsageError(f"{folder} is in use: another run is training there ({owner or 'starting'}). {repair}")


def _release_in_child() -> None:
    # A forked worker shares the lock, and would keep the folder locked if it outlived a killed run.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
