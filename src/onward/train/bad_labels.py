"""Finds out whether labels that are no class count in the loss, and says what is wrong with them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onward.engine.labels import Labels
from onward.errors import NonFiniteError, UsageError, listing

_MOST_TRIED = 4  # Each different value costs up to two forward passes.


class LabelError(UsageError, NonFiniteError):
    """A label is no class. That usually makes the loss NaN, so it is caught as either error."""


class BadLabels(NamedTuple):
    """The labels of one batch that spoil the loss."""

    use: Labels
    labels: np.ndarray  # The whole field.
    is_bad: np.ndarray
    makes_nan: bool

    @property
    def is_certain(self) -> bool:
        """`one_hot` gives zeros for such a label, which some programs use to leave examples out."""
        return self.makes_nan or self.use.kind == "index"

    def describe(self, name: str, indices: np.ndarray | None) -> str:
        """The cause and the repair, given the field's name and the indices of the batch's examples."""
        where = ""
        if indices is not None and self.is_bad.shape[:1] == indices.shape:
            examples = np.sort(indices[self.is_bad.reshape(len(indices), -1).any(1)])
            where = f" (in the examples with the indices {listing(examples, 5)})"
        if self.use.kind == "probabilities":
            first = listing(f"{each:g}" for each in self.labels[self.is_bad][0].tolist())
            return (
                f"The field {name!r} has labels such as [{first}]{where}. Check the labels: with one value "
                "for each class, they must be probabilities that add up to 1. If an example can have several "
                "classes, use the loss onward.losses.MultiLabel."
            )
        values = np.unique(self.labels[self.is_bad])
        shown = listing(f"{each:.10g}" for each in values.tolist())
        noun = "label" if len(values) == 1 else "labels"
        classes = self.use.classes
        expected = f"the model has outputs for {classes:,} classes, so labels must be from 0 to {classes - 1}"
        if self.use.kind == "binary":
            expected = "the model has one logit for two classes, so labels must be from 0 to 1"
        return f"The field {name!r} has the {noun} {shown}{where}, but {expected}. {self._repair(values)}"

    def _repair(self, values: np.ndarray) -> str:
        if values.tolist() == [self.use.classes] and not (self.labels == 0).any():
            return "Check the labels: they seem to be counted from 1. If so, subtract 1 from them."
        if (values != np.floor(values)).any():
            return "Check the labels: a class is a whole number. To predict a number, use a regression loss."
        return (
            "Check the labels: number the classes from 0, and give the model one output for each class. To "
            "leave a label out, set `ignore_label` in a built-in loss, or mask it in your own."
        )


def find_bad_labels(
    use: Labels, labels: np.ndarray, loss_with: Callable[[np.ndarray], float], loss_was_nan: bool
) -> BadLabels | None:
    """Tries the invalid labels out, since a mask may leave them out of the loss.

    Args:
        use: How the loss reads the field.
        labels: The field in one batch.
        loss_with: Returns that batch's loss, with other labels in the field.
        loss_was_nan: Whether to try even the labels that the loss seems to leave out.
    """
    is_invalid = use.are_invalid(labels)
    suspects = [is_invalid] if is_invalid.any() else []
    if use.kind != "probabilities":
        values = np.unique(labels[use.suspects(labels, loss_was_nan)]).tolist()
        suspects = [labels == value for value in values[: _MOST_TRIED - 1]]
        if len(values) >= _MOST_TRIED:
            suspects.append(np.isin(labels, values[_MOST_TRIED - 1 :]))
    if not suspects:
        return None

    valid = labels.copy()
    valid[is_invalid] = use.label_for(0)
    valid_loss = loss_with(valid)
    if not np.isfinite(valid_loss):  # Something else is wrong.
        return None
    is_bad = np.zeros_like(is_invalid)
    makes_nan = False
    for suspect in suspects:
        trial = valid.copy()
        trial[suspect] = labels[suspect]
        if not np.isfinite(loss_with(trial)):
            makes_nan = True
            is_bad |= suspect
        elif not loss_was_nan:
            trial[suspect] = use.label_for(1)
            if not np.isclose(loss_with(trial), valid_loss, rtol=1e-6, atol=0):
                is_bad |= suspect
    return BadLabels(use, labels, is_bad, makes_nan) if is_bad.any() else None
