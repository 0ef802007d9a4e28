"""The settings that every named optimizer shares."""

from typing import Any

import pydantic
from pydantic import Field

from onward.settings import Settings


class OptimizerSettings(Settings):
    """Any other key is passed to the Optax optimizer."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str = Field("adam", description="An optimizer in Optax: `sgd`, `adam`, `adamw`, `lion`, ...")
    lr: Any = Field(1e-3, description="The learning rate: a number, or a function of the step.")
    weight_decay: float | None = Field(
        None, ge=0, description="Decoupled weight decay, which skips biases and norm scales."
    )
