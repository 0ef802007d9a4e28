"""The guard's sum of squares. XLA's own would be a tenth of a small model's update."""

import functools

import jax
import jax.numpy as jnp

from onward.utils.trees import squared_norm, widened

_PARTS, _LEAST_SIZE = 16, 2**15


@jax.jit  # Traced once for each shape.
def folded_squared_norm(array: jax.Array) -> jax.Array:
    """Adds the squares of equal parts in one pass, which leaves little to sum."""
    if array.size < _LEAST_SIZE or jnp.iscomplexobj(array):
        return squared_norm(array)
    flat, whole = widened(array).ravel(), array.size - array.size % _PARTS
    folded = functools.reduce(jnp.add, (part * part for part in jnp.split(flat[:whole], _PARTS)))
    # This changes no value, but keeps XLA from handing the pass to YNNPACK, which would copy each part.
    return jnp.where(folded < 0, 0, folded).sum() + squared_norm(flat[whole:])
