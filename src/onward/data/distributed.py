"""Lets each process of a group read only the rows that its own devices train on."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from onward.data.buckets import Padding
from onward.data.fields import field_name
from onward.data.pipeline import Batch, Pipeline, Request
from onward.data.sources import ID
from onward.utils.distributed import ProcessGroup
from onward.utils.trees import KeyPath, PyTree, count_rows


class Devices(Protocol):
    """What the loaders need of the engine's `Placement`."""

    group: ProcessGroup

    def own_rows(self, rows: int) -> np.ndarray | None: ...

    def from_own_rows(self, batch: PyTree, rows: int) -> PyTree: ...


def rows_to_read(devices: Devices, pipeline: Pipeline, rows: int) -> np.ndarray | None:
    """The rows of a batch that this process reads, or None for all. A function of a batch may mix rows."""
    if pipeline.source.is_batched or any(stage.takes_batch for stage in pipeline.stages):
        return None
    return devices.own_rows(rows)


@dataclass(frozen=True)
class Share:
    """This process's rows of each batch."""

    devices: Devices
    pipeline: Pipeline
    with_ids: bool

    def narrowed(self, request: Request) -> Request:
        """The request for this process's rows."""
        own = rows_to_read(self.devices, self.pipeline, len(request.indices))
        if own is None:
            return request
        examples = request.examples and [request.examples[row] for row in own]
        return request._replace(
            indices=request.indices[own], examples=examples, whole=request.indices, first_row=int(own[0])
        )

    def joined(self, batch: Batch) -> Batch:
        """The whole batch, of which this process has read its own rows. Every process takes part."""
        rows = len(batch.identity["index"])
        if self.devices.group.size == 1 or count_rows(batch.fields) == rows:
            return batch
        if self.pipeline.padding:
            batch = self._padded_alike(batch, self.pipeline.padding)
        identity = {"index": batch.identity["index"]}
        if self.with_ids and ID in batch.identity:
            identity[ID] = self._all_ids(batch.identity[ID], rows)
        return batch._replace(fields=self.devices.from_own_rows(batch.fields, rows), identity=identity)

    def _padded_alike(self, batch: Batch, padding: Padding) -> Batch:
        """To the widths that one process would have chosen for the whole batch."""
        own = [batch.padding[1] - batch.padding[0], *batch.longest.values()]
        everyones = np.asarray(self.devices.group.post(np.array(own, np.int32)))
        widths = padding.widths_for(dict(zip(batch.longest, everyones[:, 1:].max(0).tolist(), strict=True)))

        def widen(path: KeyPath, rows: np.ndarray) -> np.ndarray:
            name = field_name(path)
            width = widths.get(name) or widths.get(name.removesuffix("_mask"))
            if width is None:
                return rows
            gap = max(0, width - rows.shape[1])
            return np.pad(rows[:, :width], [(0, 0), (0, gap), *[(0, 0)] * (rows.ndim - 2)])

        rows = len(batch.identity["index"])
        read = len(everyones) * count_rows(batch.fields)
        cells = rows * sum(widths.values())
        used = int(everyones[:, 0].sum()) * rows // read
        fields = jax.tree.map_with_path(widen, batch.fields)
        return batch._replace(fields=fields, padding=(cells - used, cells))

    def _all_ids(self, ids: np.ndarray, rows: int) -> np.ndarray:
        own: Any = self.devices.own_rows(rows)
        plain = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in ids.tolist()]
        parts = self.devices.group.gather(list(zip(own.tolist(), plain, strict=True)))
        by_row = {row: each for part in parts for row, each in part}
        return np.array([by_row[row] for row in range(rows)])
