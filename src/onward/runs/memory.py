"""Stands in for a `Session` when a run has no folder. A trainer keeps one for all such runs."""

from collections.abc import Callable, Mapping

import numpy as np

from onward.checkpoint.progress import Progress
from onward.logs.jsonl import Row, merge_by_step
from onward.runs.record import RunState


class MemorySession:
    path = None
    revision = 0

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._unfinished: Progress | None = None

    def claim(self, step: int) -> Progress | None:
        """The progress of a `fit` that was cut short, if the trainer is still where that left it."""
        progress, self._unfinished = self._unfinished, None
        if progress is None or progress.step != step:
            self._rows = []
            return None
        self._rows = [row for row in self._rows if row["step"] < step + progress.settled]
        return progress

    def begin(self, progress: Progress, log: object, data: object) -> None:
        pass

    def log(self, row: Row) -> None:
        self._rows.append(row)

    def end_step(self, step: int, details: object) -> None:
        pass

    def annotate(self, step: int, texts: object) -> None:
        pass

    def log_examples(self, name: str, step: int, columns: Mapping[str, np.ndarray]) -> None:
        pass  # `fit` refuses the setting without a folder.

    def save(self, snapshot: Callable[[], Mapping[str, np.ndarray]], progress: Progress) -> None:
        self._unfinished = progress

    def history(self) -> list[Row]:
        return merge_by_step(self._rows)

    def stop(self, state: RunState, reason: str | None, step: int) -> None:
        if state == "finished":
            self._unfinished = None

    def wait_for_mirror(self, hurry: bool) -> bool:
        return True

    def close(self) -> None:
        pass
