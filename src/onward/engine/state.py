"""The one state that an update carries, and its form on the host and on disk."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypedDict

import jax
import numpy as np
from jax.typing import ArrayLike

from onward.metrics import Tallies
from onward.utils.images import Images
from onward.utils.trees import Arrays, as_raw, from_raw

MODEL = "model/"
MODEL_GROUPS = ("params", "frozen", "buffers")


class State(TypedDict):
    """Flat dicts only, so that a call to the update costs the same however the model is nested."""

    params: Arrays
    frozen: Arrays
    buffers: Arrays
    optimizer: Arrays
    ema: Arrays
    # `step` counts batches consumed. `skipped` and `streak` count the non-finite ones, in all and in a
    # row. `halted` is set by the one that is too many, and turns every later update into nothing.
    counters: Arrays


def model_arrays(state: State) -> Arrays:
    return state["params"] | state["frozen"] | state["buffers"]


def averaged(state: State) -> State:
    """The same state, with the moving average in place of the weights."""
    params = state["params"]
    return {**state, "params": {name: mean.astype(params[name].dtype) for name, mean in state["ema"].items()}}


def new_counters(seed: int) -> dict[str, Any]:
    zero = np.int32(0)
    return {"seed": np.uint32(seed), "step": zero, "skipped": zero, "streak": zero, "halted": np.False_}


def _saved_name(group: str, name: str) -> str:
    # Whether an array is trained is the program's choice, so a checkpoint doesn't record it.
    return MODEL + name if group in MODEL_GROUPS else f"{group}/{name}"


def _groups(state: State) -> Mapping[str, Arrays]:
    return state  # type: ignore[return-value]


def flatten(state: State) -> Arrays:
    """Every array under the name that it has in a checkpoint, with random keys as their raw data."""
    return {
        _saved_name(group, name): as_raw(array)
        for group, arrays in _groups(state).items()
        for name, array in arrays.items()
    }


def unflatten(saved: Mapping[str, Any], like: State) -> State:
    restored: Any = {
        group: {name: from_raw(saved[_saved_name(group, name)], current) for name, current in arrays.items()}
        for group, arrays in _groups(like).items()
    }
    return restored  # type: ignore[no-any-return]


APPLIED, SKIPPED, HALTED, OVERFLOWED = range(4)


class Report(TypedDict):
    metrics: Arrays
    tallies: Tallies
    examples: Arrays
    images: dict[str, Images]
    unreached: dict[str, None]  # The weights that get no gradient. Only its keys count, so it costs nothing.
    lr: jax.Array
    grad_norm: jax.Array
    outcome: jax.Array


class Purpose(IntEnum):
    """The numbers are part of every saved run: changing one changes its draws."""

    BUILD = 0
    TRAIN = 1
    EVALUATE = 2
    TARGETED_DROPOUT = 3


def derive_key(seed: ArrayLike, purpose: Purpose, index: ArrayLike = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(purpose)), index)
