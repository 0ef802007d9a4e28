"""The few widths that ragged fields are padded to, each of which is compiled once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_CANDIDATES = 1024  # With more distinct lengths than this, widths are chosen among quantiles.
_USUAL_MOST, _USUAL_WASTE = 8, 0.12
_GROWTH = 1.25


@dataclass(frozen=True)
class Padding:
    widths: Mapping[str, Sequence[int]]  # Each ragged field's width in each bucket.
    blanks: Mapping[str, Any]  # Its type and inner shape, for a batch whose rows are all empty.

    @classmethod
    def fitted(
        cls, lengths: Mapping[str, np.ndarray], buckets: int | Sequence[int] | None, blanks: Mapping[str, Any]
    ) -> "Padding":
        """An example's bucket is that of its longest field. Shorter fields get only what they need there."""
        longest = np.max(list(lengths.values()), axis=0)
        edges = list(buckets) if isinstance(buckets, Sequence) else best_widths(longest, buckets)
        homes = np.searchsorted(edges, longest).clip(max=len(edges) - 1)

        def needed(own: np.ndarray) -> np.ndarray:
            most = np.ones(len(edges), np.int64)
            np.maximum.at(most, homes, own)
            return np.maximum.accumulate(most)

        leads = needed(longest)
        needs = {name: needed(own) for name, own in lengths.items()}
        widths = {name: np.where(need == leads, edges, need).tolist() for name, need in needs.items()}
        return cls(widths, {name: blanks[name] for name in lengths if name in blanks})

    def buckets_of(self, lengths: Mapping[str, np.ndarray]) -> np.ndarray:
        longest = np.max(list(lengths.values()), axis=0)
        edges = np.max(list(self.widths.values()), axis=0)
        return np.asarray(np.searchsorted(edges, longest), np.int16)

    def widths_for(self, longest: Mapping[str, int]) -> dict[str, int]:
        """Those of the first bucket that holds every field. Past the last, widths grow by quarters."""
        for widths in zip(*(self.widths[name] for name in longest), strict=True):
            if all(length <= width for length, width in zip(longest.values(), widths, strict=True)):
                return dict(zip(longest, widths, strict=True))
        grown = {name: max(self.widths[name]) for name in longest}
        for name, length in longest.items():
            while grown[name] < length:
                grown[name] = math.ceil(grown[name] * _GROWTH)
        return grown


def best_widths(lengths: np.ndarray, count: int | None) -> list[int]:
    """The `count` widths that waste least. Without one, the fewest up to 8 that waste under 12%."""
    lengths = np.maximum(lengths, 1)
    widths = np.unique(lengths)
    if len(widths) > _CANDIDATES:
        quantiles = np.quantile(lengths, np.linspace(0, 1, _CANDIDATES // 2), method="higher")
        spread = widths[np.linspace(0, len(widths) - 1, _CANDIDATES // 2).astype(int)]
        widths = np.union1d(quantiles, spread)
    within = np.cumsum(np.bincount(np.searchsorted(widths, lengths)))
    # added[i, j]: the cells of the examples that are longer than width i, and are padded to width j.
    added = np.where(widths[:, None] < widths, (within - within[:, None]) * widths, np.inf)
    cells, choices = (within * widths).astype(float), []
    for _ in range(min(count or _USUAL_MOST, len(widths)) - 1):
        if count is None and 1 - lengths.sum() / cells[-1] < _USUAL_WASTE:
            break
        totals = cells[:, None] + added
        cells = totals.min(0)
        choices.append(totals.argmin(0))
    chosen = [len(widths) - 1]
    for earlier in reversed(choices):
        chosen.append(earlier[chosen[-1]])
    return [int(widths[index]) for index in reversed(chosen)]
