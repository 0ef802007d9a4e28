"""The settings of a managed run, shared by `Trainer.fit` and the config file."""

from typing import Annotated, Any, Literal

from pydantic import Field

from onward.checkpoint.retention import CheckpointSettings, Watched
from onward.duration import Period, Span, Time
from onward.engine.settings import TrainerSettings
from onward.logs.settings import LogSettings
from onward.settings import Count, Settings, Trait

EACH_EPOCH = Span(1, "epoch")


class EvalSettings(Settings):
    every: Period = Field(EACH_EPOCH, description="How often to evaluate. The end is always evaluated.")
    batch_size: Count | None = Field(None, description="Defaults to the training batch size.")
    max_batches: Count | None = Field(None, description="Evaluates only this many batches, from the start.")
    ema: bool = Field(False, description="Evaluates and predicts with the moving average of the weights.")


class CallbackSettings(Settings):
    every: Period = Field(EACH_EPOCH, description="How often to call it. It is also called at the end.")


class EarlyStopping(Watched):
    patience: Count = Field(5, description="Stops after this many values in a row without a gain.")
    min_gain: float = Field(0.0, ge=0, description="A gain counts only if it is larger than this.")


class FitSettings(Settings):
    duration: Period = Field(description="The run's total length, such as `10 epochs` or `5000 steps`.")
    log: Annotated[LogSettings, Trait.HARMLESS] = LogSettings()
    checkpoint: Annotated[CheckpointSettings, Trait.HARMLESS] = CheckpointSettings()
    early_stopping: EarlyStopping | None = None
    nonfinite: Annotated[Literal["stop", "skip"], Trait.HARMLESS] = Field(
        "stop", description="Whether a NaN or infinite loss or gradient ends the run, or is skipped."
    )
    nonfinite_limit: Annotated[Count, Trait.HARMLESS] = Field(
        10, description="With `skip`, how many steps in a row may be skipped."
    )
    time_limit: Annotated[Time | None, Trait.HARMLESS] = Field(
        None, description="Saves and exits with code 75 after this long, counted anew at each start."
    )
    updates_per_dispatch: Annotated[Count | None, Trait.HARMLESS] = Field(
        None,
        description="The most updates in one call. Defaults to up to 64 on one CPU device, and else to 1.",
    )

    @property
    def skips_allowed(self) -> int:
        return self.nonfinite_limit if self.nonfinite == "skip" else 0

    @property
    def best(self) -> Watched | None:
        """The rule for the best checkpoint."""
        return self.checkpoint.best or self.early_stopping

    @property
    def watched(self) -> dict[str, Watched]:
        """Each rule that watches a metric, by its key."""
        rules = {"checkpoint.best": self.checkpoint.best, "early_stopping": self.early_stopping}
        return {key: rule for key, rule in rules.items() if rule}


class RunSettings(TrainerSettings, FitSettings):
    """The declarations that a run's record is judged by. A config adds its own keys to them."""

    eval: Annotated[Any, Trait.HARMLESS] = None
    callbacks: Annotated[Any, Trait.HARMLESS] = None


class Batching(Settings):
    batch_size: Count
