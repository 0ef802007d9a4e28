"""Cross-entropy over examples, tokens and pixels."""

import functools
import re
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import Field

from onward import adapters
from onward.adapters.base import Model
from onward.engine.labels import SUM_TOLERANCE, declare_labels
from onward.errors import UsageError, brief
from onward.losses import class_metrics, scores, weights
from onward.losses.base import Comparison, Metric, ReadyLoss
from onward.losses.host_metrics import TargetKind
from onward.metrics import Mean, mean, spread_over
from onward.settings import Whole
from onward.utils.ranking import least, share_of
from onward.utils.trees import PyTree


class LossOnLogits(ReadyLoss):
    """The base class of the losses whose model returns logits."""

    label_smoothing: float = Field(0.0, ge=0, le=1)
    ignore_label: Whole | None = None

    def __call__(
        self, model: Model, batch: PyTree, key: jax.Array, training: bool, state: PyTree = None
    ) -> tuple[Any, ...]:
        if self.forward is None and adapters.gives_probabilities(model):
            raise UsageError(
                f"{type(self).__name__} expects logits, but the model ends in a softmax or sigmoid. "
                "Remove that activation.",
                "loss",
            )
        return super().__call__(model, batch, key, training, state)

    def _without_ignored(self, labels: jax.Array, mask: jax.Array) -> jax.Array:
        if self.ignore_label is None:
            return mask
        is_kept = labels.astype(jnp.result_type(labels, jnp.int32)) != self.ignore_label
        return mask * is_kept  # The mask may hold weights.


class _CrossEntropy(LossOnLogits):
    class_weight: Any = None

    # These are kept apart from the setting, so that a run records `balanced` and not its result.
    _weights_by_number: dict[int, float] | None = pydantic.PrivateAttr(None)

    ready_metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": class_metrics.accuracy,
        "top5_accuracy": functools.partial(class_metrics.top_k_accuracy, k=5),
        "precision": class_metrics.pooled("precision"),
        "recall": class_metrics.pooled("recall"),
        "f1": class_metrics.pooled("f1"),
        "confusion": class_metrics.confusion,
        "perplexity": class_metrics.perplexity,
    }
    host_scores: ClassVar[dict[str, scores.Score]] = {
        "auc": functools.partial(scores.over_classes, scores.auc),
        "average_precision": functools.partial(scores.over_classes, scores.average_precision),
    }
    target_kind: ClassVar[TargetKind] = "classes"
    label_axes: ClassVar[int]  # The least number of axes that the labels have, with the batch axis.

    @pydantic.field_validator("class_weight")
    @classmethod
    def _check_class_weight(cls, given: object) -> weights.ClassWeight | None:
        return weights.check_class_weight(given)

    @property
    def needs_labels(self) -> bool:
        return self._weights_by_number is None and weights.depends_on_labels(self.class_weight)

    def count_labels(self, batch: PyTree, frequencies: np.ndarray | None) -> np.ndarray:
        """Counts a batch's labels of each class, on the host. `Trainer.fit` calls this method for you.

        Args:
            batch: The batch, as NumPy arrays.
            frequencies: How often each example counts, if not once.
        """
        labels = np.asarray(self._field(batch, "target"))
        has_class_axis = labels.ndim > self.label_axes and weights.are_probabilities(labels)
        positions = labels.shape[:-1] if has_class_axis else labels.shape
        counted = np.ones(positions)
        mask = self._mask_of(batch)
        for factor in (None if mask is None else mask != 0, frequencies):
            if factor is not None:  # Each covers the leading axes.
                counted = counted * factor.reshape(factor.shape + (1,) * (counted.ndim - factor.ndim))
        if has_class_axis:
            return np.asarray(np.tensordot(counted, labels, len(positions)))
        return weights.count_classes(labels.ravel(), counted.ravel())

    def for_labels(self, counts: np.ndarray, class_names: tuple[str, ...] | None) -> Self:
        """Returns a copy that has worked out its class weights. `Trainer.fit` calls this method for you.

        Args:
            counts: The number of training labels of each class.
            class_names: The names of the classes in order, if the data has any.

        Raises:
            UsageError: `class_weight` names a class that the data doesn't have.
        """
        loss = self.model_copy()
        if isinstance(self.class_weight, dict):
            loss._weights_by_number = weights.numbered_weights(self.class_weight, class_names)
        elif self.class_weight == weights.BALANCED:
            is_ignored = np.arange(len(counts)) == self.ignore_label
            loss._weights_by_number = weights.balanced_weights(np.where(is_ignored, 0, counts))
        return loss

    @classmethod
    def _ready_metric(cls, name: str) -> Metric:
        top_k = re.fullmatch(r"top([1-9]\d*)_accuracy", name)
        if top_k:
            return functools.partial(class_metrics.top_k_accuracy, k=int(top_k[1]))
        return super()._ready_metric(name)

    def _compare(
        self,
        outputs: jax.Array,
        targets: jax.Array,
        mask: jax.Array | None,
        sample_weight: jax.Array | None,
        training: bool,
    ) -> Comparison:
        logits, given, soft_labels = self._align(outputs, targets)
        classes = logits.shape[-1]
        mask = self._without_ignored(given, spread_over(given, mask))
        labels = given.astype(jnp.int32) if soft_labels is None else soft_labels.argmax(-1)
        is_class = (labels >= 0) & (labels < classes) & (labels == given)
        labels = jnp.where(mask != 0, jnp.clip(labels, 0, classes - 1), 0)
        # A trace can't raise on a label that is no class, so its loss is NaN. The host then says why.
        if soft_labels is None:
            losses = jnp.where(is_class, class_metrics.cross_entropy(logits, labels), jnp.nan)
        else:
            is_valid = (soft_labels >= 0).all(-1) & (jnp.abs(soft_labels.sum(-1) - 1) < SUM_TOLERANCE)
            soft_labels = jnp.where((mask != 0)[..., None], soft_labels, 0)
            losses = -jnp.where(soft_labels == 0, 0, soft_labels * jax.nn.log_softmax(logits)).sum(-1)
            losses = jnp.where(is_valid, losses, jnp.nan)
        smoothing = self.label_smoothing
        if smoothing:
            losses = (1 - smoothing) * losses - smoothing * jax.nn.log_softmax(logits).mean(-1)
        loss_weights = weights.with_sample_weight(self._loss_weights(losses, mask), sample_weight)
        if not training or self.class_weight is None:
            return Comparison(mean(losses, loss_weights), logits, labels, mask)
        shares = jax.nn.one_hot(labels, classes, dtype=logits.dtype) if soft_labels is None else soft_labels
        loss = self._class_weighted(logits, shares, jnp.isnan(losses), loss_weights)
        return Comparison(loss, logits, labels, mask)

    def _class_weighted(
        self, logits: jax.Array, shares: jax.Array, is_invalid: jax.Array, loss_weights: jax.Array
    ) -> Mean:
        """PyTorch's weighted cross-entropy. `shares` has each label's probability for each class."""
        classes = logits.shape[-1]
        class_weights = jnp.asarray(self._class_weights(classes), logits.dtype)
        smoothed = (1 - self.label_smoothing) * shares + self.label_smoothing / classes
        factors = class_weights * smoothed
        losses = -jnp.where(factors == 0, 0, factors * jax.nn.log_softmax(logits)).sum(-1)
        [(totals, _)] = mean(jnp.where(is_invalid, jnp.nan, losses), loss_weights).terms
        [(divisors, _)] = mean((class_weights * shares).sum(-1), loss_weights).terms
        return Mean(((totals, jax.lax.stop_gradient(divisors)),))

    def _class_weights(self, classes: int) -> np.ndarray:
        if self.needs_labels:
            raise UsageError(
                f"{brief(self.class_weight)} depends on the training data's labels, which only `fit` reads. "
                "To train with `step`, give a list with a weight for each class, such as [1, 5].",
                "loss.class_weight",
            )
        if self.class_weight != weights.BALANCED:
            return weights.weight_vector(self._weights_by_number or self.class_weight, classes)
        assert self._weights_by_number is not None
        # A label that is no class was counted too. The check of the labels explains that mistake.
        return np.array([self._weights_by_number.get(number, 1.0) for number in range(classes)])

    def _loss_weights(self, losses: jax.Array, mask: jax.Array) -> jax.Array:
        return mask

    def _align(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Brings the outputs and the targets into one form.

        Returns:
            Logits for two classes or more, a label at each position, and each class's probability if the
            labels may be soft, or else None.
        """
        given = targets
        if targets.ndim > self.label_axes and targets.shape[-1] == 1:
            targets = targets[..., 0]
        if outputs.shape == targets.shape and outputs.ndim > self.label_axes:
            declare_labels(given, "probabilities", outputs.shape[-1], ignored=None)
            return outputs, targets.argmax(-1), targets.astype(outputs.dtype)
        if outputs.shape in (targets.shape, (*targets.shape, 1)):  # One logit sets class 1 against class 0.
            declare_labels(given, "binary", 2, self.ignore_label)
            logit = outputs.reshape(targets.shape)
            probability = targets.astype(outputs.dtype)
            logits = jnp.stack([jnp.zeros_like(logit), logit], -1)
            return logits, targets, jnp.stack([1 - probability, probability], -1)
        if outputs.shape[:-1] != targets.shape:
            raise UsageError(
                f"the outputs have shape {outputs.shape}, but the targets have shape {given.shape}. Make the "
                "model return one logit per class, on an extra last axis that the labels don't have.",
                "loss",
            )
        declare_labels(given, "index", outputs.shape[-1], self.ignore_label)
        return outputs, targets, None


class Classification(_CrossEntropy):
    """Cross-entropy loss for classification, computed from logits.

    The loss of one example is `-sum(target * log_softmax(logits))`, and the result is the mean over examples.
    This class replaces Keras's sparse categorical, categorical and binary cross-entropy losses with
    `from_logits=True`.

    The model must return logits of shape `(batch, classes)`. For binary classification, it may return a
    single logit per example, which is the logit of class 1. Labels are either class indices that start at 0,
    or probabilities that add up to 1 over the last axis. Any other label raises an error that names it.

    Class weights, and a batch field called `sample_weight`, weight the training loss. It is then divided by
    the sum of the weights, as in PyTorch. The metrics and the evaluation loss are not weighted.

    Args:
        class_weight: Class weights for imbalanced data: a list with a weight for each class, or a dict from
            class numbers or class names to weights, in which a missing class has the weight 1. `"balanced"`
            gives each class the weight `labels / (classes * labels of that class)`, as in scikit-learn.
        label_smoothing: The amount of label smoothing, ε. The target becomes
            `(1 - ε) * one_hot + ε / classes`. Defaults to 0.
        ignore_label: A label value to exclude from both the loss and the metrics.
        metrics: The metrics to log: a list of built-in metric names, scikit-learn metrics and functions of
            `(outputs, targets)`, or a dict that maps the name to log to each metric. The built-in metrics are
            `accuracy`, `top<k>_accuracy` (such as `top5_accuracy`), `precision`, `recall`, `f1`, `auc`,
            `average_precision`, `confusion` and `perplexity`. Defaults to `["accuracy"]`.
        inputs: The name of the batch field that the model is called on. Defaults to `"x"`. A batch that is a
            tuple is read as `(x, y, mask)`.
        target: The name of the batch field that holds the targets. Defaults to `"y"`.
        mask: The name of a batch field that holds a boolean mask or weights, for both the loss and the
            metrics. Defaults to the padding mask of variable-length targets, if there is one.
        forward: A function of `(model, batch)` that returns the outputs, to use instead of calling the model
            on `inputs`. It may also have parameters called `key`, `training` and `state`. If it has `state`,
            it must return `(outputs, state)`.

    Raises:
        UsageError: If an argument is invalid. Also raised when the loss is called, if the batch lacks a
            field, the shapes are incompatible, or a Keras model ends in a softmax or sigmoid.

    Examples:
        >>> import onward
        >>> loss = onward.losses.Classification(label_smoothing=0.1, metrics=["top5_accuracy", "f1"])
        >>> list(loss.metrics)
        ['top5_accuracy', 'f1']
    """

    metrics: Any = ("accuracy",)

    label_axes: ClassVar[int] = 1


class Sequence(_CrossEntropy):
    """Per-token cross-entropy loss, for language models and other sequence models.

    The loss is `sum(mask * cross_entropy) / sum(mask)` over all tokens, so a long sequence counts for more
    than a short one. The model must return logits of shape `(batch, tokens, classes)`, and labels take the
    same forms as in `Classification`. The targets are not shifted: the logits at position `t` are compared
    with `y[t]`.

    Args:
        class_weight: A weight for each class in the training loss, as in `Classification`.
        label_smoothing: The amount of label smoothing, ε. The target becomes
            `(1 - ε) * one_hot + ε / classes`. Defaults to 0.
        ignore_label: A label value to exclude from both the loss and the metrics.
        metrics: The metrics to log: a list of built-in metric names and functions of `(outputs, targets)`, or
            a dict that maps the name to log to each metric. The built-in metrics are the same as in
            `Classification`. Defaults to `["accuracy", "perplexity"]`.
        inputs: The name of the batch field that the model is called on. Defaults to `"x"`. A batch that is a
            tuple is read as `(x, y, mask)`.
        target: The name of the batch field that holds the targets. Defaults to `"y"`.
        mask: The name of a batch field that marks the tokens that count, with booleans or weights. Defaults
            to the field `mask` if the batch has one, and otherwise to the padding mask of variable-length
            targets.
        forward: A function of `(model, batch)` that returns the outputs, to use instead of calling the model
            on `inputs`. It may also have parameters called `key`, `training` and `state`. If it has `state`,
            it must return `(outputs, state)`.

    Raises:
        UsageError: If an argument is invalid. Also raised when the loss is called, if the batch lacks a
            field, the shapes are incompatible, or a Keras model ends in a softmax or sigmoid.

    Examples:
        >>> import onward
        >>> loss = onward.losses.Sequence(ignore_label=-100)
        >>> list(loss.metrics)
        ['accuracy', 'perplexity']
    """

    metrics: Any = ("accuracy", "perplexity")

    label_axes: ClassVar[int] = 2

    def _mask_of(self, batch: PyTree) -> Any:
        mask = self._fields(batch).get("mask")
        if mask is None or "mask" in self.model_fields_set:
            return super()._mask_of(batch)
        return mask


class Segmentation(_CrossEntropy):
    """Per-pixel cross-entropy loss, for semantic segmentation.

    The loss is the mean over all labelled pixels. The model must return logits of shape
    `(batch, height, width, classes)`, or a single logit per pixel, which is the logit of the foreground.
    Labels take the same forms as in `Classification`.

    Args:
        hardest: Hard pixel mining: the fraction of each image's labelled pixels that count in the loss. The
            pixels with the highest loss are kept. The metrics still count every labelled pixel. Defaults to
            1.
        class_weight: A weight for each class in the training loss, as in `Classification`.
        label_smoothing: The amount of label smoothing, ε. The target becomes
            `(1 - ε) * one_hot + ε / classes`. Defaults to 0.
        ignore_label: A label value to exclude from both the loss and the metrics.
        metrics: The metrics to log: a list of built-in metric names and functions of `(outputs, targets)`, or
            a dict that maps the name to log to each metric. The built-in metrics are those of
            `Classification`, plus `iou` and `pooled_iou`. `iou` computes the intersection over union of each
            image and then takes the mean. `pooled_iou` computes it over the pixels of all images together.
            Defaults to `["iou", "pooled_iou"]`.
        inputs: The name of the batch field that the model is called on. Defaults to `"x"`. A batch that is a
            tuple is read as `(x, y, mask)`.
        target: The name of the batch field that holds the targets. Defaults to `"y"`.
        mask: The name of a batch field that marks the pixels that count, with booleans or weights. Defaults
            to the padding mask of variable-length targets, if there is one.
        forward: A function of `(model, batch)` that returns the outputs, to use instead of calling the model
            on `inputs`. It may also have parameters called `key`, `training` and `state`. If it has `state`,
            it must return `(outputs, state)`.

    Raises:
        UsageError: If an argument is invalid. Also raised when the loss is called, if the batch lacks a
            field, the shapes are incompatible, or a Keras model ends in a softmax or sigmoid.

    Examples:
        >>> import onward
        >>> loss = onward.losses.Segmentation(ignore_label=255, hardest=0.25)
        >>> list(loss.metrics)
        ['iou', 'pooled_iou']
    """

    hardest: float = Field(1.0, gt=0, le=1)
    metrics: Any = ("iou", "pooled_iou")

    ready_metrics: ClassVar[dict[str, Metric]] = {
        "iou": class_metrics.iou,
        "pooled_iou": class_metrics.pooled("iou"),
        **_CrossEntropy.ready_metrics,
    }
    label_axes: ClassVar[int] = 3

    def _loss_weights(self, losses: jax.Array, mask: jax.Array) -> jax.Array:
        if self.hardest == 1:
            return mask
        labelled = mask != 0
        # The ranking works along the first axis, so each image becomes a column.
        pixels = losses.reshape(len(losses), -1).T
        labelled = labelled.reshape(len(losses), -1).T
        hard_count = jnp.maximum(share_of(labelled.sum(0), self.hardest), 1)
        # Keep the losses above 0, so that every labelled pixel is harder than an ignored one.
        hardness = jnp.where(labelled, jnp.maximum(pixels, 1e-30), 0)
        is_easy = least(hardness, len(pixels) - hard_count)
        return mask * ~is_easy.T.reshape(mask.shape)
