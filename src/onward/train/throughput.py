"""Measures how fast a run trains, and how much of its devices that takes."""

import resource
import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from onward.data.pipeline import Batch
from onward.engine.flops import count_flops
from onward.logs.jsonl import Row
from onward.losses.categorical import Sequence
from onward.train.chunking import Chunking, form_of
from onward.train.core import TrainerCore
from onward.train.plan import Plan
from onward.utils.accelerators import peak_flops


class Throughput:
    """Counts what has been trained on since the last log row.

    Attributes:
        examples_per_second: The speed in the latest row.
    """

    def __init__(self, core: TrainerCore, plan: Plan, chunking: Chunking) -> None:
        self._core = core
        self._chunking = chunking
        self._devices = core.placement.mesh.local_devices
        given = plan.settings.log.peak_tflops
        peak = given * 1e12 if given else peak_flops(self._devices[0].device_kind)
        self._peak_flops = peak * core.placement.mesh.size if peak else None
        is_sequence_loss = any(isinstance(loss.function, Sequence) for loss in core.train_step.losses)
        self._may_be_tokens = plan.data.source.has_tokenizer or is_sequence_loss
        self._flops_per_update: dict[Hashable, int] = {}
        self._counts: Counter[str] = Counter()
        self._seconds = 0.0
        self.examples_per_second: float | None = None

    def saw(self, batch: Batch) -> None:
        """Counts a batch that has been queued."""
        self._counts["examples"] += len(batch.identity["index"])
        if self._may_be_tokens:
            self._counts["tokens"] += _count_tokens(batch)
        if self._peak_flops:
            self._counts["flops"] += batch.steps * self._flops(batch)

    def trained(self, seconds: float) -> None:
        self._seconds += seconds

    def row(self) -> Row:
        """Returns the `perf/` values for the training since the last call."""
        row = {"perf/peak_memory_gb": round(max(map(peak_memory, self._devices)) / 1e9, 4)}
        counts, seconds = self._counts, self._seconds
        self._counts = Counter()
        self._seconds = 0.0
        if not counts or not seconds:
            return row
        self.examples_per_second = row["perf/examples_per_second"] = round(counts["examples"] / seconds, 1)
        if counts["tokens"]:
            row["perf/tokens_per_second"] = round(counts["tokens"] / seconds, 1)
        if self._peak_flops:
            row["perf/mfu"] = float(f"{counts['flops'] / seconds / self._peak_flops:.4g}")
        return row

    def _flops(self, batch: Batch) -> int:
        fields = batch.part(0).fields
        program = self._core.train_step.thawed, form_of(fields)
        if program not in self._flops_per_update:
            jaxpr = self._chunking.trace(fields).jaxpr.jaxpr
            self._flops_per_update[program] = count_flops(jaxpr, with_recomputation=False)
        return self._flops_per_update[program]


def peak_memory(device: Any) -> int:
    """Returns the most bytes that have been in use on a device. For a CPU, it is the whole process's."""
    stats = device.memory_stats() or {}
    if stats.get("peak_bytes_in_use"):
        return int(stats["peak_bytes_in_use"])
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _count_tokens(batch: Batch) -> int:
    """The input's tokens, without padding."""
    x = batch.fields.get("x") if isinstance(batch.fields, Mapping) else None
    if x is None or np.ndim(x) != 2 or not np.issubdtype(x.dtype, np.integer):
        return 0
    padded, positions = batch.padding
    return int(round(x.size * (1 - padded / positions)) if positions else x.size)
