"""Metrics carried as sums, and finished once, so that no way of batching can bias them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError, brief
from onward.utils.trees import named_leaves, widened

# Shape (2, terms): each term's sum in the first row, and its weight in the second.
Tally: TypeAlias = jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """A sum of terms `sum(totals) / sum(weights)`, whose arrays keep the first axis of their values.

    A term without weights is a scalar: a mean over the batch.
    """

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
        columns = [(t * examples, examples) if w is None else (t.sum(), w.sum()) for t, w in self.terms]
        return jnp.array(columns).T

    def by_example(self, examples: int) -> jax.Array | None:
        """Each example's own value, if any term has a row for each. The other terms count for all alike."""
        own = tuple((t, w) for t, w in self.terms if w is not None and t.shape == (examples,))
        shared = tuple((t, w) for t, w in self.terms if w is None or t.shape != (examples,))
        if not own:
            return None
        totals, weights = (jnp.stack(column) for column in zip(*own, strict=True))
        values = jnp.where(weights.any(0), (totals / jnp.where(weights == 0, 1, weights)).sum(0), jnp.nan)
        return values + ratio(Mean(shared).tally(examples)) if shared else values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Statistic:
    sums: Any
    finish: Callable[[Any], Any] = field(metadata={"static": True})

    def finished(self, name: str) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            result = self.finish(self.sums)
        values = named_leaves({name: result})
        for value in values.values():
            if not isinstance(value, _NUMBERS):
                problem = f"the statistic {name!r} finished as {brief(result)}."
                raise UsageError(f"{problem} Return a number, an array or a dict of them.", "loss")
        return values


Tallies: TypeAlias = dict[str, Any]  # A `Tally` or a `Statistic` for each name.
_NUMBERS = jax.Array | np.ndarray | np.generic | int | float


def statistic(sums: Any, finish: Callable[[Any], Any]) -> Statistic:
    """A metric that is no mean: `finish(sums)`, with `sums` first added up over every batch.

    >>> def loss(model, batch):
    ...     errors = (model["w"] * batch["x"] - batch["y"]) ** 2
    ...     return errors, {"rmse": statistic((errors.sum(), errors.size), lambda s: (s[0] / s[1]) ** 0.5)}

    Args:
        sums: This batch's counts or totals, as any nest of arrays whose shapes don't depend on the batch.
        finish: Gets the same nest, and returns a number or an array, or a dict of them. It runs outside
            `jit`, on NumPy's float64 arrays, or on this batch's JAX arrays in `Trainer.step`.
    """
    if not callable(finish):
        raise UsageError(f"onward.statistic needs a function of the sums, but got {brief(finish)}.")
    return Statistic(jax.tree.map(lambda total: jax.lax.stop_gradient(jnp.asarray(total) + 0), sums), finish)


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
    inner = tuple(range(1, values.ndim))
    if where is None:
        return Mean(
            ((values.sum(inner), jnp.full(values.shape[:1], math.prod(values.shape[1:]), values.dtype)),)
        )
    weights = jax.lax.stop_gradient(spread_over(values, _as_float(where)))
    # Select before multiplying: padding may hold NaN.
    return Mean((((jnp.where(weights != 0, values, 0) * weights).sum(inner), weights.sum(inner)),))


def spread_over(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """A mask over the leading axes of `values`, in their full shape."""
    if mask is None:
        return jnp.ones(values.shape, bool)
    fits = all(size in (1, full) for size, full in zip(mask.shape, values.shape, strict=False))
    if mask.ndim > values.ndim or not fits:
        raise UsageError(
            f"onward.mean got values of shape {values.shape} and a mask of shape {mask.shape}. "
            "The mask must match the leading axes of the values, or have length 1 along them."
        )
    return jnp.broadcast_to(jnp.expand_dims(mask, tuple(range(mask.ndim, values.ndim))), values.shape)


def as_mean(value: Any) -> Mean:
    if isinstance(value, Mean):
        return value
    value = _as_float(value)
    return mean(value) if value.ndim else Mean(((value, None),))


def _as_float(value: Any) -> jax.Array:
    if not isinstance(value, _NUMBERS):
        raise UsageError(f"expected an array, a scalar or onward.mean(...), but got {brief(value)}.")
    return widened(value)


def ratio(tally: Tally, weights: jax.Array | None = None) -> jax.Array:
    """A tally's value, optionally over other weights than its own. A term with no weight adds nothing."""
    weights = tally[1] if weights is None else weights
    return (tally[0] / jnp.where(weights == 0, 1, weights)).sum()


class Totals:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._sums: dict[str, list[np.ndarray]] = {}
        self._latest: dict[str, Statistic] = {}
        # A function can't be saved, so a statistic's values are, until the next batch brings it again.
        self._finished: dict[str, dict[str, float]] = {}
        for name, entry in (saved or {}).items():
            if isinstance(entry, Mapping):
                self._finished[name] = entry["values"]
            parts = entry["sums"] if isinstance(entry, Mapping) else [entry]
            self._sums[name] = [np.array(part, np.float64) for part in parts]

    def add(self, tallies: Tallies) -> None:
        self.add_each(jax.tree.map(lambda part: np.asarray(part)[None], tallies))

    def add_each(self, tallies: Tallies) -> None:
        """Several batches' along a first axis. One by one, so that their grouping changes no digit."""
        for name, tally in tallies.items():
            parts = jax.tree.leaves(tally)
            if name not in self._sums or [p.shape[1:] for p in parts] != [t.shape for t in self._sums[name]]:
                if name in self._latest:
                    problem = f"the sums of its statistic {name!r} change their shape from batch to batch."
                    raise UsageError(f"{problem} Sum them over the examples first.", "loss")
                # The first batch, or the loss was given another term before a resume.
                self._sums[name] = [np.zeros(part.shape[1:]) for part in parts]
            with np.errstate(invalid="ignore"):
                for total, part in zip(self._sums[name], parts, strict=True):
                    for row in part.astype(np.float64):
                        total += row
            self._finished.pop(name, None)
            if isinstance(tally, Statistic):
                self._latest[name] = tally

    def results(self, prefix: str = "") -> dict[str, Any]:
        """Each metric's value, the loss first. A mean that counted nothing is NaN."""
        names = sorted(self._sums, key=lambda name: (name != "loss", name))
        return {prefix + key: value for name in names for key, value in self._result(name).items()}

    def numbers(self, prefix: str = "") -> dict[str, float]:
        return only_numbers(self.results(prefix))

    def saved(self) -> dict[str, Any]:
        def entry(name: str) -> Any:
            sums = [total.tolist() for total in self._sums[name]]
            is_statistic = name in self._latest or name in self._finished
            return {"sums": sums, "values": only_numbers(self._result(name))} if is_statistic else sums[0]

        return {name: entry(name) for name in self._sums}

    def _result(self, name: str) -> dict[str, Any]:
        if name in self._finished:
            return self._finished[name]
        if name in self._latest:
            sums = [total.copy() for total in self._sums[name]]
            values = jax.tree.unflatten(jax.tree.structure(self._latest[name]), sums).finished(name)
            return {
                key: np.asarray(value) if np.ndim(value) else float(value) for key, value in values.items()
            }
        terms = [total / weight for total, weight in self._sums[name][0].T.tolist() if weight]
        return {name: sum(terms) if terms else float("nan")}


def only_numbers(results: Mapping[str, Any]) -> dict[str, float]:
    """A log has no place for an array, such as a confusion matrix."""
    return {name: value for name, value in results.items() if isinstance(value, float)}
