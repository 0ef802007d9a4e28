"""Lets each process of a group read only its own shards of a stream.

Each shard fills a fixed range of rows in every batch. The number of shards is chosen when a run begins, and
is saved with it, so the run sees the same batches when it resumes with another number of processes.
"""

from typing import Any

import numpy as np

from onward.data.streams import Position, Stream, Working
from onward.errors import UsageError
from onward.utils.distributed import ProcessGroup

_COUNT = "shard_count"
_SHARDS = "shards"  # The position in each shard, by its index.


def saved_shard_count(position: Position) -> int:
    """Returns in how many shards a run has read its stream."""
    return int(position.get(_COUNT, 1))


def whole_position(own: Position | None, group: ProcessGroup) -> Position | None:
    """Adds the other processes' shards to this one's position, for a checkpoint. Every process calls it."""
    if own is None or _SHARDS not in own:
        return own
    shards: dict[str, Position] = {}
    for each in group.gather(own[_SHARDS]):
        shards |= each
    return own | {_SHARDS: shards}


class ShardCursor:
    """Like a `Cursor`, but it reads only the shards that fill the given rows.

    Args:
        stream: The whole stream.
        count: The number of its shards.
        batch_size: The rows of a whole batch.
        rows: The rows that this process needs, or None for all of them.
        seed: The run's seed.
    """

    def __init__(
        self, stream: Stream, count: int, batch_size: int, rows: np.ndarray | None, seed: int
    ) -> None:
        if batch_size < count:
            problem = f"the run reads its stream in {count} shards, and a batch takes examples from each."
            raise UsageError(f"{problem} Use a batch size of {count} or more.", "batch_size")
        self._count = count
        self._batch_size = batch_size
        self._rows = np.array_split(np.arange(batch_size), count)
        needed = [index for index in range(count) if rows is None or np.isin(self._rows[index], rows).any()]
        self._cursors = {
            index: stream.shard(index, count).cursor(len(self._rows[index]), seed) for index in needed
        }
        self._first_step = 0
        self._examples_before = 0

    def seek(self, step: int, position: Position | None, working: Working) -> None:
        self._first_step = step
        self._examples_before = position["examples"] if position else step * self._batch_size
        for index, cursor in self._cursors.items():
            cursor.seek(step, position[_SHARDS].get(str(index)) if position else None, working)

    def batch(self, step: int) -> list[Any]:
        """Returns the batch's examples, with None in the rows of the other shards."""
        examples: list[Any] = [None] * self._batch_size
        for index, cursor in self._cursors.items():
            for row, example in zip(self._rows[index], cursor.batch(step), strict=True):
                examples[row] = example
        return examples

    def position(self, step: int) -> Position:
        return {
            "examples": self._examples_before + (step - self._first_step) * self._batch_size,
            _COUNT: self._count,
            _SHARDS: {str(index): cursor.position(step) for index, cursor in self._cursors.items()},
        }

    def forget_before(self, step: int) -> None:
        for cursor in self._cursors.values():
            cursor.forget_before(step)
