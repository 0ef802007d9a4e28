"""Reads the signatures of the user's functions, which ask for things by naming them as parameters."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from onward.errors import UsageError, brief, suggest
from onward.settings import as_whole, describe

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# By the name of an annotation: how a message describes it, and the types that it accepts.
_PLAIN_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("true or false", (bool,)),
    "int": ("a whole number", (int,)),
    "float": ("a number", (int, float)),
    "str": ("text", (str,)),
}

_ADVICE_FOR_OTHER_LIBRARIES = {
    ("model", "batch"): "Use a built-in loss such as onward.losses.Classification(), or call it on the "
    "model's outputs inside such a function.",
    ("run",): "Use the `early_stopping`, `checkpoint` and `log` settings, or write such a function.",
}


def function_name(function: object) -> str:
    """Returns the name of a function, or of a callable object's class. It looks through `partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a callable's signature, even where NNX or Equinox hides it."""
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
    """Returns a callable's parameters by name, without `*args` and `**kwargs`."""
    parameters = signature_of(function).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind not in _VARIADIC}


def accepted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the `offered` keyword arguments that the function names."""
    parameters = named_parameters(function)
    return {name: value for name, value in offered.items() if name in parameters}


def requested(
    function: Callable[..., Any], key: str, positional: tuple[str, ...], offered: Collection[str]
) -> dict[str, bool]:
    """Finds out which of the `offered` arguments a function asks for.

    Args:
        function: The user's function.
        key: The setting that it was given as, which error messages name.
        positional: The names of the arguments that it must take first, by position.
        offered: The names of the keyword arguments that Onward can pass.

    Returns:
        For each offered name that the function has, whether it is required: that is, has no default.

    Raises:
        UsageError: If it isn't callable, lacks the positional parameters, or needs what isn't offered.
    """
    advice = _ADVICE_FOR_OTHER_LIBRARIES.get(positional)
    if advice and str(getattr(function, "__module__", "")).startswith(("keras.", "optax.losses.")):
        problem = f"{function_name(function)} can't be used here, because it isn't a function of"
        raise UsageError(f"{problem} ({', '.join(positional)}). {advice}", key)
    if not callable(function):
        raise UsageError(f"expected a function of ({', '.join(positional)}), but got {brief(function)}.", key)
    name = function_name(function)
    signature = signature_of(function)
    try:
        taken = set(signature.bind_partial(*positional).arguments)
    except TypeError:
        repair = f" It is a class: pass an instance, {name}()." if inspect.isclass(function) else ""
        problem = f"{name}{signature} must take ({', '.join(positional)}) first."
        raise UsageError(problem + repair, key) from None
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
            problem = f"{name} needs the argument {parameter.name!r}. Give it a value or a default."
            if offered:
                problem += (
                    f" Or rename it to an argument that Onward passes. {suggest(parameter.name, offered)}"
                )
            raise UsageError(problem, key)
    return wanted


def checked_arguments(
    function: Callable[..., Any], arguments: dict[str, Any], key: str, also: Collection[str] = ()
) -> dict[str, Any]:
    """Checks keyword arguments against a function's signature.

    Args:
        function: The function that is to take them.
        arguments: The keyword arguments.
        key: The block of settings that they come from, which error messages name.
        also: The other keys that may stand in that block, for suggestions.

    Returns:
        The arguments, with `1e3` made an integer where one is needed.

    Raises:
        UsageError: If the function doesn't take an argument, or a plain value has the wrong type.
    """
    name = function_name(function)
    parameters = named_parameters(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature_of(function).parameters.values())
    checked = dict(arguments)
    for argument, value in arguments.items():
        setting = f"{key}.{argument}"
        if argument in parameters:
            expected = _mismatch(parameters[argument], value)
            if expected:
                checked[argument] = as_whole(value)
                if _mismatch(parameters[argument], checked[argument]):
                    raise UsageError(f"{name} expects {expected}, but got {describe(value)}.", setting)
        elif not takes_any:
            hint = suggest(argument, [*also, *parameters])
            raise UsageError(f"{name} has no such argument. {hint}", setting)
    return checked


def _mismatch(parameter: inspect.Parameter, value: object) -> str | None:
    """Returns what was expected, if the parameter's annotation or else its default rules `value` out."""
    if type(value) not in (bool, int, float, str, list, dict):
        return None
    annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
    type_name = annotation.replace(" ", "").removesuffix("|None")
    if type_name in _PLAIN_TYPES:
        description, accepted = _PLAIN_TYPES[type_name]
        return None if type(value) in accepted else description
    # Weaker hints rule out text alone: `rate=0` may well take 0.5, and a union may take anything in it.
    hints = {*re.findall(r"\w+", str(parameter.annotation)), type(parameter.default).__name__}
    if isinstance(value, str) and hints.isdisjoint({"str", "Any", "Literal"}):
        for type_name in ("float", "int", "bool"):
            if type_name in hints:
                return _PLAIN_TYPES[type_name][0]
    return None
