"""Picks the least values along an axis, exactly and without sorting."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_ROUNDING_MARGIN = 1 + 2**-22  # Two units in the last place of a float32.
_VALUE_BITS = 31  # All bits of a float32 but its sign.


def share_of(total: ArrayLike, fraction: ArrayLike) -> jax.Array:
    """Returns `floor(fraction * total)`, with 0.29 of 100 being 29 in spite of rounding."""
    count = jnp.floor(jnp.asarray(fraction, jnp.float32) * total * _ROUNDING_MARGIN)
    return jnp.minimum(count.astype(jnp.int32), total)


def least(scores: jax.Array, count: ArrayLike) -> jax.Array:
    """Marks the `count` least of the non-negative `scores` along the first axis. Earlier ones win ties.

    It finds the threshold one bit at a time, which on the CPU is over ten times faster than a sort. The
    bits of non-negative floats are in the same order as their values.
    """
    scores = jnp.abs(jax.lax.stop_gradient(scores).astype(jnp.float32))  # -0.0 has its top bit set.
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)

    def try_bit(position: jax.Array, threshold: jax.Array) -> jax.Array:
        raised = threshold | (1 << (_VALUE_BITS - 1 - position)).astype(jnp.int32)
        return jnp.where((bits < raised).sum(0) < count, raised, threshold)

    threshold = jax.lax.fori_loop(0, _VALUE_BITS, try_bit, jnp.zeros(bits.shape[1:], jnp.int32))
    below = bits < threshold
    tied = bits == threshold
    return below | (tied & (tied.cumsum(0) <= count - below.sum(0)))  # type: ignore[no-any-return]
