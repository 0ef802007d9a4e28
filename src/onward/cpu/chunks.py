"""Several updates in one call. Their number is an argument, so one executable serves every length."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onward.utils.trees import PyTree

State = TypeVar("State")

_ALIGNMENT = 64  # The CPU backend reads such an array where it lies, and copies any other.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunk:
    """The batches of several updates, stacked in room of a fixed capacity."""

    batches: PyTree  # Each field has a first axis more, of which only `count` places are filled.
    count: Any

    @classmethod
    def empty(cls, like: PyTree, capacity: int) -> "Chunk":
        def room(field: np.ndarray) -> np.ndarray:
            return _aligned((capacity, *field.shape), jax.dtypes.canonicalize_dtype(field.dtype))

        return cls(jax.tree.map(room, like), np.int32(0))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.batches)[0])

    def plus(self, batch: PyTree, steps: int = 1) -> "Chunk":
        """Copies the batch, or those of several steps, into the next places."""
        for room, field in zip(jax.tree.leaves(self.batches), jax.tree.leaves(batch), strict=True):
            room[self.count : self.count + steps] = np.reshape(field, (steps, *room.shape[1:]))
        return Chunk(self.batches, self.count + steps)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, offset=-raw.ctypes.data % _ALIGNMENT)


def run_chunk(
    chunk: Chunk,
    state: State,
    update: Callable[[State, PyTree], tuple[State, PyTree, PyTree]],
    is_halted: Callable[[State], jax.Array],
) -> tuple[State, PyTree, PyTree]:
    """Makes an update for each of the chunk's batches, inside a trace, until the state is halted.

    Args:
        chunk: The batches.
        state: The state before the first.
        update: Returns the next state, a report, and something that is wanted from the last update only.
        is_halted: Whether to leave the remaining batches out.

    Returns:
        The last state, the reports with a first axis like the chunk's, and the last update's third result.
        The places of the updates that weren't made hold zeros.
    """

    def batch_at(place: jax.Array | int) -> PyTree:
        return jax.tree.map(lambda field: jax.lax.dynamic_index_in_dim(field, place, 0, False), chunk.batches)

    def goes_on(carry: tuple[jax.Array, State, PyTree, PyTree]) -> jax.Array:
        place, state, _, _ = carry
        return jnp.logical_and(place < chunk.count, ~is_halted(state))

    def body(carry: tuple[jax.Array, State, PyTree, PyTree]) -> tuple[jax.Array, State, PyTree, PyTree]:
        place, state, reports, _ = carry
        state, report, latest = update(state, batch_at(place))
        store = functools.partial(jax.lax.dynamic_update_index_in_dim, index=place, axis=0)
        reports = jax.tree.map(store, reports, report)
        return place + 1, state, reports, latest

    _, report, latest = jax.eval_shape(update, state, batch_at(0))
    latest = jax.tree.map(jnp.zeros_like, latest)
    reports = jax.tree.map(lambda row: jnp.zeros((chunk.capacity, *row.shape), row.dtype), report)
    _, state, reports, latest = jax.lax.while_loop(goes_on, body, (jnp.int32(0), state, reports, latest))
    return state, reports, latest
