"""ROC AUC, average precision and R², from all rows of an evaluation, in NumPy's float64.

Each function takes the outputs, the targets, and a weight for each target that is 0 where it is masked.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

Score = Callable[[np.ndarray, np.ndarray, np.ndarray], float]


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the probabilities of the classes on the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Returns the probability that each logit stands for."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Returns the area under one ROC curve, or NaN unless there are both positives and negatives."""
    if is_positive.all() or not is_positive.any():
        return math.nan
    hits, false_alarms = _counts_by_threshold(scores, is_positive, weights)
    return float(np.trapezoid(np.r_[0, hits], np.r_[0, false_alarms]) / (hits[-1] * false_alarms[-1]))


def average_precision(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Returns the mean of the precision at each positive. As in scikit-learn, it is 0 if there are none."""
    if not is_positive.any():
        return 0.0
    hits, false_alarms = _counts_by_threshold(scores, is_positive, weights)
    precisions = hits / (hits + false_alarms)
    return float(np.diff(hits, prepend=0) @ precisions / hits[-1])


def _counts_by_threshold(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Counts the positives and the negatives that reach each different score, from the highest down."""
    _, places = np.unique(-scores, return_inverse=True)
    positives = np.bincount(places, weights * is_positive)
    negatives = np.bincount(places, weights * ~is_positive)
    return positives.cumsum(), negatives.cumsum()


def over_classes(score: Score, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Returns class 1's score of two, or else the mean score of each class that occurs against the rest."""
    if np.isnan(logits).any():
        return math.nan
    if logits.shape[-1] == 2:  # Very sure predictions would round to equal probabilities.
        return score(logits[:, 1] - logits[:, 0], labels == 1, weights)
    probabilities = softmax(logits)
    return _mean([score(probabilities[:, label], labels == label, weights) for label in np.unique(labels)])


def over_labels(score: Score, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Returns the mean score of the labels that have one."""
    if np.isnan(logits[weights != 0]).any():
        return math.nan
    return _mean([score(*column) for column in _columns(logits, labels == 1, weights)])


def r2(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Returns the coefficient of determination, averaged over the outputs if there are several."""
    if np.isnan(outputs[weights != 0]).any():
        return math.nan
    return _mean([_r2_of_column(*column) for column in _columns(outputs, targets, weights)])


def _r2_of_column(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    if len(targets) < 2:
        return math.nan
    residual = weights @ (targets - outputs) ** 2
    if targets.min() == targets.max():  # scikit-learn gives a constant target 1 if it is met, or else 0.
        return float(residual == 0)
    spread = weights @ (targets - np.average(targets, weights=weights)) ** 2
    return float(1 - residual / spread)


def _columns(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each column's outputs, targets and weights, without those that are masked."""
    tables = [array.reshape(len(array), -1).T for array in (outputs, targets, weights)]
    for own_outputs, own_targets, own_weights in zip(*tables, strict=True):
        counts = own_weights != 0
        if counts.any():
            yield own_outputs[counts], own_targets[counts], own_weights[counts]


def _mean(scores: list[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return sum(defined) / len(defined) if defined else math.nan
