"""Submits a sweep's trials to a scheduler, and waits until their jobs have ended."""

import time
from collections.abc import Callable, Collection, Sequence

from onward.cluster.launcher import JobRequest, Launcher
from onward.errors import OnwardError

_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0  # A scheduler is shared, and shouldn't be asked more often for long.
_FAILURES_IN_A_ROW = 5


def submit_and_wait(
    launcher: Launcher,
    jobs: Sequence[tuple[JobRequest, str]],
    active: Collection[str],
    limit: int | None,
    announce: Callable[[JobRequest], None],
) -> None:
    """Submits the jobs in order, and returns when the scheduler has none of them left.

    Args:
        launcher: The scheduler.
        jobs: The requests, each with the text that `render` returned for it.
        active: The names of jobs that an earlier command has submitted, which are waited for too.
        limit: How many jobs the scheduler may have at a time, if there is a limit.
        announce: Is called with a request before it is submitted.

    Raises:
        OnwardError: The scheduler refused a job, or has stopped answering.
    """
    waiting = list(jobs)
    names = set(active)
    pause = _SHORTEST_PAUSE
    while waiting or names:
        while waiting and (limit is None or len(names) < limit):
            request, text = waiting.pop(0)
            announce(request)
            launcher.submit(request, text)
            names.add(request.name)
            pause = _SHORTEST_PAUSE
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
        names &= _active_jobs(launcher)


def _active_jobs(launcher: Launcher) -> set[str]:
    """A busy scheduler drops a question now and then, which is no reason to end a long sweep."""
    for _ in range(_FAILURES_IN_A_ROW - 1):
        try:
            return launcher.active_jobs()
        except OnwardError:
            time.sleep(_LONGEST_PAUSE)
    return launcher.active_jobs()
