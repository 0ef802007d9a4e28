"""The training batches, by step."""

from typing import Any

from onward.data.order import ShuffledOrder
from onward.data.sources import Source


class Feed:
    def __init__(self, source: Source, batch_size: int, seed: int) -> None:
        self.order = ShuffledOrder(source.size, batch_size, seed)
        self._source = source
        self._latest: tuple[int, Any] | None = None  # Compiling looks at a batch before training uses it.

    def batch(self, step: int) -> Any:
        """The batch that follows `step` earlier ones."""
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self._source.training_batch(self.order.indices(step), self.order.seed, step)
        return self._latest[1]
