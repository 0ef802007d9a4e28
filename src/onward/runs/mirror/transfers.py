"""Moves files to a mirror side by side, and tells a slow link from a dead one."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from onward.errors import OnwardError
from onward.runs.mirror.store import Store

T = TypeVar("T")

# A storage client reports a piece of a file only once all of it has gone. Until then, the piece counts as
# moving for as long as it would take on the slowest link that anyone would use.
_LARGEST_PIECE = 100 * 2**20
_SLOWEST_BYTES_PER_SECOND = 250_000
_HOPEFUL_ATTEMPTS = 3  # After so many failures of one file, its bytes no longer count as progress.


class Closed(OnwardError):
    """The uploads were called off. Only an error can break off a transfer that is under way."""


def in_parallel(work: Callable[[T], None], items: Iterable[T], count: int) -> None:
    """Calls `work` on each item, on `count` threads. After a failure, it starts no more and raises that.

    A `ThreadPoolExecutor` would keep the process alive for as long as a request hangs.
    """
    waiting: queue.SimpleQueue[T] = queue.SimpleQueue()
    for item in items:
        waiting.put(item)
    failures: list[Exception] = []

    def serve() -> None:
        while not failures:
            try:
                item = waiting.get_nowait()
            except queue.Empty:
                return
            try:
                work(item)
            except Exception as error:
                failures.append(error)

    needed = min(count, waiting.qsize())
    threads = [threading.Thread(target=serve, name="onward-mirror", daemon=True) for _ in range(needed)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


class Sender:
    """One process's uploads.

    Attributes:
        closed: Setting it breaks off the uploads.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_moved = time.monotonic()
        self._under_way: dict[str, int] = {}  # The size of each file that is being sent.
        self._failures: Counter[str] = Counter()
        self.closed = threading.Event()

    def send(self, files: Mapping[str, Path]) -> None:
        """Uploads each file under its name."""
        in_parallel(lambda name: self._send_one(files[name], name), files, self._store.streams)

    def send_from(self, folder: Path, names: Collection[str], remote: str) -> None:
        """Uploads files of a folder into the mirror's folder `remote`."""
        self.send({f"{remote}/{name}": folder / name for name in names})

    def seconds_stalled(self) -> float:
        """How long ago the uploads can last have made progress. It is negative while they still may."""
        unreported = sum(min(size, _LARGEST_PIECE) for size in self._under_way.copy().values())
        return time.monotonic() - self._last_moved - unreported / _SLOWEST_BYTES_PER_SECOND

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Closed

    def _send_one(self, file: Path, name: str) -> None:
        is_hopeful = self._failures[name] < _HOPEFUL_ATTEMPTS
        moved = self._moved if is_hopeful else self.check_open
        self._under_way[name] = file.stat().st_size if is_hopeful else 0
        try:
            moved()
            self._store.put(file, name, moved)
        except OnwardError:
            self._failures[name] += 1
            moved()  # The next attempt gets its own time.
            raise
        else:
            del self._failures[name]
            self._moved()
        finally:
            del self._under_way[name]

    def _moved(self) -> None:
        self.check_open()
        self._last_moved = time.monotonic()
