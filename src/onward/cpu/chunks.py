"""Several updates in one call. Their number is an argument, so one executable serves every length."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onward.engine.state import HALTED, Report, State

_ALIGNMENT = 64  # The CPU backend reads such an array where it lies, and copies any other.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunk:
    batches: Any  # Each field has a first axis more, of which only `count` places are filled.
    count: Any

    @classmethod
    def empty(cls, like: Any, capacity: int) -> "Chunk":
        def room(field: Any) -> np.ndarray:
            return _aligned((capacity, *field.shape), jax.dtypes.canonicalize_dtype(field.dtype))

        return cls(jax.tree.map(room, like), np.int32(0))

    def plus(self, batch: Any, steps: int = 1) -> "Chunk":
        """Copies the batch, or those of several steps, into the next places."""
        for room, field in zip(jax.tree.leaves(self.batches), jax.tree.leaves(batch), strict=True):
            room[self.count : self.count + steps] = np.reshape(field, (steps, *room.shape[1:]))
        return Chunk(self.batches, self.count + steps)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw.data, offset=-raw.ctypes.data % _ALIGNMENT)


def work_through(chunk: Chunk, state: State, update: Callable[[State, Any], Any]) -> tuple[State, Report]:
    """The report's arrays get a first axis like the chunk's, but its pictures are the last update's."""

    def batch_at(place: Any) -> Any:
        return jax.tree.map(lambda field: jax.lax.dynamic_index_in_dim(field, place, 0, False), chunk.batches)

    def body(carry: tuple[jax.Array, State, Any, Any]) -> Any:
        place, state, reports, _ = carry
        state, report = update(state, batch_at(place))
        images = report.pop("images")
        reports = jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, place, 0), reports, report
        )
        return place + 1, state, reports, images

    def goes_on(carry: tuple[jax.Array, State, Any, Any]) -> Any:
        return (carry[0] < chunk.count) & ~carry[1]["counters"]["halted"]

    capacity, outline = len(jax.tree.leaves(chunk.batches)[0]), jax.eval_shape(update, state, batch_at(0))[1]
    images = jax.tree.map(jnp.zeros_like, outline.pop("images"))
    reports = jax.tree.map(lambda row: jnp.zeros((capacity, *row.shape), row.dtype), outline)
    reports["outcome"] += HALTED
    _, state, reports, images = jax.lax.while_loop(goes_on, body, (jnp.int32(0), state, reports, images))
    return state, {**reports, "images": images}  # type: ignore[typeddict-item]
