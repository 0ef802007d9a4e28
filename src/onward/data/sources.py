"""Data sets behind one interface: a length, and the examples at given indices."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from onward.data.fields import Ragged, by_field
from onward.data.sampler import Indices
from onward.errors import UsageError, brief, listing, suggest
from onward.utils.trees import KeyPath, named_leaves, path_name

ID = "id"

Encoding = dict[str, Any]  # What a reader learns from the training data, as JSON. It has a `reader` key.
Lengths = dict[str, np.ndarray]


class Source:
    """A subclass gives `examples`, or `columns` if it holds whole fields."""

    runs_user_code = False
    is_ready = False  # Whether a device can take its columns as they are.
    uneven_repair = "Give all the same shapes, or let them differ in their first axis only."

    def __init__(self, size: int | None, key: str, label: str) -> None:
        self.size = size  # None for a stream.
        self.key = key  # The argument or config key that gave the data.
        self.label = label  # How messages refer to it.
        self.checksum: str | None = None  # Of its file, where one comes cheaply.
        self.notes: list[str] = []  # What reading it skipped or filled in, to be said aloud.
        self.measured: dict[Any, Lengths] = {}
        self.blanks: dict[
            str, Any
        ] = {}  # The type and inner shape of measured fields, which `[]` doesn't show.
        if size == 0:
            raise self.error("has no examples. Check the path, and any filter or split that made it.")

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("a stream has no length")
        return self.size

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, rows: int | slice) -> Any:
        """For the user: one example or a slice's fields, as a trainer fitted to this data reads them."""
        data = self._self_encoded
        chosen = range(len(data))[rows]
        if isinstance(chosen, int):
            return data.examples(np.array([chosen]))[0]
        if not chosen:
            raise self.error(f"has {len(data):,} examples, and none in that slice. Give a wider one.")
        indices = np.asarray(chosen)
        if (columns := data.columns(indices)) is None:
            return jax.tree.map(_stacked, *map(plain, data.examples(indices)), is_leaf=is_list)
        return jax.tree.map(lambda rows: list(rows.rows()) if isinstance(rows, Ragged) else rows, columns)

    @functools.cached_property
    def _self_encoded(self) -> "Source":
        return self.encoded(self.own_encoding())

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.label} {problem}", self.key)

    def named(self, key: str) -> "Source":
        """The same data, blamed under `key` if it had none."""
        named = self if self.key else copy.copy(self)
        named.key = self.key or key
        return named

    def columns(self, indices: Indices) -> Any:
        """A nest of arrays and `Ragged`s, or None if the source has only examples."""
        return None

    def examples(self, indices: Indices) -> list[Any]:
        columns, structure = jax.tree.flatten(self.columns(indices))
        rows = (column.rows() if isinstance(column, Ragged) else column for column in columns)
        return [jax.tree.unflatten(structure, leaves) for leaves in zip(*rows, strict=True)]

    def lengths(self, also: Collection[str]) -> Lengths | None:
        """Those of the ragged fields and of `also`, if they are known without reading any example."""
        return None

    def field(self, name: str) -> np.ndarray:
        """One value for each example, to group by."""
        values = []
        for start in range(0, len(self), 256):
            for example in self.examples(np.arange(start, min(start + 256, len(self)))):
                values.append(np.asarray(self._pick(named_leaves(plain(example)), name)))
        return np.array(values)

    def _pick(self, fields: Mapping[str, Any], name: str) -> Any:
        if name not in fields:
            raise self.error(f"has no field {name!r} to split by. {suggest(name, fields)}")
        return fields[name]

    def origin(self, indices: Indices) -> Indices:
        """The same examples' indices in the data as the user gave it."""
        return indices

    def fit(self, rows: Callable[[], Indices]) -> Encoding | None:
        """What later inputs must be read with, learnt from these rows."""
        return None

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> "Source":
        """The data as a model gets it. Without `labelled`, labels may be left out, and no example is."""
        return self

    def own_encoding(self) -> Encoding | None:
        return self.fit(lambda: np.arange(len(self)))


class ArraySource(Source):
    """A nest of arrays that share their first axis."""

    def __init__(self, fields: Any, key: str, label: str) -> None:
        self.key, self.label = key, label
        self._fields = jax.tree.map_with_path(self._as_column, plain(fields), is_leaf=is_list)
        lengths = {name: len(rows) for name, rows in named_leaves(self._fields).items()}
        if len(set(lengths.values())) > 1:
            counts = listing(f"{name!r} has {length:,} rows" for name, length in lengths.items())
            raise self.error(f"has fields of unequal length: {counts}. Give each one row per example.")
        super().__init__(next(iter(lengths.values()), 0), key, label)
        self._columns, self._structure = jax.tree.flatten(self._fields)
        self.is_ready = all(
            isinstance(rows, np.ndarray) and rows.dtype.kind in "biufc" and rows.dtype.isnative
            for rows in self._columns
        )

    def _as_column(self, path: KeyPath, rows: Any) -> np.ndarray | Ragged:
        if isinstance(rows, Ragged):
            return rows
        if getattr(rows, "dtype", None) == np.object_ and np.ndim(rows) == 1:
            rows = list(rows) if len(rows) and np.ndim(next(iter(rows))) else rows
        try:
            array = np.asarray(rows)
        except ValueError:
            try:
                return Ragged.of(rows)
            except ValueError:
                problem = f"has rows of different shapes in its field {path_name(path)!r}."
                raise self.error(f"{problem} {self.uneven_repair}") from None
        if array.ndim == 0:
            problem = f"has a single value, {brief(rows)}, as its field {path_name(path)!r}."
            raise self.error(f"{problem} Remove it, or give it one row per example.")
        return array

    def sample_checksum(self) -> str:
        """Of each field's first and last rows, since a memory map must not be read whole."""
        fields = [rows.values if isinstance(rows, Ragged) else rows for rows in self.whole().values()]
        ends = [rows[part].flat[:4096].tobytes() for rows in fields for part in (slice(64), slice(-64, None))]
        return f"{zlib.crc32(b''.join(ends)):08x}"

    def whole(self) -> dict[str, Any]:
        return named_leaves(self._fields)

    def columns(self, indices: Indices) -> Any:
        return jax.tree.unflatten(self._structure, [rows[indices] for rows in self._columns])

    def lengths(self, also: Collection[str]) -> Lengths | None:
        return {
            name: rows.lengths if isinstance(rows, Ragged) else np.full(len(rows), rows.shape[1])
            for name, rows in by_field(self._fields).items()
            if not is_text(rows) and (isinstance(rows, Ragged) or (name in also and rows.ndim > 1))
        }

    def field(self, name: str) -> np.ndarray:
        return np.asarray(self._pick(self.whole(), name))


class IndexedSource(Source):
    """Anything with `len(data)` and `data[i]`: a list, or a data set of PyTorch, Hugging Face or Grain."""

    def __init__(self, examples: Any, key: str, label: str) -> None:
        super().__init__(len(examples), key, label)
        self._examples = examples
        self.runs_user_code = type(examples) is not list
        # One query for a batch is many times faster than one for each example.
        self._in_batches = type(examples).__module__.startswith("datasets.")

    def examples(self, indices: Indices) -> Any:
        if self._in_batches:
            with contextlib.suppress(Exception):  # Reading them one by one then finds out which it was.
                return self._examples.__getitems__(indices.tolist())
        return [self._read(index) for index in indices.tolist()]

    def _read(self, index: int) -> Any:
        try:
            example = self._examples[index]
        except Exception as error:
            error.add_note(f"Onward was reading example {index} of {self.key}.")
            raise
        if example is None:
            repair = "Leave it out of the data. After a Grain filter, call .to_iter_dataset()."
            raise self.error(f"has None as example {index}. {repair}")
        return example


class Subset(Source):
    def __init__(self, whole: Source, indices: Any, label: str) -> None:
        super().__init__(len(indices), whole.key, label)
        self._whole, self._indices = whole, indices
        self.checksum, self.notes, self.is_ready = whole.checksum, whole.notes, whole.is_ready
        self.runs_user_code, self.uneven_repair = whole.runs_user_code, whole.uneven_repair

    def _chosen(self, indices: Indices) -> Indices:
        return self._indices[indices]  # type: ignore[no-any-return]

    def columns(self, indices: Indices) -> Any:
        return self._whole.columns(self._chosen(indices))

    def examples(self, indices: Indices) -> list[Any]:
        return self._whole.examples(self._chosen(indices))

    def lengths(self, also: Collection[str]) -> Lengths | None:
        known = self._whole.lengths(also)
        return known and {name: each[self._chosen(np.arange(len(self)))] for name, each in known.items()}

    def field(self, name: str) -> np.ndarray:
        return self._whole.field(name)[self._chosen(np.arange(len(self)))]

    def origin(self, indices: Indices) -> Indices:
        return self._whole.origin(self._chosen(indices))

    def fit(self, rows: Callable[[], Indices]) -> Encoding | None:
        return self._whole.fit(lambda: self._chosen(rows()))

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        whole = self._whole.encoded(encoding, labelled)
        if whole.size != self._whole.size:
            raise self.error("has rows with no label. Give load_data the `target` before splitting.")
        return self if whole is self._whole else Subset(whole, self._indices, self.label).named(self.key)


def _stacked(*rows: Any) -> Any:
    return np.stack(rows) if len(set(map(np.shape, rows))) == 1 else list(rows)


def is_list(node: Any) -> bool:
    return isinstance(node, list)


def is_text(rows: np.ndarray | Ragged) -> bool:
    values = rows.values if isinstance(rows, Ragged) else rows
    if values.dtype.kind == "O":
        known = [cell for cell in values.flat if str(cell) not in ("None", "nan", "<NA>")]
        return not known or isinstance(known[0], str | bytes)  # A batch's texts may all be missing.
    return values.dtype.kind in "SUT"


def plain(node: Any) -> Any:
    """JAX sees into dicts, but not into other mappings such as an open .npz file."""
    return {name: plain(value) for name, value in node.items()} if isinstance(node, Mapping) else node
