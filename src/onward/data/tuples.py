"""Names for the fields of data that has none, so that a mask can be named after its field."""

import collections
import functools
from typing import Any, cast

import jax

from onward.trees import KeyPath, path_name


def _position_name(position: int) -> str:
    return ("x", "y")[position] if position < 2 else f"field_{position}"


def field_name(path: KeyPath) -> str:
    """A bare array is `x`, and a tuple is `(x, y, field_2, ...)`."""
    if path and isinstance(path[0], jax.tree_util.SequenceKey):
        path = (jax.tree_util.DictKey(_position_name(path[0].idx)), *path[1:])
    return path_name(path) if path else "x"


def by_field(fields: Any) -> dict[str, Any]:
    return {field_name(path): rows for path, rows in jax.tree.leaves_with_path(fields)}


def names_in(fields: tuple[Any, ...]) -> tuple[str, ...]:
    return getattr(fields, "_fields", None) or tuple(map(_position_name, range(len(fields))))


def named_tuple(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _class_with(names)(*values)


@functools.cache
def _class_with(names: tuple[str, ...]) -> Any:
    kind = cast(Any, collections.namedtuple)("Batch", names)
    kind.__reduce__ = lambda batch: (named_tuple, (names, tuple(batch)))  # For its way back from a worker.
    return kind
