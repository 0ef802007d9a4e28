"""Where a run's metrics go: nowhere, into memory, or into its folder and on to the trackers."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from onward.logs.backends.relay import Relay
from onward.logs.backends.tracker import TrackedRun
from onward.logs.details import Detail, Details
from onward.logs.display import Display
from onward.logs.jsonl import MetricsFile, Row, merge_by_step, read_rows
from onward.logs.settings import LogSettings
from onward.utils.files import reporting_disk_errors, sync


class Logger:
    """The interface of all loggers. This one keeps nothing, which suits every process but the leader."""

    def log(self, row: Row) -> None:
        """Takes one task's metrics, with their `step` and `epoch`."""

    def end_step(self, step: int, details: Details) -> None:
        """Takes the step's images, histograms and texts. The step has no more rows."""

    def log_examples(self, name: str, step: int, columns: Mapping[str, np.ndarray]) -> None:
        """Takes each example's own values, from training or from the evaluation set `name`."""

    def annotate(self, step: int, texts: Mapping[str, str]) -> None:
        """Takes texts about the run, such as its config. They are no part of its log."""

    def history(self) -> list[Row]:
        """One row for each step at which anything was logged."""
        return []

    def sync(self) -> None:
        """Waits until everything logged is on the disk."""

    def stop(self, state: str) -> None:
        """Tells the trackers how the run has ended, and waits while they catch up."""

    def close(self) -> None:
        """Releases its files and threads."""


class MemoryLogger(Logger):
    """Keeps the rows of a run that has no folder."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def log(self, row: Row) -> None:
        self.rows.append(row)

    def history(self) -> list[Row]:
        return merge_by_step(self.rows)


class LogFolder(Protocol):
    path: Path
    metrics: Path
    texts: Path
    examples: Path
    tensorboard: Path


class Backend(Protocol):
    """TensorBoard, or the `Relay` of a tracker."""

    def write(self, row: Row) -> None: ...

    def end_step(self, step: int, details: Details) -> None: ...

    def close(self) -> None: ...


class FolderLogger(Logger):
    """Writes a run folder's logs, after cutting off what a resumed run is about to log again.

    Args:
        folder: Where the logs are.
        settings: Which backends to use.
        run: What the trackers are told about the run.
        display: Shows a tracker's failures.
        first_step: The first step whose tasks will run.
        first_update: The first step that will be trained. It is one later, if a step's tasks are repeated.
    """

    def __init__(
        self,
        folder: LogFolder,
        settings: LogSettings,
        run: TrackedRun,
        display: Display,
        first_step: int,
        first_update: int,
    ) -> None:
        self._folder = folder
        self._files: dict[Path, MetricsFile] = {}
        self._backends: list[Backend] = []
        self._relays: list[Relay] = []
        self._board = None
        try:
            self._files[folder.metrics] = MetricsFile(folder.metrics, first_step)
            if folder.texts.exists():
                self._files[folder.texts] = MetricsFile(folder.texts, first_step)
            for path in folder.examples.glob("*.jsonl"):
                self._files[path] = MetricsFile(path, first_update if path.stem == "train" else first_step)
            if settings.tensorboard:
                from onward.logs.backends.tensorboard import TensorBoardWriter

                self._board = TensorBoardWriter(folder.tensorboard, first_step)
                self._backends.append(self._board)
            self._relays = [Relay(each, run, folder.metrics, display) for each in settings.trackers]
            self._backends += self._relays
        except BaseException:
            self.close()
            raise

    def log(self, row: Row) -> None:
        with reporting_disk_errors(self._folder.path):
            self._files[self._folder.metrics].write(row)
            for backend in self._backends:
                backend.write(row)

    def end_step(self, step: int, details: Details) -> None:
        texts = {name: each.value for name, each in details.items() if each.kind == "text"}
        with reporting_disk_errors(self._folder.path):
            if texts:
                self._append(self._folder.texts, step, texts)
            for backend in self._backends:
                backend.end_step(step, details)

    def log_examples(self, name: str, step: int, columns: Mapping[str, np.ndarray]) -> None:
        with reporting_disk_errors(self._folder.path):
            self._append(self._folder.examples / f"{name}.jsonl", step, columns)

    def annotate(self, step: int, texts: Mapping[str, str]) -> None:
        if self._board:
            with reporting_disk_errors(self._folder.path):
                self._board.end_step(step, {name: Detail("text", text) for name, text in texts.items()})

    def history(self) -> list[Row]:
        return merge_by_step(read_rows(self._folder.metrics))

    def sync(self) -> None:
        paths = list(self._files)  # It is copied, since the training thread may open another file meanwhile.
        if self._board:
            paths.append(self._board.path)
        for path in filter(Path.exists, paths):
            sync(path)

    def stop(self, state: str) -> None:
        for relay in self._relays:
            relay.stop(state)

    def close(self) -> None:
        for close in [
            *(each.close for each in self._backends),
            *(file.close for file in self._files.values()),
        ]:
            with contextlib.suppress(OSError):  # Only what a failed write left behind can fail here.
                close()

    def _append(self, path: Path, step: int, values: Mapping[str, object]) -> None:
        if path not in self._files:
            path.parent.mkdir(exist_ok=True)
            self._files[path] = MetricsFile(path, step)
            sync(path.parent)
        self._files[path].write({"step": step, **values})
