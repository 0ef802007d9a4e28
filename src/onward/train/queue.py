"""Keeps updates queued on the device, and reads their reports after they are done."""

import time
from collections import deque
from typing import NamedTuple

import jax
import numpy as np

from onward.checkpoint.progress import Progress
from onward.data.pipeline import Batch
from onward.engine.state import APPLIED, HALTED, SKIPPED, Controls, Report
from onward.metrics import Totals
from onward.train.chunking import Chunking, form_of
from onward.train.core import TrainerCore
from onward.utils.images import Images
from onward.utils.trees import PyTree

_SECONDS_AHEAD = 0.25  # A chunk holds this much work at most, and so does the queue. A signal waits for both.
_DISPATCHES_AHEAD = 32
_SECONDS_TO_GATHER = 0.005  # Where batches come slowly, the device could run dry while a chunk fills.

Columns = dict[str, np.ndarray]


class _Dispatch(NamedTuple):
    report: Report
    images: dict[str, Images]  # They stay on the device, since few are ever logged.
    identities: list[Columns]  # For each update, if examples are logged.
    paddings: list[tuple[int, int]]  # For each update.

    @property
    def is_done(self) -> bool:
        return self.report["outcome"].is_ready()  # type: ignore[attr-defined, no-any-return]


class StepQueue:
    """The updates between two pauses. Batches gather while the device is busy, and go to it together.

    Reports are read in order, so neither that nor when they are read changes what they add up to. Each
    report moves `progress` on, and `drain` brings it level with the trainer's state.

    Attributes:
        window: The sums of the metrics that haven't been logged.
        images: Those of the latest update.
        skipped: The steps that were not finite.
        examples: Each step, its examples' identity and their values, if examples are logged.
        halted: Whether there was one non-finite step too many.
    """

    def __init__(
        self,
        core: TrainerCore,
        chunking: Chunking,
        progress: Progress,
        controls: Controls,
        keeps_examples: bool,
    ) -> None:
        self._core = core
        self._chunking = chunking
        self._progress = progress
        self._controls = controls
        self._skips = bool(np.asarray(controls["skips_allowed"]))
        self._keeps_examples = keeps_examples
        self._first_step = progress.step
        self._began = self._gathering_since = time.monotonic()
        # The processes of a group must learn of a halt after the same update, so the clock has no say.
        self._is_paced = core.placement.group.size == 1
        self._dispatched: deque[_Dispatch] = deque()
        self._gathered: PyTree = None  # A batch or a chunk, as the update takes it.
        self._identities: list[Columns] = []
        self._paddings: list[tuple[int, int]] = []
        self.window = Totals(progress.window)
        self.images: dict[str, Images] = {}
        self.skipped: list[int] = []
        self.examples: list[tuple[int, Columns, Columns]] = []
        self.halted = False

    @property
    def is_idle(self) -> bool:
        """Whether the device has run out of work."""
        return not self._dispatched or self._dispatched[-1].is_done

    @property
    def room(self) -> int:
        """How many more batches like the last can go with those that have gathered."""
        chunking = self._chunking
        capacity = chunking.capacities.get(chunking.latest_form, 1)
        return min(capacity, chunking.updates_ahead) - len(self._paddings)

    def submit(self, batch: Batch) -> None:
        """Queues the batch's update, or those of its several steps."""
        chunking = self._chunking
        self._core.checks.check(self._core.loss_call(chunking.is_usual), batch, self._skips)
        first = batch.part(0).fields
        form = form_of(first)
        if form != chunking.latest_form:
            self.flush()
        # A new form goes alone and at once, so that a failure to compile is raised at its own step.
        is_new = form not in chunking.capacities
        capacity = chunking.capacity(first) if is_new else chunking.capacities[form]
        chunking.latest_form = form
        if capacity == 1:
            self._gathered = first
        elif self._gathered is None:
            self._gathered = chunking.start_chunk(batch)
        else:
            self._gathered = self._gathered.plus(batch.fields, batch.steps)
        self._paddings += [batch.padding] * batch.steps
        if self._keeps_examples:
            self._identities += [batch.part(place).identity for place in range(batch.steps)]
        is_overdue = time.monotonic() - self._gathering_since > _SECONDS_TO_GATHER
        if is_new or self.room <= 0 or is_overdue or self.is_idle:
            self.flush()

    def flush(self) -> None:
        """Dispatches what has gathered, after which the trainer's state is that of the latest batch."""
        if not self._paddings:
            return
        identities = self._identities
        paddings = self._paddings
        gathered = self._gathered
        # They are let go first, so that an update which fails isn't tried again by `drain`.
        self._identities = []
        self._paddings = []
        self._gathered = None
        report = self._core.update(gathered, self._controls)
        images = report["images"]
        report = report | {"images": {}, "metrics": {}}
        if not self._keeps_examples:
            report["examples"] = {}
        if self._core.placement.platform != "cpu":  # The copies then follow the update without the host.
            jax.copy_to_host_async(report)
        self._dispatched.append(_Dispatch(report, images, identities, paddings))
        while self._should_read():
            self._read(self._dispatched.popleft())
        self._gathering_since = time.monotonic()

    def drain(self) -> None:
        """Waits for every update, and brings the progress level with the state on the device."""
        self.flush()
        while self._dispatched:
            self._read(self._dispatched.popleft())
        self._progress.window = self.window.saved()
        if self.halted:
            self._core.release_halt()

    def _should_read(self) -> bool:
        """Whether the host is too far ahead of the device, or the oldest report can be had for free."""
        updates = sum(len(each.paddings) for each in self._dispatched)
        most_dispatches = 1 if updates > self._chunking.updates_ahead else _DISPATCHES_AHEAD
        if len(self._dispatched) > most_dispatches:
            return True
        return self._is_paced and bool(self._dispatched) and self._dispatched[0].is_done

    def _read(self, dispatch: _Dispatch) -> None:
        progress = self._progress
        report = jax.device_get(dispatch.report)  # It is the one time that the host waits for the device.

        def by_update(rows: np.ndarray) -> np.ndarray:
            return rows[: len(dispatch.paddings)] if report["outcome"].ndim else rows[None]

        outcomes = by_update(report["outcome"])
        made = int(np.count_nonzero(outcomes != HALTED))
        self.halted |= made < len(outcomes)
        if not made:
            return
        first = progress.step + 1
        progress.step += made
        progress.tasks_done = False
        padded, positions = map(sum, zip(progress.padding, *dispatch.paddings[:made], strict=True))
        progress.padding = padded, positions
        self.images = dispatch.images
        self.skipped += (first + np.flatnonzero(outcomes == SKIPPED)).tolist()
        if self._keeps_examples:
            values = {name: by_update(array) for name, array in report["examples"].items()}
            for place, identity in enumerate(dispatch.identities[:made]):
                self.examples.append(
                    (first + place, identity, {name: values[name][place] for name in values})
                )
        applied = np.flatnonzero(outcomes == APPLIED)
        if len(applied):
            self.window.add_each(jax.tree.map(lambda sums: by_update(sums)[applied], report["tallies"]))
            lr = _shortest(by_update(report["lr"])[applied[-1]])
            progress.lr = None if np.isnan(lr) else lr
        progress.grad_norm = None
        if outcomes[made - 1] == APPLIED:
            progress.grad_norm = _shortest(by_update(report["grad_norm"])[made - 1])
        if self._is_paced:
            seconds_per_update = (time.monotonic() - self._began) / (progress.step - self._first_step)
            self._chunking.updates_ahead = max(1, int(_SECONDS_AHEAD / max(seconds_per_update, 1e-9)))


def _shortest(scalar: np.floating) -> float:
    """By way of its shortest digits, or float32's 0.001 would be logged as 0.0010000000474974513."""
    return float(str(scalar))
