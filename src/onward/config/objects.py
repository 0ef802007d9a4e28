"""Turns `{use: file.py:name, ...}` into the object that it names."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import Field

from onward.config.imports import resolve
from onward.errors import UsageError, brief
from onward.settings import Settings, describe
from onward.utils.signatures import checked_arguments, named_parameters, requested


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


def bind(reference: str, arguments: Mapping[str, Any], key: str, also: tuple[str, ...] = ()) -> Any:
    """The named object, with the config's arguments checked and attached."""
    target = resolve(reference, key)
    if not arguments:
        return target
    if not callable(target):
        raise UsageError(f"{reference} is {brief(target)}, which takes no arguments. Remove them.", key)
    values = {name: resolve_arguments(value, f"{key}.{name}") for name, value in arguments.items()}
    return functools.partial(target, **checked_arguments(target, values, key, also))


def offer(target: Any, arguments: Mapping[str, Any], offered: Mapping[str, Any]) -> Any:
    """`target` with those of `offered` that it names, and that the config doesn't give."""
    named = named_parameters(target).keys() if callable(target) else set()
    wanted = offered.keys() & named - arguments.keys()
    return functools.partial(target, **{name: offered[name] for name in wanted}) if wanted else target


def call(
    reference: str, arguments: Mapping[str, Any], key: str, also: tuple[str, ...] = (), **offered: Any
) -> Any:
    """What the named function returns, or the named object itself if it is no function."""
    target = offer(bind(reference, arguments, key, also), arguments, offered)
    if not callable(target):
        return target
    requested(target, key, (), offered=())
    return target()


def resolve_arguments(value: Any, key: str) -> Any:
    """Inside arguments, `{use: name}` is that object, and `{use: name, ...}` is the result of calling it."""
    if isinstance(value, dict) and isinstance(value.get("use"), str):
        arguments = {name: item for name, item in value.items() if name != "use"}
        if arguments and key.startswith(("loss.metrics.", "generate.metrics.")):
            metric = bind(value["use"], arguments, key)
            # A metric still needs its predictions, while a function that builds one needs nothing more.
            if any(each.default is each.empty for each in named_parameters(metric).values()):
                return metric
        return call(value["use"], arguments, key) if arguments else resolve(value["use"], key)
    if isinstance(value, dict):
        return {name: resolve_arguments(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [resolve_arguments(item, f"{key}.{index}") for index, item in enumerate(value)]
    return value


def build_function(code: Code, key: str, also: tuple[str, ...] = (), **offered: Any) -> Any:
    """A loss, a predict function or a callback. A class gets the arguments, and its instance is called."""
    if inspect.isclass(resolve(code.use, key)):
        return call(code.use, code.arguments, key, also, **offered)
    return offer(bind(code.use, code.arguments, key, also), code.arguments, offered)
