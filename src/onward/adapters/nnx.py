"""Flax NNX modules, alone or in a dict, list or tuple."""

import zlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from onward.adapters.base import Adapted
from onward.trees import Arrays, Layout, is_floating, named_leaves


@dataclass(frozen=True)
class NnxAdapter:
    training_graph: Any
    evaluation_graph: Any
    layout: Layout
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
        tree: dict[str, Any] = {}
        for name, array in params.items():
            *parents, last = name.split("/")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = array
        return tree


def _modules(model: Any) -> list[nnx.Module]:
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.Module)]


def recognises(model: Any) -> bool:
    return bool(_modules(model))


def adapt(model: Any) -> Adapted:
    model = nnx.clone(model)  # Switching modes must not touch the user's object.
    for module in _modules(model):
        module.train()
    training_graph = nnx.graphdef(model)
    for module in _modules(model):
        module.eval()
    evaluation_graph, state = nnx.split(model)

    kinds = nnx.split_state(state, nnx.RngKey, nnx.RngCount, nnx.Param, ...)
    keys, counts, declared_params, buffers = (named_leaves(kind) for kind in kinds)
    params = {name: leaf for name, leaf in declared_params.items() if is_floating(leaf)}
    buffers |= {name: leaf for name, leaf in declared_params.items() if name not in params}
    adapter = NnxAdapter(
        training_graph,
        evaluation_graph,
        Layout.of(state),
        stream_keys=tuple((name, key.shape) for name, key in keys.items()),
        stream_counts=tuple((name, count.shape) for name, count in counts.items()),
    )
    return Adapted(adapter, params, buffers)
