"""Copies a Keras model object by object.

Keras's own copies go through a saved file or `get_config`, which many subclassed models don't survive, and
they create variables, which can't be done inside a trace.
"""

import collections
import copy
import types
from collections.abc import Iterable
from typing import Any

import keras

_CONTAINERS = (collections.OrderedDict, dict, list, set)
# These are closures over the original. Keras makes the last three again when it needs them.
_CLOSURES = ("build", "train_function", "test_function", "predict_function")


def replicate(model: Any) -> tuple[Any, dict[int, Any]]:
    """The copy, and the twin of each object in it by the original's id. Arrays and functions are shared."""
    originals, twins, pending = [], {}, [model]
    while pending:  # Not by recursion: a deep network is one long chain of references.
        if isinstance(node := pending.pop(), tuple):
            pending += node
        elif id(node) not in twins and (_is_keras(node) or isinstance(node, _CONTAINERS)):
            originals.append(node)
            twins[id(node)] = _base(node).__new__(type(node)) if _is_keras(node) else copy.copy(node)
            pending += _children(node)

    def twin(value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(twin, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, twin(value.__self__))
        return twins.get(id(value), value)

    def twin_key(key: Any) -> Any:
        """Keras keeps books by `id(layer)`, alone or as the start of a text."""
        number, mark, rest = key.partition("_ib-") if isinstance(key, str) else (key, "", "")
        if mark and number.isdecimal():
            return f"{twin_key(int(number))}{mark}{rest}"
        return id(twins[key]) if isinstance(key, int) and key in twins else twin(key)

    for node in originals:
        new, base = twins[id(node)], _base(node)
        if base is not object:
            base.clear(new)
        if isinstance(node, dict):
            for key, value in node.items():
                base.__setitem__(new, twin_key(key), twin(value))
        elif isinstance(node, list):
            list.extend(new, map(twin, node))
        elif isinstance(node, set):
            set.update(new, map(twin_key, node))
        if _is_keras(node):
            vars(new).update({name: twin(value) for name, value in vars(node).items()})
        if isinstance(node, keras.Layer):
            vars(new).update(dict.fromkeys(vars(new).keys() & _CLOSURES))
            vars(new).pop("build", None)
            if hasattr(vars(new).get("call"), "__wrapped__"):  # Onward's own, which holds the original.
                del vars(new)["call"]
    return twins[id(model)], twins


def _is_keras(node: Any) -> bool:
    kinds = (keras.Operation, keras.Variable, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)
    return isinstance(node, kinds) or (
        type(node).__module__.startswith("keras.") and hasattr(node, "__dict__")
    )


def _base(node: Any) -> Any:
    return next(kind for kind in (*_CONTAINERS, object) if isinstance(node, kind))


def _children(node: Any) -> Iterable[Any]:
    yield from vars(node).values() if _is_keras(node) else ()
    yield from node.values() if isinstance(node, dict) else node if isinstance(node, list | set) else ()
