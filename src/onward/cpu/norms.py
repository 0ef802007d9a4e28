"""A fast sum of squares for the check of each update. XLA's own would take a tenth of a small update."""

import functools

import jax
import jax.numpy as jnp

from onward.utils.trees import squared_norm, widened

_PARTS = 16
_MIN_SIZE = 2**15


@jax.jit  # This way it is traced only once for each shape.
def folded_squared_norm(array: jax.Array) -> jax.Array:
    """Returns `squared_norm(array)` up to rounding.

    It adds the squares of equal parts in one pass, which leaves little to sum.
    """
    if array.size < _MIN_SIZE or jnp.iscomplexobj(array):
        return squared_norm(array)
    flat = widened(array).ravel()
    divisible = array.size - array.size % _PARTS
    folded = functools.reduce(jnp.add, (part * part for part in jnp.split(flat[:divisible], _PARTS)))
    # This changes no value, but keeps XLA from handing the pass to YNNPACK, which would copy each part.
    return jnp.where(folded < 0, 0, folded).sum() + squared_norm(flat[divisible:])
