"""One batch as a pure function of a request, so that it is the same wherever and whenever it is made."""

import contextlib
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.data.batch_fields import examples_in
from onward.data.buckets import Padding
from onward.data.collate import collate, for_device, has_ragged, ids_in, pad
from onward.data.packing import Packing
from onward.data.sampler import Indices
from onward.data.sources import Source, is_list, plain
from onward.data.stages import TRANSFORM, Stage
from onward.errors import UsageError
from onward.utils.integers import Ranges, integer_ranges
from onward.utils.seeding import borrowed_globals
from onward.utils.trees import PyTree


class Request(NamedTuple):
    """Which examples make up a batch."""

    indices: Indices  # With packing, they number rows.
    number: int  # The step, or in evaluation the batch's place.
    epoch: int | None = None  # None outside training.
    examples: list[Any] | None = None  # Those of a stream, which only one reader can take. Or its one batch.
    whole: Indices | None = None  # The batch's, where `indices` are one process's share of them,
    first_row: int = 0  # and where that share begins.


class Batch(NamedTuple):
    """The arrays that the loss gets, and what the host needs to know about them."""

    fields: PyTree
    identity: dict[str, np.ndarray]  # Each example's `index`, and its `id` if the data has one.
    padding: tuple[int, int]  # Positions that are padding, and all positions.
    longest: Mapping[str, int] = {}  # In each ragged field.
    steps: int = 1  # The batches of several steps may come as one, row after row.
    ranges: Ranges = {}  # noqa: RUF012  Those of the integer fields, before a device has narrowed them.

    def part(self, place: int) -> "Batch":
        """The batch of one of the steps."""
        if self.steps == 1:
            return self
        size = len(self.identity["index"]) // self.steps
        rows = slice(place * size, (place + 1) * size)
        identity = {name: each[rows] for name, each in self.identity.items()}
        return Batch(jax.tree.map(lambda field: field[rows], self.fields), identity, self.padding)


@dataclass(frozen=True)
class Pipeline:
    """Reads a request's examples, changes each, stacks and pads or packs them, and then changes the batch."""

    source: Source
    seed: int
    stages: tuple[Stage, ...] = ()
    padding: Padding | None = None
    packing: Packing | None = None

    def __post_init__(self) -> None:
        late = [stage for stage in self._after_stacking if not stage.takes_batch]
        if late and late[0].role == TRANSFORM:
            raise UsageError(
                "this function takes one example, but `preprocess` runs before it and takes a whole batch. "
                "Write preprocess(example), or transform(batch, rng).",
                TRANSFORM,
            )
        if late and (self.padding or self.packing):
            raise UsageError(
                "this function takes one example, but it comes after a function of a batch, so it would get "
                "padded examples. Move it forward, or let it take a `batch`.",
                late[0].role,
            )

    @functools.cached_property
    def _before_stacking(self) -> tuple[Stage, ...]:
        return tuple(itertools.takewhile(lambda stage: not stage.takes_batch, self.stages))

    @property
    def _after_stacking(self) -> tuple[Stage, ...]:
        return self.stages[len(self._before_stacking) :]

    @property
    def changes_examples(self) -> bool:
        """Whether a function gets the examples before they are stacked."""
        return bool(self._before_stacking)

    @property
    def only_gathers(self) -> bool:
        return self.source.is_ready and not self.stages and not self.padding and not self.packing

    def __call__(self, request: Request) -> Batch:
        if self.only_gathers:  # For a small model, the steps below would be a tenth of an update's time.
            fields = self.source.columns(request.indices)
            return Batch(fields, self._index(request) | ids_in(fields), (0, 0), ranges=integer_ranges(fields))
        with self.seeded(request):
            return self.unseeded(request)

    def batch_if_even(self, request: Request) -> Batch | None:
        """The batch, or None if the examples of one of its fields differ in their length."""
        with self.seeded(request), _on_cpu():
            fields = self.unpadded(request)
            return None if has_ragged(fields) else self._finish(request, fields)

    def unseeded(self, request: Request) -> Batch:
        """The batch, with the global generators left alone. This is for threads, which share them."""
        with _on_cpu():
            return self._make(request)

    def _make(self, request: Request) -> Batch:
        if not self.packing:
            return self._finish(request, self.unpadded(request))
        indices = self.packing.examples_in(request.indices)
        if not len(indices):  # Rows that are all empty still need an example, to show the fields.
            indices = np.zeros(1, np.int64)
        examples = self.unpadded(request._replace(indices=indices))
        batch = self._finish(request, self.packing.fill(request.indices, examples, self.source))
        rows = request.indices if request.whole is None else request.whole
        return batch._replace(padding=self.packing.padding_in(rows))

    def examples_of(self, request: Request) -> Indices:
        """The request's examples, by their indices in the data as the user gave it."""
        indices = self.packing.examples_in(request.indices) if self.packing else request.indices
        return self.source.origin(indices)

    def seeded(self, request: Request) -> contextlib.AbstractContextManager[None]:
        """Seeds the global generators for this request, if any of the user's code might draw from them."""
        if not self.stages and not self.source.runs_user_code:
            return contextlib.nullcontext()
        purpose = "evaluate" if request.epoch is None else "train"
        if request.first_row:  # Otherwise every process of a group would draw the same for its own rows.
            purpose += f" from row {request.first_row}"
        return borrowed_globals(self.seed, purpose, request.number)

    def unpadded(self, request: Request) -> PyTree:
        """The request's examples, changed and stacked, with a `Ragged` where their lengths differ."""
        if self.source.is_batched:
            assert request.examples
            [batch] = request.examples
            if not self.changes_examples:  # A stage may work in place, and the batch may be asked for again.
                return jax.tree.map(np.copy, batch) if self.stages else batch
            request = request._replace(examples=examples_in(batch, self.source))
        columns = None if self.changes_examples else self.source.columns(request.indices)
        if columns is not None:
            return columns
        indices = self.source.origin(request.indices)
        examples = request.examples or self.source.examples(request.indices)
        if self.changes_examples:
            examples = self._change(examples, indices, request, self._before_stacking)
        return collate(examples, indices, self.source)

    def _change(
        self, examples: list[PyTree], indices: Indices, request: Request, stages: tuple[Stage, ...]
    ) -> list[PyTree]:
        changed = []
        for example, index in zip(examples, indices.tolist(), strict=True):
            # A function that works in place must not change the data for later epochs.
            example = jax.tree.map(_copy, plain(example), is_leaf=_is_row)
            for stage in stages:
                example = stage(example, [self.seed, request.epoch or 0, index], index, self.source)
            changed.append(example)
        return changed

    def _finish(self, request: Request, fields: PyTree) -> Batch:
        indices = self._origin(request.indices)
        fields, padding, longest = pad(fields, self.padding, self.source)
        identity = self._index(request) | ids_in(fields)
        for stage in self._after_stacking:
            if not stage.takes_batch:
                examples = self._change(examples_in(fields, self.source), indices, request, (stage,))
                fields, _, _ = pad(collate(examples, indices, self.source), None, self.source)
                continue
            fields = stage(fields, [self.seed, request.epoch or 0, request.number], indices, self.source)
            # It is copied, since the stage may fill the same arrays again while these wait for the device.
            fields = jax.tree.map(lambda rows: np.asarray(rows).copy(), plain(fields), is_leaf=is_list)
            if any(rows.shape[:1] != indices.shape for rows in jax.tree.leaves(fields)):
                raise UsageError(
                    f"this function received a batch of {len(indices)} examples, so it must return "
                    f"{len(indices)} rows in every field.",
                    stage.role,
                )
        numeric = for_device(fields, self.source)
        return Batch(numeric, identity | ids_in(fields), padding, longest, ranges=integer_ranges(numeric))

    def _index(self, request: Request) -> dict[str, np.ndarray]:
        return {"index": self._origin(request.indices if request.whole is None else request.whole)}

    def _origin(self, indices: Indices) -> Indices:
        """A packed row goes by its first example."""
        return self.source.origin(self.packing.first_examples(indices) if self.packing else indices)


def _on_cpu() -> contextlib.AbstractContextManager[object]:
    """A worker process has only the CPU, and a transform in JAX must round alike without workers."""
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device("cpu") if has_cpu else contextlib.nullcontext()


def _is_row(node: Any) -> bool:
    return is_list(node) and bool(node) and isinstance(node[0], int | float | str)


def _copy(leaf: object) -> object:
    if isinstance(leaf, np.ndarray | list):
        return leaf.copy()
    return leaf.clone() if hasattr(leaf, "clone") else leaf
