"""When checkpoints are saved, and which are kept."""

from pydantic import Field

from onward.duration import PeriodOrTime, Span
from onward.runs.progress import Progress
from onward.runs.scores import Watched
from onward.settings import Count, Settings


class CheckpointSettings(Settings):
    every: PeriodOrTime = Field(
        Span(3, "minute"), description="How often to save, in steps, epochs or time. The end is always saved."
    )
    keep: Count = Field(3, description="How many of the newest checkpoints to keep.")
    keep_every: PeriodOrTime | None = Field(
        None, description="Also saves one per period, and keeps it for good."
    )
    best: Watched | None = Field(
        None, description="Also saves and keeps the best by this metric. Defaults to early stopping's."
    )


def expendable(steps: list[int], keep: int, progress: Progress) -> list[int]:
    """Which of `steps` can go, once the checkpoint that holds `progress` is whole."""
    protected = {*steps[-keep:], *progress.kept, progress.step, progress.best and progress.best.step}
    return [step for step in steps if step not in protected]
