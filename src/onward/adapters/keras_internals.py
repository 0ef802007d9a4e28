"""Everything that relies on the inner workings of Keras: its private names, and how to copy a model.

Keras's own copies go through a saved file or `get_config`, which many subclassed models don't survive, and
they create variables, which can't be done inside a trace. So a model is copied object by object.

`tests/adapters/test_private_names.py` has a test for each private name.
"""

import collections
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np

_CONTAINERS = (collections.OrderedDict, dict, list, set)
_KERAS_TYPES = (keras.Operation, keras.Variable, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)
_STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")


def flatten_layers(layer: keras.Layer, include_self: bool, recursive: bool) -> list[keras.Layer]:
    """Returns the layers within `layer`: at any depth if `recursive`, and otherwise its children."""
    return list(layer._flatten_layers(include_self, recursive=recursive))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Returns a layer's weights without those of its sublayers, the trainable ones first."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Returns the generators that the layer itself draws from."""
    return list(layer._seed_generators)


def added_losses(layer: keras.Layer) -> list[jax.Array]:
    """Returns the very list that `layer.add_loss` appends to."""
    return layer._losses  # type: ignore[no-any-return]


def set_storage(variable: keras.Variable, value: np.ndarray | None) -> None:
    """Replaces what a variable holds, without the checks and the conversion of `assign`."""
    variable._value = value


def mask_accessors() -> tuple[Callable[..., Any], Callable[..., None]]:
    """Returns the functions that get and set the mask that Keras attaches to an array."""
    # They are imported here, so that only recomputation would break if Keras moved them.
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

    return get_keras_mask, set_keras_mask


def replicate(model: keras.Layer) -> tuple[keras.Layer, dict[int, Any]]:
    """Copies a model. Arrays and functions are shared with the original.

    Returns:
        The copy, and the twin of each object in the model by the original's id.
    """
    originals = []
    twins: dict[int, Any] = {}
    pending = [model]
    while pending:  # Recursion would go too deep, because a deep network is one long chain of references.
        node = pending.pop()
        if isinstance(node, tuple):
            pending.extend(node)
        elif id(node) not in twins and (_is_keras(node) or isinstance(node, _CONTAINERS)):
            originals.append(node)
            twins[id(node)] = _builtin_base(node).__new__(type(node)) if _is_keras(node) else copy.copy(node)
            pending.extend(_children(node))
    for node in originals:
        _fill_twin(node, twins)
    return twins[id(model)], twins


def _fill_twin(node: object, twins: dict[int, Any]) -> None:
    """Gives the twin of `node` the twins of its items and attributes."""
    twin = twins[id(node)]
    base = _builtin_base(node)
    if base is not object:
        base.clear(twin)
    if isinstance(node, dict):
        for key, value in node.items():
            base.__setitem__(twin, _twin_key(key, twins), _twin_of(value, twins))
    elif isinstance(node, list):
        list.extend(twin, [_twin_of(item, twins) for item in node])
    elif isinstance(node, set):
        set.update(twin, [_twin_key(item, twins) for item in node])
    if _is_keras(node):
        vars(twin).update({name: _twin_of(value, twins) for name, value in vars(node).items()})
    if isinstance(node, keras.Layer):
        # These are closures over the original. Keras makes the step functions again when it needs them.
        attributes = vars(twin)
        attributes.pop("build", None)
        for name in attributes.keys() & _STEP_FUNCTIONS:
            attributes[name] = None
        if hasattr(attributes.get("call"), "__wrapped__"):  # This wrapper is Onward's own.
            del attributes["call"]


def _twin_of(value: object, twins: dict[int, Any]) -> object:
    if isinstance(value, tuple):
        make_tuple = getattr(value, "_make", tuple)  # A named tuple keeps its class.
        return make_tuple(_twin_of(item, twins) for item in value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _twin_of(value.__self__, twins))
    return twins.get(id(value), value)


def _twin_key(key: object, twins: dict[int, Any]) -> object:
    """Translates a key of a dict or set. Keras keeps books by `id(layer)`, alone or as the start of text."""
    if isinstance(key, str):
        number, separator, rest = key.partition("_ib-")
        if separator and number.isdecimal():
            return f"{_twin_key(int(number), twins)}{separator}{rest}"
    if isinstance(key, int) and key in twins:
        return id(twins[key])
    return _twin_of(key, twins)


def _is_keras(node: object) -> bool:
    is_from_keras = type(node).__module__.startswith("keras.")
    return isinstance(node, _KERAS_TYPES) or (is_from_keras and hasattr(node, "__dict__"))


def _builtin_base(node: object) -> Any:
    return next(base for base in (*_CONTAINERS, object) if isinstance(node, base))


def _children(node: object) -> Iterator[object]:
    if _is_keras(node):
        yield from vars(node).values()
    if isinstance(node, dict):
        yield from node.values()
    elif isinstance(node, list | set):
        yield from node
