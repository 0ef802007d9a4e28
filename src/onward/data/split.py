"""Seeded, disjoint parts of one data set."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.data.load import open_source
from onward.data.sampler import Indices, combine, permute
from onward.data.settings import Split
from onward.data.sources import Source, Subset
from onward.errors import UsageError

_TABLE_LIMIT = 2**22  # Up to here a part lists its examples, in their own order. Beyond, it computes them.
_PURPOSE = 2**40  # No epoch has this number, so no epoch's order is the split's.


def split_data(data: Any, *shares: float, by: str | None = None, seed: int = 0) -> list[Source]:
    """The training part, and then one part for each share.

    >>> train, val = split_data({"x": np.arange(10), "writer": np.arange(10) // 2}, 0.2, by="writer")
    >>> len(train), len(val)
    (8, 2)

    Args:
        data: Anything with a length that `fit` takes.
        shares: Fractions of the examples.
        by: A field or column. Examples with the same value in it end up in the same part.
        seed: Decides who goes where.
    """
    named = {f"part {number}": share for number, share in enumerate(shares, start=2)}
    settings = Split.parse(named | {"by": by, "seed": seed}, "split")
    return list(split_source(open_source(data, ""), settings, seed).values())


def split_source(source: Source, settings: Split, seed: int) -> dict[str, Source]:
    if source.size is None:
        raise source.error("is a stream, which can't be split. Give an evaluation set of its own.")
    key = combine(seed if settings.seed is None else settings.seed, _PURPOSE)
    split = _by_example if settings.by is None else _by_group
    parts = split(source, settings, key)
    names = ["train", *settings.shares]
    return {name: Subset(source, parts[name], f"{source.label} ({name})") for name in names}


def _by_example(source: Source, settings: Split, key: Any) -> Mapping[str, Any]:
    size, parts, start = len(source), {}, 0
    for name, share in [*settings.shares.items(), ("train", 1)]:
        count = min(max(1, round(share * size)), size - start)
        if count < 1:
            raise source.error(f"has too few examples to split: {size}. Give more, or smaller shares.")
        part = _Stretch(size, key, start, count)
        parts[name] = np.sort(part[np.arange(count)]) if size <= _TABLE_LIMIT else part
        start += count
    return parts


class _Stretch:
    """Consecutive positions of a permutation."""

    def __init__(self, size: int, key: Any, start: int, count: int) -> None:
        self._size, self._key, self._start, self._count = size, key, start, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Indices) -> Indices:
        return permute((indices + self._start).astype(np.uint64), self._size, self._key)


def _by_group(source: Source, settings: Split, key: Any) -> Mapping[str, Any]:
    values, names = source.field(settings.by or ""), [*settings.shares, "train"]
    if values.ndim != 1:
        raise UsageError(
            f"{settings.by!r} has several values per example. Name a field with one.", "split.by"
        )
    _, groups, sizes = np.unique(
        values.astype(str) if values.dtype.kind == "O" else values, return_inverse=True, return_counts=True
    )
    if len(sizes) < len(names):
        problem = f"{settings.by!r} has {len(sizes)} different values, too few for {len(names)} parts."
        raise UsageError(f"{problem} Split by another field.", "split.by")
    order = permute(np.arange(len(sizes), dtype=np.uint64), len(sizes), key)
    parts = {}
    for later, (name, share) in zip(range(len(names) - 1, 0, -1), settings.shares.items(), strict=True):
        # As many whole groups as come nearest to the share, with one left for each later part.
        count = 1 + np.abs(np.cumsum(sizes[order[:-later]]) - share * len(values)).argmin()
        parts[name], order = np.flatnonzero(np.isin(groups, order[:count])), order[count:]
    return parts | {"train": np.flatnonzero(np.isin(groups, order))}
