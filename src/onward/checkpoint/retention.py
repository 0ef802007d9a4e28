"""When checkpoints are saved, which one is best, and which are kept."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import PeriodOrTime, Span, Time
from onward.errors import UsageError, nearest
from onward.settings import Count, Settings, Trait

# A metric whose name has one of these words in it needs no `mode`.
_LOWER = {"cer", "err", "error", "fid", "loss", "mae", "mse", "nll", "perplexity", "ppl", "rmse", "wer"}
_HIGHER = {
    "acc",
    "accuracy",
    "auc",
    "bleu",
    "dice",
    "f1",
    "iou",
    "precision",
    "psnr",
    "r2",
    "recall",
    "reward",
}
# Higher is better for these whole names, although their words say nothing or the opposite.
_HIGHER_NAMES = re.compile(
    r"exact_match|mcc|matthews_corrcoef|(cohen_kappa|d2_\w+|explained_variance|fbeta|jaccard|ndcg)_score"
)


@dataclass(frozen=True)
class Score:
    """A watched metric's value at one step."""

    metric: str
    mode: str
    value: float
    step: int


class Watched(Settings):
    """A metric, and whether lower or higher is better."""

    metric: str = Field(
        description="The logged metric to monitor, such as `val/accuracy`. A metric name alone is short for "
        "`{metric: name}`."
    )
    mode: Literal["min", "max"] | None = Field(
        None,
        description="Whether a lower (`min`) or a higher (`max`) value of the monitored metric is better. "
        "It is inferred from common names such as `loss` and `accuracy`.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"metric": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _infer_mode(self) -> Self:
        if self.mode:
            return self
        group, slash, name = self.metric.rpartition("/")
        if _HIGHER_NAMES.fullmatch(name):
            return self.model_copy(update={"mode": "max"})
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        modes = [mode for mode, known in {"min": _LOWER, "max": _HIGHER}.items() if words & known]
        if len(modes) != 1:
            problem = f"Onward can't tell from the name {self.metric!r} whether lower or higher is better."
            near = None if modes else nearest(name, _LOWER | _HIGHER)
            guess = f" Did you mean {group + slash + near!r}?" if near else ""
            raise UsageError(
                f"{problem} Write {{metric: {self.metric}, mode: min}}, or use mode: max.{guess}"
            )
        return self.model_copy(update={"mode": modes[0]})

    def improves(self, value: float, score: Score | None, margin: float = 0.0) -> bool:
        """Whether `value` beats `score` by more than `margin`. What isn't finite beats nothing."""
        if not math.isfinite(value):
            return False
        if score is None:
            return True
        gain = score.value - value if self.mode == "min" else value - score.value
        return gain > margin

    def score(self, value: float, step: int) -> Score:
        return Score(self.metric, str(self.mode), value, step)

    def owns(self, score: Score | None) -> bool:
        """Whether `score` was made by this rule, and not by one that a resume has replaced."""
        return score is not None and (score.metric, score.mode) == (self.metric, self.mode)

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.metric}"


class CheckpointSettings(Settings):
    every: PeriodOrTime = Field(
        Span(3, "minute"),
        description="How often to save a checkpoint, in steps, epochs or time. A checkpoint is always saved "
        "at the end of the run.",
    )
    keep: Count = Field(
        3,
        description="How many of the most recent checkpoints to keep. Older ones are deleted, except for "
        "the best one and those from `checkpoint.keep_every`.",
    )
    keep_every: PeriodOrTime | None = Field(
        None,
        description="Saves an additional checkpoint at this interval, such as `10 epochs`, and never "
        "deletes it.",
    )
    best: Watched | None = Field(
        None,
        description="Saves and keeps the checkpoint with the best value of this metric. Defaults to the "
        "metric of `early_stopping`.",
    )
    mirror: Annotated[str | None, Trait.PER_MACHINE] = Field(
        None,
        min_length=1,
        description="A URL in remote storage, such as `s3://bucket/first`, that the run's checkpoints, logs "
        "and code are uploaded to. Another machine can resume the run from there.",
    )
    mirror_wait: Time | None = Field(
        None,
        description="How long a run that is stopping waits for its upload to `checkpoint.mirror` to finish. "
        "Defaults to 25 seconds.",
    )


def expendable(steps: list[int], keep: int, protected: Collection[int]) -> list[int]:
    """The checkpoints that can go: all but the `keep` newest of `steps`, and the protected ones."""
    return [step for step in steps[:-keep] if step not in protected]
