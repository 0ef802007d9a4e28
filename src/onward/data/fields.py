"""A batch's fields: the ragged kind, and the names of those that the data leaves unnamed."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from onward.data.sampler import Indices
from onward.utils.trees import KeyPath, path_name


class Ragged:
    """The examples end to end in `values`, which may be a memory map, and where each starts."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray, starts: np.ndarray | None = None) -> None:
        self.values, self.lengths = values, np.asarray(lengths, np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths if starts is None else starts

    @classmethod
    def of(cls, rows: Sequence[Any]) -> "Ragged":
        """Raises `ValueError` if the rows differ in more than their length."""
        arrays = [np.asarray(row) for row in rows]
        if not all(array.ndim for array in arrays):
            raise ValueError("a row is a single value")
        # An empty list has neither the others' type nor their shape.
        filled = [array for array in arrays if len(array)] or arrays[:1]
        return cls(np.concatenate(filled), np.array([len(array) for array in arrays]))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: Indices) -> "Ragged":
        return Ragged(self.values, self.lengths[indices], self.starts[indices])

    def rows(self) -> list[np.ndarray]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [np.array(self.values[start : start + length]) for start, length in spans]

    def padded(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows with zeros after them, and the mask of what is real."""
        mask = np.arange(width) < self.lengths[:, None]
        rows = np.zeros((len(self), width, *self.values.shape[1:]), self.dtype)
        rows[mask] = self.values[(self.starts[:, None] + np.arange(width))[mask]]
        return rows, mask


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
