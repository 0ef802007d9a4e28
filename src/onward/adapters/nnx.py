"""Flax NNX modules, alone or in a dict, list or tuple."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onward.adapters import base
from onward.adapters.base import Adapted, Adapter, Anatomy, Mode
from onward.utils import trees
from onward.utils.patterns import parent_of
from onward.utils.trees import Arrays, Kernel, PyTree, TreeLayout


@dataclass(frozen=True)
class NnxAdapter(Adapter):
    """Merges an NNX graph with its arrays.

    Random streams are not state: every call seeds them anew, so only their shapes are kept.

    Attributes:
        training_graph: The graph after `model.train()`.
        evaluation_graph: The graph after `model.eval()`.
        layout: The layout of all variables.
        params_layout: The layout of the parameters as nested dicts, as from `nnx.to_pure_dict`.
        stream_keys: The name and shape of each random stream's key.
        stream_counts: The name and shape of each random stream's counter.
    """

    training_graph: nnx.GraphDef[Any]
    evaluation_graph: nnx.GraphDef[Any]
    layout: TreeLayout
    params_layout: TreeLayout
    stream_keys: tuple[tuple[str, tuple[int, ...]], ...]
    stream_counts: tuple[tuple[str, tuple[int, ...]], ...]

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> PyTree:
        streams = {name: jnp.zeros(shape, jnp.uint32) for name, shape in self.stream_counts}
        for name, shape in self.stream_keys:
            own_key = trees.key_for(name, key)
            streams[name] = jax.random.split(own_key, shape) if shape else own_key
        graph = self.training_graph if mode.training else self.evaluation_graph
        model = nnx.merge(graph, self.layout.fill(arrays | streams), copy=True)
        for path, module in _by_path(model).items():
            if mode.dtype and base.infers_dtype(module):
                module.dtype = mode.dtype  # Otherwise a BatchNorm's statistics would bring float32 back.
            if path in mode.fixed_norms:
                module.use_running_average = True
            if path in mode.recomputed:
                base.wrap_calls(module, _recompute)
        return model

    def arrays_of(self, model: PyTree) -> Arrays:
        return trees.named_leaves(nnx.state(model))

    def own_losses(self, model: PyTree) -> list[jax.Array]:
        return base.declared_penalties(_by_path(model).values())

    def nest(self, params: Arrays) -> PyTree:
        return self.params_layout.fill(params)


def _recompute(call: Callable[..., Any], module: nnx.Module, *args: Any, **kwargs: Any) -> Any:
    def has_state(node: object) -> bool:
        return _is_nnx(node) or isinstance(node, nnx.Rngs | nnx.RngStream)

    # Only what the call may change is passed through, so that flags such as `train` stay Python's.
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=has_state)

    def section(module: nnx.Module, nodes: dict[int, PyTree]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [nodes.get(i, leaf) for i, leaf in enumerate(leaves)])
        return call(module, *args, **kwargs)

    return nnx.remat(section)(module, {i: leaf for i, leaf in enumerate(leaves) if has_state(leaf)})


def _joined(path: trees.KeyPath) -> str:
    return "/".join(map(str, path))


def _by_path(model: PyTree) -> dict[str, Any]:
    return {_joined(path): module for path, module in nnx.iter_modules(model)}


def _aliases(model: PyTree, names: set[str]) -> dict[str, str]:
    """Maps each further path to a tied variable to the one of `names` that the variable goes by."""
    leaves = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    ids = {trees.path_name(path): id(leaf) for path, leaf in leaves}
    names_by_id = {ids[path]: path for path in ids if path in names}
    return {path: names_by_id[ids[path]] for path in ids if path not in names and ids[path] in names_by_id}


def _is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Module | nnx.Variable)


def _outermost_modules(model: PyTree) -> list[nnx.Module]:
    return [leaf for leaf in jax.tree.leaves(model, is_leaf=_is_nnx) if isinstance(leaf, nnx.Module)]


def recognises(model: PyTree) -> bool:
    """Returns whether `model` is an NNX module, or a pytree that holds one."""
    return bool(_outermost_modules(model))


def adapt(model: PyTree) -> Adapted:
    """Takes an NNX model apart, and leaves the model itself as it is."""
    # Numbers beside the modules, such as a temperature, are trained as in a plain pytree.
    model = jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float | np.generic) else leaf,
        model,
        is_leaf=_is_nnx,
    )
    outer_leaves = jax.tree.leaves_with_path(model, is_leaf=_is_nnx)
    loose_names = {trees.path_name(path) for path, leaf in outer_leaves if not _is_nnx(leaf)}
    trained = nnx.Any(nnx.Param, lambda path, leaf: _joined(path) in loose_names)

    model = nnx.clone(model)  # Switching modes must not touch the user's object.
    for module in _outermost_modules(model):
        nnx.pop(module, nnx.Intermediate)  # An earlier call may have sown some.
        module.train()
    training_graph = nnx.graphdef(model)
    for module in _outermost_modules(model):
        module.eval()
    evaluation_graph, state = nnx.split(model)

    keys, counts, trained_state, rest = nnx.split_state(state, nnx.RngKey, nnx.RngCount, trained, ...)
    declared = trees.named_leaves(trained_state)
    params = {name: leaf for name, leaf in declared.items() if trees.is_floating(leaf)}
    buffers = trees.named_leaves(rest) | {name: declared[name] for name in declared if name not in params}
    adapter = NnxAdapter(
        training_graph,
        evaluation_graph,
        TreeLayout.of(state),
        TreeLayout.of(nnx.to_pure_dict(trained_state)),
        stream_keys=tuple((name, key.shape) for name, key in trees.named_leaves(keys).items()),
        stream_counts=tuple((name, count.shape) for name, count in trees.named_leaves(counts).items()),
    )
    return Adapted(adapter, params, buffers, _anatomy(model, params, buffers))


def _anatomy(model: PyTree, params: Arrays, buffers: Arrays) -> Anatomy:
    modules = _by_path(model)
    matrices = base.find_matrices(params)
    kernels = base.find_kernels(matrices, params)
    for name in kernels:
        layer = modules.get(parent_of(name))
        if isinstance(layer, nnx.Linear | nnx.Conv):  # It may be a stack of layers with no bias to tell by.
            layer_rank = len(layer.kernel_shape) if hasattr(layer, "kernel_shape") else 2
            stack = params[name].ndim - layer_rank
            kernels[name] = Kernel(tuple(range(stack, params[name].ndim - 1)), stack)
    return Anatomy(
        matrices,
        kernels,
        aliases=_aliases(model, {*params, *buffers}),
        sections=tuple(path for path, module in modules.items() if path and callable(module)),
        batch_norms=tuple(path for path, module in modules.items() if hasattr(module, "use_running_average")),
    )
