"""Metrics carried as sums, and finished once, so that no way of batching can bias them."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError, brief, listing
from onward.utils.seeding import borrowed_globals
from onward.utils.trees import PyTree, is_floating, named_leaves, widened

# A tally has the shape (2, terms): each term's sum is in the first row, and its weight in the second.
Tally: TypeAlias = jax.Array
Tallies: TypeAlias = dict[str, Any]  # It holds a `Tally`, a `Statistic` or a `Collected` for each name.
_NUMBERS = jax.Array | np.ndarray | np.generic | int | float

# JAX raises these when NumPy or Python asks for the values of an array that is being traced.
TRACER_ERRORS = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
)
MAX_COLLECTED_BYTES = 4 * 2**30  # For one metric in one evaluation.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mean:
    """A weighted mean whose division is postponed until all batches are summed. `onward.mean` returns it.

    You can add and subtract `Mean` objects, and multiply or divide them by a scalar. The value is a sum of
    terms, and each term is `sum(totals) / sum(weights)`.

    Attributes:
        terms: One `(totals, weights)` pair for each term. Both arrays keep the first axis of the values. If
            the weights are `None`, the term is a scalar that is treated as a mean over the batch.
    """

    terms: tuple[tuple[jax.Array, jax.Array | None], ...]

    __array_ufunc__ = None  # This makes `np.float32(2) * term` defer to `__rmul__`.

    def __add__(self, other: "Mean | ArrayLike") -> "Mean":
        if isinstance(other, int) and other == 0:  # Python's `sum(terms)` starts from 0.
            return self
        return Mean(self.terms + as_mean(other).terms)

    def __mul__(self, factor: ArrayLike) -> "Mean":
        if isinstance(factor, Mean) or jnp.ndim(factor):
            raise UsageError(
                "onward.mean(...) can only be multiplied or divided by a scalar. "
                "To scale by an array, multiply the values before you pass them to onward.mean."
            )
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
        if isinstance(divisor, Mean):
            return self * divisor  # This raises the error that says what to do.
        return self * (1 / divisor)

    def tally(self, examples: int) -> Tally:
        """Returns the sum and the weight of each term, for a batch with this number of `examples`."""
        columns: list[tuple[jax.Array, ArrayLike]] = []
        for totals, weights in self.terms:
            if weights is None:
                columns.append((totals * examples, examples))
            else:
                columns.append((totals.sum(), weights.sum()))
        return jnp.array(columns).T

    def by_example(self, examples: int) -> jax.Array | None:
        """Returns the value of each example, or `None` if no term has one row per example.

        A term without one row per example, such as a scalar penalty, is added to every example's value.
        """
        own = []
        shared = []
        for totals, weights in self.terms:
            if weights is not None and totals.shape == (examples,):
                own.append((totals, weights))
            else:
                shared.append((totals, weights))
        if not own:
            return None
        totals = jnp.stack([term[0] for term in own])
        weights = jnp.stack([term[1] for term in own])
        values = jnp.where(weights.any(0), (totals / jnp.where(weights == 0, 1, weights)).sum(0), jnp.nan)
        return values + ratio(Mean(tuple(shared)).tally(examples)) if shared else values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Statistic:
    """A batch's sums, and the function that computes a metric from them. `onward.statistic` returns it.

    Attributes:
        sums: A pytree of counts or totals, which Onward adds up over all batches.
        finish: The function that computes the metric from the summed pytree.
    """

    sums: PyTree
    finish: Callable[[PyTree], PyTree] = field(metadata={"static": True})

    def finished(self, name: str) -> dict[str, Any]:
        """Returns `{name: finish(sums)}`. If the result is a dict, its values are named `name/key`."""
        with np.errstate(all="ignore"):
            return named_results(name, self.finish(self.sums))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Collected:
    """A batch's rows, and the function that computes a metric from all rows. `onward.collect` returns it.

    Attributes:
        arrays: The function's arguments for this batch.
        where: Which entries along the arrays' leading axes count as rows, or None for all of the first axis.
        function: The function that computes the metric from the rows of all batches.
    """

    arrays: tuple[jax.Array, ...]
    where: jax.Array | None
    function: Callable[..., PyTree] = field(metadata={"static": True})


def named_results(name: str, result: PyTree) -> dict[str, Any]:
    """Returns what a metric's function returned by name, and refuses what isn't numbers."""
    values = named_leaves({name: result})
    if not all(isinstance(value, _NUMBERS) for value in values.values()):
        raise UsageError(
            f"the function of the metric {name!r} returned {brief(result)}. "
            "Return a number, an array or a dict of them.",
            "loss",
        )
    return values


def collect(function: Callable[..., PyTree], *arrays: ArrayLike, where: ArrayLike | None = None) -> Collected:
    """Creates a metric that needs all predictions at once, such as any of scikit-learn's metrics.

    Onward joins the rows of each array over all batches of an evaluation, and then calls
    `function(*arrays)` once, outside `jit`. The metric is not computed during training.

    Args:
        function: A function of NumPy arrays that returns a number, an array, or a dict of them. It gets
            floating-point arrays as float64.
        *arrays: The function's arguments for this batch, each with one row for each example.
        where: A boolean mask over the leading axes of the arrays. The function gets `array[where]`, so with
            a mask of tokens, each token that counts becomes a row.

    Returns:
        An object to return in the metrics dict of your loss function. No gradient flows through it.

    Raises:
        UsageError: If `function` isn't callable, or the arrays and the mask differ in their leading axes.

    Examples:
        >>> import numpy as np, onward
        >>> def loss(model, batch):
        ...     errors = abs(model["w"] - batch["y"])
        ...     return errors, {"median": onward.collect(np.median, errors)}
        >>> onward.Trainer({"w": 0.0}, loss).evaluate({"y": np.array([1.0, 2.0, 9.0])}, batch_size=2)
        {'loss': 4.0, 'median': 2.0}
    """
    if not callable(function) or not arrays or not all(isinstance(array, _NUMBERS) for array in arrays):
        raise UsageError(
            "onward.collect needs a function and then its arrays, as in "
            'onward.collect(roc_auc_score, batch["y"], scores). To set its options, use functools.partial.'
        )
    columns = [widened(array) if is_floating(array) else jnp.asarray(array) for array in arrays]
    mask = None if where is None else jnp.asarray(where) != 0
    leading = columns[0].shape[:1] if mask is None else mask.shape
    if not leading or any(column.shape[: len(leading)] != leading for column in columns):
        shapes = listing(column.shape for column in columns)
        masked = "" if mask is None else f", and a mask of shape {mask.shape}"
        raise UsageError(
            f"onward.collect got arrays with the shapes {shapes}{masked}. Each needs one row for each "
            "example, and a mask must match their leading axes."
        )
    return Collected(tuple(map(jax.lax.stop_gradient, columns)), mask, function)


def statistic(sums: PyTree, finish: Callable[[PyTree], PyTree]) -> Statistic:
    """Creates a metric that is not a mean over examples, such as RMSE or an F1 score.

    Onward adds up `sums` over all batches and then calls `finish` on the total, so the result doesn't depend
    on the batch size. If you know Keras metrics, `sums` is what `update_state` adds, and `finish` is
    `result`.

    Args:
        sums: The counts or totals of this batch, as a pytree of arrays. Their shapes must be the same for
            every batch.
        finish: A function that takes a pytree like `sums` and returns a number, an array, or a dict of them.
            It runs outside `jit`, on NumPy float64 arrays. In `Trainer.step`, it receives the JAX arrays of
            that one batch instead.

    Returns:
        An object to return in the metrics dict of your loss function. No gradient flows through it.

    Raises:
        UsageError: If `finish` isn't callable.

    Examples:
        >>> import onward
        >>> def root_of_mean(sums):
        ...     total, count = sums
        ...     return (total / count) ** 0.5
        >>> def loss(model, batch):
        ...     errors = (model["w"] * batch["x"] - batch["y"]) ** 2
        ...     return errors, {"rmse": onward.statistic((errors.sum(), errors.size), root_of_mean)}
    """
    if not callable(finish):
        raise UsageError(
            f"onward.statistic needs a function of the sums as `finish`, but got {brief(finish)}."
        )
    # Adding 0 turns booleans into integers, which can be added up, and leaves any other type as it is.
    return Statistic(jax.tree.map(lambda total: jax.lax.stop_gradient(jnp.asarray(total) + 0), sums), finish)


def mean(values: ArrayLike, where: ArrayLike | None = None) -> Mean:
    """Computes a masked or weighted mean that doesn't depend on how the data is split into batches.

    The result is `sum(where * values) / sum(where)`. Onward adds up both sums over all batches and divides
    only once. Unlike a mean of per-batch means, the result is not biased by a short last batch or by uneven
    padding.

    Args:
        values: An array of any shape.
        where: A boolean mask, or an array of weights. No gradient flows through it. If it has fewer axes than
            `values`, it applies to the leading axes, so a per-token mask covers all features of that token. A
            value whose weight is 0 may be NaN. By default, every value has weight 1.

    Returns:
        An object to return from your loss function, either as the loss or as a metric. You can add these
        objects together and multiply them by a scalar. Each term keeps its own denominator.

    Raises:
        UsageError: If an argument isn't an array or a number, or the shapes are incompatible.

    Examples:
        >>> import jax.numpy as jnp, onward
        >>> def loss(model, batch):
        ...     errors = (model["w"] * batch["x"] - batch["y"]) ** 2
        ...     return onward.mean(errors, where=batch["mask"]) + 0.1 * onward.mean(jnp.abs(errors))
    """
    values = _as_float(values)
    inner_axes = tuple(range(1, values.ndim))
    if where is None:
        totals = values.sum(inner_axes)
        counts = jnp.full(values.shape[:1], math.prod(values.shape[1:]), values.dtype)
        return Mean(((totals, counts),))
    weights = jax.lax.stop_gradient(spread_over(values, _as_float(where)))
    # Select before multiplying, because padding may hold NaN.
    weighted = jnp.where(weights != 0, values, 0) * weights
    return Mean(((weighted.sum(inner_axes), weights.sum(inner_axes)),))


def spread_over(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Broadcasts a mask over the leading axes of `values` to their full shape. None counts every value."""
    if mask is None:
        return jnp.ones(values.shape, bool)
    fits = all(size in (1, full) for size, full in zip(mask.shape, values.shape, strict=False))
    if mask.ndim > values.ndim or not fits:
        raise UsageError(
            f"onward.mean got values of shape {values.shape} and a mask of shape {mask.shape}. "
            "The mask must match the leading axes of the values, or have length 1 along them."
        )
    return jnp.broadcast_to(jnp.expand_dims(mask, tuple(range(mask.ndim, values.ndim))), values.shape)


def as_mean(value: Mean | ArrayLike) -> Mean:
    """Converts what a loss returned: an array stands for its mean, and a scalar for the batch's mean."""
    if isinstance(value, Mean):
        return value
    value = _as_float(value)
    return mean(value) if value.ndim else Mean(((value, None),))


def _as_float(value: ArrayLike) -> jax.Array:
    if not isinstance(value, _NUMBERS):
        raise UsageError(f"expected an array, a scalar or onward.mean(...), but got {brief(value)}.")
    return widened(value)


def ratio(tally: Tally, weights: jax.Array | None = None) -> jax.Array:
    """Returns a tally's value, over its own weights or the given ones. A term with no weight adds nothing."""
    if weights is None:
        weights = tally[1]
    return (tally[0] / jnp.where(weights == 0, 1, weights)).sum()


class _Collection:
    """The rows of one collected metric, over the batches so far."""

    def __init__(self, name: str, function: Callable[..., PyTree]) -> None:
        self._name = name
        self._function = function
        self._batches: list[list[np.ndarray]] = []
        self._bytes = 0

    def add(self, collected: Collected) -> None:
        arrays = [np.asarray(array) for array in collected.arrays]
        if collected.where is not None:
            arrays = [array[np.asarray(collected.where)] for array in arrays]
        self._batches.append(arrays)
        if [array.shape[1:] for array in arrays] != [array.shape[1:] for array in self._batches[0]]:
            raise UsageError(
                f"the rows of the metric {self._name!r} change shape from batch to batch. If they are "
                "padded, pass the padding mask to onward.collect as `where`.",
                "loss",
            )
        self._bytes += sum(array.nbytes for array in arrays)
        if self._bytes > MAX_COLLECTED_BYTES:
            raise UsageError(
                f"the metric {self._name!r} needs all predictions at once, and they take more than "
                f"{MAX_COLLECTED_BYTES / 2**30:g} GiB. Evaluate fewer examples, or choose another metric.",
                "loss",
            )

    def results(self, warn: Callable[[str], None]) -> dict[str, Any]:
        arrays = [np.concatenate(parts) for parts in zip(*self._batches, strict=True)]
        arrays = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays]
        if not len(arrays[0]):
            return {self._name: math.nan}
        # A function that draws random numbers must give the same result after a resume.
        with (
            borrowed_globals(0, "metric", 0),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            try:
                result = self._function(*arrays)
            except Exception as error:
                problem = f"the metric {self._name!r} failed on {len(arrays[0]):,} rows"
                explained = UsageError(f"{problem}, with {type(error).__name__}: {error}", "loss")
                raise explained.with_traceback(error.__traceback__) from error
        if result is None:
            raise UsageError(f"the function of the metric {self._name!r} has no result. Return one.", "loss")
        for warning in caught:
            warn(f"The metric {self._name!r} warns: {warning.message}")
        return {key: _on_host(value) for key, value in named_results(self._name, result).items()}


class Totals:
    """Adds up the metrics of many batches on the host, in float64.

    Args:
        saved: What `saved` returned, to go on from there.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._collections: dict[str, _Collection] = {}  # Only an evaluation has any, so they aren't saved.
        self._sums: dict[str, list[np.ndarray]] = {}
        self._latest: dict[str, Statistic] = {}
        # A function can't be saved, so a statistic's values are, until the next batch brings it again.
        self._finished: dict[str, dict[str, float]] = {}
        for name, entry in (saved or {}).items():
            if isinstance(entry, Mapping):
                self._finished[name] = entry["values"]
                self._sums[name] = [np.array(part, np.float64) for part in entry["sums"]]
            else:
                self._sums[name] = [np.array(entry, np.float64)]

    def add(self, tallies: Tallies) -> None:
        """Adds one batch's tallies."""
        sums = {}
        for name, tally in tallies.items():
            if isinstance(tally, Collected):
                self._collections.setdefault(name, _Collection(name, tally.function)).add(tally)
            else:
                sums[name] = tally
        self.add_each(jax.tree.map(lambda part: np.asarray(part)[None], sums))

    def add_each(self, tallies: Tallies) -> None:
        """Adds the tallies of several batches, which are stacked along a first axis."""
        for name, tally in tallies.items():
            parts = jax.tree.leaves(tally)
            shapes = [part.shape[1:] for part in parts]
            if name not in self._sums or shapes != [total.shape for total in self._sums[name]]:
                if name in self._latest:
                    raise UsageError(
                        f"the sums of the statistic {name!r} change shape from batch to batch. "
                        "Sum over the examples before you pass them to onward.statistic.",
                        "loss",
                    )
                # This is the first batch, or the loss was given another term before a resume.
                self._sums[name] = [np.zeros(shape) for shape in shapes]
            with np.errstate(invalid="ignore"):
                for total, part in zip(self._sums[name], parts, strict=True):
                    for row in part.astype(np.float64):  # Add one by one, so that grouping changes no digit.
                        total += row
            self._finished.pop(name, None)
            if isinstance(tally, Statistic):
                self._latest[name] = tally

    def results(self, warn: Callable[[str], None] = warnings.warn) -> dict[str, Any]:
        """Returns each metric's value, the loss first. A mean that counted nothing is NaN."""
        results = {}
        for name in _loss_first([*self._sums, *self._collections]):
            if name in self._collections:
                results.update(self._collections[name].results(warn))
            else:
                results.update(self._result(name))
        return results

    def numbers(self, prefix: str = "") -> dict[str, float]:
        """Returns the results that are single numbers, of batches that may be only a part of a dataset.

        A collected metric's function may fail on a part, which can lack a class. So it isn't called. NaN
        stands under its name, and under `name/` for the entries of any dict that it may return.
        """
        numbers = {}
        for name in _loss_first(self._sums):
            numbers.update(only_numbers(self._result(name)))
        for name in self._collections:
            numbers.update({name: math.nan, f"{name}/": math.nan})
        return {prefix + name: value for name, value in numbers.items()}

    def saved(self) -> dict[str, Any]:
        """Returns the totals in a form that JSON can hold."""
        entries = {}
        for name, totals in self._sums.items():
            sums = [total.tolist() for total in totals]
            if name in self._latest or name in self._finished:
                entries[name] = {"sums": sums, "values": only_numbers(self._result(name))}
            else:
                entries[name] = sums[0]
        return entries

    def _result(self, name: str) -> dict[str, Any]:
        if name in self._finished:
            return self._finished[name]
        if name in self._latest:
            sums = [total.copy() for total in self._sums[name]]
            summed = jax.tree.unflatten(jax.tree.structure(self._latest[name]), sums)
            return {key: _on_host(value) for key, value in summed.finished(name).items()}
        terms = [total / weight for total, weight in self._sums[name][0].T.tolist() if weight]
        return {name: sum(terms) if terms else float("nan")}


def _loss_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "loss", name))


def _on_host(value: Any) -> np.ndarray | float:
    return np.asarray(value) if np.ndim(value) else float(value)


def only_numbers(results: Mapping[str, object]) -> dict[str, float]:
    """Leaves out the results that are arrays, such as a confusion matrix, because a log can't hold them."""
    return {name: value for name, value in results.items() if isinstance(value, float)}
