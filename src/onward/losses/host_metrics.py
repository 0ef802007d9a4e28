"""Runs a built-in loss's metrics that are written with scikit-learn or NumPy, on all rows at once."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from onward.errors import UsageError
from onward.losses.scores import sigmoid, softmax
from onward.metrics import Collected, collect, named_results
from onward.utils.signatures import function_name, named_parameters

# An example has one of several classes, any number of labels, or numbers.
TargetKind: TypeAlias = Literal["classes", "labels", "numbers"]

_PROBABILITIES = ("y_score", "y_proba", "y_prob")
_MOST_CLASSES_TRIED = 1000


class Rows(NamedTuple):
    """A batch's outputs, targets and mask in standard form, and which of their rows count."""

    kind: TargetKind
    outputs: jax.Array
    targets: jax.Array
    mask: jax.Array
    where: jax.Array


def is_from_sklearn(function: object) -> bool:
    """Tells whether this is one of scikit-learn's functions, with or without bound arguments."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", "")).startswith("sklearn.")


def takes_truth_first(function: Callable[..., Any]) -> bool:
    """Tells whether a function's first parameter is named as in scikit-learn."""
    return list(named_parameters(function))[:1] == ["y_true"]


def collect_like_sklearn(function: Callable[..., Any], rows: Rows) -> Collected:
    """Has `function(y_true, y_pred)` called with classes or probabilities, as its parameter's name asks."""
    if is_from_sklearn(function):
        _try_out(function, rows)
    predictions = rows.outputs
    if rows.kind != "numbers" and _wanted(function) == "classes":  # This saves keeping all logits.
        predictions = predictions.argmax(-1) if rows.kind == "classes" else predictions > 0
    finish = functools.partial(_call_like_sklearn, function, rows.kind)
    return collect(finish, predictions, rows.targets, rows.mask, where=rows.where)


def collect_for_numpy(
    function: Callable[..., Any], outputs: jax.Array, targets: jax.Array, rows: Rows, takes_mask: bool
) -> Collected:
    """Has `function(outputs, targets)` called with NumPy arrays."""

    def finish(outputs: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> object:
        if takes_mask:
            return function(outputs, targets, mask=mask)
        value = function(outputs, targets)
        if not isinstance(value, np.ndarray) or value.shape[:1] != mask.shape[:1]:
            _row_weights(function, mask, can_weight=False)
            return value
        # As in a compiled metric, an array stands for its mean.
        if value.shape == mask.shape:
            return np.average(value[mask != 0], weights=mask[mask != 0])
        row_means = value.reshape(len(value), -1).mean(1)
        return np.average(row_means, weights=mask.reshape(len(mask), -1).max(1))

    return collect(finish, outputs, targets, rows.mask, where=rows.where)


def _wanted(function: Callable[..., Any]) -> Literal["classes", "probabilities", "logits"]:
    second = list(named_parameters(function))[1:2]
    # Before scikit-learn 1.9, `log_loss` took its probabilities as `y_pred`.
    if set(second) & set(_PROBABILITIES) or "log_loss" in function_name(function):
        return "probabilities"
    return "logits" if second == ["pred_decision"] else "classes"


def _call_like_sklearn(
    function: Callable[..., Any],
    kind: TargetKind,
    predictions: np.ndarray,
    targets: np.ndarray,
    mask: np.ndarray,
) -> object:
    if kind != "numbers":
        predictions = _in_sklearns_form(predictions, kind, _wanted(function))
    weights = _row_weights(function, mask, can_weight="sample_weight" in named_parameters(function))
    if weights is None:
        return function(targets, predictions)
    return function(targets, predictions, sample_weight=weights)


def _in_sklearns_form(predictions: np.ndarray, kind: TargetKind, wanted: str) -> np.ndarray:
    if wanted == "classes":
        return predictions.astype(int)
    if kind == "classes" and predictions.shape[-1] > 2:
        return softmax(predictions) if wanted == "probabilities" else predictions
    if kind == "classes":  # Of two classes, it takes only the second one's score.
        predictions = predictions[:, 1] - predictions[:, 0]
    return sigmoid(predictions) if wanted == "probabilities" else predictions


def _row_weights(function: Callable[..., Any], mask: np.ndarray, can_weight: bool) -> np.ndarray | None:
    """Returns what is left of the mask once the rows that don't count are gone, if anything is."""
    if (mask == 1).all():
        return None
    table = mask.reshape(len(mask), -1)
    if can_weight and (table == table[:, :1]).all():
        return table[:, 0]
    raise UsageError(
        f"the mask holds weights, or leaves out parts of an example, and {function_name(function)} can't "
        "take that into account. Use a built-in metric, or a function of (outputs, targets, mask)."
    )


def _try_out(function: Callable[..., Any], rows: Rows) -> None:
    """Calls it on made-up data that has every class, so that a missing option shows before training."""
    shape = rows.outputs.shape[rows.where.ndim :]
    is_tied_to_data = "sample_weight" in getattr(function, "keywords", {})
    if is_tied_to_data or np.prod(shape) > _MOST_CLASSES_TRIED:
        return
    outputs, targets = _made_up_rows(rows.kind, shape)
    if _wanted(function) == "classes":
        outputs = targets
    name = function_name(function)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = _call_like_sklearn(function, rows.kind, outputs, targets, np.ones(len(targets)))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} can't score this loss's predictions: {str(error).rstrip('.')}. Choose another metric, "
            f"or set its options with functools.partial({name}, ...). In a config, write them beside its "
            f"name: {{use: sklearn.metrics:{name}, ...}}.",
            "loss.metrics",
        ) from None
    named_results(name, result)


def _made_up_rows(kind: TargetKind, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns outputs whose rows have this shape, and targets for them."""
    if kind == "classes":
        labels = np.arange(2 * shape[0]) % shape[0]
        return np.eye(shape[0])[labels], labels
    flags = np.indices((4, *shape)).sum(0) % 2
    if kind == "labels":
        return flags - 0.5, flags
    return flags + 1.0, flags + 1.0  # Some metrics need positive numbers.
