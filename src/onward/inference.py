"""What can be asked of the current weights, by a trainer's owner and by a callback alike."""

from collections.abc import Callable, Iterable
from typing import Any

from onward.data.sources import open_source
from onward.engine.contract import Context
from onward.engine.learner import Learner
from onward.fit_settings import Batching


class Inference:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    @property
    def state(self) -> Any:
        """A copy of the buffers that the loss passes by hand, or None."""
        return self._learner.hand_state()

    def evaluate(self, data: Any, batch_size: int = 256, *, context: Any = None) -> dict[str, float]:
        """The loss and its metrics over every example of `data`, with the model in evaluation mode."""
        return self._learner.evaluate(self._batches(data, batch_size), _optional(context))

    def predict(
        self, data: Any, fn: Callable[..., Any] | None = None, batch_size: int = 256, *, context: Any = None
    ) -> Any:
        """What `fn(model, batch)` returns, as NumPy arrays with one row per example, in order.

        `fn` may return a nest of arrays, and may name the same extra arguments as a loss. It defaults to
        `model(batch["x"])`.
        """
        return self._learner.predict(self._batches(data, batch_size), fn, _optional(context))

    def _batches(self, data: Any, batch_size: int) -> Iterable[Any]:
        batch_size = Batching.parse({"batch_size": batch_size}).batch_size
        return open_source(data, "data").batches_in_order(batch_size, self._learner.seed)


def _optional(context: Any) -> Context | None:
    return None if context is None else Context.of(context)
