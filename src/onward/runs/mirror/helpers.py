"""Lets each process of a group upload the shards that it wrote, at the leader's request.

A helper reports nothing but that it has finished. The leader then sends whatever the mirror still lacks.
"""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from onward.checkpoint.manifest import writer_of
from onward.errors import OnwardError
from onward.runs.mirror.transfers import Sender
from onward.utils.distributed import ProcessGroup
from onward.utils.mailbox import Mailbox

_SECONDS_AFTER_A_FAILURE = 1.0


class Helpers:
    """The uploads that the processes of a group share. Each process has one of these.

    Args:
        run: The run folder, by this process's own path.
        mailbox: A mailbox in that folder.
        group: The processes.
        sender: This process's uploads.
    """

    def __init__(self, run: Path, mailbox: Mailbox, group: ProcessGroup, sender: Sender) -> None:
        self._run = run
        self._mailbox = mailbox
        self._group = group
        self._sender = sender
        self._number = 0  # That of the next request.

    def own_share(self, names: Collection[str]) -> list[str]:
        """Returns those of a checkpoint's files that this process is to upload."""
        return [name for name in names if writer_of(name) % self._group.size == self._group.index]

    @contextlib.contextmanager
    def sending(self, folder: Path, names: Collection[str], remote: str) -> Iterator[None]:
        """In the leader: has the others upload their shares of these files, and waits for them at the end."""
        if len(self.own_share(names)) == len(names):
            yield
            return
        number = self._number
        request = f"request-{number}"
        replies = [f"reply-{number}-{process}" for process in range(1, self._group.size)]
        message = {"folder": os.path.relpath(folder, self._run), "names": list(names), "remote": remote}
        self._mailbox.post(request, message)
        self._number += 1
        try:
            yield
        finally:
            self._mailbox.collect(replies, self._sender.closed)
            self._mailbox.delete([request, *replies])

    def start_helping(self) -> None:
        """In any other process: serves the leader's requests in the background, until it is closed."""
        threading.Thread(target=self._serve, name="onward-mirror", daemon=True).start()

    def close(self) -> None:
        """In the leader: deletes the mailbox."""
        with contextlib.suppress(OSError):  # A helper may be writing to it. The next start clears it away.
            self._mailbox.close()

    def _serve(self) -> None:
        closed = self._sender.closed
        while not closed.is_set():
            try:
                self._serve_next()
            except (OnwardError, OSError):  # The leader is waiting, so the disk gets another chance.
                closed.wait(_SECONDS_AFTER_A_FAILURE)

    def _serve_next(self) -> None:
        [request] = self._mailbox.collect([f"request-{self._number}"], self._sender.closed)
        own = self.own_share(request["names"])
        with contextlib.suppress(OnwardError, OSError):
            self._sender.send_from(self._run / request["folder"], own, request["remote"])
        self._mailbox.post(f"reply-{self._number}-{self._group.index}", None)
        self._number += 1
