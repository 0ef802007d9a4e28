"""The keys of a config file. Those that Python has too are declared beside the code that uses them."""

from typing import Annotated, Any

import pydantic
from pydantic import Field

from onward.config.data_schema import DataSettings
from onward.config.objects import Code, Open
from onward.config.pretrained import Pretrained
from onward.duration import Span, Time
from onward.engine.settings import UNUSED_LOSS, UNUSED_OPTIMIZER, PhaseSettings
from onward.errors import UsageError, suggest
from onward.optim.settings import OptimizerSettings
from onward.settings import Trait, describe
from onward.train.settings import CallbackSettings, EvalSettings, RunSettings
from onward.warm_start.settings import WarmStart

# Shown in this order, before the rest.
LEADING_KEYS = (
    "seed",
    "duration",
    "model",
    "loss",
    "phases",
    "predict",
    "state",
    "context",
    "warm_start",
    "data",
    "optimizer",
    "eval",
)


class CallbackCode(Code, CallbackSettings):
    model_config = pydantic.ConfigDict(extra="allow")


class ModelBlock(Open):
    """`{use: name, ...}` or `{source: address, ...}`."""

    use: str | None = Field(None, exclude_if=lambda use: use is None)

    @classmethod
    def expand(cls, value: object) -> object:
        if not isinstance(value, dict | ModelBlock):
            raise UsageError(f"expected file.py:name or hf://owner/name, but got {describe(value)}.")
        if isinstance(value, dict) and value.get("use") is None:
            kind = Pretrained if "source" in value else Code  # The latter says what is missing.
            kind.parse(value)
        return value

    @property
    def pretrained(self) -> Pretrained | None:
        return None if self.use else Pretrained.parse(self.arguments, "model")


class EvalBlock(EvalSettings):
    sets: dict[str, EvalSettings] = Field(
        {},
        description="Overrides the `eval` settings for individual evaluation datasets, such as `{test: "
        "{every: 5 epochs}}`.",
    )

    def of(self, name: str) -> EvalSettings:
        own = self.sets[name].model_dump(exclude_unset=True) if name in self.sets else {}
        return EvalSettings.parse(self.model_dump(exclude={"sets"}) | own)


class OptimizerBlock(OptimizerSettings):
    use: str | None = Field(
        None,
        exclude_if=lambda use: use is None,
        description="A function that builds a custom optimizer, as an alternative to `optimizer.name`. It "
        "is called with the other keys under `optimizer` as its arguments.",
    )

    def resolved(self) -> dict[str, Any]:
        """A custom optimizer gets only the keys that were given, since they are its arguments."""
        return self.model_dump(exclude_unset=bool(self.use))


class PhaseBlock(PhaseSettings):
    loss: Code = Field(description=PhaseSettings.model_fields["loss"].description)
    optimizer: OptimizerBlock | None = Field(
        None, description=PhaseSettings.model_fields["optimizer"].description
    )

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump() | {"optimizer": self.optimizer.resolved() if self.optimizer else None}
        return {name: value for name, value in values.items() if value is not None}


class Config(RunSettings):
    model: ModelBlock = Field(
        description="The model class, or a function that builds the model. Write `model.py:Net`, or `{use: "
        "model.py:Net, width: 32}` to pass arguments. For a pretrained model, write `hf://owner/name`."
    )
    loss: Code | None = Field(
        None,
        description="The loss: a function of `(model, batch)` such as `model.py:loss`, or a built-in loss "
        "such as `onward.losses:Classification`. It is required, unless there are `phases`.",
    )
    phases: dict[str, PhaseBlock] | None = Field(
        None,
        description="Several losses and optimizers that update parts of the model in turn, as in a GAN. Each "
        "phase has a name, and the keys `loss`, `optimizer`, `train_only` and `repeat`.",
    )
    predict: Annotated[Code | None, Trait.HARMLESS] = Field(
        None,
        description="The prediction function of `(model, batch)` that `onward predict` and `onward export` "
        'use. Defaults to `model(batch["x"])`.',
    )
    state: Code | None = Field(
        None,
        description="A function that builds non-trainable state (buffers) that the loss updates itself. The "
        "loss receives it as `state`, and returns the new value as its third result.",
    )
    context: Code | None = Field(
        None,
        description="A function that builds constant arrays or a second model, such as a teacher for "
        "distillation. The loss receives the result as `context`. It is neither trained nor saved.",
    )
    warm_start: WarmStart | None = None
    data: DataSettings = Field(
        description="The datasets and how they are loaded. It needs `train` and `batch_size`, and may have "
        "`eval`."
    )
    optimizer: OptimizerBlock = OptimizerBlock()
    eval: EvalBlock = EvalBlock()
    callbacks: list[CallbackCode] = Field(
        [],
        description="A list of callbacks: functions that are called at an interval during training. Write "
        "each as `{use: file.py:name, every: 1 epoch}`.",
    )
    gpu_memory: Annotated[float | None, Trait.UNRECORDED] = Field(
        None,
        gt=0,
        le=1,
        description="The largest fraction of each GPU's memory that the run may allocate, such as 0.5.",
    )
    stall_timeout: Annotated[Time, Trait.UNRECORDED] = Field(
        Span(15, "minute"),
        description="How long a multi-process run may go without completing a step before it is treated as "
        "hung, and fails.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        for word in ("epochs", "steps", "max_steps", "num_epochs"):
            if isinstance(value, dict) and word in value:
                unit = word.rpartition("_")[2]
                raise UsageError(f"unknown key. Write `duration: {value[word]} {unit}`.", word)
        match value:  # A removed evaluation set takes its own settings along.
            case {"data": {"eval": dict(sets)} as data, "eval": {"sets": dict(own), **shared}, **rest}:
                kept = {name: each for name, each in own.items() if sets.get(name, {}) is not None}
                return {**rest, "data": data, "eval": {**shared, "sets": kept}}
        return value

    @pydantic.field_validator("phases", mode="before")
    @classmethod
    def _without_removed_phases(cls, phases: object) -> object:
        if not isinstance(phases, dict):
            return phases
        return {name: phase for name, phase in phases.items() if phase is not None} or None

    @pydantic.model_validator(mode="after")
    def _check_losses(self) -> "Config":
        if not self.loss and not self.phases:
            raise UsageError(
                f"required, but not given. Add it. {Config.model_fields['loss'].description}", "loss"
            )
        if self.loss and self.phases:
            raise UsageError(UNUSED_LOSS, "loss")
        if not self.uses_top_optimizer and self.optimizer.resolved() != OptimizerBlock().resolved():
            raise UsageError(UNUSED_OPTIMIZER, "optimizer")
        return self

    @property
    def uses_top_optimizer(self) -> bool:
        return not self.phases or any(phase.optimizer is None for phase in self.phases.values())

    @pydantic.model_validator(mode="after")
    def _check_set_names(self) -> "Config":
        names = self.data.set_names
        for name in self.eval.sets:
            if name not in names:
                raise UsageError(
                    f"there is no evaluation dataset with this name. {suggest(name, names)}",
                    f"eval.sets.{name}",
                )
        return self

    def resolved(self) -> dict[str, Any]:
        """Every setting with its value, as plain data that reads back as the same config."""
        values = self.model_dump()
        values["eval"]["sets"] = {
            name: each.model_dump(exclude_unset=True) for name, each in self.eval.sets.items()
        }
        values["optimizer"] = self.optimizer.resolved()
        if self.phases:
            values["phases"] = {name: phase.resolved() for name, phase in self.phases.items()}
        return {name: values[name] for name in LEADING_KEYS} | values
