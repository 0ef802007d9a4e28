"""Sends each row of metrics to every log of the run."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

from pydantic import Field

from onward.duration import Period
from onward.files import sync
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
    examples: bool = Field(False, description="Whether to write each example's own loss and metrics too.")


class Writer(Protocol):
    path: Path

    def write(self, row: Row) -> None: ...

    def close(self) -> None: ...


class Writers:
    def __init__(self) -> None:
        self._writers: list[Writer] = []
        self._examples: dict[str, MetricsFile] = {}

    def open(self, folder: RunFolder, tensorboard: bool, first_step: int) -> None:
        """Whatever the logs hold from `first_step` on is dropped."""
        self._folder = folder
        self._writers.append(MetricsFile(folder.metrics, first_step))
        if tensorboard:
            from onward.runs.tensorboard import TensorBoardWriter

            self._writers.append(TensorBoardWriter(folder.tensorboard, first_step))

    def write(self, row: Row) -> None:
        for writer in self._writers:
            writer.write(row)

    def open_examples(self, first_step: int, first_update: int) -> None:
        """Training's rows come with its updates, which aren't repeated even where a step is settled again."""
        for path in self._folder.examples.glob("*.jsonl"):
            self._examples[path.stem] = MetricsFile(
                path, first_update if path.stem == "train" else first_step
            )

    def write_examples(self, name: str, row: dict[str, Any]) -> None:
        if name not in self._examples:
            self._folder.examples.mkdir(exist_ok=True)
            self._examples[name] = MetricsFile(self._folder.examples / f"{name}.jsonl", row["step"])
            sync(self._folder.examples)
        self._examples[name].write(row)

    def _all(self) -> list[Writer]:
        return [*self._writers, *self._examples.values()]

    def sync(self) -> None:
        for writer in self._all():
            sync(writer.path)

    def close(self) -> None:
        for writer in self._all():
            with contextlib.suppress(OSError):  # Only what a failed write left behind can fail here.
                writer.close()
