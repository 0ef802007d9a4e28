"""Binary cross-entropy for examples that can have several labels, and its metrics."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from onward.engine.labels import declare_labels
from onward.errors import UsageError
from onward.losses import scores
from onward.losses.base import Comparison, Metric
from onward.losses.categorical import LossOnLogits
from onward.losses.class_metrics import class_scores
from onward.losses.host_metrics import TargetKind
from onward.losses.weights import with_sample_weight
from onward.metrics import Mean, Statistic, mean, spread_over, statistic


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return (logits > 0) == labels


def _exact_match(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Mean:
    is_right = _accuracy(logits, labels) | (mask == 0)
    return mean(is_right.all(-1), where=mask.max(-1))


def _label_counts(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
    """Counts for each label how often it is rightly predicted, is predicted at all, and is present."""
    predicted = logits > 0
    present = labels == 1
    leading_axes = tuple(range(mask.ndim - 1))
    return tuple((mask * flags).sum(leading_axes) for flags in (predicted & present, predicted, present))


def _macro(name: str, logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    return statistic(_label_counts(logits, labels, mask), lambda counts: class_scores(name, counts).mean())


def _micro_f1(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> Statistic:
    totals = tuple(count.sum() for count in _label_counts(logits, labels, mask))
    return statistic(totals, functools.partial(class_scores, "f1"))


class MultiLabel(LossOnLogits):
    """Binary cross-entropy loss for multi-label classification, where an example can have several labels.

    The model must return one logit for each label, in the shape `(batch, labels)`. The targets have the same
    shape, and each is 0, 1 or a probability. The loss is the mean over all examples and labels, as in Keras's
    `BinaryCrossentropy(from_logits=True)` and PyTorch's `BCEWithLogitsLoss`.

    If the batch has a field called `sample_weight`, the training loss is the weighted mean. The metrics and
    the evaluation loss are not weighted.

    Args:
        label_smoothing: The amount of label smoothing, ε. The target becomes `(1 - ε) * target + ε / 2`.
            Defaults to 0.
        ignore_label: A target value that marks a label as unknown, such as -1. It is excluded from both the
            loss and the metrics.
        metrics: The metrics to log: a list of built-in metric names, scikit-learn metrics and functions of
            `(outputs, targets)`, or a dict that maps the name to log to each metric. The built-in metrics are
            `accuracy`, `exact_match`, `precision`, `recall`, `f1`, `micro_f1`, `auc` and `average_precision`.
            Defaults to `["accuracy", "f1"]`.
        inputs: The name of the batch field that the model is called on. Defaults to `"x"`. A batch that is a
            tuple is read as `(x, y, mask)`.
        target: The name of the batch field that holds the targets. Defaults to `"y"`.
        mask: The name of a batch field that marks the examples or the single labels that count, with booleans
            or weights. Defaults to the padding mask of variable-length targets, if there is one.
        forward: A function of `(model, batch)` that returns the outputs, to use instead of calling the model
            on `inputs`. It may also have parameters called `key`, `training` and `state`. If it has `state`,
            it must return `(outputs, state)`.

    Raises:
        UsageError: If an argument is invalid. Also raised when the loss is called, if the batch lacks a
            field, the shapes are incompatible, or a Keras model ends in a softmax or sigmoid.

    Examples:
        >>> import onward
        >>> loss = onward.losses.MultiLabel(metrics=["micro_f1", "average_precision"])
        >>> list(loss.metrics)
        ['micro_f1', 'average_precision']
    """

    metrics: Any = ("accuracy", "f1")

    target_kind: ClassVar[TargetKind] = "labels"
    ready_metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": _accuracy,
        "exact_match": _exact_match,
        "precision": functools.partial(_macro, "precision"),
        "recall": functools.partial(_macro, "recall"),
        "f1": functools.partial(_macro, "f1"),
        "micro_f1": _micro_f1,
    }
    host_scores: ClassVar[dict[str, scores.Score]] = {
        "auc": functools.partial(scores.over_labels, scores.auc),
        "average_precision": functools.partial(scores.over_labels, scores.average_precision),
    }

    def _compare(
        self,
        outputs: jax.Array,
        targets: jax.Array,
        mask: jax.Array | None,
        sample_weight: jax.Array | None,
        training: bool,
    ) -> Comparison:
        if outputs.shape != targets.shape or targets.ndim < 2:
            raise UsageError(
                f"the outputs have shape {outputs.shape} and the targets have shape {targets.shape}, but "
                "MultiLabel needs both as (batch, labels), with a 0 or 1 for each label. If each example has "
                "one class, use Classification.",
                "loss",
            )
        declare_labels(targets, "binary", 2, self.ignore_label)
        mask = self._without_ignored(targets, spread_over(targets, mask))
        shares = jnp.where(mask != 0, targets.astype(outputs.dtype), 0)  # An unknown label may be NaN.
        smoothed = (1 - self.label_smoothing) * shares + self.label_smoothing / 2
        # A trace can't raise on a target that is no probability, so its loss is NaN. The host then says why.
        is_valid = (shares >= 0) & (shares <= 1)
        losses = jnp.where(is_valid, optax.sigmoid_binary_cross_entropy(outputs, smoothed), jnp.nan)
        labels = (shares > 0.5).astype(jnp.int32)
        return Comparison(mean(losses, with_sample_weight(mask, sample_weight)), outputs, labels, mask)
