"""Walks a config's plain values."""

from collections.abc import Callable, Iterator
from typing import Any


def texts(values: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each piece of text in `values`, with the keys that lead to it."""
    if isinstance(values, str):
        yield path, values
    elif isinstance(values, dict | list):
        for name, item in values.items() if isinstance(values, dict) else enumerate(values):
            yield from texts(item, (*path, str(name)))


def map_texts(function: Callable[[object, str], str], values: Any, name: object = None) -> Any:
    """`values` with each piece of text replaced by `function(its key, the text)`."""
    if isinstance(values, dict):
        return type(values)({key: map_texts(function, item, key) for key, item in values.items()})
    if isinstance(values, list):
        return [map_texts(function, item) for item in values]
    return function(name, values) if isinstance(values, str) else values


def references(values: Any) -> Iterator[tuple[str, str]]:
    """Each `use` in a config, with the key of its block."""
    return ((".".join(path[:-1]), text) for path, text in texts(values) if path[-1] == "use")
