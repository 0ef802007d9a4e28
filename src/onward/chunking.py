"""How many updates one dispatch may hold. It follows from the devices and the shapes alone."""

import math
from typing import Any

import jax

from onward.engine.chunks import Chunk
from onward.engine.learner import Learner
from onward.errors import UsageError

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
