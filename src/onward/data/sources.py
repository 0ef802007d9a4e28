"""Data sets behind one interface: a length, and the batch at given indices."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.data.order import Indices
from onward.data.seeding import borrowed_globals
from onward.errors import UsageError, brief, listing
from onward.trees import KeyPath, named_leaves, path_name


@dataclass(frozen=True)
class FieldSpec:
    """One field of a single example, without the batch axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def resembles(self, other: "FieldSpec") -> bool:
        return (self.shape, self.dtype.kind) == (other.shape, other.dtype.kind)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Spec = Mapping[str, FieldSpec]


class Source(ABC):
    def __init__(self, size: int, key: str, label: str) -> None:
        self.size = size
        self.key = key  # The argument or config key that gave the data.
        self.label = label  # How messages refer to it.
        self.checksum: str | None = None  # Of its file, where one comes cheaply.
        if size == 0:
            raise self.error("has no examples. Check the path, and any filter or split that made it.")

    @abstractmethod
    def _gather(self, indices: Indices) -> Any: ...

    def _seeded(self, seed: int, purpose: str, index: int) -> contextlib.AbstractContextManager[None]:
        return borrowed_globals(seed, purpose, index)

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.label} {problem}", self.key)

    def training_batch(self, indices: Indices, seed: int, step: int) -> Any:
        with self._seeded(seed, "train", step):
            return self._gather(indices)

    def batch_in_order(self, index: int, batch_size: int, seed: int) -> Any:
        """The last batch is short, never padded."""
        with self._seeded(seed, "evaluate", index):
            return self._gather(np.arange(index * batch_size, min((index + 1) * batch_size, self.size)))

    def head(self, examples: int) -> "Source":
        """The same data, cut off after so many examples."""
        head = copy.copy(self)
        head.size = min(self.size, examples)
        return head

    def count_batches(self, batch_size: int) -> int:
        return -(-self.size // batch_size)

    def batches_in_order(self, batch_size: int, seed: int) -> Iterator[Any]:
        for index in range(self.count_batches(batch_size)):
            yield self.batch_in_order(index, batch_size, seed)

    def spec(self, seed: int) -> Spec:
        return spec_of(self.batch_in_order(0, 1, seed))

    @contextlib.contextmanager
    def compared_with(self, training: Spec, seed: int) -> Iterator[None]:
        """Where code that works on the training data fails on this data, says how the two differ.

        Differing isn't wrong in itself: inputs need no labels, and evaluation may use longer sequences.
        """
        own = self.spec(seed)
        try:
            yield
        except Exception as error:
            missing = [name for name in training if name not in own]
            if isinstance(error, KeyError) and error.args and error.args[0] in missing:
                problem = f"has no field {error.args[0]!r}, only {listing(map(repr, own))}."
                raise self.error(f"{problem} Name its fields like the training data's.") from error
            for name, field in own.items():
                if isinstance(error, TypeError | ValueError) and not field.resembles(
                    training.get(name, field)
                ):
                    problem = (
                        f"has {name!r} as {field} per example, but the training data has {training[name]}."
                    )
                    cause = f"That fails with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
                    raise self.error(f"{problem} Prepare both alike. {cause}") from error
            raise


def spec_of(batch: Any) -> Spec:
    canonical = jax.dtypes.canonicalize_dtype
    return {
        name: FieldSpec(rows.shape[1:], np.dtype(canonical(rows.dtype)))
        for name, rows in named_leaves(batch).items()
    }


class ArraySource(Source):
    """A nest of arrays that share their first axis."""

    def __init__(self, fields: Any, key: str, label: str) -> None:
        self.key, self.label = key, label
        fields = jax.tree.map_with_path(self._as_array, _plain(fields), is_leaf=_is_list)
        lengths = {name: len(rows) for name, rows in named_leaves(fields).items()}
        if len(set(lengths.values())) > 1:
            counts = listing(f"{name!r} has {length:,} rows" for name, length in lengths.items())
            raise self.error(f"has fields of unequal length: {counts}. Give each one row per example.")
        super().__init__(next(iter(lengths.values()), 0), key, label)
        self._arrays, self._structure = jax.tree.flatten(_without_text(fields, self))

    def _as_array(self, path: KeyPath, rows: Any) -> np.ndarray:
        try:
            array = np.asarray(rows)
        except ValueError:
            problem = f"has rows of different shapes in its field {path_name(path)!r}."
            raise self.error(f"{problem} Pad them to one shape.") from None
        if array.ndim == 0:
            problem = f"has a single value, {brief(rows)}, as its field {path_name(path)!r}."
            raise self.error(f"{problem} Remove it, or give it one row per example.")
        return array

    def _gather(self, indices: Indices) -> Any:
        return jax.tree.unflatten(self._structure, [_native(rows[indices]) for rows in self._arrays])

    def _seeded(self, seed: int, purpose: str, index: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # No code of the user's runs here.


class IndexedSource(Source):
    """Anything with `len(data)` and `data[i]`, read one example at a time."""

    def __init__(self, examples: Any, key: str, label: str) -> None:
        super().__init__(len(examples), key, label)
        self._examples = examples

    def _gather(self, indices: Indices) -> Any:
        examples = [self._read(index) for index in indices.tolist()]
        shapes = [(structure, [leaf.shape for leaf in leaves]) for leaves, structure in examples]
        for position, shape in enumerate(shapes):
            if shape != shapes[0]:
                one, other = (f"example {indices[i]} has {_outline(*examples[i])}" for i in (0, position))
                raise self.error(f"has uneven examples: {one}, but {other}. Give all the same shapes.")
        columns = zip(*(leaves for leaves, _ in examples), strict=True)
        return _without_text(jax.tree.unflatten(examples[0][1], map(np.stack, columns)), self)

    def _read(self, index: int) -> tuple[list[np.ndarray], Any]:
        try:
            example = self._examples[index]
            if _lists_fields(example):
                example = tuple(example)
            leaves, structure = jax.tree.flatten(_plain(example), is_leaf=_is_list)
            return [np.asarray(leaf) for leaf in leaves], structure
        except Exception as error:
            error.add_note(f"Onward was reading example {index} of {self.key}.")
            raise


def open_source(data: Any, key: str, label: str = "the data") -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, Mapping | tuple | np.ndarray | jax.Array):
        return ArraySource(data, key, label)
    sized = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if sized and not isinstance(data, str | bytes) and not hasattr(data, "columns"):
        return IndexedSource(data, key, label)
    raise UsageError(
        f"{label} is a {type(data).__name__}. Give a dict of arrays, such as {{'x': inputs, 'y': labels}}, "
        "or an object with len(data) whose data[i] is one example.",
        key,
    )


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _lists_fields(example: Any) -> bool:
    """Whether it is `[x, y]`, and not one vector."""
    # Types first: asking NumPy about each of a thousand tokens would cost more than stacking them.
    if not _is_list(example) or all(map(np.isscalar, {type(item): item for item in example}.values())):
        return False
    return any(np.ndim(item) for item in example)


def _plain(node: Any) -> Any:
    """JAX sees into dicts, but not into other mappings such as an open .npz file."""
    return {name: _plain(value) for name, value in node.items()} if isinstance(node, Mapping) else node


def _native(rows: np.ndarray) -> np.ndarray:
    return rows if rows.dtype.isnative else rows.astype(rows.dtype.newbyteorder("="))


def _without_text(fields: Any, source: Source) -> Any:
    """A device holds only numbers, so ids and file names reach the loss as `None`."""

    def keep(path: KeyPath, rows: np.ndarray) -> np.ndarray | None:
        if rows.dtype.kind in "SUT" or (rows.dtype.kind == "O" and isinstance(rows.flat[0], str)):
            return None
        if rows.dtype.kind in "OMm" or rows.dtype.names:
            problem = f"has values of type {rows.dtype} in its field {path_name(path)!r}."
            raise source.error(f"{problem} Convert them to arrays of numbers, all of one shape.")
        return rows

    numeric = jax.tree.map_with_path(keep, fields)
    if not jax.tree.leaves(numeric):
        raise source.error("has no field that holds numbers. Encode its text as numbers first.")
    return numeric


def _outline(leaves: list[np.ndarray], structure: Any) -> str:
    fields = named_leaves(jax.tree.unflatten(structure, leaves))
    return listing(f"{name}{list(leaf.shape)}" for name, leaf in fields.items())
