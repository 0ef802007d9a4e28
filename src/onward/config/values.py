"""Walks a config's plain values."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def children(value: object) -> Iterable[tuple[object, object]]:
    """Returns the keys and values of a mapping, or the indices and items of a list. Nothing else has any."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def texts(values: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields the keys that lead to each string in `values`, and that string."""
    if isinstance(values, str):
        yield path, values
    for name, item in children(values):
        yield from texts(item, (*path, str(name)))


def map_texts(function: Callable[[object, str], str], values: object, name: object = None) -> Any:
    """Returns a copy of `values` in which each string is replaced by `function(its key, the string)`."""
    if isinstance(values, dict):
        return type(values)({key: map_texts(function, item, key) for key, item in values.items()})
    if isinstance(values, list):
        return [map_texts(function, item) for item in values]
    return function(name, values) if isinstance(values, str) else values


def references(values: object) -> Iterator[tuple[str, str]]:
    """Yields the dotted key of each block that names code, and its `use`, such as `model.py:Net`."""
    return ((".".join(path[:-1]), text) for path, text in texts(values) if path[-1] == "use")
