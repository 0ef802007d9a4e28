"""Operators that read or write elements at positions which another tensor gives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Indices = Sequence[Array | np.ndarray | None]  # None takes a whole axis.


def _key(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, mask = given[0]
    rest = x.ndim - axis - mask.ndim
    # One value for all of a mask needs no count of its elements, so the mask may depend on the data.
    if len(given) == 1 and mask.dtype == bool and values.ndim <= rest:
        return jnp.where(mask.reshape(mask.shape + (1,) * rest), x + values if accumulate else values, x)
    places = x.at[_key(indices)]
    return places.add(values.astype(x.dtype)) if accumulate else places.set(values.astype(x.dtype))


def _places(x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    """The key of the elements that `gather` reads, and `scatter` writes."""
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    return tuple(key)


def _gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    # The other axes of the index may be shorter than those of `x`, and aren't broadcast.
    limits = [x.shape[axis] if axis == dim % x.ndim else size for axis, size in enumerate(index.shape)]
    return jnp.take_along_axis(jax.lax.slice(x, [0] * x.ndim, limits), index, dim)


def _scatter(x: Array, dim: int, index: Array, source: ArrayLike, *, reduce: str | None = None) -> Array:
    values = jnp.asarray(source).astype(x.dtype)
    if values.ndim:
        values = jax.lax.slice(values, [0] * values.ndim, index.shape)
    write = getattr(x.at[_places(x, dim, index)], reduce or "set")
    return write(values)  # type: ignore[no-any-return]


def _embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    if scale_grad_by_freq:
        raise NotImplementedError("scale_grad_by_freq")
    rows = jnp.take(weight, indices, axis=0)  # An index that is out of range gives NaN, and so is noticed.
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)


def _one_hot(x: Array, num_classes: int = -1) -> Array:
    if num_classes < 0:  # The largest index then decides the shape.
        num_classes = int(x.max()) + 1
    return jax.nn.one_hot(x, num_classes)


def _bucketize(x: Array, boundaries: Array, *, out_int32: bool = False, right: bool = False) -> Array:
    return jnp.searchsorted(boundaries, x, side="right" if right else "left")


RULES: dict[str, Callable[..., Any]] = {
    "index": lambda x, indices: x[_key(indices)],
    "_unsafe_index": lambda x, indices: x[_key(indices)],
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, index.reshape(-1), dim),
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, reduce="add"),
    "embedding": _embedding,
    "one_hot": _one_hot,
    "bucketize": _bucketize,
}
