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
from jax.typing import DTypeLike
from keras.layers import BatchNormalization

from onward.adapters import keras_internals as internals
from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, find_kernels, find_matrices
from onward.errors import UsageError
from onward.utils.patterns import parent_of
from onward.utils.signatures import named_parameters
from onward.utils.trees import Arrays, Kernel, PyTree, key_for

# A model and its copies share a token, so that passing a newer copy as context doesn't compile again.
_LINEAGES: "weakref.WeakKeyDictionary[keras.Layer, object]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class KerasAdapter(Adapter):
    """Makes a fresh copy of a Keras model for each call.

    Attributes:
        lineage: The token that the model shares with its copies.
        options: Each layer's path, whether it is trainable, and its plain attributes.
        template: A copy of the model, without its weights.
    """

    lineage: object
    options: tuple[tuple[str, bool, dict[str, float]], ...]
    template: keras.Layer = field(compare=False)

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> keras.Layer:
        model, _ = internals.replicate(self.template)
        _LINEAGES[model] = self.lineage
        for name, variable in _variables(model).items():
            variable.assign(arrays[name])
        for path, layer in _layers(model).items():
            # Seed the generators anew, because Keras's own seeds ignore the step.
            for index, generator in enumerate(internals.seed_generators(layer)):
                generator.state.assign(jax.random.bits(key_for(f"{path}/{index}", key), (2,), np.uint32))
            if mode.dtype and layer.dtype_policy.name == "float32":
                layer.dtype_policy = f"mixed_{np.dtype(mode.dtype).name}"
            if path in mode.fixed_norms:
                layer.trainable = False
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with a copy of its variables.
            flag = named_parameters(layer.call).get("training")
            if flag and (mode.training or flag.default is True):  # Augmentation layers default to True.
                vars(layer)["call"] = _with_training_default(layer.call, mode.training)
            if path in mode.recomputed:
                vars(layer)["call"] = _recomputed(layer, layer.call)
        return model

    def arrays_of(self, model: keras.Layer) -> Arrays:
        return {name: variable.value for name, variable in _variables(model).items()}

    def own_losses(self, model: keras.Layer) -> list[jax.Array]:
        return list(model.losses)

    def lowered(self, params: Arrays, dtype: DTypeLike | None) -> Arrays:
        return params  # Under a mixed policy, each layer casts what it should.


def _with_training_default(call: Callable[..., Any], default: bool) -> Callable[..., Any]:
    @functools.wraps(call)
    def with_default(*args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return call(*args, training=default if training is None else training, **kwargs)

    return with_default


def _recomputed(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a layer's `call` in `jax.checkpoint`."""
    get_mask, set_mask = internals.mask_accessors()
    buffers = layer.non_trainable_variables
    sublayers = internals.flatten_layers(layer, include_self=True, recursive=True)

    @functools.wraps(call)
    def recomputed(*args: Any, **kwargs: Any) -> PyTree:
        def section() -> PyTree:
            outputs = call(*args, **kwargs)
            masks = [get_mask(output) for output in keras.tree.flatten(outputs)]
            values = [buffer.value for buffer in buffers]
            losses = [list(internals.added_losses(sublayer)) for sublayer in sublayers]
            return outputs, masks, values, losses

        # Whatever the call leaves behind must come out of the checkpoint as a result.
        outputs, masks, values, losses = jax.checkpoint(section)()
        for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
            set_mask(output, mask)
        for buffer, value in zip(buffers, values, strict=True):
            buffer.assign(value)
        for sublayer, own_losses in zip(sublayers, losses, strict=True):
            internals.added_losses(sublayer)[:] = own_losses
        return outputs

    return recomputed


def _stable_names(path: str, owner: keras.Layer, parts: Iterable[Any]) -> dict[str, Any]:
    """Names the sublayers or variables of the layer `owner`, which is at `path`.

    Keras numbers `dense_7` by what the process built before. Here the count starts anew in each parent.
    """
    attributes = {id(value): name for name, value in vars(owner).items() if not name.startswith("_")}
    named = {}
    seen = collections.Counter[str]()
    for part in parts:
        name = part.name
        stem = re.sub(r"_\d+$", "", name)
        if stem.replace("_", "") == type(part).__name__.replace("_", "").lower():  # Keras chose the name.
            name = attributes.get(id(part), stem)
        suffix = f"_{seen[name]}" if seen[name] else ""
        seen[name] += 1
        named[f"{path}/{name}{suffix}".lstrip("/")] = part
    return named


def _all_paths(
    layer: keras.Layer, path: str = "", ancestors: tuple[keras.Layer, ...] = ()
) -> dict[str, keras.Layer]:
    """Returns every layer, under each path that leads to it."""
    paths = {path: layer}
    ancestors = (*ancestors, layer)
    children = internals.flatten_layers(layer, include_self=False, recursive=False)
    children = [child for child in children if child not in ancestors]
    for child_path, child in _stable_names(path, layer, children).items():
        paths |= _all_paths(child, child_path, ancestors)
    return paths


def _weights(layers: dict[str, keras.Layer]) -> dict[str, keras.Variable]:
    weights = {}
    for path, layer in layers.items():
        weights.update(_stable_names(path, layer, internals.own_variables(layer)))
    return weights


def _once_each(named: dict[str, Any]) -> dict[str, Any]:
    """Keeps each shared object under its shortest path alone. The root's path is empty, and comes first."""
    shortest: dict[int, str] = {}
    for name in sorted(named, key=lambda name: (name != "", name.count("/"))):
        shortest.setdefault(id(named[name]), name)
    return {name: named[name] for name in shortest.values()}


def _layers(model: keras.Layer) -> dict[str, keras.Layer]:
    return _once_each(_all_paths(model))


def _variables(model: keras.Layer) -> dict[str, keras.Variable]:
    return _once_each(_weights(_layers(model)))


def gives_probabilities(model: keras.Layer) -> bool:
    """Returns whether the model's last layer is a softmax, or has a softmax or sigmoid activation."""
    while isinstance(model, keras.Sequential | keras.Function):
        model = model.layers[-1]
    activation = getattr(model, "activation", None)
    activation_name = getattr(activation, "__name__", "")
    return isinstance(model, keras.layers.Softmax) or activation_name in ("softmax", "sigmoid")


def recognises(model: object) -> bool:
    """Returns whether `model` is a Keras model or layer."""
    return isinstance(model, keras.Layer)


def adapt(model: keras.Layer) -> Adapted:
    """Takes a built Keras model apart, and leaves the model itself as it is."""
    backend = keras.backend.backend()
    if backend != "jax":
        raise UsageError(
            f"Keras is using the {backend} backend, but Onward needs JAX. "
            "Set KERAS_BACKEND=jax before you import Keras.",
            "model",
        )
    layers = _layers(model)
    variables = _variables(model)
    if not model.built or not variables:
        raise UsageError(
            "this Keras model has no weights yet. "
            "Start it with keras.Input(shape), or call it once to build it.",
            "model",
        )
    params = {name: variable.value for name, variable in variables.items() if variable.trainable}
    buffers = {name: variable.value for name, variable in variables.items() if name not in params}
    names_by_id = {id(variable): name for name, variable in variables.items()}
    all_weights = _weights(_all_paths(model))
    matrices = find_matrices(params, others=("gamma", "beta"))
    anatomy = Anatomy(
        matrices,
        _kernels(matrices, params, layers),
        aliases={name: names_by_id[id(all_weights[name])] for name in all_weights if name not in variables},
        sections=tuple(path for path, layer in layers.items() if path and layer.weights),
        batch_norms=tuple(path for path in layers if isinstance(layers[path], BatchNormalization)),
        frozen=frozenset(name for name in buffers if not layers[parent_of(name)].trainable),
        constraints={name: variables[name].constraint for name in params if variables[name].constraint},
    )
    template, twins = internals.replicate(model)
    for original_id, twin in twins.items():
        if isinstance(twin, keras.Variable):
            # The template must share no array, because Keras's own `fit` gives away those that it is handed.
            internals.set_storage(twin, None if original_id in names_by_id else np.asarray(twin.value))
    options = tuple((path, layer.trainable, _plain_attributes(layer)) for path, layer in layers.items())
    adapter = KerasAdapter(_LINEAGES.setdefault(model, object()), options, template)
    return Adapted(adapter, params, buffers, anatomy)


def _kernels(matrices: frozenset[str], params: Arrays, layers: dict[str, keras.Layer]) -> dict[str, Kernel]:
    """Finds the kernels. Those of transposed and depthwise convolutions have axes of their own."""
    kernels = find_kernels(matrices, params)
    for name in kernels:
        class_name = type(layers[parent_of(name)]).__name__
        window_axes = tuple(range(params[name].ndim - 2))
        if class_name.endswith("DTranspose"):  # The axes are (window..., units, inputs).
            kernels[name] = Kernel((*window_axes, len(window_axes) + 1))
        elif class_name.startswith("Depthwise") or name.endswith("depthwise_kernel"):
            kernels[name] = Kernel(window_axes)
    return kernels


def _plain_attributes(layer: keras.Layer) -> dict[str, float]:
    numbers = {name: value for name, value in vars(layer).items() if isinstance(value, int | float)}
    return {name: value for name, value in numbers.items() if not name.startswith("_")}
