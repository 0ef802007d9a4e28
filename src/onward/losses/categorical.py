"""Cross-entropy over examples, tokens and pixels."""

import functools
import re
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field

from onward import adapters
from onward.errors import UsageError
from onward.losses import class_metrics
from onward.losses.base import Comparison, Metric, ReadyLoss
from onward.metrics import mean, spread_over
from onward.settings import Whole
from onward.utils.ranking import least, share_of


class _CrossEntropy(ReadyLoss):
    label_smoothing: float = Field(0.0, ge=0, le=1)
    ignore_label: Whole | None = None

    ready_metrics: ClassVar[dict[str, Metric]] = {
        "accuracy": class_metrics.accuracy,
        "top5_accuracy": functools.partial(class_metrics.top_k_accuracy, k=5),
        "precision": class_metrics.pooled("precision"),
        "recall": class_metrics.pooled("recall"),
        "f1": class_metrics.pooled("f1"),
        "confusion": class_metrics.confusion,
        "perplexity": class_metrics.perplexity,
    }
    label_axes: ClassVar[int]  # The least number, with the batch's.

    @classmethod
    def _ready(cls, name: str) -> Metric:
        top = re.fullmatch(r"top([1-9]\d*)_accuracy", name)
        return functools.partial(class_metrics.top_k_accuracy, k=int(top[1])) if top else super()._ready(name)

    def __call__(self, model: Any, batch: Any, key: jax.Array, training: bool, state: Any = None) -> Any:
        if self.forward is None and adapters.gives_probabilities(model):
            problem = f"{type(self).__name__} takes logits, but the model ends in a softmax or sigmoid."
            raise UsageError(f"{problem} Remove that activation.", "loss")
        return super().__call__(model, batch, key, training, state)

    def _compare(self, outputs: jax.Array, targets: jax.Array, mask: jax.Array | None) -> Comparison:
        logits, given, shares = self._align(outputs, targets)
        mask = spread_over(given, mask)
        if self.ignore_label is not None:
            mask = mask * (given.astype(jnp.result_type(given, jnp.int32)) != self.ignore_label)
        labels = given.astype(jnp.int32) if shares is None else shares.argmax(-1)
        is_class = (labels >= 0) & (labels < logits.shape[-1]) & (labels == given)
        labels = jnp.where(mask != 0, jnp.clip(labels, 0, logits.shape[-1] - 1), 0)
        # A trace can't raise on a label that is no class, so its loss is NaN, which stops a run.
        if shares is None:
            errors = jnp.where(is_class, class_metrics.surprise(logits, labels), jnp.nan)
        else:
            is_share = (shares >= 0).all(-1) & (jnp.abs(shares.sum(-1) - 1) < 0.02)
            shares = jnp.where((mask != 0)[..., None], shares, 0)
            errors = -jnp.where(shares == 0, 0, shares * jax.nn.log_softmax(logits)).sum(-1)
            errors = jnp.where(is_share, errors, jnp.nan)
        if smoothing := self.label_smoothing:
            errors = (1 - smoothing) * errors - smoothing * jax.nn.log_softmax(logits).mean(-1)
        return Comparison(mean(errors, self._counted(errors, mask)), logits, labels, mask)

    def _counted(self, errors: jax.Array, mask: jax.Array) -> jax.Array:
        return mask

    def _align(self, outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Logits for two classes or more, a label at each position, and the classes' shares if it is soft."""
        problem = f"the outputs have shape {outputs.shape}, and the targets {targets.shape}."
        if targets.ndim > self.label_axes and targets.shape[-1] == 1:
            targets = targets[..., 0]
        if outputs.shape == targets.shape and outputs.ndim > self.label_axes:
            return outputs, targets.argmax(-1), targets.astype(outputs.dtype)
        if outputs.shape in (targets.shape, (*targets.shape, 1)):  # One logit: class 1 against class 0.
            logit, share = outputs.reshape(targets.shape), targets.astype(outputs.dtype)
            return jnp.stack([jnp.zeros_like(logit), logit], -1), targets, jnp.stack([1 - share, share], -1)
        if outputs.shape[:-1] != targets.shape:
            repair = "Give a logit for each class, on a last axis that the labels don't have."
            raise UsageError(f"{problem} {repair}", "loss")
        return outputs, targets, None


class Classification(_CrossEntropy):
    """Cross-entropy between each example's logits and its class. A single logit is class 1's.

    >>> loss = Classification(label_smoothing=0.1, metrics=["accuracy", "top5_accuracy", "f1"])

    Args:
        label_smoothing: ε in the target (1 - ε) * one-hot + ε / classes.
        ignore_label: A label that counts nowhere.
        metrics: From `accuracy`, `top<k>_accuracy`, `precision`, `recall`, `f1`, `confusion` and
            `perplexity`, and functions of `(outputs, targets)`.
    """

    metrics: Any = ("accuracy",)

    label_axes: ClassVar[int] = 1


class Sequence(_CrossEntropy):
    """Cross-entropy per token, over those that the batch's `mask` field, if it has one, lets count.

    >>> loss = Sequence(ignore_label=-100)

    It takes the arguments of `Classification`, and doesn't shift the targets.
    """

    metrics: Any = ("accuracy", "perplexity")

    label_axes: ClassVar[int] = 2

    def _mask_of(self, batch: Any) -> Any:
        usual = None if "mask" in self.model_fields_set else self._fields(batch).get("mask")
        return super()._mask_of(batch) if usual is None else usual


class Segmentation(_CrossEntropy):
    """Cross-entropy per pixel, with the classes on the last axis. A single logit is the foreground's.

    >>> loss = Segmentation(ignore_label=255, hardest=0.25)

    Args:
        hardest: Counts only this fraction of each image's labelled pixels: those with the highest loss.
        metrics: `iou` is the mean over images, and `pooled_iou` takes all their pixels together. Those of
            `Classification` and its other arguments apply too.
    """

    hardest: float = Field(1.0, gt=0, le=1)
    metrics: Any = ("iou", "pooled_iou")

    ready_metrics: ClassVar[dict[str, Metric]] = {
        "iou": class_metrics.iou,
        "pooled_iou": class_metrics.pooled("iou"),
        **_CrossEntropy.ready_metrics,
    }
    label_axes: ClassVar[int] = 3

    def _counted(self, errors: jax.Array, mask: jax.Array) -> jax.Array:
        if self.hardest == 1:
            return mask
        pixels, labelled = (array.reshape(len(errors), -1).T for array in (errors, mask != 0))
        count = jnp.maximum(share_of(labelled.sum(0), self.hardest), 1)
        # Above 0, so that every labelled pixel is harder than an ignored one.
        easy = least(jnp.where(labelled, jnp.maximum(pixels, 1e-30), 0), len(pixels) - count)
        return mask * ~easy.T.reshape(mask.shape)
