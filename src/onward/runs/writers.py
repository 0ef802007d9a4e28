"""Sends each row of metrics to every log of the run."""

import contextlib
from pathlib import Path
from typing import Protocol

from pydantic import Field

from onward.duration import Period
from onward.runs.files import sync
from onward.runs.folder import RunFolder
from onward.runs.logs import MetricsFile, Row
from onward.settings import Settings


class LogSettings(Settings):
    every: Period | None = Field(
        None,
        description="How often to log the training metrics' means. Defaults to the least of 50 steps, "
        "an epoch, and a tenth of the run.",
    )
    tensorboard: bool = Field(True, description="Whether to write TensorBoard events too.")


class Writer(Protocol):
    path: Path

    def write(self, row: Row) -> None: ...

    def close(self) -> None: ...


class Writers:
    def __init__(self) -> None:
        self._writers: list[Writer] = []

    def open(self, folder: RunFolder, tensorboard: bool, first_step: int) -> None:
        """Whatever the logs hold from `first_step` on is dropped."""
        self._writers.append(MetricsFile(folder.metrics, first_step))
        if tensorboard:
            from onward.runs.tensorboard import TensorBoardWriter

            self._writers.append(TensorBoardWriter(folder.tensorboard, first_step))

    def write(self, row: Row) -> None:
        for writer in self._writers:
            writer.write(row)

    def sync(self) -> None:
        for writer in self._writers:
            sync(writer.path)

    def close(self) -> None:
        for writer in self._writers:
            with contextlib.suppress(OSError):  # Only what a failed write left behind can fail here.
                writer.close()
