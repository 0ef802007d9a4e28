"""Makes the API reference from the public docstrings."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import griffe

import onward
from onward.data.schema import FieldSpec
from onward.warm_start.match import LoadReport

INTRODUCTION = """\
# Python API

<!-- `make docs` writes this page. To change it, edit the docstrings in the source code. -->

This page describes everything that you can import from `onward`. Anything that is not listed here is
private, and may change. For a first example, see [Training with fit](../guides/training.md).
"""

# These are returned by public functions, but are not exported.
RESULT_TYPES = [FieldSpec, LoadReport]

# Users call the methods of these classes. The other classes' methods are for the trainer.
CLASSES_WITH_METHODS = [onward.Trainer, onward.RunView]

_LONGEST_SIGNATURE = 88
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
_PATH_OF_A_PAGE = re.compile(r"`docs/([\w/-]+\.md)`")
_SECTION_TITLES = {
    "parameters": "Arguments",
    "other parameters": "Keyword arguments",
    "attributes": "Attributes",
    "raises": "Raises",
}


def public_objects() -> dict[str, Any]:
    """Returns every exported class and function by its name below `onward`, in the page's order."""
    names = sorted(set(onward.__all__) - {"__version__", "losses"}, key=_position)
    objects = {name: getattr(onward, name) for name in names}
    losses = {f"losses.{name}": getattr(onward.losses, name) for name in onward.losses.__all__}
    errors = {name: each for name, each in objects.items() if name.endswith("Error")}
    others = {name: each for name, each in objects.items() if name not in errors}
    return others | losses | errors


def render() -> str:
    """Returns the page as Markdown."""
    blocks = [INTRODUCTION.strip()]
    for name, thing in public_objects().items():
        blocks.append(f"## {name}")
        if thing is not onward.RunView and not name.endswith("Error"):
            blocks.append(_signature(f"onward.{name}", thing))
        blocks += _description(thing)
        if thing in CLASSES_WITH_METHODS:
            blocks += _members(thing)
    for result_type in RESULT_TYPES:
        blocks += [f"## {result_type.__name__}", *_description(result_type)]
    page = "\n\n".join(blocks) + "\n"
    return _PATH_OF_A_PAGE.sub(r"[\g<0>](../\1)", page)


def _position(name: str) -> tuple[bool, bool, str]:
    """Puts `Trainer` first, then the other classes, and then the functions."""
    return name != "Trainer", name.islower(), name


def _members(cls: type) -> Iterator[str]:
    """Describes the methods and then the properties, each in the order of the source code."""
    members = {name: member for base in cls.__mro__ for name, member in vars(base).items()}
    public = {name: member for name, member in members.items() if not name.startswith("_")}
    for name, member in sorted(public.items(), key=lambda item: isinstance(item[1], property)):
        yield f"### {cls.__name__}.{name}"
        if cls is not onward.Trainer and member is getattr(onward.Trainer, name, None):
            yield f"This works like [`Trainer.{name}`](#trainer{name})."
            continue
        if not isinstance(member, property):
            yield _signature(f"{cls.__name__}.{name}", member)
        yield from _description(member)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns a function's parameters. A built-in loss declares its own as fields."""
    fields = getattr(function, "model_fields", None)
    if fields:
        kind = inspect.Parameter.KEYWORD_ONLY
        return [inspect.Parameter(name, kind, default=field.default) for name, field in fields.items()]
    parameters = inspect.signature(function).parameters
    return [parameter for name, parameter in parameters.items() if name != "self"]


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Shows how to call a function. It leaves the types to the descriptions of the arguments."""
    arguments = []
    for parameter in parameters_of(function):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        arguments.append(str(parameter.replace(annotation=parameter.empty)))
    arguments = [argument.replace("'", '"') for argument in arguments]  # As the formatter writes them.
    call = f"{name}({', '.join(arguments)})"
    if len(call) > _LONGEST_SIGNATURE:
        lines = [f"    {argument}," for argument in arguments]
        call = "\n".join([f"{name}(", *lines, ")"])
    return f"```py\n{call}\n```"


def _description(thing: object) -> Iterator[str]:
    docstring = griffe.Docstring(inspect.getdoc(thing) or "")
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    sections = docstring.parse("google", **options)
    # The description and the examples come before the lists, wherever the docstring has them.
    sections.sort(key=lambda section: section.kind.value not in ("text", "examples"))
    for section in sections:
        kind = section.kind.value
        if kind == "text":
            yield _fence_doctests(section.value)
        elif kind == "examples":
            yield from (_fence_doctests(text) for _, text in section.value)
        elif kind == "returns":
            # The parser takes any words before a colon for the name of a type.
            result = section.value[0]
            text = ": ".join(filter(None, [result.annotation, result.description]))
            yield f"**Returns:** {_one_line(text)}"
        else:
            yield f"**{_SECTION_TITLES[kind]}:**"
            items = [f"- `{_label(item)}`: {_one_line(item.description)}" for item in section.value]
            yield "\n".join(items)


def _fence_doctests(text: str) -> str:
    return _DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _label(item: griffe.DocstringElement) -> str:
    """An argument or attribute has a name, and an exception has only its type."""
    return str(getattr(item, "name", item.annotation))
