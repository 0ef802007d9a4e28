"""The layout of a run folder, and what can be read from it without taking its lock."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.checkpoint.manifest import Manifest
from onward.errors import CheckpointError, UsageError, listing
from onward.runs.lock import LOCK_NAME, in_use, is_locked
from onward.runs.record import Record
from onward.utils.files import check_storable, is_scratch

IGNORABLE = {LOCK_NAME, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.texts = self.path / "texts.jsonl"
        self.examples = self.path / "examples"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.damaged = self.path / "damaged"
        self.source = self.path / "source"

    def record(self) -> Record:
        if record := Record.read(self.path):
            return record
        problem = (
            "isn't an Onward run: it has no run.json of Onward's" if self.path.exists() else "doesn't exist"
        )
        home = self.path if self.path.is_dir() else self.path.parent
        runs = sorted(
            found.parent for pattern in ("*/run.json", "runs/*/run.json") for found in home.glob(pattern)
        )
        repair = f"Runs near it: {listing(runs)}." if runs else "Give the folder that the run was written to."
        raise UsageError(f"{self.path} {problem}. {repair}")

    def is_vacant(self) -> bool:
        """Whether a new run could start here without mixing with anyone's files."""
        if not self.path.is_dir():
            return not self.path.exists()
        return all(entry.name in IGNORABLE or is_scratch(entry) for entry in self.path.iterdir())

    def check_available(self) -> None:
        """Refuses a folder that is in use, or that is neither a run nor vacant."""
        check_storable(self.path)
        if is_locked(self.path):
            raise in_use(self.path)
        if re.match(r"[a-z][a-z0-9]+:/", str(self.path)) or (self.path / "mirror.json").is_file():
            repair = "Train in a local folder, with checkpoint.mirror set to that place."
            raise UsageError(
                f"{str(self.path).replace(':/', '://', 1)} isn't a folder that a run can train in. {repair}"
            )
        if Record.read(self.path) is None and not self.is_vacant():
            problem = f"{self.path} isn't an Onward run, and isn't an empty folder."
            raise UsageError(f"{problem} Onward won't write to it or delete it. Choose another folder.")

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, whole or not, oldest first."""
        return sorted(int(path.name) for path in self.checkpoints.glob("[0-9]*") if path.name.isdecimal())

    def lost_step(self) -> int | None:
        """The step of the latest save, if its checkpoint has vanished."""
        latest = self.record().latest_checkpoint
        return latest if latest is not None and latest > max(self.steps(), default=-1) else None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def find(self, which: str | int) -> Path:
        """The checkpoint that `latest`, `best` or a step names."""
        step = choose_step(self.path, which, steps := self.steps(), lambda: self.status()["best"])
        if str(which).lower() == "latest" and (lost := self.lost_step()) is not None:
            repair = f"Restore it from a copy, or choose one of these steps: {listing(steps, 20)}."
            raise CheckpointError(f"The latest checkpoint, {self.checkpoint(lost)}, is missing. {repair}")
        return self.checkpoint(step)

    def status(self) -> dict[str, Any]:
        locked = is_locked(self.path)  # Before the record, or a run that ends in between looks killed.
        record = self.record()
        manifests, damaged = {}, []
        for step in self.steps():
            try:
                manifests[step] = Manifest.read(self.checkpoint(step))
            except CheckpointError:
                if self.checkpoint(step).exists():  # Otherwise a running trainer has just retired it.
                    damaged.append(step)
        if (lost := self.lost_step()) is not None:
            damaged.append(lost)
        latest = manifests[max(manifests)] if manifests else None
        progress = (latest and latest.progress) or {}
        best = progress.get("best") or {}
        killed = record.state == "running" and not locked and not is_locked(self.path)
        return {
            "state": "interrupted" if killed else record.state,
            "reason": "killed" if killed else record.reason,
            "step": latest.step if latest else 0,
            "total_steps": record.total_steps,
            "epoch": (latest.step if latest else 0) / record.steps_per_epoch,
            "checkpoints": list(manifests),
            "damaged": damaged,
            "best": best["step"] if best.get("step") in manifests else None,
            "best_metric": best.get("metric"),
            "best_value": best.get("value"),
            "fingerprint": latest.fingerprint if latest else None,
            "metrics": progress.get("latest", {}),
            "starts": len(record.starts),
            "id": record.id,
        }


def choose_step(run: object, which: str | int, steps: list[int], best: Callable[[], int | None]) -> int:
    if not steps:
        raise UsageError(f"{run} has no checkpoint. Train it until its first save.")
    if (name := str(which).lower()) == "latest":
        return steps[-1]
    if name == "best":
        if (step := best()) is None:
            repair = "Train with checkpoint.best set to a metric, or use latest."
            raise UsageError(f"{run} has no best checkpoint that is whole. {repair}")
        return step
    if not name.isdecimal() or int(name) not in steps:
        choices = f"Choose latest, best, or one of these steps: {listing(steps, 20)}."
        raise UsageError(f"{run} has no checkpoint {which!r}. {choices}")
    return int(name)


def is_checkpoint(path: Path) -> bool:
    """Whether it was written as one. It may since have been damaged."""
    return any(path.glob("arrays-[ab]"))


def find_checkpoint(path: str | os.PathLike[str], which: str | int = "latest") -> Path:
    """`path` if it is a checkpoint itself, or else one of the run's at `path`."""
    run = RunFolder(path)
    if is_checkpoint(run.path):
        if which != "latest":
            raise UsageError(f"{run.path} is a single checkpoint, so {which!r} can't be chosen from it.")
        return run.path
    run.record()
    return run.find(which)
