"""Decides how many updates go to the device in one call."""

import math
from collections.abc import Hashable

import jax

from onward.cpu.chunks import Chunk
from onward.data.pipeline import Batch
from onward.engine.compiled import CompiledStep
from onward.engine.flops import count_flops
from onward.engine.state import MAX_STEPS
from onward.errors import UsageError
from onward.train.core import TrainerCore
from onward.utils.trees import PyTree

_KEY = "updates_per_dispatch"
_MOST_UPDATES = 64
_USUAL_BYTES = 2**23  # In a chunk's batches and reports.
_MOST_BYTES = 2**32
# An accelerator makes an update of this size in about the time that Python takes to start one.
_SHORT_FLOPS = 2 * 10**9
_SHORT_BYTES = 2**26  # Of the state, all of which an update reads and writes.


class Chunking:
    """How many updates go to the device in one call.

    A chunk's capacity follows from the devices and the shapes alone, and decides which program runs. How
    full it gets follows the clock, and changes no bit.

    Attributes:
        is_usual: Whether batches go in chunks wherever they are small enough. Otherwise an accelerator
            takes chunks only of short updates, since it works through its queue while the host goes on.
    """

    def __init__(self, core: TrainerCore, setting: int | None) -> None:
        self._core = core
        self._setting = setting
        placement = core.placement
        self.is_usual = core.train_step.tuning.uses_chunks if setting is None else setting > 1
        if self.is_usual and placement.group.size > 1:
            raise UsageError(
                "a multi-process run always dispatches one update at a time. Remove this setting.", _KEY
            )
        self._is_for_short = setting is None and placement.platform != "cpu" and placement.group.size == 1
        self._capacities: dict[frozenset[str], dict[Hashable, int]] = {}
        self._prepared: tuple[Batch, Chunk] | None = None
        self.latest_form: Hashable = None
        self.updates_ahead = 1  # The queue keeps it at what the device does in a moment.

    @property
    def capacities(self) -> dict[Hashable, int]:
        """By the form of a batch. They are chosen anew after `unfreeze`, like those of a resumed run."""
        return self._capacities.setdefault(self._core.train_step.thawed, {})

    def capacity(self, batch: PyTree) -> int:
        form = form_of(batch)
        if form not in self.capacities:
            is_chunked = self.is_usual or (self._is_for_short and self._is_short(batch))
            self.capacities[form] = self._choose_capacity(batch) if is_chunked else 1
        return self.capacities[form]

    def prepare(self, batch: Batch) -> None:
        """Makes the chunk for a batch that comes after a pause, so that the device needn't wait for it."""
        first = batch.part(0).fields
        if self.capacities.get(form_of(first), 1) > 1:
            self._prepared = batch, self.start_chunk(batch)

    def start_chunk(self, batch: Batch) -> Chunk:
        """Returns a new chunk that holds this batch, or these batches of several steps."""
        prepared = self._prepared
        self._prepared = None
        first = batch.part(0).fields
        if prepared and prepared[0] is batch and prepared[1].capacity == self.capacity(first):
            return prepared[1]
        return Chunk.empty(first, self.capacity(first)).plus(batch.fields, batch.steps)

    def parts(self, batch: PyTree) -> int:
        """Into how many parts a CPU's cores divide such a batch. They never divide a chunk."""
        core = self._core
        compiled = core.compiled if self.capacity(batch) > 1 else core.compiled_for(batch)
        return 1 if compiled is core.compiled else int(compiled.train_step.placement.mesh.size)

    def place(self, batch: PyTree) -> PyTree:
        """Starts to copy a batch to the devices, unless it may go into a chunk. Any thread may call it."""
        may_be_chunked = self.is_usual or (self._is_for_short and self.capacities.get(form_of(batch)) != 1)
        return batch if may_be_chunked else self._core.placement.batch(batch)

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """The update for batches like this one. It runs nothing, and what it compiles to is used later."""
        capacity = self.capacity(batch)
        if capacity > 1:
            batch = Chunk.empty(batch, capacity).plus(batch)
        compiled = self._core.compiled_for(batch)
        return compiled.update.trace(*self._core.inputs_for(compiled, batch))  # type: ignore[no-any-return]

    def _is_short(self, batch: PyTree) -> bool:
        core = self._core
        devices = core.placement.mesh.size
        if sum(array.nbytes for array in core.state.flatten().values()) > _SHORT_BYTES:
            return False
        # A run that is resumed after `unfreeze` must decide as it did before.
        last_step = core.train_step.at_step(MAX_STEPS)
        compiled = core.compiled if last_step is core.train_step else CompiledStep(last_step)
        traced = compiled.update.trace(*core.inputs(batch))
        return count_flops(traced.jaxpr.jaxpr) <= _SHORT_FLOPS * devices

    def _choose_capacity(self, batch: PyTree) -> int:
        core = self._core
        if self._setting is None and core.compiled_for(batch, in_chunks=True) is not core.compiled:
            return 1
        _, report = core.compiled.one_update.eval_shape(*core.inputs(batch))
        arrays = jax.tree.leaves((batch, report | {"images": {}}))
        each = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        if self._setting is None:
            return max(1, min(_MOST_UPDATES, _USUAL_BYTES // each))
        if self._setting * each > _MOST_BYTES:
            problem = f"{self._setting:,} batches would take over {_MOST_BYTES >> 30} GiB at once."
            raise UsageError(f"{problem} Use {max(1, _MOST_BYTES // each):,} or less.", _KEY)
        return self._setting


def form_of(batch: PyTree) -> Hashable:
    """The shapes and dtypes of a batch, which decide what is compiled. They are the same on a device."""
    fields, structure = jax.tree.flatten(batch)
    return structure, *((field.shape, jax.dtypes.canonicalize_dtype(field.dtype)) for field in fields)
