"""Where a warm start's weights come from, and how their names are read."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.errors import UsageError
from onward.settings import Settings, Trait, describe
from onward.utils.patterns import Patterns


class WarmStart(Settings):
    source: Annotated[Any, Trait.PER_MACHINE] = Field(
        description="The pretrained weights to start from, for fine-tuning or transfer learning: a run "
        "folder, a safetensors file, a model's folder with one such file or several shards, or a model on "
        "the Hugging Face Hub such as `hf://owner/model`. "
        "`warm_start: runs/first` is short for `warm_start: {source: runs/first}`."
    )
    rename: dict[str, str] | None = Field(
        None,
        description="Rules that rename the pretrained weights to match the model, for example "
        "`{backbone: encoder}`. They are applied in order.",
    )
    skip: Patterns = Field(
        [],
        description="Name patterns for the model's weights and buffers that are not loaded and keep their "
        "initial values, such as a new output layer.",
    )
    layout: Literal["jax", "torch"] = Field(
        "jax",
        description="The layout of the pretrained weights: `jax` or `torch`. "
        "`torch` translates PyTorch's parameter names and transposes its kernels. A model that is a "
        "PyTorch module itself needs no translation.",
    )
    checkpoint: Any = Field(
        "latest",
        description="Which checkpoint to load if the source is a run folder: `latest`, `best` or a step "
        "number.",
    )
    ema: bool = Field(
        False,
        description="If true, loads the EMA (exponential moving average) of the source run's weights instead "
        "of the weights themselves.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.source, str | os.PathLike | Mapping):
            raise UsageError(
                f"expected a path, an hf:// address or a dict of arrays, but got {describe(self.source)}.",
                "source",
            )
        for old, new in (self.rename or {}).items():
            if new.count("*") not in (0, old.count("*")):
                raise UsageError(
                    f"{old!r} and {new!r} have different numbers of `*`. "
                    "Each `*` in the new name repeats the text that the corresponding `*` in the old name "
                    "matched, so use the same number, or none.",
                    "rename",
                )
        return self
