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
        description="A run folder, a safetensors file or `hf://owner/model/file`. It may stand for the block."
    )
    rename: dict[str, str] | None = Field(
        None, description="Rules for the source's names, applied in order: `{backbone: encoder}`."
    )
    skip: Patterns = Field([], description="Patterns for the model's arrays that stay as they were built.")
    layout: Literal["jax", "torch"] = Field(
        "jax", description="`torch` translates PyTorch's names, and transposes its kernels."
    )
    checkpoint: Any = Field("latest", description="Which of a run's: `latest`, `best` or a step.")
    ema: bool = Field(False, description="Takes a run's moving average in place of its weights.")

    @classmethod
    def expand(cls, value: object) -> object:
        return {"source": value} if isinstance(value, str) else value

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.source, str | os.PathLike | Mapping):
            problem = f"expected a path, an hf:// address or arrays by name, but got {describe(self.source)}."
            raise UsageError(problem, "source")
        for old, new in (self.rename or {}).items():
            if new.count("*") not in (0, old.count("*")):
                problem = f"{old!r} and {new!r} have different numbers of `*`."
                raise UsageError(f"{problem} Each one on the right repeats its partner's text.", "rename")
        return self
