"""Finds the inputs and the labels among the arrays of an .npz, .npy, IDX or Parquet dataset."""

import numpy as np

from onward.data.fields import Ragged
from onward.data.sources import ID, ArraySource, Source, is_text
from onward.errors import UsageError, listing
from onward.tools.templates import CLASSIFICATION, REGRESSION, targets
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.preparation import Preparation
from onward.tools.templates.targets import Target

Field = np.ndarray | Ragged

_INPUT_NAMES = ("x", "inputs", "input_ids", "tokens", "images", "image", "sequences", "features", "data")
_TARGET_NAMES = ("y", "label", "labels", "target", "targets", "class", "tags", "masks")
_SAVING = "Save the data with onward.save_data('data.npz', {'x': inputs, 'y': labels})."


def values_of(field: Field) -> np.ndarray:
    """Returns a fixed-size field as it is, and the rows of a variable-length field end to end."""
    return field.values if isinstance(field, Ragged) else field


def shape_of(field: Field) -> tuple[int | None, ...]:
    """Returns the shape of one example, with None for a length that varies."""
    return (None, *field.values.shape[1:]) if isinstance(field, Ragged) else field.shape[1:]


def inputs_name(dataset: Dataset) -> str:
    """Returns the name of the field that the model is to be called on."""
    source = dataset.source
    if not isinstance(source, ArraySource):
        problem = f"{dataset.name} has no arrays that this template can use."
        raise UsageError(f"{problem} Remove --template to have one chosen for this data. {_SAVING}", KEY)
    fields = source.whole()
    candidates = [name for name, rows in fields.items() if shape_of(rows) and not is_text(rows)]
    candidates = [name for name in candidates if name != dataset.target]
    others = [name for name in candidates if name.lower() not in _TARGET_NAMES and "mask" not in name]
    name = _first_named(candidates, _INPUT_NAMES) or _only(others)
    if name is None:
        problem = f"{dataset.name} has the fields {listing(map(repr, fields))}"
        if others:
            raise UsageError(f"{problem}, and it isn't clear which is the input. Call that field x.", KEY)
        problem += ", but no input with several numbers for each example. Text must become token ids first."
        raise UsageError(f"{problem} {_SAVING}", KEY)
    return name


def _first_named(names: list[str], usual: tuple[str, ...]) -> str | None:
    return next((name for each in usual for name in names if name.lower() == each), None)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


class Arrays:
    """A dataset of arrays, with one field as the inputs and one as the target.

    Attributes:
        fields: Every field, by name.
        inputs_name: The name of the inputs' field.
        target_name: The name of the target's field.
        preparation: What must be done to each batch.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.inputs_name = inputs_name(dataset)
        assert isinstance(dataset.source, ArraySource)
        self.fields: dict[str, Field] = dataset.source.whole()
        self.target_name = self._find_target()
        self.preparation = Preparation(self.inputs_name, self.target_name)
        self._check_numbers(self.inputs_name)
        if not is_text(self.labels):
            self._check_numbers(self.target_name)

    @property
    def inputs(self) -> Field:
        return self.fields[self.inputs_name]

    @property
    def labels(self) -> Field:
        return self.fields[self.target_name]

    @property
    def subject(self) -> str:
        """How messages refer to the target."""
        return f"the field {self.target_name!r}"

    def _find_target(self) -> str:
        given = self._dataset.target
        others = [name for name in self.fields if name not in (self.inputs_name, ID) and "_mask" not in name]
        name = given or _first_named(others, _TARGET_NAMES) or _only(others)
        if name is not None and name in self.fields:
            return name
        if not others:
            problem = f"{self._dataset.name} has the inputs {self.inputs_name!r}, but no labels."
            raise UsageError(f"{problem} {_SAVING}", KEY)
        problem = f"{self._dataset.name} has no field {given or 'y'!r}. Name the field to predict."
        raise UsageError(f"{problem} The fields are {listing(map(repr, self.fields), 50)}.", "--target")

    def _check_numbers(self, name: str) -> None:
        values = values_of(self.fields[name])
        if values.dtype.kind not in "biuf" or not values.size:
            problem = (
                f"the field {name!r} of {self._dataset.name} is empty, or holds more than plain numbers."
            )
            raise UsageError(f"{problem} Remove the examples that have gaps. {_SAVING}", KEY)
        if not np.isfinite([values.min(), values.max()]).all():
            problem = f"the field {name!r} of {self._dataset.name} has values that are NaN or infinite."
            raise UsageError(f"{problem} Fill them in, or remove those examples.", KEY)

    def example_target(self, call: str) -> Target:
        """Returns the target for a class, a number or a row of numbers for each example."""
        labels = self.labels
        task = self._dataset.task
        if isinstance(labels, Ragged) or labels.ndim > 2:
            problem = (
                f"{self.subject} has a shape that fits neither one label for each example nor the inputs."
            )
            raise UsageError(f"{problem} Give each example one label, or name another field.", "--target")
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
            self.preparation.labels += "[:, 0]"
        elif labels.ndim == 2 and task != REGRESSION and _is_one_hot(labels):
            labels = labels.argmax(-1)
            self.preparation.labels += ".argmax(-1)"

        are_texts = is_text(labels)
        if (are_texts and task == REGRESSION) or (labels.ndim > 1 and (are_texts or task == CLASSIFICATION)):
            problem = (
                f"{self.subject} has values such as {labels[:1].tolist()[0]!r}, which don't suit the task."
            )
            repair = "Classification takes one label for each example, and regression takes numbers."
            raise UsageError(f"{problem} {repair}", "--target")
        if are_texts:
            labels = labels.astype(str)
            self.preparation.labels += ".astype(str)"
        elif labels.ndim > 1 or not (targets.are_classes(labels, task) or self._counts_classes(labels)):
            if labels.dtype.kind != "f":
                self.preparation.labels += ".astype(np.float32)"
            return targets.regression(self._dataset, self.subject, labels, call)
        elif (labels % 1 == 0).all():
            labels = labels.astype(int)
        self.preparation.classes = np.unique(labels).tolist()
        targets.announce_classes(self._dataset, self.subject, self.preparation.classes, not are_texts)
        return targets.listed_classes(self._dataset, self.preparation.classes, call)

    def _counts_classes(self, labels: np.ndarray) -> bool:
        """Tells whether the labels are the integers from 0 up, as they are for CIFAR-100's many classes."""
        if self._dataset.task or labels.dtype.kind not in "iu":
            return False
        values = np.unique(labels)
        are_common = len(values) * targets.MIN_EXAMPLES_PER_CLASS <= len(labels)
        return are_common and np.array_equal(values, np.arange(len(values)))

    def finish(self, also_used: list[str]) -> None:
        """Notes the fields that aren't used, and checks the validation and test data."""
        used = (self.inputs_name, self.target_name, ID, *also_used)
        unused = [name for name in self.fields if name not in used]
        if unused:
            self._dataset.notes.append(f"These fields are not used: {listing(map(repr, unused))}.")
        # A device can't take dates, for example, so `prepare` must leave them out.
        self.preparation.is_needed = any(values_of(self.fields[name]).dtype.kind in "OMm" for name in unused)
        self._dataset.keep_usable_parts(self._check_part)

    def _check_part(self, part: Source) -> None:
        fields = part.whole() if isinstance(part, ArraySource) else {}
        for name in (self.inputs_name, self.target_name):
            if name not in fields:
                raise part.error(f"has no field {name!r}.")
        is_known = np.isin(values_of(fields[self.target_name]), values_of(self.labels))
        if self.preparation.classes and not is_known.all():
            raise part.error("has labels that are not in the training data.")


def _is_one_hot(labels: np.ndarray) -> bool:
    return not is_text(labels) and bool(np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all())
