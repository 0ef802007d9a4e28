"""Gives a built-in loss what its class weights depend on: the training data's labels and class names."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onward.data.eval_loader import EvalLoader
from onward.data.loader import Loader
from onward.data.sources import Source
from onward.data.streams import Working
from onward.engine.loss import UserFunction
from onward.errors import UsageError
from onward.losses.weights import BALANCED
from onward.train.core import TrainerCore
from onward.utils.distributed import whole

_EXAMPLES_AT_ONCE = 256


def settle_class_weights(
    core: TrainerCore, loader: Loader, recorded: Mapping[str, list[float]], working: Working
) -> dict[str, list[float]]:
    """Replaces each loss that needs them by one that knows its class weights.

    Args:
        core: The trainer's parts.
        loader: The training data.
        recorded: What an earlier start of the run returned, which spares reading all examples again.
        working: Shows the progress of counting.

    Returns:
        For each balanced loss, the number of labels of each class.
    """
    counts = {}
    replacements = {}
    for loss in core.train_step.losses:
        function: Any = loss.function
        class_weight = getattr(function, "class_weight", None)
        if not hasattr(function, "for_labels") or isinstance(class_weight, list | None):
            continue
        field = loader.spec.get(function.target)
        names = field.classes if field else None
        if class_weight == BALANCED:
            counts[loss.role] = (
                recorded.get(loss.role) or _count(core, loader, function, names, working).tolist()
            )
        weighted = function.for_labels(np.array(counts.get(loss.role, [])), names)
        if weighted != function:  # Otherwise the compiled step can stay.
            replacements[loss.role] = UserFunction(weighted, loss.role)
    if replacements:
        core.train_step = core.train_step.with_losses(replacements)
    return counts


def _count(
    core: TrainerCore, loader: Loader, loss: Any, names: tuple[str, ...] | None, working: Working
) -> np.ndarray:
    """Counts the labels as the loss gets them, without augmentation."""
    data = loader.data
    if data.source.size is None:  # Reading it would move it on.
        raise UsageError(
            f"{data.source.label} is a stream or is already batched, so its labels can't be counted. Give a "
            "weight for each class instead, such as [1, 5].",
            "loss.class_weight",
        )
    frequencies = _frequencies(data.source)
    encoding = loader.schema.encoding or {}
    if encoding.get("reader") == "images" and names and not core.stages:  # Folders spare decoding the images.
        numbers = [names.index(name) for name in data.source.labels().tolist()]
        return np.bincount(numbers, frequencies)

    batches = EvalLoader(
        data.source, _EXAMPLES_AT_ONCE, loader.schema, core.stages, data.seed, core.placement
    )
    if loader.workers:
        batches.use_workers(loader.workers)
    total = np.zeros(0)
    for number, batch in enumerate(batches):
        start = number * _EXAMPLES_AT_ONCE
        working(f"Counting the labels in {data.source.label}", start, len(data.source))
        own = None if frequencies is None else frequencies[start : start + _EXAMPLES_AT_ONCE]
        counts = loss.count_labels(jax.device_get(jax.tree.map(whole, batch.fields)), own)
        total = np.pad(total, (0, max(0, len(counts) - len(total))))
        total[: len(counts)] += counts
    return total


def _frequencies(source: Source) -> np.ndarray | None:
    """How often training draws each example of a mix, in an epoch. Without a mix, it is once."""
    parts = source.mixture
    if not parts:
        return None
    per_example = [part.share * len(source) / max(part.size, 1) for part in parts]
    return np.repeat(per_example, [part.size for part in parts])
