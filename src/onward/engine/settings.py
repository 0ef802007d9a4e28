"""The trainer's plain settings."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from onward.errors import UsageError, suggest
from onward.optim.settings import TargetedDropout
from onward.settings import Count, Settings, Trait, Whole, as_list, describe
from onward.utils.patterns import Patterns

DATA = "data"  # The mesh's axis that divides a batch.
FSDP = "fsdp"  # The axis that divides a batch and the state.


class L2(Settings):
    strength: float = Field(ge=0, description="λ in the penalty ½λΣw². It may stand for the block.")
    exclude: Patterns | None = Field(
        None, description="The weights that it skips, in place of biases and norm scales."
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return value if isinstance(value, dict | L2) else {"strength": value}


class Precision(Settings):
    compute: Literal["float32", "bfloat16", "float16"] = Field(
        "float32", description="`float32`, `bfloat16` or `float16`. It may stand for the block."
    )
    keep: Patterns | None = Field(
        None,
        description="The batch's fields that stay as they are. Defaults to `y`, or all but a tuple's first.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"compute": value} if isinstance(value, str) else value


def _as_axes(value: object) -> object:
    """A rule may be a `PartitionSpec`, and an entry is no axis, one, or several."""
    entries = list(value) if type(value).__module__.startswith("jax") else as_list(value)  # type: ignore[call-overload]
    if not isinstance(value, str) and isinstance(entries, list):
        return [[] if entry is None else as_list(entry) for entry in entries]
    raise UsageError(f"expected an entry for each axis, as in [null, model], but got {describe(value)}.")


class Sharding(Settings):
    fsdp: bool = Field(
        False, description="Splits the weights and the optimizer's state. `sharding: fsdp` stands for it."
    )
    mesh: dict[str, Whole] = Field(
        {}, description="Each axis's size, such as `{model: 4}`. The axis `data` takes the devices left."
    )
    rules: dict[str, Annotated[list[list[str]], pydantic.BeforeValidator(_as_axes)]] = Field(
        {},
        description="By pattern, the mesh's axis for each of an array's: `{'*/up/kernel': [null, model]}`.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        if isinstance(value, str) and value not in (DATA, FSDP):
            raise UsageError(
                f"expected data, fsdp, or a block with mesh and rules. {suggest(value, (DATA, FSDP))}"
            )
        return {FSDP: value == FSDP} if value is None or isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check_axes(self) -> Self:
        sizes = list(self.mesh.values())
        known = list(dict.fromkeys([DATA, *self.mesh]))
        if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
            raise UsageError("a size is 1 or more. One axis may have -1, for the devices left.", "mesh")
        for pattern, entries in self.rules.items():
            axes = [axis for entry in entries for axis in entry]
            for axis in axes:
                if axis not in known:
                    problem = f"{pattern!r} names the axis {axis!r}, which sharding.mesh doesn't have."
                    raise UsageError(f"{problem} {suggest(axis, known)}", "rules")
                if axes.count(axis) > 1:
                    raise UsageError(f"{pattern!r} names the axis {axis!r} twice. Remove one.", "rules")
        return self


class TrainerSettings(Settings):
    seed: Whole = Field(
        0, ge=0, lt=2**32, description="Decides the initial weights, the data's order and every random draw."
    )
    freeze: Patterns = Field([], description="Patterns for the arrays that stay as they are.")
    train_only: Patterns | None = Field(None, description="The reverse: everything else is frozen.")
    freeze_batchnorm: bool = Field(
        False, description="Every BatchNorm uses its running statistics, and leaves them alone."
    )
    l2: L2 | None = None
    model_losses: bool = Field(True, description="Whether the model's own regularisation losses count.")
    ema: float | None = Field(
        None, ge=0, lt=1, description="The decay of a moving average of the weights, such as 0.999."
    )
    microbatches: Count = Field(
        1, description="Works through each batch in this many equal parts, and makes one update."
    )
    recompute: Patterns = Field(
        [], description="Patterns for the submodules whose activations are recomputed, not stored."
    )
    precision: Precision = Precision()
    targeted_dropout: TargetedDropout | None = None
    sharding: Annotated[Sharding, Trait.HARMLESS] = Sharding()
    deterministic: Annotated[bool, Trait.HARMLESS] = Field(
        False, description="Has a GPU use only kernels that repeat bit for bit."
    )
    compiler_options: Annotated[dict[str, bool | int | float | str], Trait.HARMLESS] = Field(
        {}, description="XLA's options, such as `{xla_gpu_enable_latency_hiding_scheduler: true}`."
    )
    cpu_rewrites: Annotated[bool, Trait.HARMLESS] = Field(
        True, description="`false` turns off Onward's speed-ups for the CPU, and runs JAX's own operations."
    )

    @pydantic.field_validator("freeze", "recompute", mode="before")
    @classmethod
    def _none_as_empty(cls, value: object) -> object:
        return [] if value is None else value

    @pydantic.field_validator("targeted_dropout", mode="before")
    @classmethod
    def _false_as_off(cls, value: object) -> object:
        return None if value is False else value
