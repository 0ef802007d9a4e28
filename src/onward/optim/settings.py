"""The settings of optimizers, schedules and sparsity."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import Period, PeriodOrZero
from onward.errors import UsageError, listing
from onward.settings import Count, Settings, as_list
from onward.utils.patterns import Patterns

# The keys that belong to one kind of schedule. Those in neither table go with every kind.
_REQUIRED = {"exponential": ("factor", "every"), "step": ("at",), "cosine_with_restarts": ("every",)}
_OPTIONAL = {
    "linear": ("final", "until"),
    "cosine": ("final", "until"),
    "exponential": ("staircase",),
    "step": ("factor",),
    "one_cycle": ("final", "until"),
    "cosine_with_restarts": ("final", "factor", "growth"),
    "warmup_stable_decay": ("final", "until", "decay"),
}

ScheduleName = Literal[
    "constant",
    "linear",
    "cosine",
    "exponential",
    "step",
    "one_cycle",
    "cosine_with_restarts",
    "warmup_stable_decay",
    "inverse_sqrt",
]


class OptimizerSettings(Settings):
    """A config's `optimizer` block. Any other key belongs to the `Recipe`, or is passed to Optax."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: Any = Field(
        "adam",
        description="The optimizer: the name of any Optax optimizer (`sgd`, `adam`, `adamw`, `lion`, ...), "
        "or `momentum` or `nesterov` for SGD with momentum. "
        "For a custom optimizer, write `{use: file.py:name}` to name a function that takes the learning rate "
        "and returns an Optax optimizer.",
    )
    lr: Any = Field(
        1e-3,
        description="The learning rate: a number, a table of learning rates by epoch such as "
        "`{1: 2e-3, 9: 2e-4}`, or a function of the step such as an Optax schedule.",
    )
    weight_decay: float | None = Field(
        None,
        ge=0,
        description="Decoupled weight decay, as in AdamW. Biases and normalization scales are excluded "
        "unless `no_decay` is set. Defaults to the Optax optimizer's own default.",
    )


class ScheduleSettings(Settings):
    """How the learning rate warms up and decays."""

    name: ScheduleName = Field(
        "constant",
        description="The learning rate schedule: `constant`, `linear`, `cosine`, `exponential`, `step`, "
        "`one_cycle`, `cosine_with_restarts`, `warmup_stable_decay` or `inverse_sqrt`. "
        "`schedule: cosine` is short for `schedule: {name: cosine}`.",
    )
    warmup: PeriodOrZero = Field(
        None,
        description="Learning rate warmup: the number of steps or epochs over which the learning rate rises "
        "to its full value. For `one_cycle`, it defaults to 30% of the run.",
    )
    warmup_shape: Literal["linear", "geometric"] = Field(
        "linear",
        description="The shape of the learning rate warmup. "
        "`linear` rises from 0, and `geometric` rises from 1% of the learning rate.",
    )
    delay: PeriodOrZero = Field(
        None,
        description="Delays the learning rate decay until this many steps or epochs after the start of the "
        "run.",
    )
    final: float | None = Field(
        None,
        ge=0,
        description="The learning rate at the end of a `linear`, `cosine`, `one_cycle` or "
        "`warmup_stable_decay` schedule, or of each cycle of `cosine_with_restarts`. Defaults to 0, or to "
        "`lr / 250000` for `one_cycle`.",
    )
    until: Period | None = Field(
        None,
        description="The step or epoch at which a `linear`, `cosine`, `one_cycle` or `warmup_stable_decay` "
        "schedule reaches its `final` learning rate. Defaults to the end of the run.",
    )
    decay: Period | None = Field(
        None,
        description="The number of steps or epochs at the end of a `warmup_stable_decay` schedule over which "
        "the learning rate falls to `final`. Defaults to 20% of the run.",
    )
    factor: float | None = Field(
        None,
        gt=0,
        description="The learning rate decay factor. An `exponential` schedule requires it, and applies it "
        "once per `every`. A `step` schedule applies it at each point in `at`, and defaults to 0.1. "
        "`cosine_with_restarts` applies it to the peak at each restart, and defaults to 1.",
    )
    every: Period | None = Field(
        None,
        description="The number of steps or epochs over which an `exponential` schedule multiplies the "
        "learning rate by `factor`, or the length of the first cycle of `cosine_with_restarts`.",
    )
    growth: Count | None = Field(
        None,
        description="Each cycle of `cosine_with_restarts` is this many times as long as the one before, like "
        "PyTorch's `T_mult`. Defaults to 1.",
    )
    staircase: bool | None = Field(
        None,
        description="If true, an `exponential` schedule lowers the learning rate at the end of each `every` "
        "interval instead of continuously.",
    )
    at: Annotated[list[Period], pydantic.BeforeValidator(as_list)] | None = Field(
        None,
        description="The steps or epochs at which a `step` schedule multiplies the learning rate by "
        "`factor`, in increasing order. For example, `[30 epochs, 60 epochs]`.",
    )
    reference_batch_size: Count | None = Field(
        None,
        description="Linear learning rate scaling: multiplies the learning rate by "
        "`batch_size / reference_batch_size`.",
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
                raise UsageError(
                    f"the {self.name} schedule doesn't use this setting, which only applies to: "
                    f"{listing(kinds)}. Remove it, or change the schedule's name.",
                    key,
                )
        if self.warmup_shape != "linear" and self.warmup is None:
            raise UsageError(
                "this setting has no effect without a warmup. Add one, for example `warmup: 500 steps`.",
                "warmup_shape",
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_start_of_decay(self) -> Self:
        if self.name == "inverse_sqrt" and not (self.warmup or self.delay):
            raise UsageError(
                "the inverse_sqrt schedule falls with the square root of step / warmup, so it needs a "
                "warmup. Add one, for example `warmup: 4000 steps`, or set `delay`.",
                "warmup",
            )
        if self.name == "one_cycle" and self.warmup_shape != "linear":
            raise UsageError("the one_cycle schedule rises along a cosine. Remove this key.", "warmup_shape")
        instead = {"one_cycle": "warmup", "warmup_stable_decay": "decay"}
        if self.delay and self.name in instead:
            repair = f"To choose when the learning rate starts to fall, set `{instead[self.name]}`."
            raise UsageError(f"the {self.name} schedule doesn't use this setting. {repair}", "delay")
        return self


class Clip(Settings):
    """The limits that gradients are clipped to."""

    value: float | None = Field(
        None,
        gt=0,
        description="Gradient clipping by value: limits each element of the gradient to plus or minus this "
        "number, like Keras's `clipvalue`.",
    )
    tensor_norm: float | None = Field(
        None,
        gt=0,
        description="Gradient clipping per tensor: the maximum norm of each weight's gradient, like Keras's "
        "`clipnorm`.",
    )
    global_norm: float | None = Field(
        None,
        gt=0,
        description="Gradient clipping by global norm: the maximum norm of all gradients together, like "
        "Keras's `global_clipnorm`. `clip: 1.0` is short for `clip: {global_norm: 1.0}`.",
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
        None,
        description="Parameter groups: a learning rate factor and a weight decay for the weights that match "
        "each name pattern, for example `{encoder: {lr_factor: 0.1, weight_decay: 0}}`. "
        "Each weight belongs to the first group that matches it.",
    )
    no_decay: Patterns | None = Field(
        None,
        description="Name patterns for the weights to exclude from weight decay. "
        "They replace the default, which excludes biases and normalization scales.",
    )


class Kernels(Settings):
    """What to make sparse. A kernel is seen as a matrix of inputs by units."""

    by: Literal["weight", "unit"] = Field(
        "weight",
        description="What targeted dropout drops. `weight` targets the smallest weights of each unit, and "
        "`unit` targets the whole units with the smallest norm.",
    )
    match: Patterns = Field(
        ["*"],
        description="Name patterns for the dense and convolution kernels that targeted dropout applies to.",
    )
    exclude: Patterns = Field(
        [],
        description="Name patterns for the kernels to exclude from targeted dropout, such as the output "
        "layer.",
    )


class Pruning(Kernels):
    """Which kernels to prune, and what fraction of each to set to zero."""

    fraction: float = Field(ge=0, le=1)


class TargetedDropout(Kernels):
    """Dropout of the weights or units that pruning would remove."""

    gamma: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The fraction of each kernel's weights or units that are candidates for targeted "
        "dropout. The smallest are chosen.",
    )
    alpha: float = Field(
        0.5,
        ge=0,
        le=1,
        description="The probability that targeted dropout sets a candidate to zero in each step.",
    )
    gamma_ramp: PeriodOrZero = Field(
        None,
        description="The number of steps or epochs over which `gamma` rises linearly from 0 to its full "
        "value.",
    )
    alpha_ramp: PeriodOrZero = Field(
        None,
        description="The number of steps or epochs over which `alpha` rises linearly from 0 to its full "
        "value.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {} if value is True else value

    @property
    def needs_horizon(self) -> bool:
        """Whether a ramp depends on the length of an epoch."""
        return any(ramp and ramp.word == "epoch" for ramp in (self.gamma_ramp, self.alpha_ramp))
