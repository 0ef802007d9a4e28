"""A run folder for a group of processes. The leader alone reads and writes it, and tells the others."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.progress import Progress
from onward.logs.details import Details
from onward.logs.jsonl import Row
from onward.logs.settings import LogSettings
from onward.runs.folder import RunFolder
from onward.runs.memory import MemorySession
from onward.runs.record import RunState
from onward.runs.resume import Resumption
from onward.runs.session import Session
from onward.utils.distributed import ProcessGroup


class SharedSession:
    """Every process has one, and makes the same calls. Only the leader's `Session` is ever opened."""

    def __init__(self, session: Session, group: ProcessGroup) -> None:
        self._session, self._group, self.record = session, group, session.record
        # Callbacks run in every process. What they write is kept once.
        self._scratch = None if group.is_leader else tempfile.TemporaryDirectory(prefix="onward-")
        self.path = Path(self._scratch.name) if self._scratch else session.path
        self.revision = 0
        self._saved: tuple[int, bool] | None = None

    def claim(self, fresh: bool, accept_changes: bool) -> Resumption | None:
        found: list[Resumption] = []

        def claim() -> dict[str, Any] | None:
            if (own := self._session.claim(fresh, accept_changes)) is None:
                return None
            found.append(own)
            told = {"run": str(own.run.path), "progress": own.progress.saved(), "data": own.data}
            return told | {"revision": self._session.revision}

        if (told := self._group.from_leader(claim)) is None:
            return None
        arrays = self._group.leaders_arrays(found[0].arrays if found else {})
        progress, self.revision = Progress.from_saved(told["progress"]), told["revision"]
        self._saved = (progress.step, progress.settled)
        return (
            found[0]
            if found
            else Resumption(RunFolder(told["run"]), self.record, progress, arrays, told["data"])
        )

    def begin(self, progress: Progress, log: LogSettings, data: dict[str, Any] | None) -> None:
        self._group.from_leader(lambda: self._session.begin(progress, log, data))

    def log(self, row: Row) -> None:
        if self._group.is_leader:
            self._session.log(row)

    def end_step(self, step: int, details: Details) -> None:
        if self._group.is_leader:
            self._session.end_step(step, details)

    def annotate(self, step: int, texts: Mapping[str, str]) -> None:
        if self._group.is_leader:
            self._session.annotate(step, texts)

    def log_examples(self, name: str, step: int, columns: Mapping[str, np.ndarray]) -> None:
        if self._group.is_leader:
            self._session.log_examples(name, step, columns)

    def save(self, snapshot: Callable[[], Mapping[str, np.ndarray]], progress: Progress) -> None:
        if self._saved != (progress.step, progress.settled):
            self._group.from_leader(self._session.wait_for_save)  # Or the leader would hold two snapshots.
            arrays, self._saved = snapshot(), (progress.step, progress.settled)
            if self._group.is_leader:
                self._session.save(lambda: arrays, progress)

    def history(self) -> list[Row]:
        return self._group.from_leader(self._session.history)  # type: ignore[no-any-return]

    def stop(self, state: RunState, reason: str | None, step: int) -> None:
        self._group.from_leader(lambda: self._session.stop(state, reason, step))

    def abandon(self, reason: str, step: int) -> None:
        """Records a failure without the other processes, which may be gone."""
        if self._group.is_leader:
            self._session.stop("failed", reason, step)

    def wait_for_mirror(self, hurry: bool) -> bool:
        return self._group.from_leader(lambda: self._session.wait_for_mirror(hurry))  # type: ignore[no-any-return]

    def close(self) -> None:
        self._session.close()
        if self._scratch:
            self._scratch.cleanup()


Keeper = Session | SharedSession | MemorySession  # Whatever keeps a run's logs and checkpoints.
