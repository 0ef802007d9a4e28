"""The trainer's plain settings."""

from pydantic import Field

from onward.settings import Count, Settings, Whole


class TrainerSettings(Settings):
    seed: Whole = Field(
        0, ge=0, lt=2**32, description="Decides the initial weights, the data's order and every random draw."
    )
    microbatches: Count = Field(
        1, description="Works through each batch in this many equal parts, and makes one update."
    )
    ema: float | None = Field(
        None, ge=0, lt=1, description="The decay of a moving average of the weights, such as 0.999."
    )
