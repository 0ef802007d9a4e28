"""A trainer's state to and from one checkpoint, outside a run. In a group, the leader has the disk."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.format import check_structure, read_checkpoint, write_checkpoint
from onward.checkpoint.manifest import Manifest
from onward.data.intake import Intake
from onward.engine.learner import Learner
from onward.errors import UsageError
from onward.runs.folder import RunFolder, is_checkpoint
from onward.runs.locate import checkpoint_at


def save(learner: Learner, intake: Intake, path: str | os.PathLike[str]) -> None:
    folder, arrays = RunFolder(path), learner.snapshot()

    def write() -> None:
        if not folder.is_vacant() and not is_checkpoint(folder.path):
            raise UsageError(f"{folder.path} holds something other than a checkpoint. Save to another path.")
        write_checkpoint(folder.path.absolute(), arrays, data=intake.saved())

    learner.placement.group.from_leader(write)


def restore(learner: Learner, intake: Intake, path: str | os.PathLike[str], which: str | int) -> None:
    trains, group = learner.program.optimizer is not None, learner.placement.group
    unused = () if trains else ("optimizer/",) if learner.state["ema"] else ("optimizer/", "ema/")
    saved: dict[str, np.ndarray] = {}

    def read() -> tuple[str, Any]:
        with checkpoint_at(path, which) as folder:
            saved.update(read_checkpoint(folder, lambda name: not name.startswith(unused)))
            return str(folder), Manifest.read(folder).data

    folder, data = group.from_leader(read)
    arrays = learner.conformed(group.leaders_arrays(saved))
    repair = "Build the trainer as it was built then, or take the weights alone with warm_start."
    check_structure(Path(folder), arrays, learner.arrays(), repair)
    learner.load(arrays, seed=int(arrays["counters/seed"]))
    intake.load(data)
