"""One writer per run folder. The kernel holds the lock, so it ends when its owner does."""

import contextlib
import fcntl
import os
import socket
import time
import warnings
from pathlib import Path

from onward.errors import UsageError
from onward.utils.files import NO_LOCKS

LOCK_NAME = ".lock"
_ATTEMPTS = 10  # `is_locked` holds the lock for an instant, and must not turn a trainer away.
_SECONDS_BETWEEN_ATTEMPTS = 0.02
_SIGNATURE_LENGTH = 300  # A signature is padded, so that it covers an earlier and longer one.

_held: set["Lock"] = set()


class Lock:
    """The right to write to a run's folder. Making one takes the lock.

    On a file system that has no locks, it warns and goes on.

    Raises:
        UsageError: Another run holds the lock.
    """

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
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                warnings.warn(f"{folder} can't be locked. Start only one run in it at a time.", stacklevel=1)
                return
        raise in_use(folder)

    def sign(self) -> None:
        """Notes who holds the lock, for the message that a second process gets."""
        signature = f"process {os.getpid()} on {socket.gethostname()}"
        os.pwrite(self._descriptor, signature.ljust(_SIGNATURE_LENGTH).encode(), 0)

    def release(self) -> None:
        """Gives the lock up. A second call does nothing."""
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def is_locked(folder: Path) -> bool:
    """Tells whether a run is training in `folder` now."""
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def in_use(folder: Path) -> UsageError:
    """Makes the error for a locked folder, which names the process that holds it."""
    owner = ""
    with contextlib.suppress(OSError):
        owner = (folder / LOCK_NAME).read_text(errors="replace").strip()
    repair = "Wait for that run to finish, stop it, or choose another folder."
    return UsageError(f"{folder} is in use: another run is training there ({owner or 'starting'}). {repair}")


def _release_in_child() -> None:
    # A forked worker shares the lock, and would keep the folder locked if it outlived a killed run.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
