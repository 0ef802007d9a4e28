"""The median rule, by which a search stops a trial that is doing poorly.

The medians are fixed before a trial starts, and are handed to it. It therefore comes to the same decision
in any process, on any machine, and after any number of restarts.
"""

import statistics
from collections.abc import Sequence

from onward.checkpoint.retention import Watched
from onward.errors import UsageError, brief
from onward.logs.formatting import format_value
from onward.logs.jsonl import Row
from onward.settings import Settings
from onward.tools.sweep import Scoring

PRUNED = "pruned"
_PARTS = 4  # A trial is checked between these parts of its duration.
_FEWEST_TRIALS = 3  # The median of fewer says too little.

Curve = list[float | None]  # A run's score at each check, if it had one by then.


def steps_between_checks(total_steps: int) -> int:
    return max(total_steps // _PARTS, 1)


def check_steps(total_steps: int) -> list[int]:
    """Returns the steps at which a run of this length is checked."""
    return [part * steps_between_checks(total_steps) for part in range(1, _PARTS)]


class MedianRule(Settings):
    """Prunes a trial whose best value so far is worse than the median score of earlier trials at that point.

    Attributes:
        watched: The metric that the search ranks by.
        medians: The median at each check, or None where there is none.
    """

    watched: Watched
    medians: Curve

    @classmethod
    def from_curves(cls, watched: Watched, curves: Sequence[Curve]) -> "MedianRule | None":
        """Returns the rule that follows from the finished trials' curves, or None if it prunes nothing."""
        medians: Curve = []
        for scores in zip(*curves, strict=True):
            known = [score for score in scores if score is not None]
            medians.append(statistics.median(known) if len(known) >= _FEWEST_TRIALS else None)
        if all(median is None for median in medians):
            return None
        return cls(watched=watched, medians=medians)

    @classmethod
    def from_argument(cls, text: str) -> "MedianRule":
        """Reads the value of the option that `as_argument` returns."""
        try:
            return cls.model_validate_json(text)
        except ValueError:
            raise UsageError(f"--pruning is set by `onward sweep`, and can't be {brief(text)}.") from None

    def as_argument(self) -> str:
        """Returns the option that hands this rule to `onward train`."""
        return f"--pruning={self.model_dump_json()}"

    def verdict(self, rows: Sequence[Row], step: int, total_steps: int) -> str | None:
        """Returns the reason to prune a run with these metrics at `step`, or None to let it go on."""
        median = dict(zip(check_steps(total_steps), self.medians, strict=False)).get(step)
        best = Scoring(self.watched, takes_the_best=True).score_at(rows, step)
        if median is None or best is None or step >= total_steps:
            return None
        if not self.watched.improves(median, self.watched.score(best, step)):
            return None
        return (
            f"{PRUNED}, because its {self.watched} was {format_value(best)}, and the median of earlier "
            f"trials was {format_value(median)}"
        )
