"""Sends each step's metrics and details to every log of the run."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from onward.logs.backends.relay import Relay
from onward.logs.details import Detail, Details
from onward.logs.display import Display
from onward.logs.jsonl import MetricsFile, Row
from onward.logs.settings import LogSettings
from onward.runs.folder import RunFolder
from onward.runs.record import Record, RunState
from onward.utils.files import sync

if TYPE_CHECKING:
    from onward.logs.backends.tensorboard import TensorBoardWriter


class Writer(Protocol):
    def write(self, row: Row) -> None: ...

    def end_step(self, step: int, details: Details) -> None:
        """The step has no more rows."""

    def close(self) -> None: ...


class _Files:
    """`metrics.jsonl`, and `texts.jsonl` once there is a text."""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self._folder, self._metrics = folder, MetricsFile(folder.metrics, first_step)
        self._texts = MetricsFile(folder.texts, first_step) if folder.texts.exists() else None

    def write(self, row: Row) -> None:
        self._metrics.write(row)

    def end_step(self, step: int, details: Details) -> None:
        if texts := {name: each.value for name, each in details.items() if each.kind == "text"}:
            self._texts = self._texts or MetricsFile(self._folder.texts, step)
            self._texts.write({"step": step} | texts)

    def close(self) -> None:
        for file in filter(None, (self._metrics, self._texts)):
            file.close()


class Writers:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: list[Writer] = []
        self._relays: list[Relay] = []
        self._board: TensorBoardWriter | None = None
        self._paths: list[Path] = [folder.metrics, folder.texts]
        self._examples: dict[str, MetricsFile] = {}

    def open(self, settings: LogSettings, first_step: int, record: Record, display: Display) -> None:
        """Whatever the logs hold from `first_step` on is dropped."""
        self._writers.append(_Files(self._folder, first_step))
        if settings.tensorboard:
            from onward.logs.backends.tensorboard import TensorBoardWriter

            self._board = TensorBoardWriter(self._folder.tensorboard, first_step)
            self._writers.append(self._board)
            self._paths.append(self._board.path)
        self._relays = [Relay(each, self._folder, record, display) for each in settings.trackers]
        self._writers += self._relays

    def write(self, row: Row) -> None:
        for writer in self._writers:
            writer.write(row)

    def end_step(self, step: int, details: Details) -> None:
        for writer in self._writers:
            writer.end_step(step, details)

    def annotate(self, step: int, texts: Mapping[str, str]) -> None:
        """Texts about the run, which are no part of its log."""
        if self._board:
            self._board.end_step(step, {name: Detail("text", text) for name, text in texts.items()})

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

    def sync(self) -> None:
        for path in filter(
            Path.exists, [*self._paths, *(file.path for file in list(self._examples.values()))]
        ):
            sync(path)

    def stop(self, state: RunState) -> None:
        for relay in self._relays:
            relay.stop(state)

    def close(self) -> None:
        for close in [each.close for each in self._writers] + [
            file.close for file in self._examples.values()
        ]:
            with contextlib.suppress(OSError):  # Only what a failed write left behind can fail here.
                close()
