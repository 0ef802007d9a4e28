"""An array's histogram and norm, taken where the array is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from onward.utils.trees import squared_norm, widened

BINS = 32


class Distribution(NamedTuple):
    """An array's norm, and a summary of its finite values.

    Attributes:
        norm: The Euclidean norm of all values, finite or not.
        least: The least finite value.
        most: The greatest finite value.
        total: The sum of the finite values.
        squares: The sum of their squares.
        counts: How many lie in each of `BINS` equal bins, which reach from `least` to `most`.
    """

    norm: jax.Array
    least: jax.Array
    most: jax.Array
    total: jax.Array
    squares: jax.Array
    counts: jax.Array


def distribution(array: jax.Array) -> Distribution:
    """Summarises an array on its device. Complex numbers count by their magnitude."""
    values = widened(jnp.abs(array) if jnp.iscomplexobj(array) else array)
    finite = jnp.isfinite(values)
    least = values.min(where=finite, initial=jnp.inf)
    most = values.max(where=finite, initial=-jnp.inf)
    kept = jnp.where(finite, values, 0)
    bins = ((kept - least) / jnp.where(most > least, most - least, 1) * BINS).astype(jnp.int32)
    counts = jnp.zeros(BINS, jnp.uint32).at[bins.clip(0, BINS - 1)].add(finite.astype(jnp.uint32))
    return Distribution(jnp.sqrt(squared_norm(values)), least, most, kept.sum(), squared_norm(kept), counts)
