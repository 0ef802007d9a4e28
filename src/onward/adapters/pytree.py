"""Plain pytrees: floating-point leaves are trained, and the rest are passed along unchanged."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.adapters.base import Adapted
from onward.trees import Arrays, Layout, is_floating, named_leaves


@dataclass(frozen=True)
class PytreeAdapter:
    layout: Layout
    constants: tuple[tuple[str, Any], ...]  # Python integers, text, functions

    def assemble(self, arrays: Arrays, key: jax.Array, training: bool) -> Any:
        return self.layout.fill(dict(self.constants) | arrays)

    def arrays_of(self, model: Any) -> Arrays:
        return named_leaves(model)

    def nest(self, params: Arrays) -> Any:
        return self.layout.fill(params)


def adapt(model: Any) -> Adapted:
    params: dict[str, Any] = {}
    buffers: dict[str, Any] = {}
    constants = {}
    for name, leaf in named_leaves(model).items():
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
            constants[name] = leaf
        elif is_floating(leaf):
            params[name] = leaf
        else:
            buffers[name] = leaf
    return Adapted(PytreeAdapter(Layout.of(model), tuple(constants.items())), params, buffers)
