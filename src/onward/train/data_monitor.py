"""Watches the batches arrive: how long training waits for them, and whether their shapes hold."""

import statistics
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

import jax

from onward.data.buckets import Padding
from onward.data.loader import Loader, TrainingData
from onward.data.pipeline import Batch
from onward.logs.display import Display
from onward.logs.jsonl import Row
from onward.train.chunking import form_of
from onward.train.queue import StepQueue
from onward.utils.trees import named_leaves

_HINT_SHARE = 0.4
_HINT_SECONDS = 2.0
_SIZES_TO_WARN_AT = 3
_WARM_UP = 2  # The first batches wait for the workers to start.

Field = tuple[tuple[int, ...], object]  # Its shape and type.


@dataclass
class _Times:
    waited: float = 0.0
    trained: float = 0.0
    queue_fills: list[float] = field(default_factory=list)


class DataMonitor:
    """Warns of slow data and of shapes that compile the update again."""

    def __init__(self, data: TrainingData, display: Display) -> None:
        self._workers = data.settings.workers.count
        self._is_stream = data.source.size is None
        self._display = display
        self._seen: set[Hashable] = set()
        self._usual: dict[str, Field] = {}
        self._reported: set[str] = set()
        self._is_batched = data.source.is_batched
        self._other_sizes: set[int] = set()  # Of the batches that differ from the first in nothing else.
        self._batches = 0
        self._steps = 0
        self._examples = 0
        self._has_hinted = False
        self._window = _Times()  # Since the last log row.
        self._total = _Times()
        self.last_wait = 0.0

    @property
    def examples_per_step(self) -> float:
        """The mean size of the batches so far."""
        return self._examples / max(1, self._steps)

    def read(self, loader: Loader, step: int, most: int, queue: StepQueue) -> Batch:
        """The loader's batch for `step`, or up to `most` at once if the queue has room for them."""
        began = time.monotonic()
        batch = loader.batch(step, min(most, queue.room))
        # Reading costs nothing while the device still has updates to make.
        self.last_wait = time.monotonic() - began if queue.is_idle else 0.0
        self._batches += 1
        self._steps += batch.steps
        self._examples += len(batch.identity["index"])
        self._window.waited += self.last_wait
        self._window.queue_fills.append(loader.queue_fill)
        if self._batches > _WARM_UP:
            self._total.waited += self.last_wait
        if not loader.pipeline.only_gathers:
            shapes = form_of(batch.fields)
            if shapes not in self._seen:
                self._seen.add(shapes)
                self._check_shapes(batch, loader.schema.padding, step)
        return batch

    def trained(self, seconds: float) -> None:
        self._window.trained += seconds
        total = self._total
        total.trained += seconds
        if self._has_hinted or total.waited <= max(_HINT_SECONDS, _HINT_SHARE * total.trained):
            return
        self._has_hinted = True
        if self._is_batched:
            remedy = "Making the batches faster, for example with a DataLoader's `num_workers`,"
        elif not self._workers:
            remedy = "Setting `workers` to 2 or more"
        elif self._is_stream:
            remedy = "A faster stream"
        else:
            remedy = f"Setting `workers` higher than {self._workers}"
        share = total.waited / total.trained
        self._display.warn(f"Training waits for data {share:.0%} of the time. {remedy} may speed it up.")

    def performance(self) -> Row:
        window = self._window
        self._window = _Times()
        if not window.queue_fills or not window.trained:
            return {}
        row = {"perf/data_wait": round(min(window.waited / window.trained, 1), 4)}
        if self._workers:
            row["perf/queue_fill"] = round(statistics.fmean(window.queue_fills), 4)
        return row

    def _check_shapes(self, batch: Batch, padding: Padding | None, step: int) -> None:
        widths = {width for each in padding.widths.values() for width in each} if padding else set()
        fields: dict[str, Field] = {
            name: (leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
            for name, leaf in named_leaves(batch.fields).items()
        }
        self._usual = self._usual or fields
        for name in sorted((fields.keys() | self._usual.keys()) - self._reported):
            old = self._usual.get(name)
            new = fields.get(name)
            if _form(old, widths) == _form(new, widths) or name.removesuffix("_mask") in self._reported:
                continue
            if self._is_batched and old and new and (old[0][1:], old[1]) == (new[0][1:], new[1]):
                self._check_batch_size(len(batch.identity["index"]), step)
                continue
            self._reported.add(name)
            repair = (
                "Keep its shape and dtype the same in every batch, or list it in `ragged` to have it padded."
            )
            if self._is_batched:
                repair = "Pad the batches to a few fixed shapes, since each new shape is compiled."
            elif widths and old and new and new[0][1:2] > (max(widths),):
                repair = "Set `buckets` to a list of padded lengths that covers this length."
            change = f"the field {name!r} is {_outline(new)}, but was {_outline(old)} in earlier batches"
            self._display.warn(f"Recompiling at step {step + 1:,}: {change}. {repair}")

    def _check_batch_size(self, rows: int, step: int) -> None:
        """A short last batch is usual, and is compiled only once."""
        if rows in self._other_sizes:
            return
        self._other_sizes.add(rows)
        if len(self._other_sizes) == _SIZES_TO_WARN_AT:
            self._display.warn(
                f"Recompiling at step {step + 1:,}: the batches have many different sizes, and each is "
                "compiled. Give them the same number of examples."
            )


def _form(field: Field | None, widths: set[int]) -> Field | None:
    """The field, with every planned width counted as the same."""
    if field is None:
        return None
    shape, dtype = field
    return tuple(0 if axis == 1 and size in widths else size for axis, size in enumerate(shape)), dtype


def _outline(field: Field | None) -> str:
    return f"{field[1]}{list(field[0])}" if field else "absent"
