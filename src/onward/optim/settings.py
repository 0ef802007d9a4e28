"""The settings of optimizers, schedules and sparsity."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import Period, PeriodOrZero
from onward.errors import UsageError, listing
from onward.settings import Count, Settings, as_list
from onward.utils.patterns import Patterns

# The keys that belong to one kind of schedule. Those in neither table go with every kind.
_REQUIRED = {"exponential": ("factor", "every"), "step": ("at",)}
_OPTIONAL = {
    "linear": ("final", "until"),
    "cosine": ("final", "until"),
    "exponential": ("staircase",),
    "step": ("factor",),
}


class OptimizerSettings(Settings):
    """A config's `optimizer` block. Any other key belongs to the `Recipe`, or is passed to Optax."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: Any = Field(
        "adam",
        description="An optimizer in Optax (`sgd`, `adam`, `adamw`, `lion`, ...), `momentum`, `nesterov`, "
        "or `{use: file.py:name}` for a function of the rate.",
    )
    lr: Any = Field(
        1e-3, description="The learning rate: a number, a table by epoch, or a function of the step."
    )
    weight_decay: float | None = Field(
        None, ge=0, description="Decoupled weight decay, which skips biases and norm scales."
    )


class ScheduleSettings(Settings):
    """How the learning rate warms up and decays."""

    name: Literal["constant", "linear", "cosine", "exponential", "step"] = Field(
        "constant",
        description="`constant`, `linear`, `cosine`, `exponential` or `step`. It may stand for the block.",
    )
    warmup: PeriodOrZero = Field(None, description="The rate rises until then.")
    warmup_shape: Literal["linear", "geometric"] = Field(
        "linear", description="`linear` from 0, or `geometric` from 1%."
    )
    delay: PeriodOrZero = Field(None, description="The base rate holds until then.")
    final: float | None = Field(None, ge=0, description="`linear`, `cosine`: the last rate. Defaults to 0.")
    until: Period | None = Field(
        None, description="`linear`, `cosine`: when `final` is reached. Defaults to the run's duration."
    )
    factor: float | None = Field(
        None, gt=0, description="`exponential`: per `every`. `step`: at each point, and 0.1 by default."
    )
    every: Period | None = Field(None, description="`exponential`: the period that `factor` applies to.")
    staircase: bool | None = Field(None, description="`exponential`: falls once per period, not smoothly.")
    at: Annotated[list[Period], pydantic.BeforeValidator(as_list)] | None = Field(
        None, description="`step`: the points at which the rate falls, in order."
    )
    reference_batch_size: Count | None = Field(
        None, description="Scales the rate by `batch_size / reference_batch_size`."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_keys_of_kind(self) -> Self:
        for key in _REQUIRED.get(self.name, ()):
            if not getattr(self, key):
                needs = " and ".join(f"`{each}`" for each in _REQUIRED[self.name])
                raise UsageError(f"required, but not given. The {self.name} schedule needs {needs}.", key)
        for key, value in self:
            kinds = [kind for kind, keys in _OPTIONAL.items() if key in keys + _REQUIRED.get(kind, ())]
            if kinds and value is not None and self.name not in kinds:
                problem = f"the {self.name} schedule has no use for it. It goes with {listing(kinds)}."
                raise UsageError(f"{problem} Remove it, or change the schedule's name.", key)
        if self.warmup_shape != "linear" and self.warmup is None:
            raise UsageError("there is no warm-up to shape. Add `warmup: 500 steps`, say.", "warmup_shape")
        return self


class Clip(Settings):
    """The limits that gradients are clipped to."""

    value: float | None = Field(None, gt=0, description="Clips each element of the gradient to `-c..c`.")
    tensor_norm: float | None = Field(None, gt=0, description="Caps the norm of each tensor's gradient.")
    global_norm: float | None = Field(
        None, gt=0, description="Caps the norm of the whole gradient. It may stand for the block."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"global_norm": value} if isinstance(value, int | float) else value


class ParamGroup(Settings):
    """How a group of weights differs from the rest in learning rate and weight decay."""

    lr_factor: float = Field(1.0, ge=0)
    weight_decay: float | None = Field(None, ge=0)


class Recipe(Settings):
    """What Onward adds around an optimizer."""

    schedule: ScheduleSettings | None = None
    clip: Clip | None = None
    groups: dict[str, ParamGroup] | None = Field(
        None, description="By pattern: `{encoder: {lr_factor: 0.1, weight_decay: 0}}`. The first match wins."
    )
    no_decay: Patterns | None = Field(
        None, description="The weights that don't decay, in place of biases and norm scales."
    )


class Kernels(Settings):
    """What to make sparse. A kernel is seen as a matrix of inputs by units."""

    by: Literal["weight", "unit"] = Field(
        "weight", description="`weight` takes each unit's least weights, and `unit` the units of least norm."
    )
    match: Patterns = Field(["*"], description="The dense and conv kernels that it applies to.")
    exclude: Patterns = Field([], description="Those to leave out, such as the output layer.")


class Pruning(Kernels):
    """Which kernels to prune, and what fraction of each to set to zero."""

    fraction: float = Field(ge=0, le=1)


class TargetedDropout(Kernels):
    """Dropout of the weights or units that pruning would remove."""

    gamma: float = Field(0.5, ge=0, le=1, description="The fraction that are candidates.")
    alpha: float = Field(0.5, ge=0, le=1, description="The chance that a candidate is zeroed in a step.")
    gamma_ramp: PeriodOrZero = Field(None, description="`gamma` rises linearly from 0 until then.")
    alpha_ramp: PeriodOrZero = Field(None, description="`alpha` rises linearly from 0 until then.")

    @classmethod
    def expand(cls, value: object) -> object:
        return {} if value is True else value

    @property
    def needs_horizon(self) -> bool:
        """Whether a ramp depends on the length of an epoch."""
        return any(ramp and ramp.word == "epoch" for ramp in (self.gamma_ramp, self.alpha_ramp))
