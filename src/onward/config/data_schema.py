"""The keys of a config's `data` block."""

from typing import Annotated, Self

import pydantic
from pydantic import Field

from onward.config.objects import Code, Open
from onward.data.readers import FileOptions
from onward.data.settings import Loading, Split
from onward.errors import UsageError, suggest
from onward.settings import Trait, describe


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
        return [*(self.split.names if self.split else ()), *self.eval]

    @pydantic.model_validator(mode="after")
    def _check_names_differ(self) -> Self:
        for name in self.eval:
            if self.split and name in self.split.names:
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
