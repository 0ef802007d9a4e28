"""`microbatches: auto`: the fewest microbatches with which an update fits in a device's memory."""

import bisect
import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.data.loader import Loader
from onward.engine.compiled import CompiledStep, memory_needed
from onward.engine.loss import Context
from onward.engine.state import MAX_STEPS
from onward.logs.formatting import format_amount
from onward.train.core import TrainerCore
from onward.utils.trees import KeyPath, PyTree, count_rows, path_name

_ACCELERATOR_SHARE = 0.9  # The rest is for queued batches, evaluation and fragmentation.
_HOST_SHARE = 0.5  # A CPU shares its memory with the data, a checkpoint's copy and other programs.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def settle_microbatches(core: TrainerCore, loader: Loader, recorded: int | None = None) -> None:
    """Gives a run with `microbatches: auto` its number. A `recorded` one is kept, for the same results."""
    if core.train_step.objective.settings.microbatches != "auto":
        return
    if recorded:
        core.use_microbatches(recorded)
        return
    batch = loader.batch(core.step).fields
    rows = count_rows(batch)
    sizes = {rows, *loader.data.batch_sizes}

    def enlarged(path: KeyPath, field: Any) -> Any:
        if np.shape(field)[:1] != (rows,):
            return field
        shape = loader.spec[path_name(path)].shape  # It has the widest padding of any batch.
        return np.zeros((max(sizes), *shape), field.dtype)

    largest = jax.tree.map_with_path(enlarged, batch)
    core.use_microbatches(fewest_that_fit(core, largest, math.gcd(*sizes)))


def available_memory(device: Any) -> int:
    """The bytes that an update may take on a device."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if limit:
        return int(_ACCELERATOR_SHARE * limit)
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    if container != "max":
        host = min(host, int(container))
    return int(_HOST_SHARE * host)


def fewest_that_fit(core: TrainerCore, batch: PyTree, rows: int, context: Context | None = None) -> int:
    """Chooses among the divisors of `rows`, by the compiler's figures for an update with this batch.

    What happens to be free on the device plays no part, so one machine always makes the same choice.
    """
    placement = core.placement
    devices = placement.mesh.local_devices
    sharing = len(devices) if placement.platform == "cpu" else 1  # Simulated devices share the host's memory.
    available = min(placement.group.gather(available_memory(devices[0]) // sharing))
    everything_thawed = core.train_step.at_step(MAX_STEPS)

    @functools.cache
    def needed(count: int) -> int:
        step = dataclasses.replace(everything_thawed, chosen_microbatches=count)
        compiled = CompiledStep(step).update.lower(*core.inputs(batch, context=context)).compile()
        return int(max(placement.group.gather(memory_needed(compiled))))

    if needed(1) <= available:
        return 1
    # A microbatch that can't be divided among the devices would be computed whole by each of them.
    counts = [count for count in range(2, rows + 1) if rows % count == 0]
    counts = [count for count in counts if not placement.misfit(rows // count)] or [1]
    # From 2 on, more microbatches never need more memory. One needs no sum of gradients, and may need less.
    place = bisect.bisect_left(counts, True, key=lambda count: needed(count) <= available)
    if place < len(counts):
        return counts[place]
    count = min(1, counts[-1], key=needed)
    core.warn(
        f"No number of microbatches fits in memory. The best is {count}, which needs "
        f"{format_amount(needed(count), 'B')} on each device, where {format_amount(available, 'B')} is "
        "available. If training runs out of memory, use `recompute`, `precision` or `sharding`."
    )
    return count
