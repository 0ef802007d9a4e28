"""Seeded, disjoint parts of one dataset."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.data.load import open_source
from onward.data.sampler import Indices, Words, combine, permute
from onward.data.settings import Split
from onward.data.sources import Source, Subset
from onward.errors import UsageError

_TABLE_LIMIT = 2**22  # Up to here a part lists its examples, in their own order. Beyond, it computes them.
_PURPOSE = 2**40  # No epoch has this number, so no epoch's order is the split's.


def split_data(data: Any, *shares: float, by: str | None = None, seed: int = 0) -> list[Source]:
    """Splits a dataset at random into a training part and one or more held-out parts.

    Keras's `validation_split` takes the last rows, whereas this function draws each part from the whole
    dataset. The same seed always gives the same parts, and no examples are copied.

    Args:
        data: Any data that `fit` accepts and that has a length: arrays, a path, a dataset object, or the
            result of `load_data`.
        *shares: The fraction of the examples for each held-out part. The fractions must add up to less than
            1.
        by: The name of a field or column to group by. Examples with the same value, such as the same patient,
            end up in the same part. The sizes of the parts then match `shares` as closely as whole groups
            allow.
        seed: The random seed that determines the split.

    Returns:
        A list of datasets. The first is the training part, which holds all remaining examples. It is followed
        by one part for each of the `shares`.

    Raises:
        UsageError: If the data is a stream, has too few examples or groups, or has no field named `by`, or if
            the fractions leave nothing to train on.

    Examples:
        >>> import numpy as np, onward
        >>> data = {"x": np.arange(10), "writer": np.arange(10) // 2}
        >>> train, val = onward.split_data(data, 0.2, by="writer")
        >>> len(train), len(val)
        (8, 2)
    """
    named = {f"part {number}": share for number, share in enumerate(shares, start=2)}
    settings = Split.parse(named | {"by": by, "seed": seed}, "split")
    return list(split_source(open_source(data, ""), settings, seed).values())


def split_source(source: Source, settings: Split, seed: int) -> dict[str, Source]:
    """Returns the parts by name, with `train` first. `seed` is used unless the settings have their own."""
    if source.is_batched:
        raise source.error("makes its own batches, so it can't be split. Split its dataset instead.")
    if source.size is None:
        raise source.error("is a stream, which can't be split. Pass a separate evaluation dataset instead.")
    key = combine(seed if settings.seed is None else settings.seed, _PURPOSE)
    if settings.by is None:
        parts = _split_examples(source, settings.shares, key)
    else:
        parts = _split_groups(source, settings.shares, settings.by, key)
    names = ["train", *settings.shares]
    return {name: Subset(source, parts[name], f"{source.label} ({name})") for name in names}


def _split_examples(source: Source, shares: dict[str, float], key: Words) -> dict[str, Any]:
    size = len(source)
    parts = {}
    start = 0
    for name, share in [*shares.items(), ("train", 1)]:
        count = min(max(1, round(share * size)), size - start)
        if count < 1:
            raise source.error(
                f"has too few examples to split: {size}. Add more examples, or use smaller fractions."
            )
        part = _Stretch(size, key, start, count)
        parts[name] = np.sort(part[np.arange(count)]) if size <= _TABLE_LIMIT else part
        start += count
    return parts


@dataclass
class _Stretch:
    """`count` consecutive positions in a permutation of `size` examples. It is indexed like an array."""

    size: int
    key: Words
    start: int
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Indices:
        return permute((indices + self.start).astype(np.uint64), self.size, self.key)


def _split_groups(source: Source, shares: dict[str, float], by: str, key: Words) -> dict[str, Any]:
    values = source.field(by)
    if values.ndim != 1:
        raise UsageError(
            f"{by!r} has several values per example. Choose a field with one value per example.", "split.by"
        )
    if values.dtype.kind == "O":
        values = values.astype(str)
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    if len(sizes) <= len(shares):
        problem = f"{by!r} has {len(sizes)} different values, too few for {len(shares) + 1} parts."
        raise UsageError(f"{problem} Split by another field.", "split.by")
    remaining = permute(np.arange(len(sizes), dtype=np.uint64), len(sizes), key)
    parts: dict[str, Any] = {}
    for name, share in shares.items():
        # A part takes as many whole groups as come nearest to its share, but leaves one for each later part.
        later_parts = len(shares) - len(parts)
        totals = np.cumsum(sizes[remaining[:-later_parts]])
        count = 1 + np.abs(totals - share * len(values)).argmin()
        parts[name] = np.flatnonzero(np.isin(groups, remaining[:count]))
        remaining = remaining[count:]
    return parts | {"train": np.flatnonzero(np.isin(groups, remaining))}
