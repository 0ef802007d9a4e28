"""Every key of a config file. Those that Python has too are declared beside the code that uses them."""

from pathlib import Path
from typing import Any

import pydantic
from pydantic import Field

from onward.engine.settings import TrainerSettings
from onward.errors import UsageError, suggest
from onward.fit_settings import Batching, CallbackSettings, EvalSettings, FitSettings
from onward.optim.settings import OptimizerSettings
from onward.settings import Settings, describe

# Shown in this order, before the rest.
LEADING_KEYS = (
    "seed",
    "duration",
    "model",
    "loss",
    "predict",
    "state",
    "context",
    "data",
    "optimizer",
    "eval",
)


class Open(Settings):
    """A block whose other keys are arguments for the code that it names."""

    model_config = pydantic.ConfigDict(extra="allow")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Code(Open):
    use: str = Field(description="Write `use: file.py:name` or `use: package.module:name`.")

    @classmethod
    def expand(cls, value: object) -> object:
        if not isinstance(value, dict | Code):
            raise UsageError(f"expected file.py:name or {{use: file.py:name}}, but got {describe(value)}.")
        return value


class CallbackCode(Code, CallbackSettings):
    model_config = pydantic.ConfigDict(extra="allow")


class Data(Open):
    """`{path: file}` or `{use: name, ...}`."""

    use: str | None = Field(None, exclude_if=lambda use: use is None)

    @classmethod
    def expand(cls, value: object) -> object:
        if not isinstance(value, dict) or not value:
            raise UsageError(f"expected a file's path or {{use: data.py:load}}, but got {describe(value)}.")
        if value.get("use") is None:
            for name in value.keys() - {"path"}:
                raise UsageError(f"unknown key. {suggest(name, ['path', 'use'])}", str(name))
            if not isinstance(value["path"], str):
                raise UsageError(f"expected text, but got {describe(value['path'])}.", "path")
        return value

    @property
    def file(self) -> Path | None:
        return None if self.use else Path(self.arguments["path"])


class DataSettings(Batching):
    train: Data = Field(description="An `.npz` or `.npy` file, or code that returns a data set.")
    eval: dict[str, Data] = Field({}, description="Evaluation sets by name, each written like `data.train`.")

    @pydantic.field_validator("eval", mode="before")
    @classmethod
    def _without_removed_sets(cls, sets: object) -> object:
        if sets is None:
            return {}
        if not isinstance(sets, dict) or "use" in sets or "path" in sets:
            raise UsageError(f"expected sets by name, such as {{val: val.npz}}, but got {describe(sets)}.")
        return {name: data for name, data in sets.items() if data is not None}


class EvalBlock(EvalSettings):
    sets: dict[str, EvalSettings] = Field(
        {}, description="The same keys for one set: `{test: {every: 5 epochs}}`."
    )

    def of(self, name: str) -> EvalSettings:
        own = self.sets[name].model_dump(exclude_unset=True) if name in self.sets else {}
        return EvalSettings.parse(self.model_dump(exclude={"sets"}) | own)


class OptimizerBlock(OptimizerSettings):
    use: str | None = Field(
        None,
        exclude_if=lambda use: use is None,
        description="In place of `name`: a function that is called with the block's other keys, and returns "
        "an optimizer.",
    )


class Config(TrainerSettings, FitSettings):
    model: Code = Field(description="A model's class, or a function that builds one.")
    loss: Code = Field(description="A function of `(model, batch)`.")
    predict: Code | None = Field(None, description='For `onward predict`. Defaults to `model(batch["x"])`.')
    state: Code | None = Field(None, description="Builds the buffers that the loss passes by hand.")
    context: Code | None = Field(
        None, description="Builds the arrays or second model that the loss asks for."
    )
    data: DataSettings = Field(description="It holds `train`, `batch_size` and optionally `eval`.")
    optimizer: OptimizerBlock = OptimizerBlock()
    eval: EvalBlock = EvalBlock()
    callbacks: list[CallbackCode] = Field([], description="Each is `{use: file.py:name, every: 1 epoch}`.")

    @classmethod
    def expand(cls, value: object) -> object:
        for word in ("epochs", "steps", "max_steps", "num_epochs"):
            if isinstance(value, dict) and word in value:
                unit = word.rpartition("_")[2]
                raise UsageError(f"unknown key. Write `duration: {value[word]} {unit}`.", word)
        return value

    @pydantic.model_validator(mode="after")
    def _check_set_names(self) -> "Config":
        for name in self.eval.sets.keys() - self.data.eval.keys():
            raise UsageError(
                f"data.eval has no such set. {suggest(name, self.data.eval)}", f"eval.sets.{name}"
            )
        return self

    def resolved(self) -> dict[str, Any]:
        """Every setting with its value, as plain data that reads back as the same config."""
        values = self.model_dump()
        values["eval"]["sets"] = {
            name: each.model_dump(exclude_unset=True) for name, each in self.eval.sets.items()
        }
        if self.optimizer.use:
            values["optimizer"] = self.optimizer.model_dump(exclude_unset=True)
        return {name: values[name] for name in LEADING_KEYS} | values
