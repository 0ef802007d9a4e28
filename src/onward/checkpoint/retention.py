"""When checkpoints are saved, and which are kept."""

from pydantic import Field

from onward.checkpoint.progress import Progress
from onward.checkpoint.scores import Watched
from onward.duration import PeriodOrTime, Span, Time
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
    mirror: str | None = Field(
        None,
        min_length=1,
        description="A URL such as `s3://bucket/first` that the whole run is uploaded to, and goes on from.",
    )
    mirror_wait: Time | None = Field(
        None, description="How long a stopped run waits for its upload. Defaults to 25 seconds."
    )


def expendable(steps: list[int], keep: int, progress: Progress) -> list[int]:
    """Which of `steps` can go, once the checkpoint that holds `progress` is whole."""
    protected = {*steps[-keep:], *progress.kept, progress.step, progress.best and progress.best.step}
    return [step for step in steps if step not in protected]
