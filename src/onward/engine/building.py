"""Calls a function that builds a model, with the random keys that it asks for."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from onward.adapters import library_of, pytree
from onward.adapters.linen import Unbound
from onward.engine.state import Purpose, derive_key
from onward.utils.seeding import borrowed_globals
from onward.utils.signatures import requested

_ROLES = ("model", "state", "context")


def is_builder(given: Any) -> bool:
    # A callable model is told from a function by belonging to a library, or by being a tree of arrays.
    return callable(given) and library_of(given) is pytree and jax.tree_util.all_leaves([given])


def build(given: Any, seed: int, role: str) -> Any:
    """`given` itself, or what it returns if it is a function or a class."""
    if not is_builder(given):
        return given
    key = derive_key(np.uint32(seed), Purpose.BUILD, _ROLES.index(role))
    offered = {"key": key, "rngs": nnx.Rngs(jax.random.fold_in(key, 2**31))}
    arguments = {name: offered[name] for name in requested(given, role, (), offered)}
    built = given(**arguments)
    if library_of(built).__name__.endswith(".keras"):
        # Keras takes no key, and draws from Python's generator, which other builders are left in charge of.
        with borrowed_globals(seed, role, 0):
            return given(**arguments)
    return built(key) if isinstance(built, Unbound) else built


def build_with_state(model: Any, state: Any, seed: int) -> tuple[Any, Any]:
    """The model and the buffers that the loss passes by hand, which Equinox makes in one call."""
    model = build(model, seed, "model")
    return split_state(model) if state is None else (model, build(state, seed, "state"))


def split_state(model: Any) -> tuple[Any, Any]:
    split = getattr(library_of(model), "split_state", None)
    return split(model) if split else (model, None)
