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
    """What a callback gets: the run's step, metrics and model, and ways to evaluate, predict and stop.

    Nothing that a callback does to it, or to the model that it hands out, changes the weights. Onward makes
    it for you.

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
        """The number of batches consumed so far."""
        return self._context.progress.step

    @property
    def epoch(self) -> float:
        """The number of epochs so far, with a fraction for one that is under way."""
        return self._context.epoch

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of everything logged, this step's evaluations included."""
        return MappingProxyType(dict(self._context.progress.latest))

    @property
    def model(self) -> Any:
        """A copy of the model, in evaluation mode."""
        return self._copy_model(ema=False)

    @property
    def folder(self) -> Path | None:
        """The run folder, or None if `fit` was called without `out`."""
        return self._context.run.path

    def stop(self, reason: str = "a callback asked to stop") -> None:
        """Finishes the run at this step, after a last evaluation and save.

        Args:
            reason: It is shown at the end, and recorded in the run folder.
        """
        self._context.stop(str(reason) or "stopped")


@dataclass(frozen=True)
class Callback:
    """Gives a callback a period of its own, for `fit(callbacks=[...])`.

    >>> def good_enough(run):
    ...     if run.metrics["val/accuracy"] > 0.99:
    ...         run.stop("good enough")
    >>> callback = Callback(good_enough, every="2 epochs")

    Args:
        function: It is called with a `RunView`, once per period and at the end. It returns nothing, or a
            dict to log, whose values are numbers, text or `onward.images`.
        every: The period, such as `"500 steps"` or `"2 epochs"`. `fit` raises a `UsageError` if it can't be
            read.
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
            raise UsageError(f"{name} returned a metric named {key!r}. Choose another name.", "callbacks")
        if isinstance(value, str | Images):
            metrics[key] = value
        elif np.size(value) == 1 and np.asarray(value).dtype.kind not in "OSUc":
            metrics[key] = float(np.asarray(value).item())
        else:
            repair = "Return one number, text, or onward.images(...)."
            raise UsageError(f"{name} returned {brief(value)} as {key!r}. {repair}", "callbacks")
    return metrics
