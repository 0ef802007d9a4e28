"""Finds which fields of a batch a loss reads as class labels, and how many classes it has for them.

A compiled loss can't raise an error. Given a label that is no class, it returns NaN, or worse, a number.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from onward.engine.dataflow import INPUT, Graph, Value

# A label is an index, an index for `one_hot`, the probability of class 1, or a probability for each class.
Kind = Literal["index", "one_hot", "binary", "probabilities"]

SUM_TOLERANCE = 0.02  # How far from 1 the probabilities of a soft label may add up to.

_DECLARATION = "onward labels "
_KEEPING_VALUES = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "stop_gradient", "copy"}
)
_KEEPING_SOME = frozenset({"slice", "max", "select_n"})


@dataclass(frozen=True)
class Labels:
    """A field that the loss reads as labels.

    Attributes:
        field: Its place among the batch's leaves.
        kind: What a label is.
        classes: The number of classes that the model has outputs for.
        ignored: The values that the loss tests for, presumably to leave them out.
        is_filtered: Whether the loss tests the labels in another way, so that any value may be left out.
    """

    field: int
    kind: Kind
    classes: int
    ignored: frozenset[float] = frozenset()
    is_filtered: bool = False

    def are_invalid(self, labels: np.ndarray) -> np.ndarray:
        """Marks the labels that are no class. NaN is left to the explanation of a NaN loss."""
        if self.kind == "probabilities":
            return np.asarray((labels < 0).any(-1) | (np.abs(labels.sum(-1) - 1) >= SUM_TOLERANCE))
        invalid = (labels < 0) | (labels > self.classes - 1)
        if self.kind != "binary" and labels.dtype.kind == "f":
            invalid |= labels > np.floor(labels)
        return np.asarray(invalid)

    def suspects(self, labels: np.ndarray, loss_was_nan: bool) -> np.ndarray:
        """Marks the invalid labels, except for those that the loss seems to leave out with success."""
        invalid = self.are_invalid(labels)
        if loss_was_nan or self.kind == "probabilities":
            return invalid
        if self.is_filtered:
            return np.zeros_like(invalid)
        return np.asarray(invalid & ~np.isin(labels, list(self.ignored)))

    def label_for(self, index: int) -> np.ndarray:
        """Returns the label that stands for a class."""
        return np.asarray(np.arange(self.classes) == index if self.kind == "probabilities" else index)


def declare_labels(labels: jax.Array, kind: Kind, classes: int, ignored: int | None) -> None:
    """Leaves a note in the trace for `find_labels`. Its result is unused, so nothing is compiled for it."""
    checkpoint_name(labels, _DECLARATION + json.dumps([kind, classes, ignored]))


def find_labels(graph: Graph) -> list[Labels]:
    """Returns the fields that a built-in loss declares, or that reach a cross-entropy."""
    unchanged = _unchanged_fields(graph)
    declared = list(_declared(graph, unchanged))
    used = [*_indices(graph, unchanged), *_factors(graph, unchanged)]
    # Of a field that is sliced or cleaned first, only a NaN loss can show that an invalid label counts.
    partly = _indices(graph, _unchanged_fields(graph, or_in_part=True))
    found = {labels.field: replace(labels, is_filtered=True) for labels in partly}
    # A field may serve several outputs, of which each example uses one. So the largest counts.
    for labels in sorted(used, key=lambda labels: (labels.classes, labels.kind == "index")):
        found[labels.field] = _with_tests(labels, graph, unchanged)
    found |= {labels.field: labels for labels in sorted(declared, key=lambda labels: labels.classes)}
    return list(found.values())


def _unchanged_fields(graph: Graph, or_in_part: bool = False) -> dict[Value, int]:
    """Maps each value that holds all of a field's numbers, in whatever shape or type, to that field."""
    unchanged: dict[Value, int] = {}
    for value in graph.values:
        if value.op == INPUT and value.fields:
            [unchanged[value]] = value.fields
        elif _wraps_negatives(value) and value.inputs[1] in unchanged:
            unchanged[value] = unchanged[value.inputs[1]]
        elif or_in_part and value.op in _KEEPING_SOME:
            for operand in filter(unchanged.__contains__, value.inputs):
                unchanged[value] = unchanged[operand]
        elif value.inputs and value.inputs[0] in unchanged:
            keeps_all = value.op == "slice" and math.prod(value.shape) == math.prod(value.inputs[0].shape)
            if keeps_all or value.op in _KEEPING_VALUES:
                unchanged[value] = unchanged[value.inputs[0]]
    return unchanged


def _wraps_negatives(value: Value) -> bool:
    """Whether it is `where(index < 0, index + length, index)`, with which JAX's indexing begins."""
    if value.op != "select_n" or len(value.inputs) != 3:
        return False
    test, index, wrapped = value.inputs
    return (test.op, wrapped.op) == ("lt", "add") and test.inputs[0] is index and wrapped.inputs[0] is index


def _declared(graph: Graph, unchanged: dict[Value, int]) -> Iterator[Labels]:
    for value in graph.values:
        name = str(value.params["name"]) if value.op == "name" else ""
        if name.startswith(_DECLARATION) and value.inputs[0] in unchanged:
            kind, classes, ignored = json.loads(name.removeprefix(_DECLARATION))
            yield Labels(unchanged[value.inputs[0]], kind, classes, frozenset({ignored} - {None}))


def _indices(graph: Graph, unchanged: dict[Value, int]) -> Iterator[Labels]:
    """The fields that pick single outputs of the model, as in `take_along_axis` or `outputs[rows, y]`."""
    for value in graph.values:
        if value.op != "gather" or set(value.params["slice_sizes"]) != {1}:
            continue
        outputs, index = value.inputs
        if index.op == "concatenate":
            index = index.inputs[-1]
        axis = value.params["dimension_numbers"].start_index_map[-1]
        # A position in a sequence may well be counted from the end.
        is_position = axis != len(outputs.shape) - 1 and not _is_normalized(outputs, graph)
        if outputs.is_activation and index in unchanged and not is_position:
            yield Labels(unchanged[index], "index", outputs.shape[axis])


def _is_normalized(outputs: Value, graph: Graph) -> bool:
    """Whether a softmax or `logsumexp` is taken of these outputs, which begins with their maximum."""
    return any(value.op == "reduce_max" and value.inputs[0] is outputs for value in graph.values)


def _factors(graph: Graph, unchanged: dict[Value, int]) -> Iterator[Labels]:
    """The fields whose `one_hot` multiplies the model's outputs, or whose `1 - y` multiplies a logarithm."""
    factors: dict[Value, Labels] = {}
    for value in graph.values:
        arrays = [each for each in value.inputs if each.shape]
        if _is_one_hot(value) and value.inputs[0] in unchanged:
            factors[value] = Labels(unchanged[value.inputs[0]], "one_hot", math.prod(value.inputs[1].shape))
        elif value.op == "sub" and value.inputs[0].literal == 1 and value.inputs[1] in unchanged:
            factors[value] = Labels(unchanged[value.inputs[1]], "binary", 2)
        elif len(arrays) == 1 and arrays[0] in factors and not value.is_learned:  # Such as label smoothing.
            factors[value] = factors[arrays[0]]
        elif value.op == "mul":
            for factor, other in (value.inputs, value.inputs[::-1]):
                labels = factors.get(factor)
                if labels and other.is_activation and (labels.kind == "one_hot" or _is_logarithm(other)):
                    yield labels


def _is_one_hot(value: Value) -> bool:
    return value.op == "eq" and value.inputs[1].op == "iota"


def _is_logarithm(value: Value) -> bool:
    return value.op == "log" or (value.call is not None and value.call.params["name"] == "log_sigmoid")


def _with_tests(labels: Labels, graph: Graph, unchanged: dict[Value, int]) -> Labels:
    """Adds what the loss's own comparisons say about labels that it expects to be no class."""
    of_indexing = {value.inputs[0] for value in graph.values if _wraps_negatives(value)}
    for value in graph.values:
        if value.op not in ("eq", "ne", "lt", "le", "gt", "ge") or value in of_indexing or _is_one_hot(value):
            continue
        for own, other in (value.inputs, value.inputs[::-1]):
            if unchanged.get(own) != labels.field or other.is_activation:  # The latter is an accuracy.
                continue
            if value.op in ("eq", "ne") and other.literal is not None:
                labels = replace(labels, ignored=labels.ignored | {other.literal})
            else:
                labels = replace(labels, is_filtered=True)
    return labels
