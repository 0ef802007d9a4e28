"""The settings of a managed run, shared by `Trainer.fit` and the config file."""

from typing import Literal

from pydantic import Field

from onward.checkpoint.retention import CheckpointSettings
from onward.checkpoint.scores import EarlyStopping
from onward.duration import Period, Span, Time
from onward.logs.settings import LogSettings
from onward.settings import Count, Settings

EACH_EPOCH = Span(1, "epoch")


class EvalSettings(Settings):
    every: Period = Field(EACH_EPOCH, description="How often to evaluate. The end is always evaluated.")
    batch_size: Count | None = Field(None, description="Defaults to the training batch size.")
    max_batches: Count | None = Field(None, description="Evaluates only this many batches, from the start.")
    ema: bool = Field(False, description="Evaluates and predicts with the moving average of the weights.")


class CallbackSettings(Settings):
    every: Period = Field(EACH_EPOCH, description="How often to call it. It is also called at the end.")


class FitSettings(Settings):
    duration: Period = Field(description="The run's total length, such as `10 epochs` or `5000 steps`.")
    log: LogSettings = LogSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    early_stopping: EarlyStopping | None = None
    nonfinite: Literal["stop", "skip"] = Field(
        "stop", description="Whether a NaN or infinite loss or gradient ends the run, or is skipped."
    )
    nonfinite_limit: Count = Field(10, description="With `skip`, how many steps in a row may be skipped.")
    time_limit: Time | None = Field(
        None, description="Saves and exits with code 75 after this long, counted anew at each start."
    )
    updates_per_dispatch: Count | None = Field(
        None,
        description="The most updates in one call. Defaults to up to 64 on one CPU device, and else to 1.",
    )


class Batching(Settings):
    batch_size: Count
