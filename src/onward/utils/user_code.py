"""Tells the user's code from that of libraries, and finds the parts of it that a function can reach."""

import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from onward.utils.signatures import function_name

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/", "<")
_CONSTANT_TYPES = (bool, int, float, str)
_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 500  # A longer one holds data, and not layers or transforms.

Definition = FunctionType | type


def is_users(filename: str) -> bool:
    """Whether a source file is neither Python's, nor Onward's, nor an installed package's."""
    installed = {"site-packages", "dist-packages"} & set(Path(filename).parts)
    return not installed and not filename.startswith(_LIBRARY_FOLDERS)


def find_definitions(roots: Iterable[object]) -> list[Definition]:
    """Returns the user's functions and classes that these objects are, hold or refer to, even indirectly."""
    seen: dict[int, object] = {}
    pending = list(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        thing = pending.pop()
        if id(thing) not in seen and type(thing) not in _CONSTANT_TYPES:
            seen[id(thing)] = thing
            pending += _neighbours(thing)
    return [thing for thing in seen.values() if isinstance(thing, Definition) and _is_own(thing)]


def texts_of(definitions: Iterable[Definition]) -> dict[str, bytes]:
    """Returns the text of each definition by its name."""
    texts: dict[str, set[str]] = {}
    for definition in definitions:
        is_method = isinstance(definition, FunctionType) and _is_method(definition)
        if not is_method:  # Its class's text includes it.
            texts.setdefault(function_name(definition), set()).add(_text_of(definition))
    return {name: "".join(sorted(each)).encode() for name, each in texts.items()}


def constants_of(definitions: Iterable[Definition]) -> dict[str, bytes]:
    """Returns the value of each module variable with an upper-case name that these definitions read.

    Other variables may count or cache something, and differ from one start to the next.
    """
    values: dict[str, set[str]] = {}
    for function in definitions:
        read = _globals_read(function) if isinstance(function, FunctionType) else ()
        for name, value in read:
            if name.isupper() and value is not None and _is_constant(value):
                values.setdefault(name, set()).add(_spell(value))
    return {name: "".join(sorted(each)).encode() for name, each in values.items()}


def bound_arguments(function: object, depth: int = 3) -> bytes:
    """Spells the plain values that a callable carries: a `partial`'s, its defaults or its attributes."""
    if isinstance(function, functools.partial):
        values = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType):
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    elif isinstance(function, list | tuple):
        values = list(function[:_LONGEST_CONTAINER])
    elif callable(function) and not isinstance(function, type):
        attributes = getattr(function, "__dict__", {})
        values = [value for name, value in attributes.items() if not name.startswith("_")]
    else:
        return b""
    pieces = []
    for value in values:
        if _is_constant(value):
            pieces.append(_spell(value).encode())
        elif depth > 1:
            pieces.append(bound_arguments(value, depth - 1))
    return b",".join(pieces)


def _is_own(thing: Definition | ModuleType) -> bool:
    if isinstance(thing, FunctionType):
        name = thing.__globals__.get("__name__")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    if name == "__main__":  # A notebook has no file.
        return True
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    if file is None and isinstance(thing, FunctionType):
        file = thing.__code__.co_filename
    return file is not None and is_users(file)


def _is_method(function: FunctionType) -> bool:
    owner = function.__qualname__.rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


def _is_constant(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, tuple | list):
        return len(value) <= _LONGEST_CONTAINER and all(map(_is_constant, value))
    if _is_array(value):
        return bool(value.size <= _LONGEST_CONTAINER and value.dtype.kind in "biuf")
    return value is None or isinstance(value, _CONSTANT_TYPES)


def _is_array(value: object) -> bool:
    """It doesn't import NumPy, which `onward --help` must not wait for."""
    return type(value).__name__ == "ndarray"


def _spell(constant: Any) -> str:
    return repr(constant.tolist() if _is_array(constant) else constant)


def _neighbours(thing: object) -> list[object]:
    """The objects that `thing` leads to. A library's functions and classes lead only to what they wrap."""
    if isinstance(thing, dict):
        thing = list(thing.values())
    if isinstance(thing, list | tuple):
        return list(thing) if len(thing) <= _LONGEST_CONTAINER else []
    if isinstance(thing, ModuleType):
        return []
    if isinstance(thing, type):
        return [*thing.__bases__, *vars(thing).values()] if _is_own(thing) else []
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, FunctionType):
        if not _is_own(thing):
            return [vars(thing).get("__wrapped__")]
        read = [value for _, value in _globals_read(thing)]
        return [*read, *_closed_over(thing), thing.__defaults__, thing.__kwdefaults__]
    # Layers and transforms are callable, and datasets have a length. Looking into other objects of a library
    # might never end.
    if callable(thing) or _is_own(type(thing)) or isinstance(thing, Iterable | Sized):
        return [type(thing), getattr(thing, "__dict__", None)]
    return []


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _globals_read(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yields what a function's names stand for in its module, and in the user's modules that it names."""
    names = sorted({name for code in _with_inner_code(function.__code__) for name in code.co_names})
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for name in names:
            value = namespace.get(name)
            if not isinstance(value, ModuleType):
                yield name, value
            elif _is_own(value) and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _text_of(definition: Definition) -> str:
    # Python gives a lambda's whole line as its source, and that line may also set the duration.
    if definition.__name__ != "<lambda>":
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            return inspect.getsource(definition)
    # A class that was defined in a notebook has no source, but its methods have their bytecode.
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [member for member in members if isinstance(member, FunctionType)]
    codes = [code for function in functions for code in _with_inner_code(function.__code__)]
    return repr([(code.co_code, code.co_names, list(filter(_is_constant, code.co_consts))) for code in codes])
