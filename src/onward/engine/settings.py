"""The trainer's plain settings."""

from typing import Literal

import pydantic
from pydantic import Field

from onward.optim.settings import TargetedDropout
from onward.patterns import Patterns
from onward.settings import Count, Settings, Whole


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

    @pydantic.field_validator("freeze", "recompute", mode="before")
    @classmethod
    def _none_as_empty(cls, value: object) -> object:
        return [] if value is None else value

    @pydantic.field_validator("targeted_dropout", mode="before")
    @classmethod
    def _false_as_off(cls, value: object) -> object:
        return None if value is False else value
