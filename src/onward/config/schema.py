"""Every key of a config file. Those that Python has too are declared beside the code that uses them."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import Field

from onward.data.readers import FileOptions
from onward.data.settings import Loading, Split
from onward.duration import Span, Time
from onward.errors import UsageError, suggest
from onward.optim.settings import OptimizerSettings
from onward.settings import Settings, Trait, describe
from onward.train.settings import CallbackSettings, EvalSettings, RunSettings
from onward.warm_start.settings import WarmStart

# Shown in this order, before the rest.
LEADING_KEYS = (
    "seed",
    "duration",
    "model",
    "loss",
    "predict",
    "state",
    "context",
    "warm_start",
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
    use: str = Field(
        description="The code to use, written as `use: file.py:name` or `use: package.module:name`."
    )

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
            known = ["path", *FileOptions.model_fields]
            for name in value:
                if name not in known:
                    raise UsageError(f"unknown key. {suggest(name, ['path', 'use', *known[1:]])}", str(name))
            if "path" not in value:
                raise UsageError("required, but not given. Add the file's path.", "path")
            FileOptions.parse({name: item for name, item in value.items() if name not in ("path", "use")})
            if not isinstance(value["path"], str):
                raise UsageError(f"expected text, but got {describe(value['path'])}.", "path")
        return value

    @property
    def path(self) -> str | None:
        return None if self.use else str(self.arguments["path"])

    @property
    def options(self) -> FileOptions:
        return FileOptions.parse({name: value for name, value in self.arguments.items() if name != "path"})


class DataSettings(Loading):
    train: Data = Field(
        description="The training dataset: a path, a URL, a path with reader options as in `{path: ..., "
        "option: value}`, or a function that returns a dataset, as in `{use: data.py:load}`."
    )
    eval: dict[str, Data] = Field(
        {},
        description="The evaluation datasets (validation and test sets) by name, such as `{val: val.npz}`. "
        "Each is written like `data.train`.",
    )
    dir: Annotated[str | None, Trait.UNRECORDED] = Field(
        None,
        min_length=1,
        description="The folder or URL that relative data paths are resolved against. Data functions and "
        "callbacks receive it if they have a parameter called `data_dir`.",
    )
    split: Split | None = None
    preprocess: Code | None = Field(
        None,
        description="A preprocessing function for all data: training, evaluation and prediction. It has a "
        "parameter called either `example` or `batch`.",
    )
    transform: Code | None = Field(
        None,
        description="A data augmentation function, applied to the training data only. It takes `(example, "
        "rng)` or `(batch, rng)`.",
    )

    @property
    def set_names(self) -> list[str]:
        return [*(self.split.shares if self.split else ()), *self.eval]

    @pydantic.model_validator(mode="after")
    def _check_names_differ(self) -> Self:
        for name in self.eval:
            if self.split and name in self.split.shares:
                repair = f"Rename one of them, or remove this one with data.eval.{name}=null."
                raise UsageError(
                    f"data.split also creates a dataset with this name. {repair}", f"eval.{name}"
                )
        return self

    @pydantic.field_validator("eval", mode="before")
    @classmethod
    def _without_removed_sets(cls, sets: object) -> object:
        if sets is None:
            return {}
        if not isinstance(sets, dict) or "use" in sets or "path" in sets:
            raise UsageError(
                f"expected datasets by name, such as {{val: val.npz}}, but got {describe(sets)}."
            )
        return {name: data for name, data in sets.items() if data is not None}


class EvalBlock(EvalSettings):
    sets: dict[str, EvalSettings] = Field(
        {},
        description="Overrides the `eval` settings for individual evaluation datasets, such as `{test: "
        "{every: 5 epochs}}`.",
    )

    def of(self, name: str) -> EvalSettings:
        own = self.sets[name].model_dump(exclude_unset=True) if name in self.sets else {}
        return EvalSettings.parse(self.model_dump(exclude={"sets"}) | own)


class OptimizerBlock(OptimizerSettings):
    use: str | None = Field(
        None,
        exclude_if=lambda use: use is None,
        description="A function that builds a custom optimizer, as an alternative to `optimizer.name`. It "
        "is called with the other keys under `optimizer` as its arguments.",
    )


class Config(RunSettings):
    model: Code = Field(
        description="The model class, or a function that builds the model. Write `model.py:Net`, or `{use: "
        "model.py:Net, width: 32}` to pass arguments."
    )
    loss: Code = Field(
        description="The loss: a function of `(model, batch)` such as `model.py:loss`, or a built-in loss "
        "such as `onward.losses:Classification`."
    )
    predict: Annotated[Code | None, Trait.HARMLESS] = Field(
        None,
        description="The prediction function of `(model, batch)` that `onward predict` and `onward export` "
        'use. Defaults to `model(batch["x"])`.',
    )
    state: Code | None = Field(
        None,
        description="A function that builds non-trainable state (buffers) that the loss updates itself. The "
        "loss receives it as `state`, and returns the new value as its third result.",
    )
    context: Code | None = Field(
        None,
        description="A function that builds constant arrays or a second model, such as a teacher for "
        "distillation. The loss receives the result as `context`. It is neither trained nor saved.",
    )
    warm_start: WarmStart | None = None
    data: DataSettings = Field(
        description="The datasets and how they are loaded. It needs `train` and `batch_size`, and may have "
        "`eval`."
    )
    optimizer: OptimizerBlock = OptimizerBlock()
    eval: EvalBlock = EvalBlock()
    callbacks: list[CallbackCode] = Field(
        [],
        description="A list of callbacks: functions that are called at an interval during training. Write "
        "each as `{use: file.py:name, every: 1 epoch}`.",
    )
    gpu_memory: Annotated[float | None, Trait.UNRECORDED] = Field(
        None,
        gt=0,
        le=1,
        description="The largest fraction of each GPU's memory that the run may allocate, such as 0.5.",
    )
    stall_timeout: Annotated[Time, Trait.UNRECORDED] = Field(
        Span(15, "minute"),
        description="How long a multi-process run may go without completing a step before it is treated as "
        "hung, and fails.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        for word in ("epochs", "steps", "max_steps", "num_epochs"):
            if isinstance(value, dict) and word in value:
                unit = word.rpartition("_")[2]
                raise UsageError(f"unknown key. Write `duration: {value[word]} {unit}`.", word)
        match value:  # A removed evaluation set takes its own settings along.
            case {"data": {"eval": dict(sets)} as data, "eval": {"sets": dict(own), **shared}, **rest}:
                kept = {name: each for name, each in own.items() if sets.get(name, {}) is not None}
                return {**rest, "data": data, "eval": {**shared, "sets": kept}}
        return value

    @pydantic.model_validator(mode="after")
    def _check_set_names(self) -> "Config":
        names = self.data.set_names
        for name in self.eval.sets:
            if name not in names:
                raise UsageError(
                    f"there is no evaluation dataset with this name. {suggest(name, names)}",
                    f"eval.sets.{name}",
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
