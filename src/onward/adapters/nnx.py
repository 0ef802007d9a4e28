"""Flax NNX modules, alone or in a dict, list or tuple."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, declared_penalties, key_for, wrap_calls
from onward.adapters.kernels import find_kernels, find_matrices
from onward.utils.patterns import parent_of
from onward.utils.trees import Arrays, Kernel, TreeLayout, is_floating, named_leaves, path_name


@dataclass(frozen=True)
class NnxAdapter(Adapter):
    training_graph: Any
    evaluation_graph: Any
    layout: TreeLayout
    params_layout: TreeLayout  # Nested dicts, as from `nnx.to_pure_dict`.
    # Random streams are not state: every call seeds them anew, so only their shapes are kept.
    stream_keys: tuple[tuple[str, tuple[int, ...]], ...]
    stream_counts: tuple[tuple[str, tuple[int, ...]], ...]

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        streams = {name: jnp.zeros(shape, jnp.uint32) for name, shape in self.stream_counts}
        for name, shape in self.stream_keys:
            own_key = key_for(name, key)
            streams[name] = jax.random.split(own_key, shape) if shape else own_key
        graph = self.training_graph if mode.training else self.evaluation_graph
        model = nnx.merge(graph, self.layout.fill(arrays | streams), copy=True)
        for path, module in _by_path(model).items():
            if mode.dtype and hasattr(module, "param_dtype") and getattr(module, "dtype", False) is None:
                module.dtype = mode.dtype  # Or a BatchNorm's statistics would bring float32 back.
            if path in mode.fixed_norms:
                module.use_running_average = True
            if path in mode.recomputed:
                wrap_calls(module, _recompute)
        return model

    def arrays_of(self, model: Any) -> Arrays:
        return named_leaves(nnx.state(model))

    def own_losses(self, model: Any) -> list[Any]:
        return declared_penalties(_by_path(model).values())

    def nest(self, params: Arrays) -> Any:
        return self.params_layout.fill(params)


def _recompute(call: Callable[..., Any], module: nnx.Module, *args: Any, **kwargs: Any) -> Any:
    def has_state(node: Any) -> bool:
        return _is_nnx(node) or isinstance(node, nnx.Rngs | nnx.RngStream)

    # Only what the call may change is passed through, so that flags such as `train` stay Python's.
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=has_state)

    def section(module: nnx.Module, nodes: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [nodes.get(i, leaf) for i, leaf in enumerate(leaves)])
        return call(module, *args, **kwargs)

    return nnx.remat(section)(module, {i: leaf for i, leaf in enumerate(leaves) if has_state(leaf)})


def _by_path(model: Any) -> dict[str, Any]:
    return {"/".join(map(str, path)): module for path, module in nnx.iter_modules(model)}


def _aliases(model: Any, names: set[str]) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    owners = {path_name(path): id(leaf) for path, leaf in leaves}
    first = {owner: name for name, owner in owners.items() if name in names}
    return {name: first[owner] for name, owner in owners.items() if name not in names and owner in first}


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Module | nnx.Variable)


def _modules(model: Any) -> list[nnx.Module]:
    return [leaf for leaf in jax.tree.leaves(model, is_leaf=_is_nnx) if isinstance(leaf, nnx.Module)]


def recognises(model: Any) -> bool:
    return bool(_modules(model))


def adapt(model: Any) -> Adapted:
    # Numbers beside the modules, such as a temperature, are trained as in a plain pytree.
    model = jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float | np.generic) else leaf,
        model,
        is_leaf=_is_nnx,
    )
    outer = jax.tree.leaves_with_path(model, is_leaf=_is_nnx)
    loose = {path_name(path) for path, leaf in outer if not _is_nnx(leaf)}
    trained = nnx.Any(nnx.Param, lambda path, leaf: "/".join(map(str, path)) in loose)

    model = nnx.clone(model)  # Switching modes must not touch the user's object.
    for module in _modules(model):
        nnx.pop(module, nnx.Intermediate)  # Sown by an earlier call.
        module.train()
    training_graph = nnx.graphdef(model)
    for module in _modules(model):
        module.eval()
    evaluation_graph, state = nnx.split(model)

    kinds = nnx.split_state(state, nnx.RngKey, nnx.RngCount, trained, ...)
    keys, counts, declared_params, buffers = (named_leaves(kind) for kind in kinds)
    params = {name: leaf for name, leaf in declared_params.items() if is_floating(leaf)}
    buffers |= {name: leaf for name, leaf in declared_params.items() if name not in params}
    adapter = NnxAdapter(
        training_graph,
        evaluation_graph,
        TreeLayout.of(state),
        TreeLayout.of(nnx.to_pure_dict(kinds[2])),
        stream_keys=tuple((name, key.shape) for name, key in keys.items()),
        stream_counts=tuple((name, count.shape) for name, count in counts.items()),
    )
    matrices, modules = find_matrices(params), _by_path(model)
    kernels = find_kernels(matrices, params)
    for name in kernels:  # A stack of layers, which may have no bias to tell by.
        if isinstance(layer := modules.get(parent_of(name)), nnx.Linear | nnx.Conv):
            axes, stack = params[name].ndim, params[name].ndim - len(getattr(layer, "kernel_shape", "io"))
            kernels[name] = Kernel(tuple(range(stack, axes - 1)), stack)
    anatomy = Anatomy(
        matrices,
        kernels,
        aliases=_aliases(model, {*params, *buffers}),
        sections=tuple(path for path, module in modules.items() if path and callable(module)),
        batch_norms=tuple(path for path, module in modules.items() if hasattr(module, "use_running_average")),
    )
    return Adapted(adapter, params, buffers, anatomy)


def forward(model: Any, inputs: Any, padding: Arrays, key: jax.Array, training: bool, state: Any) -> Any:
    return model(inputs, **padding), state
