"""An array's histogram and norm, taken where the array is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from onward.utils.trees import squared_norm, widened

BINS = 32


class Distribution(NamedTuple):
    norm: jax.Array
    # The rest is of the finite values alone. The bins are equal, and reach from `least` to `most`.
    least: jax.Array
    most: jax.Array
    total: jax.Array
    squares: jax.Array
    counts: jax.Array


def distribution(array: jax.Array) -> Distribution:
    values = widened(jnp.abs(array) if jnp.iscomplexobj(array) else array)
    finite = jnp.isfinite(values)
    least, most = values.min(where=finite, initial=jnp.inf), values.max(where=finite, initial=-jnp.inf)
    kept = jnp.where(finite, values, 0)
    places = ((kept - least) / jnp.where(most > least, most - least, 1) * BINS).astype(jnp.int32)
    counts = jnp.zeros(BINS, jnp.uint32).at[places.clip(0, BINS - 1)].add(finite.astype(jnp.uint32))
    return Distribution(jnp.sqrt(squared_norm(values)), least, most, kept.sum(), squared_norm(kept), counts)
