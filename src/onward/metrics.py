"""Means carried as sums and weights, and divided once, so that no way of batching can bias them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError, brief

# Shape (2, terms): each term's sum in the first row, and its weight in the second.
Tally: TypeAlias = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """A sum of terms `total / weight`. A term without a weight is a scalar: a mean over the batch."""

    terms: tuple[tuple[jax.Array, jax.Array | None], ...]

    __array_ufunc__ = None  # Makes `np.float32(2) * term` defer to `__rmul__`.

    def __add__(self, other: "Mean | ArrayLike") -> "Mean":
        if isinstance(other, int) and other == 0:  # The start of `sum(terms)`.
            return self
        return Mean(self.terms + as_mean(other).terms)

    def __mul__(self, factor: ArrayLike) -> "Mean":
        if isinstance(factor, Mean) or jnp.ndim(factor):
            raise UsageError("onward.mean(...) scales by a scalar only. Multiply the values inside it.")
        return Mean(tuple((total * factor, weight) for total, weight in self.terms))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Mean":
        return self * -1

    def __sub__(self, other: "Mean | ArrayLike") -> "Mean":
        return self + -as_mean(other)

    def __rsub__(self, other: ArrayLike) -> "Mean":
        return -self + other

    def __truediv__(self, divisor: ArrayLike) -> "Mean":
        return self * (divisor if isinstance(divisor, Mean) else 1 / divisor)

    def tally(self, examples: int) -> Tally:
        columns = [(t * examples, examples) if w is None else (t, w) for t, w in self.terms]
        return jnp.array(columns).T


def mean(values: ArrayLike, where: ArrayLike | None = None) -> Mean:
    """`sum(where * values) / sum(where)`, with both sums taken over every batch before dividing.

    Return it from a loss, as the value or as a metric. Terms add and scale, and each keeps its own
    denominator:

    >>> def loss(model, batch):
    ...     errors = (model["w"] * batch["x"] - batch["y"]) ** 2
    ...     return mean(errors, where=batch["mask"]) + 0.1 * mean(jnp.abs(errors))

    Args:
        values: An array of any shape.
        where: Booleans, or weights that are treated as constants. If it has fewer axes than `values`,
            they are the leading ones: a mask per token covers that token's features.
    """
    values = _as_float(values)
    if where is None:
        return Mean(((values.sum(), jnp.asarray(values.size, values.dtype)),))
    weights = jax.lax.stop_gradient(_as_float(where))
    fits = all(size in (1, full) for size, full in zip(weights.shape, values.shape, strict=False))
    if weights.ndim > values.ndim or not fits:
        raise UsageError(
            f"onward.mean got values of shape {values.shape} and a mask of shape {weights.shape}. "
            "The mask must match the leading axes of the values, or have length 1 along them."
        )
    weights = jnp.expand_dims(weights, tuple(range(weights.ndim, values.ndim)))
    weights = jnp.broadcast_to(weights, values.shape)
    # Select before multiplying: padding may hold NaN.
    return Mean((((jnp.where(weights != 0, values, 0) * weights).sum(), weights.sum()),))


def as_mean(value: Any) -> Mean:
    if isinstance(value, Mean):
        return value
    value = _as_float(value)
    return mean(value) if value.ndim else Mean(((value, None),))


def _as_float(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise UsageError(f"expected an array, a scalar or onward.mean(...), but got {brief(value)}.")
    # At least float32: a sum in bfloat16 stops counting at 256.
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))


def ratio(tally: Tally, weights: jax.Array | None = None) -> jax.Array:
    """A tally's value, optionally over other weights than its own. A term with no weight adds nothing."""
    weights = tally[1] if weights is None else weights
    return (tally[0] / jnp.where(weights == 0, 1, weights)).sum()


class Totals:
    """Tallies added up on the host, in float64, so that a million batches lose no digits."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._sums = {name: np.array(rows, np.float64) for name, rows in (saved or {}).items()}

    def add(self, tallies: Mapping[str, Tally]) -> None:
        for name, tally in tallies.items():
            total = self._sums.get(name)
            # The shapes differ only if the loss was given another term before a resume.
            if total is None or total.shape != tally.shape:
                self._sums[name] = np.array(tally, np.float64)
            else:
                with np.errstate(invalid="ignore"):
                    total += np.asarray(tally)

    def means(self, prefix: str = "") -> dict[str, float]:
        """Each metric's value, the loss first. One that counted nothing is NaN."""
        means = {}
        for name in sorted(self._sums, key=lambda name: (name != "loss", name)):
            terms = [total / weight for total, weight in self._sums[name].T.tolist() if weight]
            means[prefix + name] = sum(terms) if terms else float("nan")
        return means

    def saved(self) -> dict[str, Any]:
        return {name: total.tolist() for name, total in self._sums.items()}
