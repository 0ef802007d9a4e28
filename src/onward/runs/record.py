"""`run.json`: what a run is, and each time that it started and stopped."""

import dataclasses
import datetime
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onward.checkpoint.manifest import FORMAT, check_format
from onward.errors import CheckpointError
from onward.utils.files import write_atomically
from onward.version import __version__

RECORD_NAME = "run.json"

RunState = Literal["running", "finished", "interrupted", "failed"]


@dataclass
class Record:
    """The content of `run.json`."""

    format: int = FORMAT
    onward: str = __version__  # The version that wrote it last. The key also marks the folder as a run.
    id: str | None = None  # Tells a mirror of this run from that of another, or of one before --fresh.
    state: RunState = "running"
    reason: str | None = None
    seed: int = 0
    total_steps: int = 0
    steps_per_epoch: int = 1
    # Kept apart from the checkpoints, so that losing all of them is never taken for a new run.
    latest_checkpoint: int | None = None
    # A machine that takes a run over downloads one checkpoint, and leaves these others in that mirror.
    in_mirror: list[int] = field(default_factory=list)
    fetched_from: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, float] | None = None  # The learning rate at some steps, where it is a function.
    format_2_bases: dict[str, str] = field(default_factory=dict)  # For checkpoints that have no `bases`.
    changes: list[dict[str, Any]] = field(default_factory=list)
    starts: list[dict[str, Any]] = field(default_factory=list)
    forked_from: dict[str, Any] | None = None
    project: dict[str, Any] | None = None  # None for a run begun from Python.

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        """The folder's record, or None if it isn't an Onward run."""
        path = folder / RECORD_NAME
        if not path.is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            if not (folder / "checkpoints").is_dir():
                return None
            repair = "Restore it from a copy. Trainer.restore can still load the folders in checkpoints/."
            raise CheckpointError(f"{path} is damaged: {error}. {repair}") from None
        if not isinstance(values, dict) or not {"format", "onward"} <= values.keys():
            return None
        check_format(values, path)
        known = {each.name for each in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in values.items() if name in known})

    def write(self, folder: Path) -> None:
        self.onward = __version__
        write_atomically(folder / RECORD_NAME, json.dumps(vars(self), indent=2).encode() + b"\n")


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
