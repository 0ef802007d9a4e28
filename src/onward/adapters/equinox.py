"""Equinox modules, alone or in any pytree. As Equinox has it, Python's floats are settings, not weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax

from onward.adapters import pytree
from onward.adapters.base import Adapted, Anatomy, Mode, cast_real, find_kernels, find_matrices, wrap_calls
from onward.errors import UsageError
from onward.utils.patterns import leaf_name, parent_of
from onward.utils.trees import Arrays, Kernel, PyTree, TreeLayout, named_leaves, named_nodes, widened

_NORMS = eqx.nn.LayerNorm | eqx.nn.RMSNorm | eqx.nn.GroupNorm | eqx.nn.BatchNorm


@dataclass(frozen=True)
class EquinoxAdapter(pytree.PytreeAdapter):
    """Rebuilds an Equinox model, and sets the mode of each of its modules.

    Attributes:
        state_paths: The path of each `StateIndex`, by its marker.
    """

    state_paths: dict[object, str] = field(compare=False)

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> PyTree:
        model = super().assemble(arrays, key, mode)
        for path, module in _modules(model).items():  # The modules are new, so nobody sees them change.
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

    def state_layout(self, state: PyTree) -> TreeLayout:
        """Names buffers by their layers' paths, so that patterns and warm starts find them with weights."""
        if not isinstance(state, eqx.nn.State):
            return super().state_layout(state)
        values, markers = state.tree_flatten()
        if any(marker not in self.state_paths for marker in markers):
            raise UsageError(
                "this state belongs to a different model. "
                "Take the model and its state from the same make_with_state call.",
                "state",
            )
        names: list[str] = []
        for marker, value in zip(markers, values, strict=True):
            names.extend(named_leaves({self.state_paths[marker]: value}))
        return TreeLayout(jax.tree.structure(state), tuple(names))


def _is_module(node: object) -> bool:
    return isinstance(node, eqx.Module)


def _modules(model: PyTree) -> dict[str, eqx.Module]:
    return {path: node for path, node in named_nodes(model).items() if _is_module(node)}


def _recompute(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return eqx.filter_checkpoint(lambda: call(*args, **kwargs))()


def _in_float32(call: Callable[..., Any], norm: eqx.Module, x: jax.Array, *args: Any, **kwargs: Any) -> Any:
    outputs, state = call(norm, widened(x), *args, **kwargs)
    return outputs.astype(x.dtype), state


def _in_weights_type(call: Callable[..., Any], layer: Any, x: jax.Array, **kwargs: Any) -> Any:
    return call(layer, cast_real(x, layer.weight.dtype), **kwargs)


def recognises(model: PyTree) -> bool:
    """Returns whether `model` is an Equinox module, or a pytree that holds one."""
    return any(_is_module(node) for node in jax.tree.leaves(model, is_leaf=_is_module))


def split_state(built: PyTree) -> tuple[PyTree, eqx.nn.State | None]:
    """Returns the model and its stateful layers' state. `built` may be what `make_with_state` returns."""
    if isinstance(built, tuple) and len(built) == 2 and isinstance(built[1], eqx.nn.State):
        return built
    for module in _modules(built).values():
        if isinstance(module, eqx.nn.StateIndex) and jax.tree.leaves(module):  # It holds its first value.
            return eqx.nn.make_with_state(lambda: built)()
    return built, None


def adapt(model: PyTree) -> Adapted:
    """Takes an Equinox model apart."""
    # Numbers beside the modules, such as a temperature, are trained as in a plain pytree.
    model = jax.tree.map(
        lambda leaf: jax.numpy.asarray(leaf) if isinstance(leaf, float) else leaf, model, is_leaf=_is_module
    )
    params, buffers, constants = pytree.sort_leaves(model, pytree.ARRAY)
    modules = _modules(model)
    owners = {name: modules.get(parent_of(name)) for name in params}
    matrices = frozenset(name for name in find_matrices(params) if not isinstance(owners[name], _NORMS))
    candidates = [name for name in matrices if not isinstance(owners[name], eqx.nn.Embedding)]
    kernels = find_kernels(candidates, params)
    for name in kernels:
        if leaf_name(name).startswith("weight"):  # The axes are (layers..., units, inputs, window...).
            rank = params[name].ndim
            stack = rank - 2 - getattr(owners[name], "num_spatial_dims", 0)
            kernels[name] = Kernel(tuple(range(stack + 1, rank)), stack)
    anatomy = Anatomy(
        matrices,
        kernels,
        sections=tuple(path for path, module in modules.items() if path and callable(module)),
        batch_norms=tuple(path for path, module in modules.items() if isinstance(module, eqx.nn.BatchNorm)),
    )
    state_paths = {node.marker: path for path, node in modules.items() if isinstance(node, eqx.nn.StateIndex)}
    # Every call sets the mode anew, so models that differ in it alone are the same.
    constants = tuple((name, True if leaf_name(name) == "inference" else leaf) for name, leaf in constants)
    return Adapted(EquinoxAdapter(TreeLayout.of(model), constants, state_paths), params, buffers, anatomy)


def forward(
    model: PyTree, inputs: PyTree, kwargs: Arrays, key: jax.Array, training: bool, state: PyTree
) -> Any:
    """Maps the model over the batch, since it takes one example. Returns the outputs and the state."""

    def on_example(example: PyTree, kwargs: Arrays, key: jax.Array) -> Any:
        return pytree.forward(model, example, kwargs, key, training, state)

    # A BatchNorm finds the other examples by the name of the mapped axis.
    norms = [module for module in _modules(model).values() if isinstance(module, eqx.nn.BatchNorm)]
    axis_name = norms[0].axis_name if norms else "batch"
    keys = jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
    return jax.vmap(on_example, out_axes=(0, None), axis_name=axis_name)(inputs, kwargs, keys)
