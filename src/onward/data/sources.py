"""Datasets behind one interface: a length, and the examples at given indices."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.data.checksums import (
    checksum_array,
    checksum_dataset,
    checksum_files,
    combine,
    format_2_checksum_of,
    spread,
)
from onward.data.fields import Ragged, by_field
from onward.data.sampler import Indices, Ingredient
from onward.data.text.encoding import is_of_text
from onward.errors import UsageError, brief, listing, suggest
from onward.utils.trees import KeyPath, named_leaves, path_name

ID = "id"
SAMPLE_WEIGHT = "sample_weight"
LABEL_NAMES = ("y", "label", "labels", "target", "targets")

Encoding = dict[str, Any]  # What a reader learns from the training data, as JSON. It has a `reader` key.
Lengths = dict[str, np.ndarray]  # By the name of a ragged field, it has the length in each example.

_EXAMPLES_READ_AT_ONCE = 256
_ROWS_IN_CHECKSUM = 64
_VALUES_IN_CHECKSUM = 4096


class Origin(NamedTuple):
    """A dataset as it was read, and a function that returns the indices of its training examples."""

    source: "Source"
    rows: Callable[[], Indices]


class Source:
    """A dataset, as `onward.load_data`, `onward.split_data` and `onward.mix_data` return it.

    Pass it to `fit`, `evaluate` or `predict`. `len(data)` is the number of examples, `data[0]` is one
    example, and `data[:100]` holds the first 100 rows of each field.

    The rest is only needed to write a new reader. A subclass calls `Source.__init__` and overrides one of two
    methods: `columns` if it holds whole fields and can slice a batch out of them, and otherwise `examples`.
    The same indices must always give the same examples. A reader that has all of its data as arrays can
    return an `ArraySource`. A reader that decodes examples one by one can subclass `FileSource`.

    A subclass that learns something from the training data, such as the classes, also overrides `fit` and
    `encoded`. The trainer calls `fit` on the training data and saves the result with each checkpoint. It then
    reads every dataset through `encoded`, including the training data.

    A source is pickled for data loader workers, so it must not keep a file open.

    Attributes:
        size: The number of examples, or `None` for a stream.
        key: The argument or config key that the data was passed as. Error messages start with it.
        label: The name that messages use for the data.
        notes: Notices for the user about anything that was skipped or filled in while reading.
        measured: A cache of the example lengths that were found by reading every example.
        runs_user_code: Whether reading an example calls the user's code.
        is_ready: Whether the columns can be copied to a device without conversion.
        may_hold_batches: Whether its items are the user's own, and so could be whole batches.
        is_batched: Whether it is read as whole batches.
        as_batches: The source that reads it so, once one has been asked for.
        has_tokenizer: Whether it is text that comes with a tokenizer.
        as_text: Opens the same data as text, given a key and the encoding of training data that was text.
        uneven_repair: The advice that an error message gives when the examples differ in shape.
    """

    runs_user_code = False
    is_ready = False
    may_hold_batches = False
    is_batched = False
    as_batches: "Source | None" = None
    has_tokenizer = False
    as_text: "Callable[[str, Encoding], Source] | None" = None
    uneven_repair = "Give all examples the same shapes, or let them differ only in their first axis."

    def __init__(self, size: int | None, key: str, label: str) -> None:
        self.size = size
        self.key = key
        self.label = label
        self.notes: list[str] = []
        self.measured: dict[tuple[object, ...], tuple[Lengths, dict[str, Any]]] = {}
        if size == 0:
            raise self.error("has no examples. Check the path, and any filter or split that made it.")

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("a stream has no length")
        return self.size

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length, which a stream lacks.

    def __getitem__(self, rows: int | slice) -> Any:
        """Returns one example, or the fields of a slice, encoded as they would be for training."""
        data = self._self_encoded
        chosen = range(len(data))[rows]
        if isinstance(chosen, int):
            return data.examples(np.array([chosen]))[0]
        if not chosen:
            raise self.error(
                f"has {len(data):,} examples, but that slice selects none of them. Use a wider slice."
            )
        indices = np.asarray(chosen)
        columns = data.columns(indices)
        if columns is None:
            return jax.tree.map(_stack_if_even, *map(plain, data.examples(indices)), is_leaf=is_list)
        return jax.tree.map(_rows_of, columns)

    @functools.cached_property
    def _self_encoded(self) -> "Source":
        return self.encoded(self.own_encoding())

    @property
    def mixture(self) -> list[Ingredient]:
        """The datasets that training draws from by weight. There are none unless this is a mix."""
        return []

    def error(self, problem: str) -> UsageError:
        """Makes an error whose message is this data's label followed by `problem`."""
        return UsageError(f"{self.label} {problem}", self.key)

    def named(self, key: str) -> "Source":
        """Returns the same data, with its errors blamed on `key` unless it has a key already."""
        if self.key:
            return self
        source = copy.copy(self)
        source.key = key
        source.as_batches = None
        return source

    def columns(self, indices: Indices) -> Any:
        """Returns these examples as a pytree of arrays and `Ragged`s, or None if only `examples` is given."""
        return None

    def examples(self, indices: Indices) -> list[Any]:
        """Returns one example for each index. An example is usually a dict of arrays."""
        columns, structure = jax.tree.flatten(self.columns(indices))
        rows = map(_rows_of, columns)
        return [jax.tree.unflatten(structure, leaves) for leaves in zip(*rows, strict=True)]

    def lengths(self, also: Collection[str]) -> Lengths | None:
        """Returns the lengths of the ragged fields, and of the fields named in `also`.

        It returns None if they can be known only by reading the examples.
        """
        return None

    def has_targets(self) -> np.ndarray | None:
        """Tells for each encoded example whether it has anything to learn, or returns None if all do."""
        return None

    def field(self, name: str) -> np.ndarray:
        """Returns one field's value in every example, so that a split can group by it."""
        return self._collect(lambda fields: self._pick(fields, name))

    def labels(self) -> np.ndarray:
        """Returns every example's label, so that a split can be stratified."""
        return self._collect(self._pick_label)

    def times(self, name: str) -> np.ndarray:
        """Returns a field that a split orders the examples by. A reader that knows dates gives numbers."""
        return self.field(name)

    def _collect(self, pick: Callable[[dict[str, Any]], Any]) -> np.ndarray:
        """Reads all examples, and returns what `pick` takes from the fields of each."""
        values = []
        for start in range(0, len(self), _EXAMPLES_READ_AT_ONCE):
            for example in self.examples(np.arange(start, min(start + _EXAMPLES_READ_AT_ONCE, len(self)))):
                values.append(np.asarray(pick(_by_any_name(plain(example)))))
        return self._as_values(values)

    def _as_values(self, rows: Any) -> np.ndarray:
        if isinstance(rows, Ragged) or (isinstance(rows, list) and len(set(map(np.shape, rows))) > 1):
            raise self.error(
                "can't be split by a field whose length varies. Choose a field with one value per example."
            )
        return np.asarray(rows)

    def _pick_label(self, fields: Mapping[str, Any]) -> Any:
        for name in LABEL_NAMES:
            if name in fields:
                return fields[name]
        raise self.error(
            f"has no label to stratify by. Set `stratify` to the name of a field: {listing(fields)}."
        )

    def _pick(self, fields: Mapping[str, Any], name: str) -> Any:
        if name not in fields:
            raise self.error(f"has no field {name!r} to split by. {suggest(name, fields)}")
        return fields[name]

    def origin(self, indices: Indices) -> Indices:
        """Returns the indices that these examples have in the data as the user gave it, before any split."""
        return indices

    def checksum(self) -> str | None:
        """Returns a checksum of the content, made with `checksums.py`, or None if there can't be one.

        A run records it, and refuses to resume if it has changed. It must not depend on where the files are.
        """
        return None

    def format_2_checksum(self) -> str | None:
        """Returns the weaker checksum that a run of format 2 recorded, so that such a run can resume."""
        return None

    def fit(self, rows: Callable[[], Indices]) -> Encoding | None:
        """Learns from the training data how all later data must be read.

        Args:
            rows: Returns the indices of the training examples. It is a function because a source that learns
                nothing from them may be too large to list them.

        Returns:
            JSON values, with the kind of reader under `reader`, or None if there is nothing to learn.
        """
        return None

    def origins(self, rows: Callable[[], Indices]) -> list[Origin]:
        """Returns the datasets that these examples come from, before any split or mix."""
        return [Origin(self, rows)]

    def fit_together(self, origins: list[Origin]) -> Encoding | None:
        """Like `fit`, for all the datasets of a mix. This one is the first of them.

        Unless a reader can learn from several datasets at once, they must each teach the same.
        """
        encodings = [source.fit(rows) for source, rows in origins]
        own = encodings[0] or {}
        for (source, _), encoding in zip(origins, encodings, strict=True):
            other = encoding or {}
            if other.get("reader") != own.get("reader"):
                problem = f"can't be mixed with {source.label}, which is another kind of data."
                raise self.error(f"{problem} Convert them to one format.")
            self.check_same_options(source, own, other)
        return encodings[0]

    def check_same_options(self, source: "Source", own: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """Refuses to mix this data with a source that is read with other options."""
        for name in {**own, **other}:
            if own.get(name) != other.get(name):
                raise self.error(
                    f"can't be mixed with {source.label}, because `{name}` is {brief(own.get(name))} for the "
                    f"one and {brief(other.get(name))} for the other. Give them the same options."
                )

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> "Source":
        """Returns the data as a model gets it.

        Args:
            encoding: What `fit` returned for the training data, which may be another kind of source.
            labelled: Whether the labels are needed. If not, they may be left out, and every example is kept.
        """
        return self

    def reread_as_text(self, encoding: Encoding | None, labelled: bool) -> "Source | None":
        """Like `encoded`, for data that turns out to be text because the training data was, or else None."""
        if not is_of_text(encoding) or self.as_text is None:
            return None
        return self.as_text(self.key, encoding).encoded(encoding, labelled)

    def own_encoding(self) -> Encoding | None:
        """Returns what `fit` learns when all of this data is the training data."""
        return self.fit(lambda: np.arange(len(self)))


class FileSource(Source):
    """A source that decodes each example from a file when it is asked for. A subclass gives `example`."""

    def example(self, index: int) -> dict[str, Any]:
        """Returns one example's fields by name."""
        raise NotImplementedError

    def examples(self, indices: Indices) -> list[Any]:
        return [self.example(index) for index in indices.tolist()]

    def lengths(self, also: Collection[str]) -> Lengths | None:
        return {}  # With None, every file would be decoded at the start to look for ragged fields.


class ArraySource(Source):
    """A pytree of arrays that share their first axis. A field whose rows differ in length is ragged."""

    def __init__(self, fields: Any, key: str, label: str) -> None:
        self.key = key
        self.label = label
        self._fields = jax.tree.map_with_path(self._as_column, plain(fields), is_leaf=is_list)
        lengths = {name: len(rows) for name, rows in named_leaves(self._fields).items()}
        if len(set(lengths.values())) > 1:
            counts = listing(f"{name!r} has {length:,} rows" for name, length in lengths.items())
            raise self.error(f"has fields of unequal length: {counts}. Give each field one row per example.")
        super().__init__(next(iter(lengths.values()), 0), key, label)
        self._columns, self._structure = jax.tree.flatten(self._fields)
        self.is_ready = all(
            isinstance(rows, np.ndarray) and rows.dtype.kind in "biufc" and rows.dtype.isnative
            for rows in self._columns
        )

    def _as_column(self, path: KeyPath, rows: Any) -> np.ndarray | Ragged:
        if isinstance(rows, Ragged):
            return rows
        holds_objects = getattr(rows, "dtype", None) == np.object_ and np.ndim(rows) == 1
        if holds_objects and len(rows) > 0 and np.ndim(next(iter(rows))) > 0:
            rows = list(rows)
        try:
            array = np.asarray(rows)
        except ValueError:  # This is how NumPy says that the rows differ in shape.
            try:
                return Ragged.of(rows)
            except ValueError:
                problem = f"has rows of different shapes in its field {path_name(path)!r}."
                raise self.error(f"{problem} {self.uneven_repair}") from None
        if array.ndim == 0:
            problem = f"has a single value, {brief(rows)}, as its field {path_name(path)!r}."
            raise self.error(f"{problem} Remove it, or give it one row per example.")
        return array

    def checksum(self) -> str | None:
        parts = []
        for name, rows in self.whole().items():
            arrays = [rows.values, rows.lengths] if isinstance(rows, Ragged) else [rows]
            parts += [name, *map(checksum_array, arrays)]
        return combine(parts)

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if is_of_text(encoding) and _holds_text(self.examples(np.array([0]))[0]):
            return _as_text(self.examples(np.arange(len(self))), self.key, encoding).encoded(
                encoding, labelled
            )
        return self

    def whole(self) -> dict[str, Any]:
        """Returns every field in full, by name."""
        return named_leaves(self._fields)

    def columns(self, indices: Indices) -> Any:
        return jax.tree.unflatten(self._structure, [rows[indices] for rows in self._columns])

    def lengths(self, also: Collection[str]) -> Lengths | None:
        lengths = {}
        for name, rows in by_field(self._fields).items():
            if is_text(rows):
                continue
            if isinstance(rows, Ragged):
                lengths[name] = rows.lengths
            elif name in also and rows.ndim > 1:
                lengths[name] = np.full(len(rows), rows.shape[1])
        return lengths

    def field(self, name: str) -> np.ndarray:
        return self._as_values(self._pick(_by_any_name(self._fields), name))

    def labels(self) -> np.ndarray:
        return self._as_values(self._pick_label(_by_any_name(self._fields)))


class FileArrays(ArraySource):
    """Arrays that were read from files.

    Args:
        fields: The arrays.
        key: The argument or config key that the data was passed as.
        label: The name that messages use for the data.
        mapped: The files by field, if the arrays are memory maps of them.
        recorded: What format 2 took the checksum of, if that wasn't the arrays' first and last rows.
    """

    def __init__(
        self,
        fields: Any,
        key: str,
        label: str,
        mapped: Mapping[str, Path] | None = None,
        recorded: object = None,
    ) -> None:
        super().__init__(fields, key, label)
        self._mapped = mapped
        self._recorded = recorded

    def checksum(self) -> str | None:
        return checksum_files(self._mapped) if self._mapped else super().checksum()

    def format_2_checksum(self) -> str | None:
        if self._recorded is not None:
            return format_2_checksum_of(repr(self._recorded).encode())
        sample = b""
        for rows in self._columns:
            values = rows.values if isinstance(rows, Ragged) else rows
            for end in (values[:_ROWS_IN_CHECKSUM], values[-_ROWS_IN_CHECKSUM:]):
                sample += end.flat[:_VALUES_IN_CHECKSUM].tobytes()
        return format_2_checksum_of(sample)


class IndexedSource(Source):
    """Anything with `len(data)` and `data[i]`: a list, or a dataset of PyTorch, Hugging Face or Grain."""

    may_hold_batches = True

    def __init__(self, examples: Any, key: str, label: str) -> None:
        super().__init__(len(examples), key, label)
        self._examples = examples
        self.runs_user_code = type(examples) is not list
        # With Hugging Face, one query for a batch is many times faster than one for each example.
        self._in_batches = type(examples).__module__.startswith("datasets.")

    def examples(self, indices: Indices) -> Any:
        if self._in_batches:
            with contextlib.suppress(Exception):  # Reading them one by one then finds out which it was.
                return self._examples.__getitems__(indices.tolist())
        return [self._read(index) for index in indices.tolist()]

    def checksum(self) -> str | None:
        return checksum_dataset(self._examples)

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        is_plain = not self.runs_user_code or self._in_batches
        if is_of_text(encoding) and is_plain and _holds_text(self._read(0)):
            return _as_text(self._examples, self.key, encoding).encoded(encoding, labelled)
        return self

    def _read(self, index: int) -> Any:
        try:
            example = self._examples[index]
        except Exception as error:
            error.add_note(f"Onward was reading example {index} of {self.key}.")
            raise
        if example is None:
            repair = "Remove that example from the dataset. After a Grain filter, call .to_iter_dataset()."
            raise self.error(f"has None as example {index}. {repair}")
        return example


class Subset(Source):
    """Some examples of another source. `indices` is an array, or anything that is indexed like one."""

    def __init__(self, whole: Source, indices: Any, label: str) -> None:
        super().__init__(len(indices), whole.key, label)
        self._whole = whole
        self._indices = indices
        self.notes = whole.notes
        self.is_ready = whole.is_ready
        self.may_hold_batches = whole.may_hold_batches
        self.runs_user_code = whole.runs_user_code
        self.has_tokenizer = whole.has_tokenizer
        self.uneven_repair = whole.uneven_repair

    @property
    def mixture(self) -> list[Ingredient]:
        ingredients = self._whole.mixture
        if not ingredients:
            return []
        # The part of a mix lists its examples in order.
        starts = np.searchsorted(self._indices, np.cumsum([0, *(each.size for each in ingredients)]))
        sizes = np.diff(starts).tolist()
        return [each._replace(size=size) for each, size in zip(ingredients, sizes, strict=True)]

    def columns(self, indices: Indices) -> Any:
        return self._whole.columns(self._indices[indices])

    def examples(self, indices: Indices) -> list[Any]:
        return self._whole.examples(self._indices[indices])

    def lengths(self, also: Collection[str]) -> Lengths | None:
        known = self._whole.lengths(also)
        if known is None:
            return None
        return {name: self._own(lengths) for name, lengths in known.items()}

    def has_targets(self) -> np.ndarray | None:
        known = self._whole.has_targets()
        return None if known is None else self._own(known)

    def field(self, name: str) -> np.ndarray:
        return self._own(self._whole.field(name))

    def labels(self) -> np.ndarray:
        return self._own(self._whole.labels())

    def times(self, name: str) -> np.ndarray:
        return self._own(self._whole.times(name))

    def _own(self, values: np.ndarray) -> np.ndarray:
        """Picks this part's values from those of all examples."""
        return np.asarray(values[self._indices[np.arange(len(self))]])

    def origin(self, indices: Indices) -> Indices:
        return self._whole.origin(self._indices[indices])

    def checksum(self) -> str | None:
        whole = self._whole.checksum()
        some_rows = self.origin(spread(len(self), _ROWS_IN_CHECKSUM))  # They differ with the split's seed.
        return whole and combine([whole, *some_rows.tolist()])

    def format_2_checksum(self) -> str | None:
        return self._whole.format_2_checksum()

    def fit(self, rows: Callable[[], Indices]) -> Encoding | None:
        return self._whole.fit(lambda: self._indices[rows()])

    def origins(self, rows: Callable[[], Indices]) -> list[Origin]:
        return self._whole.origins(lambda: self._indices[rows()])

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        whole = self._whole.encoded(encoding, labelled)
        if whole.size != self._whole.size:
            raise self.error("has rows with no label. Pass `target` to load_data before you split the data.")
        return self if whole is self._whole else Subset(whole, self._indices, self.label).named(self.key)


def with_targets(source: Source, encoded: Source) -> Source:
    """Returns `source` without the examples that have nothing to learn, as its `encoded` form tells them."""
    has_targets = encoded.has_targets()
    if has_targets is None or has_targets.all():
        return source
    if not has_targets.any():
        raise source.error(f"has no example with anything to learn: {'; '.join(encoded.notes)}.")
    return Subset(source, np.flatnonzero(has_targets), source.label)


def _by_any_name(fields: Any) -> dict[str, Any]:
    """Flattens fields into a dict. Those of a tuple go by their positions, and also by `x` and `y`."""
    return by_field(fields) | named_leaves(fields)


def _holds_text(example: Any) -> bool:
    """Tells a string, a chat or a dict of them from an example that is tokenized already."""
    if isinstance(example, Mapping):
        if "x" in example:
            return isinstance(example["x"], str)
        return any(_holds_text(value) for name, value in example.items() if name != ID)
    if isinstance(example, np.ndarray):
        return example.size > 0 and isinstance(example.flat[0], str | Mapping)
    if isinstance(example, list | tuple) and example:
        return isinstance(example[0], str | Mapping)
    return isinstance(example, str)


def _as_text(items: Any, key: str, training: Encoding) -> Source:
    from onward.data.readers import FileOptions
    from onward.data.text.opening import read_items  # It builds on this module.

    return read_items(items, FileOptions(), key, training)


def _rows_of(column: np.ndarray | Ragged) -> np.ndarray | list[np.ndarray]:
    return column.rows() if isinstance(column, Ragged) else column


def _stack_if_even(*rows: Any) -> np.ndarray | list[Any]:
    shapes = {np.shape(row) for row in rows}
    return np.stack(rows) if len(shapes) == 1 else list(rows)


def is_list(node: object) -> bool:
    """Serves as JAX's `is_leaf`, since a list in a dataset is one field and not a branch."""
    return isinstance(node, list)


def is_text(rows: np.ndarray | Ragged) -> bool:
    """Tells whether a field holds strings or bytes."""
    values = rows.values if isinstance(rows, Ragged) else rows
    if values.dtype.kind == "O":
        known = [cell for cell in values.flat if str(cell) not in ("None", "nan", "<NA>")]
        return not known or isinstance(known[0], str | bytes)  # A batch's texts may all be missing.
    return values.dtype.kind in "SUT"


def plain(node: Any) -> Any:
    """Turns nested mappings into dicts. JAX sees into those, but not into others such as an open `.npz`."""
    return {name: plain(value) for name, value in node.items()} if isinstance(node, Mapping) else node
