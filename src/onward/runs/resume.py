"""Decides how a run starts: anew, from its own checkpoint, or from another run's. Changes nothing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.format import read_checkpoint
from onward.checkpoint.manifest import Manifest
from onward.checkpoint.progress import Progress
from onward.errors import CheckpointError, UsageError
from onward.runs.changes import Change, compare
from onward.runs.destination import Destination, Fork
from onward.runs.environment import environment_notices
from onward.runs.folder import RunFolder
from onward.runs.record import Record


@dataclass
class Resumption:
    """A whole checkpoint to go on from, and what has changed since it was saved."""

    run: RunFolder  # Whose checkpoint it is: the parent's, for a fork that is yet to be made.
    record: Record
    progress: Progress
    arrays: dict[str, np.ndarray]
    data: dict[str, Any] | None
    damaged: list[int] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.progress.step)


def resume_own(run: RunFolder, old: Record, new: Record, accept_changes: bool) -> Resumption | None:
    """From the newest checkpoint that is whole. None if the run never got as far as saving one."""
    steps = run.steps()
    if not steps and old.latest_checkpoint is None:
        return None
    changes = compare(old, new)
    if not accept_changes:
        refuse_harmful(changes, str(run.path), ways_out(new, True, "checkpoint.mirror" in new.settings))
    problems, damaged = [], []
    if (lost := run.lost_step()) is not None:
        problems.append(f"The checkpoint {run.checkpoint(lost)} is missing.")
    for step in reversed(steps):
        try:
            resumption = _load(run, old, step, new, changes)
        except CheckpointError as error:
            problems.append(str(error))
            damaged.append(step)
            continue
        aside = f" What is damaged moves to {run.damaged}." if damaged else ""
        if problems:
            resumption.warnings.insert(0, f"{' '.join(problems)} Going on from step {step:,} instead.{aside}")
        resumption.damaged = damaged
        return resumption
    listed = "".join(f"\n  {problem}" for problem in problems)
    raise CheckpointError(
        f"{run.path} has no whole checkpoint to go on from:{listed}\n"
        f"Restore one from a copy. {ways_out(new, can_accept=False)}"
    )


def refuse_harmful(changes: list[Change], subject: str, repair: str) -> None:
    if listed := "".join(f"\n  {change}" for change in changes if not change.harmless):
        problem = f"{subject} was trained with other settings, and the change would affect its weights:"
        raise UsageError(f"{problem}{listed}\n{repair}")


def resume_fork(fork: Fork, new: Record) -> Resumption:
    """A fork is made to try something else, so it takes any change."""
    parent = RunFolder(fork.run)
    old = parent.record()
    step = int(parent.find(fork.checkpoint).name)
    if step > new.total_steps:
        raise UsageError(
            f"it is the run's total, so it must reach the fork's start at step {step}.", "duration"
        )
    return _load(parent, old, step, new, compare(old, new))


def describe_fork(fork: Fork) -> dict[str, str]:
    return {"run": str(fork.run.resolve()), "checkpoint": fork.checkpoint}


def is_fork_of(record: Record, fork: Fork) -> bool:
    """Whether the same command made it, so that it can go on even after the parent's checkpoint is gone."""
    return describe_fork(fork).items() <= (record.forked_from or {}).items()


def check_deletable(destination: Destination) -> None:
    """Starting afresh deletes a run, and nothing else that the user would miss."""
    folder = destination.path.resolve()
    inputs = destination.project.inputs if destination.project else []
    precious = [path for path in [Path.cwd(), *inputs] if path.resolve().is_relative_to(folder)]
    precious += [record.parent for record in folder.glob("*/**/run.json") if Record.read(record.parent)]
    if precious:
        problem = f"Starting {destination.path} afresh would also delete {precious[0]}."
        raise UsageError(f"{problem} Move that out of the run, or choose another folder.")


def ways_out(record: Record, can_accept: bool, is_mirrored: bool = False) -> str:
    fresh, out, accept = ("onward train --fresh", "--out", "--accept-changes")
    if record.project is None:
        fresh, out, accept = ("fresh=True", "out=", "accept_changes=True")
    out += " and checkpoint.mirror" * is_mirrored
    accepting = f" To go on with the change, and record it, use {accept}." if can_accept else ""
    return f"To delete the run and start over, use {fresh}. To keep it, give another {out}.{accepting}"


def _load(run: RunFolder, old: Record, step: int, new: Record, changes: list[Change]) -> Resumption:
    folder = run.checkpoint(step)
    arrays, manifest = read_checkpoint(folder), Manifest.read(folder)
    if manifest.step != step:
        raise CheckpointError(f"The checkpoint {folder} is misnamed: it holds step {manifest.step:,}.")
    progress = Progress.from_saved(manifest.progress) if manifest.progress else Progress(step)
    warnings = [f"Changed from step {step:,} on: {change}" for change in changes]
    if new.total_steps > old.total_steps and new.schedule:
        warnings.append(
            f"The run is longer ({old.total_steps:,} -> {new.total_steps:,} steps), and its rate follows a "
            "schedule. If that depends on the duration, the result will differ from a run that was this "
            "long all along."
        )
    warnings += environment_notices(old.environment, new.environment)
    return Resumption(run, old, progress, arrays, manifest.data, changes=changes, warnings=warnings)
