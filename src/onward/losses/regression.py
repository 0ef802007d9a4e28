"""Regression."""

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
    return statistic(mean(_mse(outputs, targets), mask).tally(len(targets))[:, 0], _root_of_mean)


def _root_of_mean(sums: Any) -> Any:
    return (sums[0] / sums[1]) ** 0.5


class Regression(ReadyLoss):
    """The mean error between outputs and targets of the same shape, a last axis of length 1 aside.

    >>> loss = Regression(error="huber", delta=0.5, metrics=["mae", "rmse"])

    Args:
        error: `"mse"`, `"mae"`, or `"huber"`, which is ½e² up to `delta` and linear beyond.
        delta: Defaults to 1.
        metrics: From `mae`, `mse` and `rmse`, and functions of `(outputs, targets)`.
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
        outputs, mask = outputs.reshape(targets.shape), spread_over(targets, mask)
        targets = jnp.where(mask != 0, widened(targets), 0)  # A missing target may be NaN.
        if self.error == "huber":
            errors = optax.huber_loss(outputs, targets, delta=self.delta or 1.0)
        else:
            errors = self.ready_metrics[self.error](outputs, targets)
        return Comparison(mean(errors, mask), outputs, targets, mask)
