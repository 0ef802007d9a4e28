"""What a run logs, and where."""

import re
from typing import Annotated

import pydantic
from pydantic import Field

from onward.duration import Period
from onward.errors import UsageError
from onward.logs.backends.tracker import MlflowSettings, TrackerSettings, WandbSettings
from onward.settings import Settings, describe

MAX_PROFILED_STEPS = 10_000


def _read_range(value: object) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"\s*(\d{1,10})\s*(?:-\s*(\d{1,10}))?\s*", text)
    if not match:
        raise UsageError(f"expected the first and the last step, as in 100-120, but got {describe(value)}.")
    first = int(match[1])
    last = int(match[2] or match[1])
    if not 1 <= first <= last < first + MAX_PROFILED_STEPS:
        raise UsageError(
            f"{text} isn't a valid range of steps. It must start at 1 or later, count upward, and cover at "
            f"most {MAX_PROFILED_STEPS:,} steps."
        )
    return first, last


StepRange = Annotated[
    tuple[int, int],
    pydantic.PlainValidator(_read_range),
    pydantic.PlainSerializer(lambda steps: f"{steps[0]}-{steps[1]}"),
]


class LogSettings(Settings):
    every: Period | None = Field(
        None,
        description="How often to log the training metrics, which are averaged over the interval. Defaults "
        "to 50 steps, one epoch or a tenth of the run, whichever is shortest.",
    )
    tensorboard: bool = Field(
        True, description="Whether to write TensorBoard event files, in addition to `metrics.jsonl`."
    )
    examples: bool = Field(
        False,
        description="Whether to log the loss and metrics of each individual example, in the run's "
        "`examples` folder.",
    )
    histograms: Period | None = Field(
        None,
        description="How often to log histograms and norms of each layer's weights and gradients. `true` "
        "means every epoch.",
    )
    images: Period | None = Field(
        None,
        description="How often to log the images that the loss returns during training. Defaults to every "
        "epoch.",
    )
    profile: StepRange | None = Field(
        None, description="A range of steps to trace with the profiler, such as `100-120`."
    )
    peak_tflops: float | None = Field(
        None,
        gt=0,
        description="One device's peak speed in TFLOP/s, which `perf/mfu` (model FLOPs utilization) is a "
        "share of. Onward knows it for the common GPUs and TPUs.",
    )
    mlflow: MlflowSettings | None = None
    wandb: WandbSettings | None = None

    @pydantic.field_validator("histograms", "mlflow", "wandb", mode="before")
    @classmethod
    def _as_a_switch(cls, value: object, field: pydantic.ValidationInfo) -> object:
        if value is True:
            return "1 epoch" if field.field_name == "histograms" else {}
        return None if value is False else value

    @property
    def trackers(self) -> list[TrackerSettings]:
        return [each for each in (self.mlflow, self.wandb) if each]

    def needing_a_folder(self) -> list[str]:
        names = ("examples", "histograms", "images", "profile", "mlflow", "wandb")
        return [name for name in names if getattr(self, name)]
