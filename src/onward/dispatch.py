"""Keeps updates queued on the device, and reads each one's report after it is done."""

import time
from collections import deque
from typing import Any

import numpy as np

from onward.engine.learner import Learner, make_controls
from onward.engine.program import APPLIED, HALTED, Report
from onward.metrics import Totals
from onward.runs.progress import Progress

# The host runs ahead by this much work at most, which is how long a signal waits for the queue.
_SECONDS_AHEAD = 0.25
_UPDATES_AHEAD = 32


class Dispatcher:
    """Reports are read in order, so what they add up to doesn't depend on when they are read."""

    def __init__(self, learner: Learner, skips_allowed: int) -> None:
        self._learner = learner
        self._controls = make_controls(skips_allowed=skips_allowed)
        self._queue: deque[Report] = deque()
        self._depth = 1
        self.halted = False

    def begin(self, progress: Progress) -> None:
        self._progress = progress
        self._began = (progress.step, time.monotonic())
        self._last_applied: Report | None = None
        self.window = Totals(progress.window)
        self.skipped: list[int] = []

    def submit(self, batch: Any) -> None:
        self._queue.append(self._learner.update(batch, self._controls))
        while self._queue and (len(self._queue) > self._depth or _is_done(self._queue[0])):
            self._read(self._queue.popleft())

    def finish(self) -> None:
        """Waits for the queue, and brings the progress up to date with the state on the device."""
        while self._queue:
            self._read(self._queue.popleft())
        self._progress.window = self.window.saved()
        self._progress.lr = self.lr()
        if self.halted:
            self._learner.release_halt()

    def lr(self) -> float | None:
        if self._last_applied is None:
            return self._progress.lr
        # By way of its shortest digits, or float32's 0.001 would be logged as 0.0010000000474974513.
        rate = float(str(np.asarray(self._last_applied["lr"])))
        return None if np.isnan(rate) else rate

    def _read(self, report: Report) -> None:
        outcome = np.asarray(report["outcome"]).item()
        if outcome == HALTED:
            self.halted = True
            return
        self._progress.step += 1
        self._progress.settled = False
        if outcome == APPLIED:
            self.window.add(report["tallies"])
            self._last_applied = report
        else:
            self.skipped.append(self._progress.step)
        pace = (time.monotonic() - self._began[1]) / (self._progress.step - self._began[0])
        self._depth = max(1, min(_UPDATES_AHEAD, int(_SECONDS_AHEAD / max(pace, 1e-9))))


def _is_done(report: Any) -> bool:
    return bool(report["outcome"].is_ready())
