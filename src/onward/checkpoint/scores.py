"""Watching a metric: which checkpoint is best, and when to stop early."""

import math
import re
from dataclasses import dataclass
from typing import Literal, Self

import pydantic
from pydantic import Field

from onward.errors import UsageError, nearest
from onward.settings import Count, Settings

Mode = Literal["min", "max"]

_WORDS: dict[Mode, set[str]] = {
    "min": {"cer", "err", "error", "fid", "loss", "mae", "mse", "nll", "perplexity", "ppl", "rmse", "wer"},
    "max": {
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
    },
}


class Watched(Settings):
    metric: str = Field(
        description="A logged name, such as `val/accuracy`. It may stand for the whole block."
    )
    mode: Mode | None = Field(
        None, description="Whether lower (`min`) or higher (`max`) is better. Inferred from common names."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"metric": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _infer_mode(self) -> Self:
        group, slash, name = self.metric.rpartition("/")
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        modes = [self.mode] if self.mode else [mode for mode, known in _WORDS.items() if words & known]
        if len(modes) != 1:
            problem = f"the name {self.metric!r} doesn't say whether lower or higher is better."
            near = None if modes else nearest(name, _WORDS["min"] | _WORDS["max"])
            guess = f" Did you mean {group + slash + near!r}?" if near else ""
            raise UsageError(f"{problem} Write {{metric: {self.metric}, mode: min}}, or max.{guess}")
        return self.model_copy(update={"mode": modes[0]})

    def improves(self, value: float, score: "Score | None", margin: float = 0.0) -> bool:
        if not math.isfinite(value):
            return False
        return score is None or (score.value - value if self.mode == "min" else value - score.value) > margin

    def score(self, value: float, step: int) -> "Score":
        return Score(self.metric, str(self.mode), value, step)

    def owns(self, score: "Score | None") -> bool:
        return score is not None and (score.metric, score.mode) == (self.metric, self.mode)

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.metric}"


class EarlyStopping(Watched):
    patience: Count = Field(5, description="Stops after this many values in a row without a gain.")
    min_gain: float = Field(0.0, ge=0, description="A gain counts only if it is larger than this.")


@dataclass(frozen=True)
class Score:
    metric: str
    mode: str
    value: float
    step: int
