"""Keras 3 models and layers, on the JAX backend."""

import collections
import functools
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import keras
import numpy as np

from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, key_for
from onward.adapters.keras_copy import replicate
from onward.adapters.kernels import find_kernels, find_matrices
from onward.errors import UsageError
from onward.utils.patterns import parent_of
from onward.utils.signatures import named_parameters
from onward.utils.trees import Arrays, Kernel

# A model and its copies share a token, so that passing a newer copy as context doesn't compile again.
_LINEAGES: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class KerasAdapter(Adapter):
    lineage: object
    options: tuple[Any, ...]  # Each layer's plain attributes.
    template: Any = field(compare=False)

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        model, _ = replicate(self.template)
        _LINEAGES[model] = self.lineage
        for name, variable in _variables(model).items():
            variable.assign(arrays[name])
        for path, layer in _layers(model).items():
            for index, generator in enumerate(layer._seed_generators):  # Keras's own seeds ignore the step.
                generator.state.assign(jax.random.bits(key_for(f"{path}/{index}", key), (2,), np.uint32))
            if mode.dtype and layer.dtype_policy.name == "float32":
                layer.dtype_policy = f"mixed_{np.dtype(mode.dtype).name}"
            if path in mode.fixed_norms:
                layer.trainable = False
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with a copy of its variables.
            parameter = named_parameters(layer.call).get("training")
            if parameter and (mode.training or parameter.default is True):  # As augmentation's is.
                vars(layer)["call"] = _with_default(layer.call, mode.training)
            if path in mode.recomputed:
                vars(layer)["call"] = _recomputed(layer, layer.call)
        return model

    def arrays_of(self, model: Any) -> Arrays:
        return {name: variable.value for name, variable in _variables(model).items()}

    def own_losses(self, model: Any) -> list[Any]:
        return list(model.losses)

    def lowered(self, params: Arrays, dtype: Any) -> Arrays:
        return params  # Under a mixed policy, each layer casts what it should.


def _with_default(call: Callable[..., Any], default: bool) -> Callable[..., Any]:
    @functools.wraps(call)
    def with_default(*args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return call(*args, training=default if training is None else training, **kwargs)

    return with_default


def _recomputed(layer: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    # Keras has no public way to them. Imported here, so that a move would break nothing else.
    from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

    changing, inner = layer.non_trainable_variables, layer._flatten_layers()

    @functools.wraps(call)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        def section() -> Any:
            outputs = call(*args, **kwargs)
            masks = [get_keras_mask(output) for output in keras.tree.flatten(outputs)]
            return outputs, masks, [v.value for v in changing], [list(each._losses) for each in inner]

        # Whatever the call leaves behind must come out of the checkpoint as a result.
        outputs, masks, values, losses = jax.checkpoint(section)()
        for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
            set_keras_mask(output, mask)
        for variable, value in zip(changing, values, strict=True):
            variable.assign(value)
        for each, own in zip(inner, losses, strict=True):
            each._losses[:] = own
        return outputs

    return recomputed


def _stable_names(parent: str, owner: Any, parts: Iterable[Any]) -> dict[str, Any]:
    """Keras numbers `dense_7` by what the process built before. Here the count starts anew in each parent."""
    attributes = {id(value): name for name, value in vars(owner).items() if not name.startswith("_")}
    named, seen = {}, collections.Counter[str]()
    for part in parts:
        name, stem = part.name, re.sub(r"_\d+$", "", part.name)
        if stem.replace("_", "") == type(part).__name__.replace("_", "").lower():
            name = attributes.get(id(part), stem)
        seen[name] += 1
        named[f"{parent}/{name}{f'_{seen[name] - 1}' * (seen[name] > 1)}".lstrip("/")] = part
    return named


def _paths(layer: Any, path: str = "", outer: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Every layer, under each path that leads to it."""
    paths, outer = {path: layer}, (*outer, layer)
    children = [child for child in layer._flatten_layers(False, recursive=False) if child not in outer]
    for name, child in _stable_names(path, layer, children).items():
        paths |= _paths(child, name, outer)
    return paths


def _weights(layers: dict[str, Any]) -> dict[str, Any]:
    return {
        name: variable
        for path, layer in layers.items()
        for name, variable in _stable_names(
            path, layer, layer._trainable_variables + layer._non_trainable_variables
        ).items()
    }


def _once_each(named: dict[str, Any]) -> dict[str, Any]:
    """What is shared goes by its shortest path."""
    first: dict[int, str] = {}
    for name in sorted(named, key=lambda name: name.count("/") + bool(name)):
        first.setdefault(id(named[name]), name)
    return {name: named[name] for name in first.values()}


def _layers(model: Any) -> dict[str, Any]:
    return _once_each(_paths(model))


def _variables(model: Any) -> dict[str, Any]:
    return _once_each(_weights(_layers(model)))


def gives_probabilities(model: Any) -> bool:
    while isinstance(model, keras.Sequential | keras.Function):
        model = model.layers[-1]
    activation = getattr(getattr(model, "activation", None), "__name__", "")
    return isinstance(model, keras.layers.Softmax) or activation in ("softmax", "sigmoid")


def recognises(model: Any) -> bool:
    return isinstance(model, keras.Layer)


def adapt(model: Any) -> Adapted:
    if (backend := keras.backend.backend()) != "jax":
        raise UsageError(f"Keras runs on {backend}. Set KERAS_BACKEND=jax before it is imported.", "model")
    layers, variables = _layers(model), _variables(model)
    if not model.built or not variables:
        problem = "this Keras model has no weights yet. Begin it with keras.Input(shape), or call it once."
        raise UsageError(problem, "model")
    params = {name: variable.value for name, variable in variables.items() if variable.trainable}
    buffers = {name: variable.value for name, variable in variables.items() if name not in params}
    matrices = find_matrices(params, others=("gamma", "beta"))
    kernels, names = find_kernels(matrices, params), {id(each): name for name, each in variables.items()}
    for name in kernels:
        kind, window = type(layers[parent_of(name)]).__name__, tuple(range(params[name].ndim - 2))
        if kind.endswith("DTranspose"):
            kernels[name] = Kernel((*window, len(window) + 1))
        elif kind.startswith("Depthwise") or name.endswith("depthwise_kernel"):
            kernels[name] = Kernel(window)
    anatomy = Anatomy(
        matrices,
        kernels,
        aliases={n: names[id(each)] for n, each in _weights(_paths(model)).items() if n not in variables},
        sections=tuple(path for path, layer in layers.items() if path and layer.weights),
        batch_norms=tuple(
            p for p, layer in layers.items() if isinstance(layer, keras.layers.BatchNormalization)
        ),
        frozen=frozenset(name for name in buffers if not layers[parent_of(name)].trainable),
        constraints={name: variables[name].constraint for name in params if variables[name].constraint},
    )
    template, twins = replicate(model)
    for original, twin in twins.items():
        if isinstance(twin, keras.Variable):  # Keras's own `fit` gives away the arrays that it is handed.
            twin._value = None if original in names else np.asarray(twin.value)
    options = tuple(
        (
            path,
            layer.trainable,
            {k: v for k, v in vars(layer).items() if k[0] != "_" and isinstance(v, int | float)},
        )
        for path, layer in layers.items()
    )
    return Adapted(
        KerasAdapter(_LINEAGES.setdefault(model, object()), options, template), params, buffers, anatomy
    )


def forward(model: Any, inputs: Any, padding: Arrays, key: jax.Array, training: bool, state: Any) -> Any:
    return model(inputs, **padding), state
