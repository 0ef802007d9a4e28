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
        description="A logged name, such as `val/accuracy`. It may stand for the whole block."
    )
    mode: Literal["min", "max"] | None = Field(
        None, description="Whether lower (`min`) or higher (`max`) is better. Inferred from common names."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"metric": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _infer_mode(self) -> Self:
        if self.mode:
            return self
        group, slash, name = self.metric.rpartition("/")
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        modes = [mode for mode, known in {"min": _LOWER, "max": _HIGHER}.items() if words & known]
        if len(modes) != 1:
            problem = f"the name {self.metric!r} doesn't say whether lower or higher is better."
            near = None if modes else nearest(name, _LOWER | _HIGHER)
            guess = f" Did you mean {group + slash + near!r}?" if near else ""
            raise UsageError(f"{problem} Write {{metric: {self.metric}, mode: min}}, or max.{guess}")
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
        Span(3, "minute"), description="How often to save, in steps, epochs or time. The end is always saved."
    )
    keep: Count = Field(3, description="How many of the newest checkpoints to keep.")
    keep_every: PeriodOrTime | None = Field(
        None, description="Also saves one per period, and keeps it for good."
    )
    best: Watched | None = Field(
        None, description="Also saves and keeps the best by this metric. Defaults to early stopping's."
    )
    mirror: Annotated[str | None, Trait.PER_MACHINE] = Field(
        None,
        min_length=1,
        description="A URL such as `s3://bucket/first` that the whole run is uploaded to, and goes on from.",
    )
    mirror_wait: Time | None = Field(
        None, description="How long a stopped run waits for its upload. Defaults to 25 seconds."
    )


def expendable(steps: list[int], keep: int, protected: Collection[int]) -> list[int]:
    """The checkpoints that can go: all but the `keep` newest of `steps`, and the protected ones."""
    return [step for step in steps[:-keep] if step not in protected]
