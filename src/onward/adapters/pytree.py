"""Plain pytrees: floating-point leaves are trained, and the rest are passed along unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, declared_penalties
from onward.adapters.kernels import find_kernels, find_matrices
from onward.utils.signatures import named_parameters
from onward.utils.trees import Arrays, TreeLayout, is_floating, named_leaves, named_nodes

ARRAY = jax.Array | np.ndarray | np.generic


@dataclass(frozen=True)
class PytreeAdapter(Adapter):
    layout: TreeLayout
    constants: tuple[tuple[str, Any], ...]  # Python integers, text, functions

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        return self.layout.fill(dict(self.constants) | arrays)

    def arrays_of(self, model: Any) -> Arrays:
        return named_leaves(model)

    def own_losses(self, model: Any) -> list[Any]:
        return declared_penalties(named_nodes(model).values())

    def nest(self, params: Arrays) -> Any:
        return self.layout.fill(params)


def sort_leaves(model: Any, kinds: Any) -> tuple[Arrays, Arrays, tuple[tuple[str, Any], ...]]:
    """The parameters and the buffers among the leaves of these `kinds`, and the rest."""
    leaves = named_leaves(model)
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, kinds)}
    params = {name: leaf for name, leaf in arrays.items() if is_floating(leaf)}
    buffers = {name: leaf for name, leaf in arrays.items() if name not in params}
    return params, buffers, tuple((name, leaf) for name, leaf in leaves.items() if name not in arrays)


def adapt(model: Any) -> Adapted:
    params, buffers, constants = sort_leaves(model, ARRAY | float)
    matrices = find_matrices(params)
    adapter = PytreeAdapter(TreeLayout.of(model), constants)
    return Adapted(adapter, params, buffers, Anatomy(matrices, find_kernels(matrices, params)))


def forward(
    model: Callable[..., Any], inputs: Any, padding: Arrays, key: jax.Array, training: bool, state: Any
) -> Any:
    offered = {"key": key, "training": training}
    extras = padding | {name: offered[name] for name in offered.keys() & named_parameters(model).keys()}
    return (model(inputs, **extras), None) if state is None else model(inputs, state, **extras)
