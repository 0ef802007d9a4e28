"""Metrics of logits, with the classes on the last axis, against integer labels."""

import functools
import math

import jax
import jax.numpy as jnp

from onward.losses.base import Metric
from onward.metrics import Mean, Statistic, mean, statistic


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `-log_softmax(logits)[label]` at each position."""
    return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns whether the highest logit is the label's, at each position."""
    return logits.argmax(-1) == labels


def top_k_accuracy(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    """Returns whether the label's logit is among the `k` highest, at each position."""
    label_logit = jnp.take_along_axis(logits, labels[..., None], -1)
    # The earlier class wins a tie, as in `argmax`, so that equal logits aren't all counted right.
    is_earlier = jnp.arange(logits.shape[-1]) < labels[..., None]
    is_beaten = jnp.where(is_earlier, logits < label_logit, logits <= label_logit)
    return (~is_beaten).sum(-1) < k


def perplexity(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    """Returns `exp` of the mean cross-entropy."""
    total_and_weight = mean(cross_entropy(logits, labels), mask).tally(len(labels))[:, 0]
    return statistic(total_and_weight, lambda sums: math.e ** (sums[0] / sums[1]))


def confusion(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    """Returns the confusion matrix, with a row for each label and a column for each prediction."""
    classes = logits.shape[-1]
    cells = _count(labels * classes + logits.argmax(-1), mask, classes**2)
    return statistic(cells.reshape(classes, classes), lambda matrix: matrix)


def iou(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Mean:
    """Returns the mean of each image's intersection over union.

    An image scores 1 if neither its labels nor its prediction have any foreground.
    """
    counts = jax.vmap(_class_counts)(logits, labels, mask)
    scores = jax.vmap(functools.partial(_score, "iou", if_absent=1))(counts)
    return mean(scores, where=mask.reshape(len(mask), -1).any(-1))


def pooled(score: str) -> Metric:
    """Returns the metric `precision`, `recall`, `f1` or `iou`, taken from the counts of all batches."""

    def metric(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
        return statistic(_class_counts(logits, labels, mask), functools.partial(_score, score))

    return metric


def _count(indices: jax.Array, mask: jax.Array, length: int) -> jax.Array:
    # Adding 0 makes integers of booleans, and leaves weights alone. Float32 stops counting at 17 million.
    return jnp.bincount(indices.ravel(), mask.ravel() + 0, length=length)


def _class_counts(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    """Counts for each class how often it is rightly predicted, is predicted at all, and is the label."""
    classes = logits.shape[-1]
    predicted = logits.argmax(-1)
    hits = _count(labels, mask * (predicted == labels), classes)
    return hits, _count(predicted, mask, classes), _count(labels, mask, classes)


def _score(name: str, counts: tuple[jax.Array, ...], if_absent: int = 0) -> jax.Array:
    """Returns the score of class 1 if there are two classes, or else the mean over the classes that occur.

    The result is `if_absent` if none of those classes occurs.
    """
    if len(counts[0]) == 2:
        counts = tuple(count[1:] for count in counts)
    _, predicted, actual = counts
    occurring = (predicted + actual > 0).sum()
    is_absent = occurring == 0
    return (class_scores(name, counts).sum() + is_absent * if_absent) / (occurring + is_absent)


def class_scores(name: str, counts: tuple[jax.Array, ...]) -> jax.Array:
    """Returns each class's `precision`, `recall`, `f1` or `iou`, and 0 where that is undefined."""
    hits, predicted, actual = counts
    denominators = {
        "precision": predicted,
        "recall": actual,
        "f1": (predicted + actual) / 2,
        "iou": predicted + actual - hits,
    }[name]
    # Adding a comparison turns a zero into 1. `jnp.where` would round NumPy's float64 totals to float32.
    return hits / (denominators + (denominators == 0))
