"""The few widths that ragged fields are padded to, each of which is compiled once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_CANDIDATES = 1024  # With more distinct lengths than this, widths are chosen among quantiles.
_DEFAULT_MOST_BUCKETS = 8
_DEFAULT_WASTE = 0.12
_GROWTH = 1.25


@dataclass(frozen=True)
class Padding:
    """The widths that ragged fields are padded to.

    Attributes:
        widths: Each ragged field's width in each bucket.
        blanks: Each field's type and inner shape, for a batch whose rows are all empty.
    """

    widths: Mapping[str, Sequence[int]]
    blanks: Mapping[str, Any]

    @classmethod
    def fitted(
        cls, lengths: Mapping[str, np.ndarray], buckets: int | Sequence[int] | None, blanks: Mapping[str, Any]
    ) -> "Padding":
        """Chooses the widths for a dataset.

        An example's bucket is that of its longest field. Shorter fields get only the width they need there.

        Args:
            lengths: Each ragged field's length in each example.
            buckets: The buckets' widths, or how many to choose, or None to choose that too.
            blanks: The type and inner shape of the fields, where they are known.
        """
        longest = np.max(list(lengths.values()), axis=0)
        edges = list(buckets) if isinstance(buckets, Sequence) else best_widths(longest, buckets)
        example_buckets = np.searchsorted(edges, longest).clip(max=len(edges) - 1)

        def needed_widths(field_lengths: np.ndarray) -> np.ndarray:
            most = np.ones(len(edges), np.int64)
            np.maximum.at(most, example_buckets, field_lengths)
            return np.maximum.accumulate(most)

        widest = needed_widths(longest)
        needs = {name: needed_widths(field_lengths) for name, field_lengths in lengths.items()}
        widths = {name: np.where(need == widest, edges, need).tolist() for name, need in needs.items()}
        return cls(widths, {name: blanks[name] for name in lengths if name in blanks})

    def buckets_of(self, lengths: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns each example's bucket, given each ragged field's length in each example."""
        longest = np.max(list(lengths.values()), axis=0)
        edges = np.max(list(self.widths.values()), axis=0)
        return np.asarray(np.searchsorted(edges, longest), np.int16)

    def widths_for(self, longest: Mapping[str, int]) -> dict[str, int]:
        """Returns the widths for a batch, given the length of each field's longest row.

        They are those of the first bucket that holds every field. Past the last, widths grow by quarters.
        """
        for widths in zip(*(self.widths[name] for name in longest), strict=True):
            if all(length <= width for length, width in zip(longest.values(), widths, strict=True)):
                return dict(zip(longest, widths, strict=True))
        grown = {name: max(self.widths[name]) for name in longest}
        for name, length in longest.items():
            while grown[name] < length:
                grown[name] = math.ceil(grown[name] * _GROWTH)
        return grown


def best_widths(lengths: np.ndarray, count: int | None) -> list[int]:
    """Returns the `count` widths that waste the fewest cells on padding, by dynamic programming.

    Without a `count`, it returns the fewest widths, up to 8, that waste under 12% of the cells.
    """
    lengths = np.maximum(lengths, 1)
    widths = np.unique(lengths)
    if len(widths) > _CANDIDATES:
        quantiles = np.quantile(lengths, np.linspace(0, 1, _CANDIDATES // 2), method="higher")
        spread = widths[np.linspace(0, len(widths) - 1, _CANDIDATES // 2).astype(int)]
        widths = np.union1d(quantiles, spread)
    fitting = np.cumsum(np.bincount(np.searchsorted(widths, lengths)))  # So many examples fit each width.
    # added[i, j] counts the cells of the examples that are longer than width i, and are padded to width j.
    added = np.where(widths[:, None] < widths, (fitting - fitting[:, None]) * widths, np.inf)
    # cells[j] is the fewest cells that hold all that fits width j. Each round allows one more width.
    cells = (fitting * widths).astype(float)
    predecessors = []
    for _ in range(min(count or _DEFAULT_MOST_BUCKETS, len(widths)) - 1):
        if count is None and 1 - lengths.sum() / cells[-1] < _DEFAULT_WASTE:
            break
        totals = cells[:, None] + added
        cells = totals.min(0)
        predecessors.append(totals.argmin(0))
    chosen = [len(widths) - 1]
    for predecessor in reversed(predecessors):
        chosen.append(predecessor[chosen[-1]])
    return [int(widths[index]) for index in reversed(chosen)]
