"""Class weights and sample weights, which apply to the training loss only."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from onward.engine.labels import SUM_TOLERANCE
from onward.errors import UsageError, brief, suggest
from onward.metrics import spread_over
from onward.settings import describe
from onward.utils.trees import widened

SAMPLE_WEIGHT = "sample_weight"
BALANCED = "balanced"

ClassWeight: TypeAlias = str | list[float] | dict[int | str, float]

_KEY = "loss.class_weight"
_MOST_CLASSES = 10_000_000


def with_sample_weight(mask: jax.Array, sample_weight: jax.Array | None) -> jax.Array:
    """Multiplies a mask, which has an entry for each of the loss's terms, by the examples' weights."""
    if sample_weight is None:
        return mask
    weights = widened(sample_weight)
    if weights.shape == (*mask.shape, 1):
        weights = weights[..., 0]
    try:
        return mask * spread_over(mask, weights)
    except UsageError:
        raise UsageError(
            f"the field {SAMPLE_WEIGHT!r} has shape {sample_weight.shape}, but the labels have shape "
            f"{mask.shape}. Give one weight for each example, or one for each label.",
            "loss",
        ) from None


def check_class_weight(given: Any) -> ClassWeight | None:
    """Returns the `class_weight` argument with plain numbers in it."""
    if given is None or (isinstance(given, str) and given == BALANCED):
        return given
    if isinstance(given, Mapping) and given:
        return {_check_class(name): _check_weight(weight) for name, weight in given.items()}
    if isinstance(given, np.ndarray | jax.Array):
        given = given.tolist()
    if not isinstance(given, list | tuple) or not given:
        raise UsageError(
            f"expected {BALANCED!r}, a list with a weight for each class, or a mapping from classes to "
            f"weights, but got {describe(given)}."
        )
    weights = [_check_weight(weight) for weight in given]
    if not any(weights):
        raise UsageError("every weight is 0, so there is nothing to learn. Give a class a positive weight.")
    return weights


def _check_class(name: object) -> int | str:
    if isinstance(name, str):
        return str(name)
    if isinstance(name, numbers.Integral) and int(name) >= 0:
        return int(name)
    raise UsageError(f"expected a class name, or a class number from 0 up, but got {describe(name)}.")


def _check_weight(weight: object) -> float:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise UsageError(f"expected a finite weight, 0 or more, but got {describe(weight)}.")
    return float(weight)


def depends_on_labels(class_weight: ClassWeight | None) -> bool:
    """Tells whether only the training data can say which class gets which weight."""
    if isinstance(class_weight, dict):
        return any(isinstance(name, str) for name in class_weight)
    return class_weight == BALANCED


def are_probabilities(labels: np.ndarray) -> bool:
    """Tells whether the last axis has each class's probability, as in one-hot labels. Padding has none."""
    if labels.shape[-1] < 2 or labels.min() < 0:
        return False
    totals = labels.sum(-1)
    return bool(totals.any() and (np.isclose(totals, 1, atol=SUM_TOLERANCE) | (totals == 0)).all())


def count_classes(labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Adds up `counted` by label. What is no class is left out, for the check of the labels to explain."""
    is_class = (labels >= 0) & (labels < _MOST_CLASSES)
    labels = labels[is_class].astype(np.float64)
    counted = counted[is_class]
    lower = np.floor(labels).astype(np.int64)
    excess = labels - lower  # With a single logit, a label such as 0.2 is shared by classes 0 and 1.
    numbers = np.concatenate([lower, lower + 1])
    counts = np.bincount(numbers, np.concatenate([counted * (1 - excess), counted * excess]))
    return np.trim_zeros(counts, "b")


def balanced_weights(counts: np.ndarray) -> dict[int, float]:
    """Returns `labels / (classes * count)` for each class that occurs, as scikit-learn does."""
    occurring = np.flatnonzero(counts).tolist()
    if not occurring:
        raise UsageError("the training data has no labels to count. Check the loss's `target`.", _KEY)
    share = float(counts.sum()) / len(occurring)
    return {number: share / float(counts[number]) for number in occurring}


def numbered_weights(weights: Mapping[int | str, float], names: Sequence[str] | None) -> dict[int, float]:
    """Replaces each class name by its number."""
    numbered: dict[int, float] = {}
    for name, weight in weights.items():
        number = _class_number(name, names or ())
        if number in numbered:
            raise UsageError(f"class {number} has two weights, one under {name!r}. Remove one.", _KEY)
        numbered[number] = weight
    return numbered


def _class_number(name: int | str, names: Sequence[str]) -> int:
    if isinstance(name, int):
        if str(name) in names and names.index(str(name)) != name:
            raise UsageError(
                f"{name} may be a class number, or the name of class {names.index(str(name))}. Write each "
                f"class's name in quotes, as in '{name}'.",
                _KEY,
            )
        return name
    if name in names:
        return names.index(name)
    if names:
        raise UsageError(f"the training data has no class {name!r}. {suggest(name, names)}", _KEY)
    if name.isdecimal():  # JSON and the command line have only text for keys.
        return int(name)
    raise UsageError(
        f"the training data has no class names, so {name!r} is unknown. Use class numbers instead, as in "
        "{0: 1, 1: 5}.",
        _KEY,
    )


def weight_vector(weights: list[float] | Mapping[int, float], classes: int) -> np.ndarray:
    """Returns a weight for each of the model's classes. One that a mapping leaves out gets 1."""
    if isinstance(weights, list):
        if len(weights) != classes:
            raise UsageError(
                f"{brief(weights)} has {len(weights)} weights, but the model has outputs for {classes} "
                "classes. Give one weight for each class.",
                _KEY,
            )
        return np.array(weights)
    if max(weights) >= classes:
        raise UsageError(
            f"there is a weight for class {max(weights)}, but the model's classes are numbered from 0 to "
            f"{classes - 1}. Number the classes from 0, and give the model one output for each.",
            _KEY,
        )
    return np.array([weights.get(number, 1.0) for number in range(classes)])
