"""Metrics of logits, with the classes on the last axis, against integer labels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from onward.losses.base import Metric
from onward.metrics import Mean, Statistic, mean, statistic


def surprise(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The cross-entropy of each label."""
    return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logits.argmax(-1) == labels


def top_k_accuracy(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    """The earlier class wins a tie, as in `argmax`, so that equal logits aren't all counted right."""
    own = jnp.take_along_axis(logits, labels[..., None], -1)
    beaten = jnp.where(jnp.arange(logits.shape[-1]) < labels[..., None], logits < own, logits <= own)
    return (~beaten).sum(-1) < k


def perplexity(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    sums = mean(surprise(logits, labels), mask).tally(len(labels))[:, 0]
    return statistic(sums, lambda sums: math.e ** (sums[0] / sums[1]))


def confusion(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    """A row for each label, and a column for each prediction."""
    classes = logits.shape[-1]
    cells = _count(labels * classes + logits.argmax(-1), mask, classes**2)
    return statistic(cells.reshape(classes, classes), lambda matrix: matrix)


def iou(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Mean:
    """Each image's own. It is 1 where neither the labels nor the prediction have any foreground."""
    counts = jax.vmap(_class_counts)(logits, labels, mask)
    values = jax.vmap(functools.partial(_score, "iou", if_absent=1))(counts)
    return mean(values, where=mask.reshape(len(mask), -1).any(-1))


def pooled(score: str) -> Metric:
    def metric(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
        return statistic(_class_counts(logits, labels, mask), functools.partial(_score, score))

    return metric


def _count(indices: jax.Array, mask: jax.Array, length: int) -> jax.Array:
    # Booleans are counted as integers: float32 stops counting at 17 million pixels.
    return jnp.bincount(indices.ravel(), mask.ravel() + 0, length=length)


def _class_counts(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    """For each class: how often it is rightly predicted, predicted at all, and the label."""
    classes, predicted = logits.shape[-1], logits.argmax(-1)
    hits = _count(labels, mask * (predicted == labels), classes)
    return hits, _count(predicted, mask, classes), _count(labels, mask, classes)


def _score(name: str, counts: Any, if_absent: int = 0) -> Any:
    """Of class 1 where there are two. Otherwise the mean over the classes that occur."""
    hits, predicted, actual = (count[1:] if len(count) == 2 else count for count in counts)
    totals = {
        "precision": predicted,
        "recall": actual,
        "f1": (predicted + actual) / 2,
        "iou": predicted + actual - hits,
    }[name]
    occurring = (predicted + actual > 0).sum()
    absent = occurring == 0
    return ((hits / (totals + (totals == 0))).sum() + absent * if_absent) / (occurring + absent)
