"""The one kind of callback: a function of a read-only view of the run, called on a period."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from onward.checkpoint.progress import Progress
from onward.data.intake import Intake
from onward.engine.learner import Learner
from onward.errors import UsageError, brief
from onward.train.inference import Inference
from onward.utils.images import Images
from onward.utils.signatures import function_name


class RunView(Inference):
    """What a callback gets. Nothing done to it, or to the model that it hands out, changes the weights."""

    def __init__(
        self, learner: Learner, intake: Intake, progress: Progress, steps_per_epoch: int, folder: Path | None
    ) -> None:
        super().__init__(learner, intake)
        self._progress = progress
        self._steps_per_epoch = steps_per_epoch
        self._folder = folder

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def epoch(self) -> float:
        return self.step / self._steps_per_epoch

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of everything logged, this step's evaluations included."""
        return MappingProxyType(dict(self._progress.latest))

    @property
    def model(self) -> Any:
        """A copy of the model, in evaluation mode."""
        return self._learner.model()

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._folder

    def stop(self, reason: str = "a callback asked to stop") -> None:
        """Finishes the run at this step, after a last evaluation and save."""
        self._progress.stop_reason = self._progress.stop_reason or str(reason) or "stopped"


@dataclass(frozen=True)
class Callback:
    """Calls `function(run)` once per period and at the end. The dict that it returns is logged.

    Its values may be numbers, text, or `onward.images`.

    >>> def good_enough(run):
    ...     if run.metrics["val/accuracy"] > 0.99:
    ...         run.stop("good enough")
    >>> callback = Callback(good_enough, every="2 epochs")
    """

    function: Callable[[RunView], Mapping[str, Any] | None]
    every: str | int = "1 epoch"


def call(function: Callable[[RunView], Any], view: RunView) -> dict[str, float | str | Images]:
    """Runs a callback, and returns what it has to log."""
    result, name = function(view), function_name(function)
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
