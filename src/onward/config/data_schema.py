"""The keys of a config's `data` block."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from onward.config.objects import Code, Open
from onward.data.readers import FileOptions
from onward.data.settings import PREPROCESS, Loading, Split, check_mix
from onward.errors import UsageError, suggest
from onward.settings import Trait, describe


class Data(Open):
    """`{path: file}`, `{use: name, ...}` or `{mix: {name: dataset, ...}, weights: {name: number, ...}}`."""

    use: str | None = Field(None, exclude_if=lambda use: use is None)

    @classmethod
    def expand(cls, value: object) -> dict[str, Any]:
        if not isinstance(value, dict) or not value:
            raise UsageError(f"expected a file's path or {{use: data.py:load}}, but got {describe(value)}.")
        if value.get("use") is None and value.keys() & {"mix", "weights"}:
            return cls._checked_mix(value)
        if value.get("use") is None:
            known = ["path", *FileOptions.model_fields]
            for name in value:
                if name not in known:
                    raise UsageError(
                        f"unknown key. {suggest(name, ['path', 'use', 'mix', *known[1:]])}", str(name)
                    )
            if "path" not in value:
                raise UsageError("required, but not given. Add the file's path.", "path")
            FileOptions.parse({name: item for name, item in value.items() if name not in ("path", "use")})
            if not isinstance(value["path"], str):
                raise UsageError(f"expected text, but got {describe(value['path'])}.", "path")
        return value

    @classmethod
    def _checked_mix(cls, block: dict[str, Any]) -> dict[str, Any]:
        """Returns the block without the datasets that are set to null, and without their weights."""
        parts = block.get("mix")
        weights = block.get("weights")
        others = {name: item for name, item in block.items() if name not in ("mix", "weights")}
        if parts is None and weights is None:
            return cls.expand(others)
        if parts is None:
            problem = "this key goes with `mix`. For a table's column of sample weights, write `weight`."
            raise UsageError(problem, "weights")
        for name, item in others.items():
            if item is not None:
                repair = "Move it into one of the datasets under `mix`, or set it to null."
                raise UsageError(f"only `weights` can stand beside `mix`. {repair}", str(name))
        if isinstance(parts, dict):
            removed = [name for name, part in parts.items() if part is None]
            parts = {name: part for name, part in parts.items() if name not in removed}
            if isinstance(weights, dict):
                weights = {name: weight for name, weight in weights.items() if name not in removed}
        check_mix(parts, weights, "mix")
        parts = {name: cls.parse(part, f"mix.{name}").model_dump() for name, part in parts.items()}
        return {"mix": parts, "weights": weights}

    @property
    def parts(self) -> dict[str, "Data"]:
        """The datasets of a mix by name. Any other dataset has none."""
        parts = {} if self.use else self.arguments.get("mix", {})
        return {name: Data.parse(part) for name, part in parts.items()}

    def unmixed(self, key: str) -> dict[str, "Data"]:
        """Returns the files and functions that this dataset is made of, by their keys from `key` down."""
        found: dict[str, Data] = {}
        for name, part in self.parts.items():
            found |= part.unmixed(f"{key}.mix.{name}")
        return found or {key: self}

    @property
    def path(self) -> str | None:
        return None if self.use else self.arguments.get("path")

    @property
    def options(self) -> FileOptions:
        return FileOptions.parse({name: value for name, value in self.arguments.items() if name != "path"})


class DataSettings(Loading):
    train: Data = Field(
        description="The training dataset: a path, a URL, a path with reader options as in `{path: ..., "
        "option: value}`, a function that returns a dataset, as in `{use: data.py:load}`, or a weighted mix "
        "of datasets, as in `{mix: {web: web.npz, code: code.npz}, weights: {web: 0.8, code: 0.2}}`."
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
    transform: Code | list[Code | Literal["preprocess"]] | None = Field(
        None,
        description="A data augmentation function, applied to the training data only. It takes `(example, "
        "rng)` or `(batch, rng)`. It may also be a list of such functions and of Keras layers, such as "
        "`keras.layers:RandomFlip`. `preprocess` runs first, unless the list has that word in another place.",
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

    @pydantic.model_validator(mode="after")
    def _check_evaluation_is_unweighted(self) -> Self:
        for name, data in self.eval.items():
            if data.parts and data.arguments["weights"]:
                problem = "evaluation reads every example once, so weights have no effect. Remove them."
                raise UsageError(problem, f"eval.{name}.weights")
        return self

    @pydantic.field_validator("transform", mode="before")
    @classmethod
    def _parse_transforms(cls, given: object) -> object:
        """Pydantic's own error for a union would name its members, and not the key at fault."""
        if not isinstance(given, list):
            return None if given is None else Code.parse(given)
        return [item if item == PREPROCESS else Code.parse(item, str(n)) for n, item in enumerate(given)]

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
