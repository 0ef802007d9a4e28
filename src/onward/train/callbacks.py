"""The one kind of callback: a function of a view of the run, called on a period."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from onward.errors import UsageError, brief
from onward.train.inference import Inference, copy_model
from onward.utils.images import Images
from onward.utils.signatures import function_name

if TYPE_CHECKING:
    from onward.train.tasks import TaskContext

MAX_REMEMBERED = 1_000_000


class RunView(Inference):
    """A view of the run, which Onward passes to each callback.

    A callback can use it to read the step, the metrics and the model, to evaluate or predict, to remember
    values, to change the learning rate, and to stop the run. Changing its `model` has no effect on the
    weights that are being trained. You don't create a `RunView` yourself.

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
        return copy_model(self._core, ema=False)

    @property
    def folder(self) -> Path | None:
        """The run folder, or `None` if `fit` was called without `out`."""
        return self._context.run.path

    @property
    def memory(self) -> dict[str, Any]:
        """This callback's own dict, which is saved with each checkpoint and restored when the run resumes.

        It may hold numbers, strings, `None`, and lists and dicts of them, with strings as keys. At the
        callback's next call, arrays and tuples have become numbers and lists.
        """
        return self._context.memory

    @property
    def lr_scale(self) -> float:
        """The factor that the scheduled learning rate is multiplied by. `set` and `plateau` change it."""
        return self._context.progress.lr_scale

    @property
    def loss_weight(self) -> float:
        """The factor that the gradient is multiplied by. `set` changes it."""
        return self._context.progress.loss_weight

    def set(self, *, lr_scale: float | None = None, loss_weight: float | None = None) -> None:
        """Changes the learning rate or the weight of the loss, from the next update on.

        A value holds until it is set again, and is saved with each checkpoint. Both start at 1.

        >>> def halve_learning_rate(run):
        ...     run.set(lr_scale=run.lr_scale / 2)

        Args:
            lr_scale: The factor to multiply the scheduled learning rate by. The logged `lr` includes it.
            loss_weight: The factor to multiply the gradient by, before clipping. The logged loss is not
                multiplied.

        Raises:
            UsageError: A value is negative or not finite, or `lr_scale` is given for a prebuilt Optax
                optimizer, whose learning rate Onward can't change.
        """
        self._context.set(lr_scale=_as_number(lr_scale), loss_weight=_as_number(loss_weight))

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


def _as_number(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def check_memory(memory: Mapping[str, Any], function: Callable[[RunView], object]) -> None:
    """Raises a `UsageError` if a callback has left something in its memory that a checkpoint can't hold."""
    subject = f"{function_name(function)} put"
    pending: list[Any] = [memory]
    values = 0
    while pending:
        value = pending.pop()
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array) and _is_real(value)
        values += np.size(value) if is_array else 1
        if values > MAX_REMEMBERED:
            raise UsageError(
                f"{subject} more than {MAX_REMEMBERED:,} values in run.memory, which is the limit. Write "
                "larger data to a file in run.folder.",
                "callbacks",
            )
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    raise UsageError(
                        f"{subject} the key {brief(key)} in run.memory, but a checkpoint can only hold "
                        "strings as keys. Convert it with str().",
                        "callbacks",
                    )
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        elif not is_array and not isinstance(value, str | int | float | None):
            raise UsageError(
                f"{subject} {brief(value)} in run.memory, which a checkpoint can't hold. Store only numbers, "
                "strings, arrays, lists and dicts.",
                "callbacks",
            )


def _is_real(array: Any) -> bool:
    return any(jnp.issubdtype(array.dtype, kind) for kind in (np.bool_, np.integer, np.floating))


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
