"""Finds which fields are ragged, and how long each example is."""

import json
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from onward.data.buckets import Padding
from onward.data.collate import lengths_in
from onward.data.dividing import Columns, all_agree, divided
from onward.data.fields import Ragged, by_field
from onward.data.packing import token_fields
from onward.data.pipeline import Pipeline, Request
from onward.data.sources import Lengths
from onward.data.streams import Working
from onward.errors import UsageError, suggest

_EXAMPLES_AT_ONCE = 256
_BLANKS = "(blanks)"


class RaggedFields(NamedTuple):
    """The fields that need padding. There are none if `lengths` is empty."""

    lengths: Lengths
    blanks: dict[str, Any]  # Each field's type and inner shape, which an empty example doesn't show.

    def padding(self, buckets: int | list[int] | None) -> Padding | None:
        return Padding.fitted(self.lengths, buckets, self.blanks) if self.lengths else None


def quietly(label: str, done: int, total: int) -> None:
    """Shows no progress."""


def find_known(pipeline: Pipeline, named: Collection[str], working: Working) -> RaggedFields:
    """The ragged fields, if finding them runs no code of the user's, or is known to be needed."""
    source = pipeline.source
    stored = source.lengths(named)
    if not pipeline.changes_examples and stored is not None and stored.keys() >= set(named):
        return RaggedFields(stored, {})
    is_plain_list = stored is None and not source.runs_user_code and not pipeline.changes_examples
    if stored or named or is_plain_list:
        return measure_all(pipeline, named, working)
    return RaggedFields({}, {})


def measure_tokens(pipeline: Pipeline, working: Working) -> RaggedFields:
    """The lengths of examples that are to be packed, even if these are all the same."""
    request = Request(np.zeros(1, np.int64), 0, epoch=0)
    with pipeline.seeded(request):
        # A transform may yet make the targets.
        names = token_fields(pipeline.unpadded(request), pipeline.source, needed=["x"])
    return find_known(pipeline, list(names), working)


def measure_all(pipeline: Pipeline, named: Collection[str], working: Working) -> RaggedFields:
    """Reads every example once, as the first epoch would see it. The source remembers the result."""
    source = pipeline.source

    def measure_from(start: int) -> Columns:
        working(f"Measuring example lengths in {source.label}", start, len(source))
        indices = np.arange(start, min(start + _EXAMPLES_AT_ONCE, len(source)))
        return _measure_part(pipeline, Request(indices, start // _EXAMPLES_AT_ONCE, epoch=0))

    key = (pipeline.seed, *(id(stage.function) for stage in pipeline.stages), *sorted(named))
    if not all_agree(key in source.measured):
        parts = divided(measure_from, range(0, len(source), _EXAMPLES_AT_ONCE))
        source.measured[key] = _find_ragged(parts, named)
    return RaggedFields(*source.measured[key])


def measure(pipeline: Pipeline, requests: Iterable[Request], named: Collection[str]) -> RaggedFields:
    """The fields whose lengths differ among these examples, and the `named` ones in any case."""
    return _find_ragged([_measure_part(pipeline, request) for request in requests], named)


def _measure_part(pipeline: Pipeline, request: Request) -> Columns:
    """Returns each field's lengths, and under `_BLANKS` the types and inner shapes that it has seen."""
    with pipeline.seeded(request):
        fields = pipeline.unpadded(request)
    lengths = lengths_in(fields)
    blanks = {}
    for name, rows in by_field(fields).items():
        if name in lengths and lengths[name].any():
            inner = rows.values.shape[1:] if isinstance(rows, Ragged) else rows.shape[2:]
            blanks[name] = [str(rows.dtype), list(inner)]
    return lengths | {_BLANKS: np.array(json.dumps(blanks))}


def _find_ragged(parts: list[Columns], named: Collection[str]) -> RaggedFields:
    blanks: dict[str, Any] = {}
    for part in parts:
        blanks |= json.loads(part.pop(_BLANKS).item())
    common = [name for name in parts[0] if all(name in part for part in parts)]
    for name in named:
        if name not in common:
            raise UsageError(
                f"the data has no field named {name!r} with an axis to pad. {suggest(name, common)}", "ragged"
            )
    lengths = {name: np.concatenate([part[name] for part in parts]) for name in common}
    ragged = {name: each for name, each in lengths.items() if name in named or each.min() != each.max()}
    return RaggedFields(ragged, blanks)
