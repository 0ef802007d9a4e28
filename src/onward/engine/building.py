"""Calls a function that builds a model, with the random keys that it asks for."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from onward.engine.keys import Purpose, derive_key
from onward.signatures import requested

_ROLES = ("model", "state", "context")


def build(given: Any, seed: int, role: str) -> Any:
    """`given` itself, or what it returns if it is a function or a class."""
    # A callable model is told from a function by being a tree of arrays.
    if not callable(given) or isinstance(given, nnx.Module) or not jax.tree_util.all_leaves([given]):
        return given
    key = derive_key(np.uint32(seed), Purpose.BUILD, _ROLES.index(role))
    offered = {"key": key, "rngs": nnx.Rngs(jax.random.fold_in(key, 2**31))}
    return given(**{name: offered[name] for name in requested(given, role, (), offered)})
