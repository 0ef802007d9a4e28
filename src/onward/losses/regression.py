"""The ready loss for regression, and its metrics."""

from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import optax
import pydantic
from pydantic import Field

from onward.errors import UsageError
from onward.losses.base import Comparison, Metric, ReadyLoss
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
    """The mean error between the model's outputs and the targets.

    Both have the same shape, except that either may have a further last axis of length 1. A target that the
    mask leaves out may be NaN.

    Args:
        error: How a difference `e` counts. `"mse"` (the default) is `e²`, and `"mae"` is `|e|`. `"huber"`
            is `e² / 2` up to `delta`, and `delta * (|e| - delta / 2)` beyond.
        delta: Where Huber's error turns linear, 1 by default.
        metrics: A list of names and functions of `(outputs, targets)`, or a mapping from the names to log
            them under. The names are `mae` (the default), `mse` and `rmse`.
        **options: `inputs`, `target`, `mask` and `forward`, as in `Classification`.

    Raises:
        UsageError: If an argument is invalid, or `delta` is given with another error than Huber's. Also when
            the loss is called, if the batch lacks a field or the shapes don't fit.

    Examples:
        >>> loss = Regression(error="huber", delta=0.5, metrics=["mae", "rmse"])
        >>> list(loss.metrics)
        ['mae', 'rmse']
    """

    error: Literal["mse", "mae", "huber"] = "mse"
    delta: float | None = Field(None, gt=0)
    metrics: Any = ("mae",)

    ready_metrics: ClassVar[dict[str, Metric]] = {"mae": _mae, "mse": _mse, "rmse": _rmse}

    @pydantic.model_validator(mode="after")
    def _check_delta(self) -> Self:
        if self.delta is not None and self.error != "huber":
            raise UsageError(f"{self.error} has no use for it. Remove it, or set `error` to huber.", "delta")
        return self

    def _compare(self, outputs: jax.Array, targets: jax.Array, mask: jax.Array | None) -> Comparison:
        if outputs.shape not in (targets.shape, (*targets.shape, 1)) and targets.shape != (*outputs.shape, 1):
            problem = f"the outputs have shape {outputs.shape}, but the targets {targets.shape}."
            raise UsageError(f"{problem} Give the model one output for each target.", "loss")
        outputs = outputs.reshape(targets.shape)
        mask = spread_over(targets, mask)
        targets = jnp.where(mask != 0, widened(targets), 0)  # A missing target may be NaN.
        if self.error == "huber":
            errors = optax.huber_loss(outputs, targets, delta=self.delta or 1.0)
        else:
            errors = self.ready_metrics[self.error](outputs, targets)
        return Comparison(mean(errors, mask), outputs, targets, mask)
