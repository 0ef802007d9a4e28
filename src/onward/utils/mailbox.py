"""Messages between the background threads of a group's processes, as files on their shared disk.

Only a process's main thread may use the `ProcessGroup`, whose calls must come in one order everywhere.
"""

import json
import os
import threading
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError
from onward.utils.distributed import ProcessGroup
from onward.utils.files import discard, reporting_disk_errors, scratch_path, write_atomically

# While a message is awaited, the pause between two looks doubles.
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25


class Mailbox:
    """A folder of JSON messages. It has a scratch name, so one that a kill leaves behind is cleared away."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def open(cls, parent: Path, group: ProcessGroup) -> "Mailbox | None":
        """Makes a mailbox in the leader's `parent`, if that is the same folder in every process.

        Every process calls it. The result is None if there is only one, or if they share no disk.
        """
        if group.size == 1:
            return None

        def create() -> str:
            folder = scratch_path(parent / f"mail-{uuid.uuid4().hex}")
            with reporting_disk_errors(parent):
                folder.mkdir()
            return folder.name

        mailbox = cls(parent / group.from_leader(create))
        if all(group.gather(mailbox._folder.is_dir())):
            return mailbox
        if group.is_leader:
            mailbox.close()
        return None

    def post(self, name: str, message: object) -> None:
        write_atomically(self._folder / name, json.dumps(message).encode())

    def collect(self, names: Collection[str], given_up: threading.Event) -> list[Any]:
        """Waits until all these messages are there, and returns them.

        Raises:
            CheckpointError: `given_up` was set while one was still missing.
        """
        pause = _FIRST_PAUSE
        # A network disk remembers for a while that a name was missing, but lists a folder anew.
        while not set(names) <= set(os.listdir(self._folder)):
            if given_up.wait(pause):
                raise CheckpointError("Another process of the run didn't finish its part.")
            pause = min(2 * pause, _LONGEST_PAUSE)
        return [json.loads((self._folder / name).read_bytes()) for name in names]

    def delete(self, names: Collection[str]) -> None:
        for name in names:
            discard(self._folder / name)

    def close(self) -> None:
        """Deletes the mailbox. Only the leader calls it."""
        discard(self._folder)
