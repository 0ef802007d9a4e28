"""Keeps updates queued on the device, and reads their reports after they are done."""

import math
import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from onward.checkpoint.progress import Progress
from onward.cpu.chunks import Chunk
from onward.data.pipeline import Batch
from onward.engine.state import APPLIED, HALTED, SKIPPED, Controls, Report
from onward.errors import UsageError
from onward.metrics import Totals
from onward.train.core import TrainerCore
from onward.utils.images import Images
from onward.utils.trees import PyTree

_KEY = "updates_per_dispatch"
_MOST_UPDATES = 64
_USUAL_BYTES = 2**23  # In a chunk's batches and reports.
_MOST_BYTES = 2**32

_SECONDS_AHEAD = 0.25  # A chunk holds this much work at most, and so does the queue. A signal waits for both.
_DISPATCHES_AHEAD = 32
_SECONDS_TO_GATHER = 0.005  # Where batches come slowly, the device could run dry while a chunk fills.

Columns = dict[str, np.ndarray]


class Chunking:
    """How many updates go to the device in one call.

    A chunk's capacity follows from the devices and the shapes alone, and decides which program runs. How
    full it gets follows the clock, and changes no bit.
    """

    def __init__(self, core: TrainerCore, setting: int | None) -> None:
        self._core = core
        self._setting = setting
        self.is_on = core.train_step.tuning.uses_chunks if setting is None else setting > 1
        if self.is_on and core.placement.group.size > 1:
            raise UsageError(
                "a multi-process run always dispatches one update at a time. Remove this setting.", _KEY
            )
        self.capacities: dict[Hashable, int] = {}  # By the form of a batch.
        self.latest_form: Hashable = None
        self.updates_ahead = 1  # So many take about `_SECONDS_AHEAD`.

    def capacity(self, batch: PyTree) -> int:
        form = _form_of(batch)
        if form not in self.capacities:
            self.capacities[form] = self._choose_capacity(batch) if self.is_on else 1
        return self.capacities[form]

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """The update for batches like this one. It runs nothing, and what it compiles to is used later."""
        capacity = self.capacity(batch)
        if capacity > 1:
            batch = Chunk.empty(batch, capacity).plus(batch)
        return self._core.compiled.update.trace(*self._core.inputs(batch))  # type: ignore[no-any-return]

    def _choose_capacity(self, batch: PyTree) -> int:
        _, report = self._core.compiled.one_update.eval_shape(*self._core.inputs(batch))
        arrays = jax.tree.leaves((batch, report | {"images": {}}))
        each = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        if self._setting is None:
            return max(1, min(_MOST_UPDATES, _USUAL_BYTES // each))
        if self._setting * each > _MOST_BYTES:
            problem = f"{self._setting:,} batches would take over {_MOST_BYTES >> 30} GiB at once."
            raise UsageError(f"{problem} Use {max(1, _MOST_BYTES // each):,} or less.", _KEY)
        return self._setting


def _form_of(batch: PyTree) -> Hashable:
    fields, structure = jax.tree.flatten(batch)
    return structure, *((field.shape, field.dtype) for field in fields)


class _Dispatch(NamedTuple):
    report: Report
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
        self._core.checks.check(self._core.loss_call(chunking.is_on), batch, self._skips)
        first = batch.part(0).fields
        form = _form_of(first)
        if form != chunking.latest_form:
            self.flush()
        # A new form goes alone and at once, so that a failure to compile is raised at its own step.
        is_new = form not in chunking.capacities
        capacity = chunking.capacity(first) if is_new else chunking.capacities[form]
        chunking.latest_form = form
        if capacity > 1:
            chunk = self._gathered or Chunk.empty(first, capacity)
            self._gathered = chunk.plus(batch.fields, batch.steps)
        else:
            self._gathered = first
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
        self._dispatched.append(_Dispatch(report, identities, paddings))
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
        report = dispatch.report

        def by_update(array: jax.Array) -> np.ndarray:
            rows = np.asarray(array)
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
        self.images = report["images"]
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
