"""Stands in for a `Session` when a run has no folder."""

from collections.abc import Callable, Mapping

import numpy as np

from onward.runs.logs import Row, merge_by_step
from onward.runs.progress import Progress
from onward.runs.record import RunState


class MemorySession:
    path = None

    def __init__(self) -> None:
        self._rows: list[Row] = []

    def begin(self, progress: Progress, tensorboard: bool) -> None:
        pass

    def log(self, row: Row) -> None:
        self._rows.append(row)

    def save(self, snapshot: Callable[[], Mapping[str, np.ndarray]], progress: Progress) -> None:
        pass

    def history(self) -> list[Row]:
        return merge_by_step(self._rows)

    def stop(self, state: RunState, reason: str | None, step: int) -> None:
        pass

    def close(self) -> None:
        pass
