"""The part of a run's state that lives on the host. It is saved in each checkpoint, beside the arrays."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onward.checkpoint.scores import EarlyStopping, Score, Watched
from onward.logs.details import Detail


@dataclass
class Progress:
    step: int = 0
    # False until this step's logging, evaluation and callbacks are done. A resumed run then repeats them.
    settled: bool = True
    seconds: float = 0.0  # Spent in the loop, over all starts.
    window: dict[str, Any] = field(default_factory=dict)  # Training metrics not yet logged.
    padding: tuple[int, int] = (0, 0)  # Padded positions and all of them, in the same steps.
    stream: dict[str, Any] | None = None  # Where a stream is after this step.
    lr: float | None = None  # Of the latest update.
    grad_norm: float | None = None  # Of the latest step, unless that was skipped.
    latest: dict[str, float] = field(default_factory=dict)
    details: dict[str, Detail] = field(default_factory=dict)  # Of the latest update, until it is settled.
    best: Score | None = None
    plateau: Score | None = None  # The last gain that early stopping counted,
    stale: int = 0  # and how many values have come since.
    stop_reason: str | None = None
    kept: list[int] = field(default_factory=list)  # Checkpoints that are never deleted.
    revision: int = 0  # How many of the run's accepted changes it has taken in.

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Progress":
        scores = {name: saved[name] and Score(**saved[name]) for name in ("best", "plateau")}
        details = {name: Detail(*each) for name, each in saved.get("details", {}).items()}
        return cls(**{**saved, **scores, "details": details})

    def saved(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def watch_best(self, rule: Watched | None, metrics: Mapping[str, float]) -> None:
        if rule and rule.metric in metrics and rule.improves(metrics[rule.metric], self.best):
            self.best = rule.score(metrics[rule.metric], self.step)

    def watch_plateau(self, rule: EarlyStopping | None, metrics: Mapping[str, float]) -> None:
        if rule is None or rule.metric not in metrics:
            return
        if rule.improves(metrics[rule.metric], self.plateau, rule.min_gain):
            self.plateau, self.stale = rule.score(metrics[rule.metric], self.step), 0
            return
        self.stale += 1
        if self.stale >= rule.patience and not self.stop_reason:
            since = f"since step {self.plateau.step:,}" if self.plateau else "at all"
            self.stop_reason = f"{rule.metric} has not improved {since}"

    def adopt(self, best: Watched | None, early_stopping: EarlyStopping | None, revision: int) -> None:
        """Forgets what the settings of a resumed run no longer support."""
        if not (best and best.owns(self.best)):
            self.best = None
        reopened = revision > self.revision and self.stop_reason is not None
        if reopened or (self.plateau and not (early_stopping and early_stopping.owns(self.plateau))):
            self.plateau, self.stale = None, 0
        if reopened:
            self.stop_reason = None
        self.revision = revision
