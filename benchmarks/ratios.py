"""Sums up repeated timings: their spread, and the ratio of two that were taken in interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

LEAST_ROUNDS = 10
WANTED_MARGIN = 0.04  # Half the interval's width. A difference of 5% then lies outside it.


def spread(values: Sequence[float], form: str) -> str:
    """The median, with the range in parentheses if there are several values."""
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


class Ratio(NamedTuple):
    """The geometric mean of the rounds' ratios, and its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        from scipy import stats

        logs = [math.log(one / other) for one, other in zip(numerators, denominators, strict=True)]
        mean = statistics.fmean(logs)
        margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
        return cls(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))

    @property
    def is_narrow(self) -> bool:
        return self.high / self.mean <= 1 + WANTED_MARGIN

    def __str__(self) -> str:
        return f"{self.mean:.2f} ({self.low:.2f} to {self.high:.2f})"
