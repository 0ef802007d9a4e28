"""Turns a classifier's outputs into classes and probabilities. The loss tells what the outputs mean."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.data.schema import Spec
from onward.engine.dataflow import Value
from onward.engine.labels import find_labels
from onward.engine.loss import Context
from onward.engine.state import TrainState
from onward.losses import Classification, MultiLabel
from onward.losses.base import ReadyLoss
from onward.losses.scores import sigmoid, softmax
from onward.train.batch_checks import trace
from onward.train.core import TrainerCore
from onward.utils.trees import PyTree

CLASS = "class"

_REARRANGING = ("reshape", "squeeze", "slice", "convert_element_type")


@dataclass(frozen=True)
class Classified:
    """What a classifier says about each example.

    Attributes:
        names: The name of each class or label. Without names in the data, they are its numbers.
        classes: Each example's likeliest class, or with several labels, a 0 or 1 for each of them.
        probabilities: A row for each example, with a column for each of the `names`.
    """

    names: list[str] | list[int]
    classes: np.ndarray
    probabilities: np.ndarray

    def columns(self) -> dict[str, np.ndarray]:
        """The same as the columns of a table."""
        columns = {CLASS: self.classes}
        if self.classes.ndim > 1:
            columns = self._by_name(CLASS, self.classes)
        return columns | self._by_name("probability", self.probabilities)

    def _by_name(self, prefix: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {f"{prefix}_{name}": column for name, column in zip(self.names, rows.T, strict=True)}


@dataclass(frozen=True)
class Classifier:
    """How to read the outputs of a model that gives each example a class, or several labels.

    Attributes:
        is_multi_label: Whether each output stands for a label of its own.
        gives_logits: Whether the outputs are logits, and not probabilities already.
        known_names: The names of the classes or labels in the training data, if it had any.
    """

    is_multi_label: bool
    gives_logits: bool
    known_names: list[str]

    def names(self, shape: tuple[int, ...]) -> list[str] | list[int] | None:
        """The classes that outputs of this shape are for, or None if they aren't one row for each example."""
        if len(shape) not in (1, 2):
            return None
        count = shape[1] if len(shape) == 2 else 1
        if count == 1 and not self.is_multi_label:
            count = 2
        return self.known_names if len(self.known_names) == count else list(range(count))

    def read(self, outputs: PyTree) -> Classified | None:
        """Returns None unless the outputs are one array, with one row for each example."""
        names = self.names(outputs.shape) if isinstance(outputs, np.ndarray) else None
        if names is None:
            return None
        scores = outputs.reshape(len(outputs), -1).astype(np.float64)
        if not self.is_multi_label and scores.shape[1] > 1:
            probabilities = softmax(scores) if self.gives_logits else scores
            return Classified(names, np.array(names)[scores.argmax(1)], probabilities.astype(np.float32))
        threshold = 0 if self.gives_logits else 0.5
        is_present = (scores > threshold).astype(int)
        present = sigmoid(scores) if self.gives_logits else scores
        if self.is_multi_label:
            return Classified(names, is_present, present.astype(np.float32))
        probabilities = np.hstack([1 - present, present])
        return Classified(names, np.array(names)[is_present[:, 0]], probabilities.astype(np.float32))


def find_classifier(core: TrainerCore, spec: Spec) -> Classifier | None:
    """Returns how to read the default predictions, or None if the loss doesn't show that they are classes.

    Args:
        core: The trainer's parts.
        spec: The fields of the training data, which a loss of the user's own is traced with.
    """
    loss = core.train_step.objective.loss.function
    if isinstance(loss, Classification | MultiLabel):
        is_multi_label = isinstance(loss, MultiLabel)
        return Classifier(is_multi_label, True, _known_names(core, loss.target, is_multi_label))
    if isinstance(loss, ReadyLoss) or not spec:
        return None
    return _traced_classifier(core, spec)


def _traced_classifier(core: TrainerCore, spec: Spec) -> Classifier | None:
    """Looks for one cross-entropy in the loss, whose classes fit the model's outputs."""
    fields = {name: jax.ShapeDtypeStruct((2, *spec[name].shape), spec[name].dtype) for name in sorted(spec)}

    def measure(state: TrainState, fields: PyTree, context: Context | None) -> Any:
        return core.train_step.objective.measure(state, fields, context, jax.random.key(0), None).tallies

    def predict(state: TrainState, fields: PyTree, context: Context | None) -> Any:
        return core.evaluator.predictor(None)(state, fields, context, 0)

    try:
        loss = trace(core.placement.within(measure), core.state, fields, core.context).graph
        [output] = trace(core.placement.within(predict), core.state, fields, core.context).graph.outputs
        [labels] = find_labels(loss)
    except Exception:  # Such a loss may need its batches in another form, and predicting works without it.
        return None
    # An index may also pick an action's value, say, and then no logarithm is taken.
    if not any(value.op in ("log", "log1p") and value.is_activation for value in loss.values):
        return None
    target = list(fields)[labels.field]
    targets = int(np.prod(spec[target].shape))
    outputs = int(np.prod(output.shape[1:]))
    is_binary = labels.kind == "binary"
    fits = outputs == targets if is_binary else (outputs, targets) == (labels.classes, 1)
    if not fits:
        return None
    is_multi_label = is_binary and targets > 1
    gives_logits = not _is_probability(output)
    return Classifier(is_multi_label, gives_logits, _known_names(core, target, is_multi_label))


def _is_probability(output: Value) -> bool:
    """Whether the model ends in a sigmoid or a softmax."""
    while output.op in _REARRANGING:
        output = output.inputs[0]
    return output.op == "logistic" or (output.op == "div" and output.inputs[0].op == "exp")


def _known_names(core: TrainerCore, target: str, is_multi_label: bool) -> list[str]:
    encoding = core.schema.encoding if core.schema else None
    if not encoding or target != "y":
        return []
    if is_multi_label:
        return [rule["name"] for rule in encoding.get("targets", ())]
    return list(encoding.get("classes") or ())
