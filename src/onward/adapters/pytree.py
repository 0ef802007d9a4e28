"""Plain pytrees: floating-point leaves are trained, and the rest are passed along unchanged."""

from dataclasses import dataclass
from types import UnionType
from typing import Any

import jax
import numpy as np

from onward.adapters import base
from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, Model
from onward.utils.signatures import accepted_by
from onward.utils.trees import Arrays, PyTree, TreeLayout, is_floating, named_leaves, named_nodes

ARRAY = jax.Array | np.ndarray | np.generic
Constants = tuple[tuple[str, object], ...]  # Leaves such as Python integers, text and functions, by name.


@dataclass(frozen=True)
class PytreeAdapter(Adapter):
    """Rebuilds a pytree from its arrays and its constant leaves."""

    layout: TreeLayout
    constants: Constants

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> PyTree:
        return self.layout.fill(dict(self.constants) | arrays)

    def arrays_of(self, model: PyTree) -> Arrays:
        return named_leaves(model)

    def own_losses(self, model: PyTree) -> list[jax.Array]:
        return base.declared_penalties(named_nodes(model).values())

    def nest(self, params: Arrays) -> PyTree:
        return self.layout.fill(params)


def sort_leaves(model: PyTree, array_types: UnionType) -> tuple[Arrays, Arrays, Constants]:
    """Returns the parameters, the buffers and the constants, which are the leaves not of `array_types`."""
    leaves = named_leaves(model)
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, array_types)}
    params = {name: leaf for name, leaf in arrays.items() if is_floating(leaf)}
    buffers = {name: leaf for name, leaf in arrays.items() if name not in params}
    constants = tuple((name, leaf) for name, leaf in leaves.items() if name not in arrays)
    return params, buffers, constants


def adapt(model: PyTree) -> Adapted:
    """Takes a pytree apart. Python's floats are trained like arrays."""
    params, buffers, constants = sort_leaves(model, ARRAY | float)
    matrices = base.find_matrices(params)
    adapter = PytreeAdapter(TreeLayout.of(model), constants)
    return Adapted(adapter, params, buffers, Anatomy(matrices, base.find_kernels(matrices, params)))


def forward(
    model: Model, inputs: PyTree, kwargs: Arrays, key: jax.Array, training: bool, state: PyTree
) -> Any:
    """Calls the model, with `key` and `training` if it names them. Returns the outputs and the state."""
    kwargs = kwargs | accepted_by(model, {"key": key, "training": training})
    if state is None:
        return model(inputs, **kwargs), None
    return model(inputs, state, **kwargs)
