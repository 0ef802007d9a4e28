"""What the training loop sees of a run, and the kind of run that has no folder."""

from abc import ABC, abstractmethod
from pathlib import Path

from onward.checkpoint.checkpointer import Checkpoint, Checkpointer
from onward.checkpoint.progress import Progress
from onward.logs.jsonl import Row
from onward.logs.logger import Logger, MemoryLogger
from onward.runs.record import Record, RunState


class Run(ABC):
    """A record, a logger and a checkpointer, wherever they keep things.

    The loop calls `resume`, `start`, `save` any number of times, `stop` and `close`, in that order. In a
    group, every process makes the same calls.

    Attributes:
        name: The folder as the user named it, or None.
        path: Where callbacks may write their own files, or None.
        config: Its settings as text.
        revision: How many changes of its settings the run has accepted.
    """

    name: str | None = None
    path: Path | None = None
    config = ""
    revision = 0

    def __init__(self, record: Record, checkpointer: Checkpointer) -> None:
        self.record = record
        self.checkpointer = checkpointer
        self.logger = Logger()

    @abstractmethod
    def resume(self, current: Checkpoint) -> Checkpoint | None:
        """The checkpoint to go on from, or None for a new run. `current` is what the trainer holds now."""

    @abstractmethod
    def start(self, progress: Progress) -> None:
        """Makes the run what it was when `progress` was saved, and opens its logger."""

    @abstractmethod
    def save(self, checkpoint: Checkpoint) -> None:
        """Starts to save a checkpoint, unless this very moment is saved already."""

    @abstractmethod
    def stop(self, state: RunState, reason: str | None, step: int, alone: bool = False) -> None:
        """Records how this start has ended. With `alone`, it doesn't wait for the rest of a group."""

    @abstractmethod
    def wait_for_mirror(self, hurry: bool) -> bool:
        """Waits a moment for the last upload. Returns True once there is no more to wait for."""

    @abstractmethod
    def check_mirror(self) -> None:
        """Raises a `CheckpointError` if the last upload didn't succeed."""

    @abstractmethod
    def history(self) -> list[Row]:
        """One row for each step at which anything was logged, from the start of the run."""

    @abstractmethod
    def how_to_go_on(self) -> str:
        """What to tell a user whose run was interrupted."""

    @abstractmethod
    def close(self) -> None:
        """Releases whatever the run holds."""


class MemoryRun(Run):
    """A run without a folder. A trainer keeps one, so that a `fit` which was cut short can go on."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        super().__init__(Record(), checkpointer)
        self._rows: list[Row] = []
        self._unfinished: Progress | None = None

    def resume(self, current: Checkpoint) -> Checkpoint | None:
        progress = self._unfinished
        self._unfinished = None
        if progress is None or progress.step != current.state.step:
            self._rows = []
            return None
        self._rows = [row for row in self._rows if row["step"] < progress.first_step_to_log]
        return current._replace(progress=progress)

    def start(self, progress: Progress) -> None:
        self.logger = MemoryLogger(self._rows)

    def save(self, checkpoint: Checkpoint) -> None:
        self._unfinished = checkpoint.progress  # The trainer itself holds the rest.

    def stop(self, state: RunState, reason: str | None, step: int, alone: bool = False) -> None:
        if state == "finished":
            self._unfinished = None

    def wait_for_mirror(self, hurry: bool) -> bool:
        return True

    def check_mirror(self) -> None:
        pass

    def history(self) -> list[Row]:
        return self.logger.history()

    def how_to_go_on(self) -> str:
        return (
            "Nothing was saved, because fit was called without `out`. To continue, call fit on the same "
            "trainer."
        )

    def close(self) -> None:
        self.logger.close()
