"""Flax NNX modules, alone or in a dict, list or tuple."""

import zlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onward.adapters.base import Adapted
from onward.trees import Arrays, Layout, is_floating, named_leaves, path_name


@dataclass(frozen=True)
class NnxAdapter:
    training_graph: Any
    evaluation_graph: Any
    layout: Layout
    params_layout: Layout  # Nested dicts, as from `nnx.to_pure_dict`.
    # Random streams are not state: every call seeds them anew, so only their shapes are kept.
    stream_keys: tuple[tuple[str, tuple[int, ...]], ...]
    stream_counts: tuple[tuple[str, tuple[int, ...]], ...]

    def assemble(self, arrays: Arrays, key: jax.Array, training: bool) -> Any:
        streams = {name: jnp.zeros(shape, jnp.uint32) for name, shape in self.stream_counts}
        for name, shape in self.stream_keys:
            # Derived from the path, so that adding a layer leaves the others' draws alone.
            own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            streams[name] = jax.random.split(own_key, shape) if shape else own_key
        graph = self.training_graph if training else self.evaluation_graph
        return nnx.merge(graph, self.layout.fill(arrays | streams), copy=True)

    def arrays_of(self, model: Any) -> Arrays:
        return named_leaves(nnx.state(model))

    def nest(self, params: Arrays) -> Any:
        return self.params_layout.fill(params)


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
        Layout.of(state),
        Layout.of(nnx.to_pure_dict(kinds[2])),
        stream_keys=tuple((name, key.shape) for name, key in keys.items()),
        stream_counts=tuple((name, count.shape) for name, count in counts.items()),
    )
    return Adapted(adapter, params, buffers)
