"""Decides between classification and regression, and writes the code that goes with each."""

from typing import Any, NamedTuple

import numpy as np

from onward.errors import UsageError, listing
from onward.tools.templates import CLASSIFICATION
from onward.tools.templates.dataset import Dataset
from onward.tools.templates.literals import as_python, scale_of
from onward.tools.templates.project import fill

MAX_CLASSES = 10_000
MIN_EXAMPLES_PER_CLASS = 3  # This is an average. Rarer values are more likely to be amounts than labels.
PLAIN_CALL = 'model(batch["x"])'
MASKED_CALL = 'model(batch["x"], batch["x_mask"])'

_FEW_CLASSES = 20
_WIDEST_LABELS = 1000  # Whole numbers that span more than this are surely amounts.
_CLASSIFICATION_LOSS = "onward.losses:Classification"


class Target(NamedTuple):
    """What a network predicts.

    Attributes:
        outputs: Python code for the number of the network's outputs.
        loss: The config's `loss`, as YAML.
        code: Python code that defines `predict`, and the loss if it is not a built-in one.
        is_dense: Whether there is an output for each position or pixel, and not one for each example.
        rescale: Python code to put before the last layer's output, which brings it into the target's units.
    """

    outputs: str
    loss: str
    code: str
    is_dense: bool = False
    rescale: str = ""


def are_classes(numbers: np.ndarray, task: str | None) -> bool:
    """Tells whether a numeric target holds class labels. Unless `task` says, a few whole numbers do."""
    if task:
        return task == CLASSIFICATION
    values = np.unique(numbers)
    return are_few(len(values), len(numbers)) and bool((values % 1 == 0).all())


def are_few(values: int, examples: int) -> bool:
    """Tells whether this many different values, in this many examples, look like classes."""
    return values <= min(_FEW_CLASSES, max(2, examples // MIN_EXAMPLES_PER_CLASS))


def announce_classes(dataset: Dataset, subject: str, classes: list[Any], are_numbers: bool = False) -> None:
    """Notes that the task is classification, or raises a `UsageError` if these classes don't allow it."""
    if len(classes) < 2:
        problem = f"{subject} has only the value {classes[0]!r}, so there is nothing to learn."
        raise UsageError(f"{problem} Add examples with other values, or choose another target.")
    if len(classes) > MAX_CLASSES:
        problem = (
            f"{subject} has {len(classes):,} different values, and the limit is {MAX_CLASSES:,} classes."
        )
        raise UsageError(f"{problem} Choose another target, or predict a number with --task regression.")
    note = f"The task is classification: {subject} has {len(classes):,} classes ({listing(classes, 12)})."
    if are_numbers and not dataset.task:
        note += " To predict a number instead, make a new project with --task regression."
    dataset.notes.append(note)


def named_classes() -> Target:
    """Returns the target for data whose reader numbers the classes and knows their names."""
    return Target('len(spec["y"].classes)', _CLASSIFICATION_LOSS, fill("named_classes.py"))


def listed_classes(dataset: Dataset, classes: list[Any], call: str) -> Target:
    """Returns the target for arrays, whose classes are listed in `model.py`. `call` runs the model."""
    likeliest = '"class": jnp.array(CLASSES)[probabilities.argmax(-1)]'
    if not all(type(each) is int and abs(each) < 2**31 for each in classes):  # JAX can't return these.
        likeliest = '"class_index": probabilities.argmax(-1)'
        dataset.notes.append("In the predictions, `class_index` is an index into CLASSES in model.py.")
    code = fill("listed_classes.py", classes=as_python(classes), call=call, likeliest=likeliest)
    return Target("len(CLASSES)", _CLASSIFICATION_LOSS, code)


def dense_classes(classes: list[int], call: str, ignores_others: bool) -> Target:
    """Returns the target for a class at each position of a sequence, or at each pixel of an image."""
    result = "jnp.array(CLASSES)[logits.argmax(-1)]"
    if call == MASKED_CALL:
        unit = "position, and -1 in the padding"
        result = f'jnp.where(batch["x_mask"], {result}, -1)'
        options = ["use: onward.losses:Sequence", "mask: x_mask", "metrics: [accuracy]"]
    else:
        unit = "pixel"
        options = ["use: onward.losses:Segmentation"]
    if ignores_others:
        options.append("ignore_label: -1")
    code = fill("dense_classes.py", classes=as_python(classes), call=call, unit=unit, result=result)
    return Target("len(CLASSES)", "{" + ", ".join(options) + "}", code, is_dense=True)


def regression(dataset: Dataset, subject: str, numbers: np.ndarray, call: str) -> Target:
    """Returns the target for one number for each example, or for a row of numbers, and notes the task."""
    low = numbers.min()
    high = numbers.max()
    if low == high:
        problem = f"{subject} has only the value {low:g}, so there is nothing to learn."
        raise UsageError(f"{problem} Add examples with other values, or choose another target.")
    note = f"The task is regression: {subject} has numbers from {low:g} to {high:g}."
    could_be_classes = (
        numbers.ndim == 1 and (numbers % 1 == 0).all() and float(high) - float(low) < _WIDEST_LABELS
    )
    if could_be_classes and not dataset.task:
        note += " If these numbers are class labels, make a new project with --task classification."
    dataset.notes.append(note)
    call += "[:, 0]" if numbers.ndim == 1 else ""
    code = fill("regression.py", call=call, **scale_of(numbers))
    return Target(str(numbers[0].size), "model.py:loss", code, rescale="TARGET_MEAN + TARGET_STD * ")
