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
    """A field whose rows differ in length. Indexing it picks rows, and copies no values.

    Attributes:
        values: The rows end to end. It may be a memory map.
        lengths: Each row's length.
        starts: Where each row starts in `values`.
    """

    def __init__(self, values: np.ndarray, lengths: np.ndarray, starts: np.ndarray | None = None) -> None:
        self.values = values
        self.lengths = np.asarray(lengths, np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths if starts is None else starts

    @classmethod
    def of(cls, rows: Sequence[Any]) -> "Ragged":
        """Joins a list of rows, or raises `ValueError` if they differ in more than their length."""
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
        """Returns a copy of each row."""
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [np.array(self.values[start : start + length]) for start, length in spans]

    def padded(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows padded with zeros to `width`, and a mask that is true for the real values."""
        mask = np.arange(width) < self.lengths[:, None]
        rows = np.zeros((len(self), width, *self.values.shape[1:]), self.dtype)
        positions = self.starts[:, None] + np.arange(width)
        rows[mask] = self.values[positions[mask]]
        return rows, mask


def _position_name(position: int) -> str:
    return ("x", "y")[position] if position < 2 else f"field_{position}"


def field_name(path: KeyPath) -> str:
    """Names the field at a pytree's path. A bare array is `x`, and a tuple is `(x, y, field_2, ...)`."""
    if path and isinstance(path[0], jax.tree_util.SequenceKey):
        path = (jax.tree_util.DictKey(_position_name(path[0].idx)), *path[1:])
    return path_name(path) if path else "x"


def by_field(fields: Any) -> dict[str, Any]:
    """Flattens a batch or an example into a dict, with the names that `field_name` gives."""
    return {field_name(path): rows for path, rows in jax.tree.leaves_with_path(fields)}


def names_in(fields: tuple[Any, ...]) -> tuple[str, ...]:
    """Returns a named tuple's own names, or `x`, `y`, `field_2` and so on for a plain tuple."""
    return getattr(fields, "_fields", None) or tuple(map(_position_name, range(len(fields))))


def named_tuple(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Makes a named tuple that can be pickled. The same names always give the same class."""
    return _batch_class(names)(*values)


@functools.cache
def _batch_class(names: tuple[str, ...]) -> Any:
    batch_class = cast(Any, collections.namedtuple)("Batch", names)
    # A batch is pickled on its way back from a worker, and pickle can't find this class by its name.
    batch_class.__reduce__ = lambda batch: (named_tuple, (names, tuple(batch)))
    return batch_class


def tensor_to_numpy(tensor: Any) -> np.ndarray:
    """Returns a tensor's values, on whichever device it is. NumPy has no bfloat16."""
    if str(tensor.dtype) == "torch.bfloat16":
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))
