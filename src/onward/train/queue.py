"""Keeps updates queued on the device, and reads their reports after they are done."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.checkpoint.progress import Progress
from onward.cpu.chunks import Chunk
from onward.data.pipeline import Batch
from onward.engine.learner import Learner
from onward.engine.state import APPLIED, HALTED, SKIPPED, Report
from onward.errors import UsageError
from onward.metrics import Totals
from onward.utils.images import Images

KEY = "updates_per_dispatch"

_MOST_UPDATES = 64
_USUAL_BYTES, _MOST_BYTES = 2**23, 2**32  # In a chunk's batches and reports.


class Chunking:
    def __init__(self, learner: Learner, setting: int | None) -> None:
        self._learner, self._setting, placement = learner, setting, learner.placement
        # An accelerator works through its queue while the host goes on, and a GPU's loop waits for the host.
        self.is_on = placement.is_one_cpu if setting is None else setting > 1
        if self.is_on and placement.group.size > 1:
            raise UsageError("several processes dispatch one update at a time. Remove the setting.", KEY)

    def capacity(self, batch: Any) -> int:
        if not self.is_on:
            return 1
        arrays = jax.tree.leaves((batch, self._learner.outline_report(batch) | {"images": {}}))
        each = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        if self._setting and self._setting * each > _MOST_BYTES:
            problem = f"{self._setting:,} batches would take over {_MOST_BYTES >> 30} GiB at once."
            raise UsageError(f"{problem} Use {max(1, _MOST_BYTES // each):,} or less.", KEY)
        return self._setting or max(1, min(_MOST_UPDATES, _USUAL_BYTES // each))

    def packed(self, batch: Any) -> Any:
        """What the update takes in place of this batch alone."""
        capacity = self.capacity(batch)
        return Chunk.empty(batch, capacity).plus(batch) if capacity > 1 else batch


# A chunk holds this much work at most, and so does the queue. A signal waits for both.
_SECONDS_AHEAD = 0.25
_DISPATCHES_AHEAD = 32
_SECONDS_TO_GATHER = 0.005  # Where batches come slowly, the device could run dry while a chunk fills.


class _Dispatch(NamedTuple):
    report: Report
    identities: list[Any]  # For each update, if examples are logged.
    paddings: list[tuple[int, int]]  # For each update.

    @property
    def is_done(self) -> bool:
        return self.report["outcome"].is_ready()  # type: ignore[attr-defined, no-any-return]


class Dispatcher:
    """Batches gather while the device is busy, and go to it together.

    Reports are read in order, so neither that nor when they are read changes what they add up to.
    """

    def __init__(
        self, learner: Learner, chunking: Chunking, skips_allowed: int, keeps_examples: bool
    ) -> None:
        self._learner, self._chunking = learner, chunking
        self._controls = learner.controls(skips_allowed=skips_allowed)
        self._keeps_examples = keeps_examples
        self._queue: deque[_Dispatch] = deque()
        self._capacities: dict[Any, int] = {}  # By the form of a batch.
        self._form: Any = None
        self._gathered: Any = None  # As the update takes them.
        self._identities: list[Any] = []
        self._paddings: list[tuple[int, int]] = []
        self._updates_ahead, self._gathering_since = 1, 0.0
        # The processes of a group must learn of a halt after the same update, so the clock has no say.
        self._is_paced = learner.placement.group.size == 1
        self.halted = False

    def begin(self, progress: Progress) -> None:
        self._progress = progress
        self._began = (progress.step, time.monotonic())
        self.window = Totals(progress.window)
        self.images: dict[str, Images] = {}  # Those of the latest update.
        self.skipped: list[int] = []
        self.examples: list[tuple[int, Any, Any]] = []  # A step, its examples' identity and their values.

    @property
    def is_idle(self) -> bool:
        """Whether the device has run out of work."""
        return not self._queue or self._queue[-1].is_done

    @property
    def room(self) -> int:
        """How many more batches like the last can go with those that have gathered."""
        return min(self._capacities.get(self._form, 1), self._updates_ahead) - len(self._paddings)

    def submit(self, batch: Batch) -> None:
        first = batch.part(0).fields
        fields, structure = jax.tree.flatten(first)
        form = structure, *((field.shape, field.dtype) for field in fields)
        if form != self._form:
            self.flush()
        # A new form goes alone and at once, so that a failure to compile is raised at its own step.
        if is_new := form not in self._capacities:
            self._capacities[form] = self._chunking.capacity(first)
        self._form, capacity = form, self._capacities[form]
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
        """Dispatches what has gathered, after which the learner's state is that of the latest batch."""
        if not self._paddings:
            return
        gathered, about = self._gathered, (self._identities, self._paddings)
        self._gathered, self._identities, self._paddings = None, [], []
        self._queue.append(
            _Dispatch(self._learner.update(gathered, self._controls, self._learner.context), *about)
        )
        while self._is_too_far_ahead() or (self._is_paced and self._queue and self._queue[0].is_done):
            self._read(self._queue.popleft())
        self._gathering_since = time.monotonic()

    def finish(self) -> None:
        """Waits for every batch's update, and brings the progress up to date with the state on the device."""
        self.flush()
        while self._queue:
            self._read(self._queue.popleft())
        self._progress.window = self.window.saved()
        if self.halted:
            self._learner.release_halt()

    def _is_too_far_ahead(self) -> bool:
        queued = sum(len(each.paddings) for each in self._queue)
        return len(self._queue) > (1 if queued > self._updates_ahead else _DISPATCHES_AHEAD)

    def _read(self, dispatch: _Dispatch) -> None:
        progress, report = self._progress, dispatch.report

        def by_update(array: jax.Array) -> np.ndarray:
            rows = np.asarray(array)
            return rows[: len(dispatch.paddings)] if report["outcome"].ndim else rows[None]

        outcomes = by_update(report["outcome"])
        made, first = int(np.count_nonzero(outcomes != HALTED)), progress.step + 1
        self.halted |= made < len(outcomes)
        if not made:
            return
        progress.step, progress.settled, self.images = progress.step + made, False, report["images"]
        padded, positions = map(sum, zip(progress.padding, *dispatch.paddings[:made], strict=True))
        progress.padding = padded, positions
        self.skipped += (first + np.flatnonzero(outcomes == SKIPPED)).tolist()
        if self._keeps_examples:
            values = {name: by_update(array) for name, array in report["examples"].items()}
            for place, identity in enumerate(dispatch.identities[:made]):
                self.examples.append(
                    (first + place, identity, {name: values[name][place] for name in values})
                )
        if len(applied := np.flatnonzero(outcomes == APPLIED)):
            self.window.add_each(jax.tree.map(lambda sums: by_update(sums)[applied], report["tallies"]))
            rate = _shortest(by_update(report["lr"])[applied[-1]])
            progress.lr = None if np.isnan(rate) else rate
        is_applied = outcomes[made - 1] == APPLIED
        progress.grad_norm = _shortest(by_update(report["grad_norm"])[made - 1]) if is_applied else None
        if self._is_paced:
            pace = (time.monotonic() - self._began[1]) / (progress.step - self._began[0])
            self._updates_ahead = max(1, int(_SECONDS_AHEAD / max(pace, 1e-9)))


def _shortest(scalar: Any) -> float:
    """By way of its shortest digits, or float32's 0.001 would be logged as 0.0010000000474974513."""
    return float(str(scalar))
