"""Writes the function that turns a batch's own fields and labels into the `x` and `y` of the loss."""

from typing import Any

import numpy as np

from onward.errors import UsageError, listing
from onward.tools.templates import REGRESSION, targets
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.literals import quoted
from onward.tools.templates.targets import Target

_MAX_DENSE_CLASSES = 200
_IGNORED_LABELS = (-100, 255)  # Hugging Face and Pascal VOC mark what has no label with these.


class Preparation:
    """The generated function `prepare`, which gives a batch the fields that the model and the loss expect.

    Attributes:
        inputs: Python code for `x`, and for any mask, by name.
        labels: Python code for the labels.
        classes: The labels' values, if the task is classification.
        is_needed: Whether the function must be written even if it changes no field.
    """

    def __init__(self, inputs_field: str = "x", target_field: str = "y") -> None:
        self.inputs = {"x": f"batch[{quoted(inputs_field)}]"}
        self.labels = f"batch[{quoted(target_field)}]"
        self.classes: list[Any] = []
        self.is_needed = False
        self._target_field = target_field
        self._ignores_others = False

    def code(self) -> str:
        """Returns the function, or no text if batches are right as they are."""
        changed = {name: code for name, code in self.inputs.items() if code != f'batch["{name}"]'}
        renumbers = self._ignores_others or self.classes != list(range(len(self.classes)))
        changes_labels = renumbers or self.labels != 'batch["y"]'
        if not changed and not changes_labels and not self.is_needed:
            return ""
        fields = ", ".join(f'"{name}": {code}' for name, code in self.inputs.items())
        lines = [
            "def prepare(batch):",
            '    """Gives each batch the fields that the model and the loss expect. It runs in NumPy."""',
            f"    prepared = {{{fields}}}",
            f"    if {quoted(self._target_field)} in batch:  # Inputs to predict need no labels.",
        ]
        if renumbers:
            lines += [
                "        # The loss takes a class's index in CLASSES. Any other label becomes -1.",
                f"        matches = {self.labels}[..., None] == np.array(CLASSES)",
                '        prepared["y"] = np.where(matches.any(-1), matches.argmax(-1), -1)',
            ]
        else:
            lines.append(f'        prepared["y"] = {self.labels}')
        return "\n".join([*lines, "    return prepared"])

    def dense_target(self, dataset: Dataset, subject: str, labels: np.ndarray, call: str) -> Target:
        """Returns the target for a class at each position or pixel."""
        values = np.unique(labels)
        are_whole = values.dtype.kind in "biu" or (values.dtype.kind == "f" and (values % 1 == 0).all())
        if dataset.task == REGRESSION or not are_whole or len(values) > _MAX_DENSE_CLASSES:
            problem = f"{subject} has {len(values):,} different values, such as {listing(values, 3)}."
            repair = f"This template predicts one of at most {_MAX_DENSE_CLASSES} classes at each place."
            raise UsageError(f"{problem} {repair} Save the labels as whole numbers, one for each class.", KEY)
        self.classes = values.astype(int).tolist()
        ignored = [label for label in _IGNORED_LABELS if label in self.classes]
        rest = [label for label in self.classes if label not in ignored]
        ignores = bool(ignored) and len(rest) > 1 and rest[:2] == [0, 1]
        if ignores:
            self.classes = rest
            self._ignores_others = True
            dataset.notes.append(f"The label {listing(ignored)} is taken to mean unlabelled, and is ignored.")
        targets.announce_classes(dataset, subject, self.classes)
        return targets.dense_classes(self.classes, call, ignores)
