"""The built-in loss for regression, and its metrics."""

from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import optax
import pydantic
from pydantic import Field

from onward.errors import UsageError
from onward.losses.base import Comparison, Metric, ReadyLoss
from onward.losses.host_metrics import TargetKind
from onward.losses.scores import Score, r2
from onward.losses.weights import with_sample_weight
from onward.metrics import Statistic, mean, spread_over, statistic
from onward.utils.trees import widened


def _mse(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return (outputs - targets) ** 2


def _mae(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.abs(outputs - targets)


def _rmse(outputs: jax.Array, targets: jax.Array, mask: jax.Array) -> Statistic:
    total_and_weight = mean(_mse(outputs, targets), mask).tally(len(targets))[:, 0]
    return statistic(total_and_weight, _root_of_mean)


def _root_of_mean(sums: jax.Array) -> jax.Array:
    return (sums[0] / sums[1]) ** 0.5


class Regression(ReadyLoss):
    """Regression loss: mean squared error, mean absolute error or Huber loss.

    The model's outputs and the targets must have the same shape, except that either one may have an extra
    last axis of length 1. A target that is masked out may be NaN.

    If the batch has a field called `sample_weight`, the training loss is the weighted mean. The metrics and
    the evaluation loss are not weighted.

    Args:
        error: The loss for a difference `e` between an output and its target. `"mse"` (the default) is `e²`,
            and `"mae"` is `|e|`. `"huber"` is `e² / 2` while `|e|` is at most `delta`, and
            `delta * (|e| - delta / 2)` beyond that.
        delta: The point at which the Huber loss changes from quadratic to linear. Defaults to 1.
        metrics: The metrics to log: a list of built-in metric names, scikit-learn metrics and functions of
            `(outputs, targets)`, or a dict that maps the name to log to each metric. The built-in metrics are
            `mae`, `mse`, `rmse` and `r2`. Defaults to `["mae"]`.
        inputs: The name of the batch field that the model is called on. Defaults to `"x"`. A batch that is a
            tuple is read as `(x, y, mask)`.
        target: The name of the batch field that holds the targets. Defaults to `"y"`.
        mask: The name of a batch field that holds a boolean mask or weights, for both the loss and the
            metrics. Defaults to the padding mask of variable-length targets, if there is one.
        forward: A function of `(model, batch)` that returns the outputs, to use instead of calling the model
            on `inputs`. It may also have parameters called `key`, `training` and `state`. If it has `state`,
            it must return `(outputs, state)`.

    Raises:
        UsageError: If an argument is invalid, or `delta` is given without `error="huber"`. Also raised when
            the loss is called, if the batch lacks a field or the shapes are incompatible.

    Examples:
        >>> import onward
        >>> loss = onward.losses.Regression(error="huber", delta=0.5, metrics=["mae", "rmse"])
        >>> list(loss.metrics)
        ['mae', 'rmse']
    """

    error: Literal["mse", "mae", "huber"] = "mse"
    delta: float | None = Field(None, gt=0)
    metrics: Any = ("mae",)

    ready_metrics: ClassVar[dict[str, Metric]] = {"mae": _mae, "mse": _mse, "rmse": _rmse}
    host_scores: ClassVar[dict[str, Score]] = {"r2": r2}
    target_kind: ClassVar[TargetKind] = "numbers"

    @pydantic.model_validator(mode="after")
    def _check_delta(self) -> Self:
        if self.delta is not None and self.error != "huber":
            raise UsageError(
                f"only the Huber loss uses this setting, but `error` is {self.error}. "
                "Remove it, or set `error` to huber.",
                "delta",
            )
        return self

    def _compare(
        self,
        outputs: jax.Array,
        targets: jax.Array,
        mask: jax.Array | None,
        sample_weight: jax.Array | None,
        training: bool,
    ) -> Comparison:
        if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
            raise UsageError(
                f"the outputs have shape {outputs.shape}, but the targets have shape {targets.shape}. "
                "Make the model return one output for each target.",
                "loss",
            )
        outputs = outputs.reshape(targets.shape)
        mask = spread_over(targets, mask)
        targets = jnp.where(mask != 0, widened(targets), 0)  # A missing target may be NaN.
        if self.error == "huber":
            errors = optax.huber_loss(outputs, targets, delta=self.delta or 1.0)
        else:
            errors = self.ready_metrics[self.error](outputs, targets)
        loss = mean(errors, with_sample_weight(mask, sample_weight))
        return Comparison(loss, outputs, targets, mask)
