"""The part of a run's state that lives on the host. It is saved in each checkpoint, beside the arrays."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onward.checkpoint.retention import Score
from onward.logs.details import Detail

EARLY_STOPPING = "early_stopping"


def as_saved(memory: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a task's memory as a checkpoint gives it back, with arrays as numbers and lists."""
    return dict(json.loads(json.dumps(memory, default=lambda array: array.tolist())))


@dataclass
class Progress:
    """Where a run is. Together with the `TrainState` of the same step, it is all that a resume needs."""

    step: int = 0
    tasks_done: bool = True  # Whether this step's tasks have run. If they haven't, a resume runs them.
    seconds: float = 0.0  # The time in the loop, over all starts.
    stream: dict[str, Any] | None = None  # Where a stream is after this step.
    findings: dict[str, Any] = field(default_factory=dict)  # What `adapt_to_data` found at the first start.
    revision: int = 0  # How many of the run's accepted changes it has taken in.

    # Training leaves these for the tasks.
    window: dict[str, Any] = field(default_factory=dict)  # The sums of the metrics not yet logged.
    padding: tuple[int, int] = (0, 0)  # The padded positions and all positions, in the same steps.
    lr: float | None = None  # That of the latest update.
    grad_norm: float | None = None  # That of the latest step, unless it was skipped.
    details: dict[str, Detail] = field(default_factory=dict)  # Images and histograms not yet logged.

    # Tasks remember things here, and steer the run.
    latest: dict[str, float] = field(default_factory=dict)  # The latest value of every metric.
    memory: dict[str, dict[str, Any]] = field(default_factory=dict)  # By the name of its task.
    lr_scale: float = 1.0
    loss_weight: float = 1.0
    stop_reason: str | None = None
    # By evaluation dataset, a digest of what its scores were measured on. See `evaluation_bases`.
    bases: dict[str, str] = field(default_factory=dict)

    # These checkpoints are never deleted.
    best: Score | None = None
    kept: list[int] = field(default_factory=list)

    @property
    def first_step_to_log(self) -> int:
        """A resume drops what the logs hold from this step on."""
        return self.step + 1 if self.tasks_done else self.step

    def decisions(self) -> dict[str, Any]:
        """The fields by which tasks steer the run, and what they remember."""
        return {name: getattr(self, name) for name in ("memory", "lr_scale", "loss_weight", "stop_reason")}

    def protected_steps(self) -> set[int]:
        """The checkpoints that must stay, however old they are."""
        steps = {self.step, *self.kept}
        if self.best:
            steps.add(self.best.step)
        return steps

    def to_json(self) -> dict[str, Any]:
        """Early stopping's memory has keys of its own, as in the first run format."""
        saved = dataclasses.asdict(self)
        saved["settled"] = saved.pop("tasks_done")
        if not self.findings:
            del saved["findings"]
        saved |= saved["memory"].pop(EARLY_STOPPING, {"plateau": None, "stale": 0})
        return saved

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Progress":
        values = dict(saved)
        values["tasks_done"] = values.pop("settled")
        values["best"] = Score(**saved["best"]) if saved["best"] else None
        values["details"] = {name: Detail(*each) for name, each in saved.get("details", {}).items()}
        patience = {"plateau": values.pop("plateau"), "stale": values.pop("stale")}
        if any(patience.values()):
            values["memory"] = saved.get("memory", {}) | {EARLY_STOPPING: patience}
        return cls(**values)
