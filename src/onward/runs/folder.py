"""The layout of a run folder, and what can be read from it without taking its lock."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from onward.checkpoint import frozen
from onward.checkpoint.manifest import Manifest
from onward.errors import CheckpointError, UsageError, listing
from onward.runs.lock import LOCK_NAME, in_use, is_locked
from onward.runs.record import Record
from onward.utils.files import check_storable, is_scratch

IGNORABLE = {LOCK_NAME, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class RunFolder:
    """The paths in a run's folder, and questions about the run. The folder need not exist."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.texts = self.path / "texts.jsonl"
        self.examples = self.path / "examples"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.frozen = self.path / frozen.FOLDER_NAME
        self.damaged = self.path / "damaged"
        self.source = self.path / "source"
        self.earlier = self.path / "earlier"

    def record(self) -> Record:
        """Reads the run's `run.json`, or raises a `UsageError` that lists any runs nearby."""
        record = Record.read(self.path)
        if record:
            return record
        problem = "isn't an Onward run: it has no run.json that Onward wrote"
        if not self.path.exists():
            problem = "doesn't exist"
        home = self.path if self.path.is_dir() else self.path.parent
        runs = sorted(file.parent for file in [*home.glob("*/run.json"), *home.glob("runs/*/run.json")])
        repair = (
            f"Runs found nearby: {listing(runs)}." if runs else "Give the folder that the run was written to."
        )
        raise UsageError(f"{self.path} {problem}. {repair}")

    def is_vacant(self) -> bool:
        """Tells whether a new run could start here without mixing with anyone's files."""
        if not self.path.is_dir():
            return not self.path.exists()
        return all(entry.name in IGNORABLE or is_scratch(entry) for entry in self.path.iterdir())

    def check_available(self) -> None:
        """Refuses a folder that is in use, or that is neither a run nor vacant."""
        check_storable(self.path)
        if is_locked(self.path):
            raise in_use(self.path)
        if re.match(r"[a-z][a-z0-9]+:/", str(self.path)) or (self.path / "mirror.json").is_file():
            repair = "Train in a local folder, and set checkpoint.mirror to this location."
            shown = str(self.path).replace(":/", "://", 1)  # Path has merged a URL's two slashes.
            raise UsageError(f"{shown} is a URL or a mirror, so it can't be used as a run folder. {repair}")
        if Record.read(self.path) is None and not self.is_vacant():
            problem = f"{self.path} isn't an Onward run, and isn't an empty folder."
            raise UsageError(f"{problem} Onward won't write to it or delete it. Choose another folder.")

    def steps(self) -> list[int]:
        """Lists the steps that have a checkpoint, whole or not, oldest first."""
        return sorted(int(path.name) for path in self.checkpoints.glob("[0-9]*") if path.name.isdecimal())

    def kept_steps(self) -> list[int]:
        """Like `steps`, with those whose checkpoints were left in the run's mirror."""
        return sorted({*self.steps(), *self.record().in_mirror})

    def lost_step(self) -> int | None:
        """Returns the step of the latest save, if its checkpoint has vanished."""
        latest = self.record().latest_checkpoint
        is_lost = latest is not None and latest > max(self.steps(), default=-1)
        return latest if is_lost else None

    def checkpoint(self, step: int) -> Path:
        """Returns where the checkpoint of `step` is, or would be."""
        return self.checkpoints / str(step)

    def find(self, which: str | int) -> Path:
        """Returns the place of the checkpoint that `latest`, `best` or a step names.

        It may have been left in the run's mirror. `locate.find_checkpoint` downloads it then.

        Raises:
            UsageError: The run has no such checkpoint.
            CheckpointError: The latest one is asked for, and has vanished.
        """
        steps = self.kept_steps()
        step = choose_step(self.path, which, steps, lambda: self.status()["best"])
        lost = self.lost_step() if str(which).lower() == "latest" else None
        if lost is not None:
            repair = f"Restore it from a copy, or choose one of these steps: {listing(steps, 20)}."
            raise CheckpointError(f"The latest checkpoint, {self.checkpoint(lost)}, is missing. {repair}")
        return self.checkpoint(step)

    def stores_of(self, steps: Iterable[int]) -> set[Path]:
        """Returns the frozen stores that the checkpoints of these steps need."""
        names = {frozen.store_name(self.checkpoint(step)) for step in steps}
        return {self.frozen / name for name in names if name}

    def unused_stores(self) -> set[Path]:
        """Returns the frozen stores that no checkpoint needs."""
        stores = set(filter(frozen.is_store, self.frozen.glob("*")))
        return stores - self.stores_of(self.steps()) if stores else set()

    def manifests(self) -> dict[int, Manifest]:
        """Returns, by step, the manifest of each checkpoint whose own files are there in their sizes."""
        manifests = {}
        for step in self.steps():
            with contextlib.suppress(CheckpointError):
                manifests[step] = Manifest.read(self.checkpoint(step))
        return manifests

    def status(self) -> dict[str, Any]:
        """Returns the run's state, progress and checkpoints, as `onward status --json` prints them."""
        locked = is_locked(self.path)  # Ask before reading the record, or a run that ends now looks killed.
        record = self.record()
        steps = self.steps()
        manifests = self.manifests()
        stores = {manifest.frozen for manifest in manifests.values() if manifest.frozen}
        broken = {name for name in stores if frozen.damage_to(self.frozen / name, contents=False)}
        manifests = {step: manifest for step, manifest in manifests.items() if manifest.frozen not in broken}
        # One that no longer exists has just been retired by a running trainer.
        damaged = [step for step in steps if step not in manifests and self.checkpoint(step).exists()]
        lost = self.lost_step()
        if lost is not None:
            damaged.append(lost)
        in_mirror = [step for step in record.in_mirror if step not in steps]
        intact = sorted([*manifests, *in_mirror])
        latest = manifests[max(manifests)] if manifests else None
        step = latest.step if latest else 0
        progress = latest.progress if latest and latest.progress else {}
        best = progress.get("best") or {}
        killed = record.state == "running" and not locked and not is_locked(self.path)
        return {
            "state": "interrupted" if killed else record.state,
            "reason": "killed" if killed else record.reason,
            "step": step,
            "total_steps": record.total_steps,
            "epoch": step / record.steps_per_epoch,
            "checkpoints": intact,
            "damaged": damaged,
            "best": best["step"] if best.get("step") in intact else None,
            "best_metric": best.get("metric"),
            "best_value": best.get("value"),
            "fingerprint": latest.fingerprint if latest else None,
            "metrics": progress.get("latest", {}),
            "starts": len(record.starts),
            "id": record.id,
            "in_mirror": in_mirror,
        }


def choose_step(run: object, which: str | int, steps: list[int], best: Callable[[], int | None]) -> int:
    """Returns the step that `which` names, or raises a `UsageError` if there is none.

    Args:
        run: How messages refer to the run.
        which: `latest`, `best` or a step.
        steps: The steps that have a checkpoint, oldest first.
        best: Returns the best step, if any. It is called only when needed, since it may read every manifest.
    """
    if not steps:
        raise UsageError(f"{run} has no checkpoint yet. Train it until it has saved one.")
    name = str(which).lower()
    if name == "latest":
        return steps[-1]
    if name == "best":
        step = best()
        if step is None:
            repair = "Train with checkpoint.best set to a metric, or use latest."
            raise UsageError(f"{run} has no intact best checkpoint. {repair}")
        return step
    if not name.isdecimal() or int(name) not in steps:
        choices = f"Choose latest, best, or one of these steps: {listing(steps, 20)}."
        raise UsageError(f"{run} has no checkpoint {which!r}. {choices}")
    return int(name)


def is_checkpoint(path: Path) -> bool:
    """Tells whether a folder was written as a checkpoint. It may since have been damaged."""
    return any(path.glob("arrays-[ab]"))
