"""The settings of a managed run, shared by `Trainer.fit` and the config file."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from onward.checkpoint.retention import CheckpointSettings, Watched
from onward.duration import Period, Span, Time
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError
from onward.logs.settings import LogSettings
from onward.settings import Count, Settings, Trait, Whole, as_list
from onward.utils.signatures import function_name

EACH_EPOCH = Span(1, "epoch")

MinGain = Annotated[
    float,
    Field(
        ge=0,
        description="A change in the monitored metric counts as an improvement only if it is larger than "
        "this. It is `min_delta` in Keras.",
    ),
]


class EvalSettings(Settings):
    every: Period = Field(
        EACH_EPOCH,
        description="How often to evaluate on the evaluation datasets. They are always evaluated at the end "
        "of the run.",
    )
    batch_size: Count | None = Field(
        None,
        description="The batch size for evaluation. Defaults to the training batch size. If the training "
        "data is already batched, files and arrays are evaluated in batches of 256.",
    )
    max_batches: Count | None = Field(
        None,
        description="Limits evaluation to this many batches from the start of each dataset. By default, all "
        "examples are evaluated.",
    )
    ema: bool = Field(
        False,
        description="Whether to evaluate and predict with the EMA (exponential moving average) of the "
        "weights. It needs the `ema` setting.",
    )


class CallbackSettings(Settings):
    every: Period = Field(
        EACH_EPOCH, description="How often to call the callback. It is also called at the end of the run."
    )


class EarlyStopping(Watched):
    patience: Count = Field(
        5,
        description="Training stops early after this many values of the monitored metric in a row without "
        "an improvement.",
    )
    min_gain: MinGain = 0.0


class Plateau(Watched):
    factor: float = Field(
        0.1,
        gt=0,
        lt=1,
        description="The factor that the learning rate is multiplied by when the monitored metric has "
        "stopped improving, as in `ReduceLROnPlateau`.",
    )
    patience: Whole = Field(
        10,
        ge=0,
        description="How many values of the monitored metric in a row may pass without an improvement. The "
        "next one without an improvement reduces the learning rate, as in PyTorch.",
    )
    min_gain: MinGain = 0.0
    cooldown: Whole = Field(
        0,
        ge=0,
        description="How many values of the monitored metric don't count towards `patience` after the "
        "learning rate has been reduced.",
    )
    min_lr: float = Field(0.0, ge=0, description="A plateau never reduces the learning rate below this.")


class Generating(Settings):
    """Any other key is an option of Transformers' `generate`, such as `do_sample` or `temperature`."""

    model_config = pydantic.ConfigDict(extra="allow")

    max_new_tokens: Count = Field(
        64,
        description="The most tokens to generate for each prompt. Other options of Transformers' `generate`, "
        "such as `do_sample` and `temperature`, can be set beside it.",
    )
    batch_size: Count = Field(16, description="How many prompts to continue at a time.")


class GenerateSettings(Generating):
    every: Period | None = Field(
        None, description="How often to generate text. By default, it is done after each evaluation."
    )
    samples: Whole = Field(
        3, ge=0, description="How many generated answers to log as text, for each evaluation dataset."
    )
    metrics: Annotated[list[Any], pydantic.BeforeValidator(as_list)] = Field(
        [],
        description="Metrics on generated text: `exact_match`, or functions of `(predictions, references)`, "
        "which are both lists of strings.",
    )
    max_examples: Count = Field(
        100, description="The metrics on generated text use this many examples of each evaluation dataset."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {} if value is True else value

    @pydantic.field_validator("metrics")
    @classmethod
    def _check_metrics(cls, metrics: list[Any]) -> list[Any]:
        for metric in metrics:
            is_in_config = isinstance(metric, dict) and "use" in metric
            if not (metric == "exact_match" or callable(metric) or is_in_config):
                raise UsageError(
                    f"there is no metric {metric!r} on generated text. Use exact_match, or your own function "
                    "of (predictions, references), which a config names as {use: file.py:name}."
                )
        return metrics

    @pydantic.field_serializer("metrics")
    def _name_functions(self, metrics: list[Any]) -> list[Any]:
        return [function_name(metric) if callable(metric) else metric for metric in metrics]


class FitSettings(Settings):
    duration: Period = Field(description="The total length of training, such as `10 epochs` or `5000 steps`.")
    log: Annotated[LogSettings, Trait.HARMLESS] = LogSettings()
    checkpoint: Annotated[CheckpointSettings, Trait.HARMLESS] = CheckpointSettings()
    early_stopping: EarlyStopping | None = None
    plateau: Plateau | None = None
    generate: Annotated[GenerateSettings | None, Trait.HARMLESS] = None
    nonfinite: Annotated[Literal["stop", "skip"], Trait.HARMLESS] = Field(
        "stop",
        description="What to do when the loss or a gradient is NaN or infinite: `stop` ends the run with an "
        "error, and `skip` skips that step's update.",
    )
    nonfinite_limit: Annotated[Count, Trait.HARMLESS] = Field(
        10,
        description="With `nonfinite: skip`, how many steps in a row may be skipped before the run stops "
        "with an error.",
    )
    time_limit: Annotated[Time | None, Trait.HARMLESS] = Field(
        None,
        description="A wall-clock limit, such as `4 hours`, after which the run saves a checkpoint and "
        "exits with code 75. The clock restarts each time the run is started.",
    )
    updates_per_dispatch: Annotated[Count | None, Trait.HARMLESS] = Field(
        None,
        description="The maximum number of training steps in one call to the device, like "
        "`steps_per_execution` in Keras. By default, Onward chooses it. On a CPU, a value above 1 also keeps "
        "a recurrent model's batch from being divided among the cores.",
    )

    @pydantic.field_validator("generate", mode="before")
    @classmethod
    def _false_as_no_generation(cls, value: object) -> object:
        return None if value is False else value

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
        rules = {
            "checkpoint.best": self.checkpoint.best,
            "early_stopping": self.early_stopping,
            "plateau": self.plateau,
        }
        return {key: rule for key, rule in rules.items() if rule}


class RunSettings(TrainerSettings, FitSettings):
    """The declarations that a run's record is judged by. A config adds its own keys to them."""

    eval: Annotated[Any, Trait.HARMLESS] = None
    callbacks: Annotated[Any, Trait.HARMLESS] = None


class Batching(Settings):
    batch_size: Count | None
