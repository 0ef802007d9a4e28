"""Keeps updates queued on the device, and reads each one's report after it is done."""

import time
from collections import deque
from typing import Any

import numpy as np

from onward.data.pipeline import Batch
from onward.engine.learner import Learner
from onward.engine.program import APPLIED, HALTED, SKIPPED, Report
from onward.pictures import Images
from onward.runs.progress import Progress
from onward.totals import Totals

# The host runs ahead by this much work at most, which is how long a signal waits for the queue.
_SECONDS_AHEAD = 0.25
_UPDATES_AHEAD = 32


class Dispatcher:
    """Reports are read in order, so what they add up to doesn't depend on when they are read."""

    def __init__(self, learner: Learner, skips_allowed: int, keeps_examples: bool) -> None:
        self._learner = learner
        self._controls = learner.controls(skips_allowed=skips_allowed)
        self._queue: deque[tuple[Report, Any, tuple[int, int]]] = deque()
        self._keeps_examples = keeps_examples
        self._depth = 1
        # The processes of a group must learn of a halt after the same update, so the clock has no say.
        self._is_paced = learner.placement.group.size == 1
        self.halted = False

    def begin(self, progress: Progress) -> None:
        self._progress = progress
        self._began = (progress.step, time.monotonic())
        self._last_applied: Report | None = None
        self._last: Report | None = None
        self.window = Totals(progress.window)
        self.skipped: list[int] = []
        self.examples: list[tuple[int, Any, Any]] = []  # A step, its examples' identity and their values.

    @property
    def is_idle(self) -> bool:
        """Whether the device has run out of work."""
        return not self._queue or _is_done(self._queue[-1][0])

    @property
    def images(self) -> dict[str, Images]:
        """Those of the latest update."""
        return self._last["images"] if self._last else {}

    def submit(self, batch: Batch) -> None:
        self._queue.append(
            (
                self._learner.update(batch.fields, self._controls, self._learner.context),
                batch.identity,
                batch.padding,
            )
        )
        while self._queue and (
            len(self._queue) > self._depth or (self._is_paced and _is_done(self._queue[0][0]))
        ):
            self._read(*self._queue.popleft())

    def finish(self) -> None:
        """Waits for the queue, and brings the progress up to date with the state on the device."""
        while self._queue:
            self._read(*self._queue.popleft())
        self._progress.window = self.window.saved()
        self._progress.lr = self.lr()
        if self._last is not None:
            is_applied = self._last is self._last_applied
            self._progress.grad_norm = _shortest(self._last["grad_norm"]) if is_applied else None
        if self.halted:
            self._learner.release_halt()

    def lr(self) -> float | None:
        if self._last_applied is None:
            return self._progress.lr
        rate = _shortest(self._last_applied["lr"])
        return None if np.isnan(rate) else rate

    def _read(self, report: Report, identity: Any, padding: tuple[int, int]) -> None:
        outcome = np.asarray(report["outcome"]).item()
        if outcome == HALTED:
            self.halted = True
            return
        self._progress.step += 1
        self._progress.settled = False
        self._last = report
        self._progress.padding = (
            self._progress.padding[0] + padding[0],
            self._progress.padding[1] + padding[1],
        )
        if self._keeps_examples:
            self.examples.append((self._progress.step, identity, report["examples"]))
        if outcome == APPLIED:
            self.window.add(report["tallies"])
            self._last_applied = report
        elif outcome == SKIPPED:
            self.skipped.append(self._progress.step)
        if self._is_paced:
            pace = (time.monotonic() - self._began[1]) / (self._progress.step - self._began[0])
            self._depth = max(1, min(_UPDATES_AHEAD, int(_SECONDS_AHEAD / max(pace, 1e-9))))


def _shortest(scalar: Any) -> float:
    """By way of its shortest digits, or float32's 0.001 would be logged as 0.0010000000474974513."""
    return float(str(np.asarray(scalar)))


def _is_done(report: Any) -> bool:
    return bool(report["outcome"].is_ready())
