"""Finds which fields are ragged, and how long each example is."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np

from onward.data.collate import lengths_in
from onward.data.fields import Ragged, by_field
from onward.data.pipeline import Pipeline, Request
from onward.data.sources import Lengths
from onward.data.streams import Working
from onward.errors import UsageError, suggest

_CHUNK = 256


def known_lengths(pipeline: Pipeline, named: Collection[str], working: Working) -> Lengths:
    """Those of the ragged fields, where finding them runs no code of the user's or is known to be needed."""
    stored = pipeline.source.lengths(named)
    if not pipeline.changes_examples and stored is not None and stored.keys() >= set(named):
        return stored
    is_list = stored is None and not pipeline.source.runs_user_code and not pipeline.changes_examples
    return measure(pipeline, named, working) if stored or named or is_list else {}


def measure(pipeline: Pipeline, named: Collection[str], working: Working) -> Lengths:
    """Reads every example once, as the first epoch would see it."""
    source, size = pipeline.source, len(pipeline.source)

    def requests() -> Iterator[Request]:
        for number, start in enumerate(range(0, size, _CHUNK)):
            working(f"Measuring the lengths in {source.label}", start, size)
            yield Request(np.arange(start, min(start + _CHUNK, size)), number, epoch=0)

    key = (pipeline.seed, *(id(stage.function) for stage in pipeline.stages), *sorted(named))
    if key not in source.measured:
        source.measured[key] = lengths_of(pipeline, requests(), named)
    return source.measured[key]


def lengths_of(pipeline: Pipeline, requests: Iterable[Request], named: Collection[str]) -> Lengths:
    parts = []
    for request in requests:
        with pipeline.seeded(request):
            fields = pipeline.unpadded(request)
        parts.append(lengths_in(fields))
        for name, rows in by_field(fields).items():
            if name in parts[-1] and parts[-1][name].any():
                inner = rows.values.shape[1:] if isinstance(rows, Ragged) else rows.shape[2:]
                pipeline.source.blanks[name] = [str(rows.dtype), list(inner)]
    lengths = {
        name: np.concatenate([part[name] for part in parts])
        for name in parts[0]
        if all(name in p for p in parts)
    }
    for name in set(named) - lengths.keys():
        raise UsageError(f"no field named {name!r} has a length. {suggest(name, lengths)}", "ragged")
    return {name: each for name, each in lengths.items() if name in named or each.min() != each.max()}
