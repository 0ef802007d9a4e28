"""The trainer's plain settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.duration import Period
from onward.errors import UsageError, suggest
from onward.optim.settings import TargetedDropout
from onward.settings import Count, Settings, Trait, Whole, as_list, describe
from onward.utils.patterns import Patterns

DATA = "data"  # The mesh's axis that divides a batch.
FSDP = "fsdp"  # The axis that divides a batch and the state.
ALL_LINEAR = "all-linear"  # PEFT's word for LoRA's usual targets.

UNUSED_LOSS = "each of the `phases` has its own loss, so this one wouldn't be used. Remove it."
UNUSED_OPTIMIZER = "each of the `phases` has its own optimizer, so this one wouldn't be used. Remove it."

_PEFT_NAMES = {
    "r": "`rank`",
    "lora_alpha": "`alpha`",
    "lora_dropout": "`dropout`",
    "target_modules": "`targets`",
    "modules_to_save": "`train_only`, which goes beside `lora`",
}


class L2(Settings):
    strength: float = Field(
        ge=0,
        description="L2 regularization: the λ in the penalty ½λΣw², which is added to the loss. "
        "`l2: 1e-4` is short for `l2: {strength: 1e-4}`.",
    )
    exclude: Patterns | None = Field(
        None,
        description="Name patterns for the weights to exclude from L2 regularization. "
        "They replace the default, which excludes biases and normalization scales.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return value if isinstance(value, dict | L2) else {"strength": value}


class LoraSettings(Settings):
    rank: Count = Field(
        8,
        le=4096,
        description="LoRA (low-rank adaptation): the rank of the two factors that are trained beside each "
        "target. All other weights are frozen, except those in `train_only`. `lora: 8` is short for "
        "`lora: {rank: 8}`.",
    )
    alpha: float | None = Field(
        None,
        gt=0,
        description="The output of the factors is multiplied by `alpha / rank`. Defaults to `rank`.",
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="The dropout rate on the inputs of the factors.")
    targets: Patterns = Field(
        [ALL_LINEAR],
        description="Name patterns for the dense and convolution layers to adapt. The end of a path is "
        "enough, as in `q_proj`. `all-linear` stands for every dense layer except the output layer.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        if value is True:
            return {}
        return value if isinstance(value, Mapping | LoraSettings) else {"rank": value}

    @classmethod
    def _suggest(cls, name: object) -> str:
        if name in _PEFT_NAMES:
            return f"Onward's name for this setting of PEFT's is {_PEFT_NAMES[str(name)]}."
        return super()._suggest(name)

    @pydantic.field_validator("targets")
    @classmethod
    def _check_targets(cls, value: list[str]) -> list[str]:
        if not value:
            raise UsageError(
                f"the list is empty. Name some layers, or remove the setting for `{ALL_LINEAR}`."
            )
        return value


class Precision(Settings):
    compute: Literal["float32", "bfloat16", "float16"] = Field(
        "float32",
        description="Mixed precision: the dtype to compute in, which is `float32`, `bfloat16` or `float16`. "
        "The weights stay in float32, and `float16` uses dynamic loss scaling. "
        "`precision: bfloat16` is short for `precision: {compute: bfloat16}`.",
    )
    keep: Patterns | None = Field(
        None,
        description="Name patterns for the batch fields that mixed precision does not cast to 16 bits. "
        "Defaults to the targets: `y` or a built-in loss's `target`, and every item of a tuple except the "
        "first.",
    )
    frozen: Literal["bfloat16"] | None = Field(
        None,
        description="Set it to `bfloat16` to hold the frozen weights in 16 bits, in memory and in "
        "checkpoints. The model still computes in `precision.compute`.",
    )
    matmul: Literal["default", "high", "highest"] | None = Field(
        None,
        description="How exactly float32 matrix products and convolutions are computed. `default` rounds "
        "their inputs to TF32 on a recent GPU, and to bfloat16 on a TPU. `highest` is true float32, and is "
        "slower. Defaults to JAX's `jax_default_matmul_precision`.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"compute": value} if isinstance(value, str) else value


def _as_axes(value: object) -> object:
    """A rule may be a `PartitionSpec`, and an entry is no axis, one, or several."""
    entries = list(value) if type(value).__module__.startswith("jax") else as_list(value)  # type: ignore[call-overload]
    if not isinstance(value, str) and isinstance(entries, list):
        return [[] if entry is None else as_list(entry) for entry in entries]
    raise UsageError(
        f"expected a list with one entry for each array axis, as in [null, model], but got {describe(value)}."
    )


class Sharding(Settings):
    fsdp: bool = Field(
        False,
        description="Fully sharded data parallelism (FSDP): shards the weights and the optimizer state "
        "across the devices. `sharding: fsdp` is short for `sharding: {fsdp: true}`.",
    )
    mesh: dict[str, Whole] = Field(
        {},
        description="The device mesh, as the size of each named axis, for example `{model: 4}`. "
        "The remaining devices form the `data` axis, which is used for data parallelism.",
    )
    rules: dict[str, Annotated[list[list[str]], pydantic.BeforeValidator(_as_axes)]] = Field(
        {},
        description="Tensor (model) parallelism: maps a name pattern to the mesh axis that each axis of the "
        "matching arrays is sharded over, for example `{'*/up/kernel': [null, model]}`. "
        "`null` leaves an axis unsharded.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        if isinstance(value, str) and value not in (DATA, FSDP):
            raise UsageError(
                "expected `data`, `fsdp`, or a mapping with `mesh` and `rules`. "
                f"{suggest(value, (DATA, FSDP))}"
            )
        return {FSDP: value == FSDP} if value is None or isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_axes(self) -> Self:
        sizes = list(self.mesh.values())
        known = list(dict.fromkeys([DATA, *self.mesh]))
        if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
            raise UsageError(
                "each axis size must be 1 or more. "
                "At most one axis may have the size -1, which gives it the remaining devices.",
                "mesh",
            )
        for pattern, entries in self.rules.items():
            axes = [axis for entry in entries for axis in entry]
            for axis in axes:
                if axis not in known:
                    raise UsageError(
                        f"the rule for {pattern!r} uses the axis {axis!r}, which sharding.mesh doesn't have. "
                        f"{suggest(axis, known)}",
                        "rules",
                    )
                if axes.count(axis) > 1:
                    raise UsageError(
                        f"the rule for {pattern!r} uses the axis {axis!r} twice. Remove one.", "rules"
                    )
        return self


class PhaseSettings(Settings):
    """One of the updates that make up a step. A config narrows the types of `loss` and `optimizer`."""

    loss: Any = Field(description="The phase's loss, written like the top-level `loss`.")
    optimizer: Any = Field(
        None,
        description="The phase's optimizer, written like the top-level `optimizer`, which is the default. "
        "Each phase has its own optimizer state.",
    )
    train_only: Patterns | None = Field(
        None, description="Name patterns for the weights that the phase updates. By default, it updates all."
    )
    repeat: Count = Field(
        1,
        le=100,
        description="How many updates the phase makes in each step. They use the same batch, with different "
        "random keys.",
    )


class TrainerSettings(Settings):
    seed: Whole = Field(
        0,
        ge=0,
        lt=2**32,
        description="The random seed. It determines the initial weights, the order of the data, and all "
        "other randomness, such as dropout and augmentation.",
    )
    freeze: Patterns = Field(
        [], description="Name patterns for the weights and buffers to freeze. Training doesn't change them."
    )
    train_only: Patterns | None = Field(
        None,
        description="Name patterns for the only weights to train. All other weights are frozen. With `lora`, "
        "these weights are trained in full, beside its factors.",
    )
    lora: LoraSettings | None = None
    unfreeze: dict[str, Period] = Field(
        {},
        description="Gradual unfreezing: maps a name pattern to the step or epoch after which the matching "
        "frozen weights start to train, for example `{encoder: 2 epochs}`.",
    )
    freeze_batchnorm: bool = Field(
        False,
        description="If true, every BatchNorm layer uses its running statistics during training, and doesn't "
        "update them.",
    )
    l2: L2 | None = None
    model_losses: bool = Field(
        True,
        description="Whether to add the model's own regularization losses, such as those of Keras "
        "regularizers and `add_loss`, to the loss.",
    )
    ema: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Keeps an EMA (exponential moving average) of the weights with this decay, for example "
        "0.999.",
    )
    microbatches: Count | Literal["auto"] = Field(
        1,
        description="Gradient accumulation: each batch is split into this many equal microbatches, and their "
        "gradients are added up for one update. `auto` takes the fewest that fit in the device's memory.",
    )
    recompute: Patterns = Field(
        [],
        description="Gradient checkpointing (rematerialization): name patterns for the submodules whose "
        "activations are recomputed in the backward pass instead of stored, for example `blocks/*`.",
    )
    precision: Precision = Precision()
    targeted_dropout: TargetedDropout | None = None
    sharding: Annotated[Sharding, Trait.HARMLESS] = Sharding()
    deterministic: Annotated[bool, Trait.HARMLESS] = Field(
        True,
        description="If true, a GPU uses only deterministic kernels, so that a resumed run is bit-for-bit "
        "identical to an uninterrupted one. Set it to `false` to let XLA choose the fastest kernels instead.",
    )
    compiler_options: Annotated[dict[str, bool | int | float | str], Trait.HARMLESS] = Field(
        {},
        description="Options for the XLA compiler, named as in `XLA_FLAGS`, for example "
        "`{xla_gpu_enable_latency_hiding_scheduler: true}`.",
    )
    cpu_rewrites: Annotated[bool, Trait.HARMLESS] = Field(
        True,
        description="Whether to speed up training on the CPU with Onward's own versions of some operations. "
        "Set it to `false` to run JAX's operations unchanged.",
    )

    @pydantic.field_validator("freeze", "recompute", mode="before")
    @classmethod
    def _none_as_empty(cls, value: object) -> object:
        return [] if value is None else value

    @pydantic.field_validator("unfreeze", mode="before")
    @classmethod
    def _check_unfreeze(cls, value: object) -> object:
        if not isinstance(value, dict | None):
            raise UsageError(
                "expected name patterns with the time at which each starts to train, as in "
                f"{{encoder: 2 epochs}}, but got {describe(value)}."
            )
        return {pattern: time for pattern, time in (value or {}).items() if time is not None}

    @pydantic.field_validator("microbatches", mode="wrap")
    @classmethod
    def _check_microbatches(cls, value: object, check: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except pydantic.ValidationError:
            raise UsageError(
                f"expected a whole number from 1 up, or `auto`, but got {describe(value)}."
            ) from None

    @pydantic.field_validator("lora", "targeted_dropout", mode="before")
    @classmethod
    def _false_as_off(cls, value: object) -> object:
        return None if value is False else value
