"""The user's functions ask for things by naming them as parameters."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from onward.errors import UsageError, brief, suggest
from onward.settings import as_whole, describe

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def function_name(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    partial = function if isinstance(function, functools.partial) else functools.partial(function)
    if inspect.isclass(partial.func) and inspect.isfunction(partial.func.__init__):
        # NNX's metaclass would answer with its own (*args, **kwargs).
        function = functools.partial(partial.func.__init__, None, *partial.args, **partial.keywords)
    if function_name(function) == "make_with_state_impl":  # Equinox's wrapper hides the signature too.
        inner = inspect.getclosurevars(partial.func).nonlocals.get("make_model", lambda **kwargs: None)
        return signature_of(functools.partial(inner, *partial.args, **partial.keywords))
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-in functions have none, and are taken to accept anything.
        return inspect.signature(lambda *args, **kwargs: None)


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = signature_of(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind not in _VARIADIC}


def requested(
    function: Callable[..., Any], key: str, positional: tuple[str, ...], offered: Collection[str]
) -> dict[str, bool]:
    """Which of `offered` the function names after its `positional` arguments, and whether it needs each."""
    if not callable(function):
        raise UsageError(f"expected a function of ({', '.join(positional)}), but got {brief(function)}.", key)
    name, signature = function_name(function), signature_of(function)
    try:
        taken = set(signature.bind_partial(*positional).arguments)
    except TypeError:
        repair = f" It is a class: pass an instance, {name}()." if inspect.isclass(function) else ""
        raise UsageError(
            f"{name}{signature} must take ({', '.join(positional)}) first.{repair}", key
        ) from None
    if isinstance(function, functools.partial):
        taken |= set(function.keywords)
    wanted = {}
    for parameter in named_parameters(function).values():
        if parameter.name in taken:
            continue
        required = parameter.default is parameter.empty
        if parameter.name in offered:
            wanted[parameter.name] = required
        elif required:
            others = f" Or ask for something that Onward passes. {suggest(parameter.name, offered)}"
            problem = f"{name} needs the argument {parameter.name!r}. Give it a value or a default."
            raise UsageError(problem + (others if offered else ""), key)
    return wanted


def checked_arguments(
    function: Callable[..., Any], arguments: dict[str, Any], key: str, also: Collection[str] = ()
) -> dict[str, Any]:
    """Refuses a keyword argument that `function` doesn't take, or a plain value of the wrong type.

    Returns the arguments, with `1e3` made an integer where one is needed. `also` names the keys that may
    stand beside them, for suggestions.
    """
    parameters, name, checked = named_parameters(function), function_name(function), dict(arguments)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in signature_of(function).parameters.values())
    for argument, value in arguments.items():
        if argument not in parameters and not open_ended:
            problem = f"{name} has no such argument. {suggest(argument, [*also, *parameters])}"
            raise UsageError(problem, f"{key}.{argument}")
        if argument in parameters and (expected := _mismatch(parameters[argument], value)):
            checked[argument] = as_whole(value)
            if _mismatch(parameters[argument], checked[argument]):
                raise UsageError(
                    f"{name} expects {expected}, but got {describe(value)}.", f"{key}.{argument}"
                )
    return checked


_PLAIN_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("true or false", (bool,)),
    "int": ("a whole number", (int,)),
    "float": ("a number", (int, float)),
    "str": ("text", (str,)),
}


def _mismatch(parameter: inspect.Parameter, value: object) -> str | None:
    """What was expected, if the parameter's annotation or else its default rules `value` out."""
    if type(value) not in (bool, int, float, str, list, dict):
        return None
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    kind = annotation.replace(" ", "").removesuffix("|None")
    if kind not in _PLAIN_TYPES and isinstance(value, str):
        # Weaker hints rule out text alone: `rate=0` may well take 0.5, and a union may take anything in it.
        words = {*re.findall(r"\w+", str(parameter.annotation)), type(parameter.default).__name__}
        hinted = [name for name in ("float", "int", "bool") if name in words]
        kind = hinted[0] if hinted and not words & {"str", "Any", "Literal"} else ""
    description, accepted = _PLAIN_TYPES.get(kind, ("", (type(value),)))
    return None if type(value) in accepted else description
