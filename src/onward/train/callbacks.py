"""The one kind of callback: a function of a read-only view of the run, called on a period."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from onward.errors import UsageError, brief
from onward.train.inference import Inference
from onward.utils.images import Images
from onward.utils.signatures import function_name

if TYPE_CHECKING:
    from onward.train.tasks import TaskContext


class RunView(Inference):
    """A read-only view of the run, which Onward passes to each callback.

    A callback can use it to read the step, the metrics and the model, to evaluate or predict, and to stop the
    run. Nothing that a callback does to the view or to its `model` changes the weights that are being
    trained. You don't create a `RunView` yourself.

    >>> def report(run):
    ...     if run.epoch >= 3 and run.metrics["train/loss"] > 10:
    ...         run.stop("it isn't learning")
    ...     return {"largest_weight": abs(run.model["w"]).max()}
    """

    def __init__(self, context: "TaskContext") -> None:
        super().__init__(context.core)
        self._context = context

    @property
    def step(self) -> int:
        """The number of training steps so far, including skipped steps."""
        return self._context.progress.step

    @property
    def epoch(self) -> float:
        """The number of epochs so far. For example, it is 2.5 halfway through the third epoch."""
        return self._context.epoch

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of every logged metric, including the evaluations at this step."""
        return MappingProxyType(dict(self._context.progress.latest))

    @property
    def model(self) -> Any:
        """A copy of the model with the current weights, in evaluation mode."""
        return self._copy_model(ema=False)

    @property
    def folder(self) -> Path | None:
        """The run folder, or `None` if `fit` was called without `out`."""
        return self._context.run.path

    def stop(self, reason: str = "a callback asked to stop") -> None:
        """Finishes the run at this step, after a final evaluation and checkpoint.

        Args:
            reason: Why the run was stopped. It is shown in the final summary, and recorded in the run folder.
        """
        self._context.stop(str(reason) or "stopped")


@dataclass(frozen=True)
class Callback:
    """A callback with its own interval, for `fit(callbacks=[...])`.

    A plain function in `callbacks` is called after every epoch. Wrap it in `Callback` to call it more or less
    often.

    >>> import onward
    >>> def good_enough(run):
    ...     if run.metrics["val/accuracy"] > 0.99:
    ...         run.stop("good enough")
    >>> callback = onward.Callback(good_enough, every="2 epochs")

    Args:
        function: The function to call with a `RunView`, at each interval and at the end of the run. It
            returns `None`, or a dict to log, whose values are numbers, strings or `onward.images`.
        every: The interval, such as `"500 steps"` or `"2 epochs"`. If it is invalid, `fit` raises a
            `UsageError`.
    """

    function: Callable[[RunView], Mapping[str, Any] | None]
    every: str | int = "1 epoch"


def call(function: Callable[[RunView], object], view: RunView) -> dict[str, float | str | Images]:
    """Runs a callback, and returns what it has to log."""
    result = function(view)
    name = function_name(function)
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        repair = "Return a dict of metrics, or nothing. To stop the run, call run.stop()."
        raise UsageError(f"{name} returned {brief(result)}. {repair}", "callbacks")
    metrics: dict[str, float | str | Images] = {}
    for key, value in result.items():
        if not isinstance(key, str) or key in ("step", "epoch", "lr", ""):
            raise UsageError(
                f"{name} returned a metric named {key!r}, which is reserved or invalid. Choose another name.",
                "callbacks",
            )
        if isinstance(value, str | Images):
            metrics[key] = value
        elif np.size(value) == 1 and np.asarray(value).dtype.kind not in "OSUc":
            metrics[key] = float(np.asarray(value).item())
        else:
            repair = "Return a single number, a string, or onward.images(...)."
            raise UsageError(f"{name} returned {brief(value)} as {key!r}. {repair}", "callbacks")
    return metrics
