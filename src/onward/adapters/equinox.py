"""Equinox modules, alone or in any pytree. As Equinox has it, Python's floats are settings, not weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax

from onward.adapters import pytree
from onward.adapters.base import Adapted, Anatomy, Mode, cast_real, wrap_calls
from onward.adapters.kernels import find_kernels, find_matrices, leaf_name
from onward.errors import UsageError
from onward.utils.patterns import parent_of
from onward.utils.trees import Arrays, Kernel, TreeLayout, named_leaves, named_nodes, widened

_NORMS = eqx.nn.LayerNorm | eqx.nn.RMSNorm | eqx.nn.GroupNorm | eqx.nn.BatchNorm


@dataclass(frozen=True)
class EquinoxAdapter(pytree.PytreeAdapter):
    state_paths: dict[Any, str] = field(compare=False)  # Of each `StateIndex`, by its marker.

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        model = super().assemble(arrays, key, mode)
        for path, module in _modules(model).items():  # All are new, so nobody sees them change.
            if isinstance(getattr(module, "inference", None), bool):
                object.__setattr__(module, "inference", not mode.training or path in mode.fixed_norms)
            if mode.dtype and isinstance(module, eqx.nn.BatchNorm):
                wrap_calls(module, _in_float32)
            if mode.dtype and isinstance(module, eqx.nn.Linear | eqx.nn.Conv | eqx.nn.ConvTranspose):
                wrap_calls(module, _in_weights_type)
            if path in mode.recomputed:
                wrap_calls(module, _recompute)
        return model

    @property
    def is_stateful(self) -> bool:
        return bool(self.state_paths)

    def state_layout(self, state: Any) -> TreeLayout:
        """Under their layers' paths, so that patterns and warm starts find them with the layers' weights."""
        if not isinstance(state, eqx.nn.State):
            return super().state_layout(state)
        values, markers = state.tree_flatten()
        if any(marker not in self.state_paths for marker in markers):
            raise UsageError("it belongs to another model. Take both from one make_with_state call.", "state")
        by_path = ({self.state_paths[marker]: value} for marker, value in zip(markers, values, strict=True))
        return TreeLayout(
            jax.tree.structure(state), tuple(name for part in by_path for name in named_leaves(part))
        )


def _modules(model: Any) -> dict[str, eqx.Module]:
    return {path: node for path, node in named_nodes(model).items() if isinstance(node, eqx.Module)}


def _recompute(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return eqx.filter_checkpoint(lambda: call(*args, **kwargs))()


def _in_float32(call: Callable[..., Any], norm: Any, x: jax.Array, *args: Any, **kwargs: Any) -> Any:
    outputs, state = call(norm, widened(x), *args, **kwargs)
    return outputs.astype(x.dtype), state


def _in_weights_type(call: Callable[..., Any], layer: Any, x: jax.Array, **kwargs: Any) -> Any:
    return call(layer, cast_real(x, layer.weight.dtype), **kwargs)


def recognises(model: Any) -> bool:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, eqx.Module))
    return any(isinstance(node, eqx.Module) for node in nodes)


def split_state(built: Any) -> tuple[Any, Any]:
    """The model, and the state of its stateful layers. `built` may be what `make_with_state` returns."""
    if isinstance(built, tuple) and len(built) == 2 and isinstance(built[1], eqx.nn.State):
        return built
    if any(
        isinstance(node, eqx.nn.StateIndex) and jax.tree.leaves(node) for node in _modules(built).values()
    ):
        return eqx.nn.make_with_state(lambda: built)()
    return built, None


def adapt(model: Any) -> Adapted:
    # Numbers beside the modules, such as a temperature, are trained as in a plain pytree.
    model = jax.tree.map(
        lambda leaf: jax.numpy.asarray(leaf) if isinstance(leaf, float) else leaf,
        model,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
    params, buffers, constants = pytree.sort_leaves(model, pytree.ARRAY)
    modules = _modules(model)
    owners = {name: modules.get(parent_of(name)) for name in params}
    matrices = frozenset(name for name in find_matrices(params) if not isinstance(owners[name], _NORMS))
    kernels = find_kernels((n for n in matrices if not isinstance(owners[n], eqx.nn.Embedding)), params)
    for name in kernels:
        if leaf_name(name).startswith("weight"):  # (layers..., units, inputs, window...)
            axes = params[name].ndim
            stack = axes - 2 - getattr(owners[name], "num_spatial_dims", 0)
            kernels[name] = Kernel(tuple(range(stack + 1, axes)), stack)
    anatomy = Anatomy(
        matrices,
        kernels,
        sections=tuple(path for path, module in modules.items() if path and callable(module)),
        batch_norms=tuple(path for path, module in modules.items() if isinstance(module, eqx.nn.BatchNorm)),
    )
    indices = {node.marker: path for path, node in modules.items() if isinstance(node, eqx.nn.StateIndex)}
    # Every call sets the mode anew, so models that differ in it alone are the same.
    constants = tuple((name, True if leaf_name(name) == "inference" else leaf) for name, leaf in constants)
    return Adapted(EquinoxAdapter(TreeLayout.of(model), constants, indices), params, buffers, anatomy)


def forward(model: Any, inputs: Any, padding: Arrays, key: jax.Array, training: bool, state: Any) -> Any:
    """An Equinox model takes one example, and its BatchNorms find the others by the axis's name."""
    norms = [module for module in _modules(model).values() if isinstance(module, eqx.nn.BatchNorm)]
    each: Callable[..., Any] = jax.vmap(
        lambda example, padding, key: pytree.forward(model, example, padding, key, training, state),
        out_axes=(0, None),
        axis_name=norms[0].axis_name if norms else "batch",
    )
    return each(inputs, padding, jax.random.split(key, len(jax.tree.leaves(inputs)[0])))
