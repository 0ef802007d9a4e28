"""Picks the least values along an axis, exactly and without sorting."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def share_of(total: ArrayLike, fraction: ArrayLike) -> jax.Array:
    """`floor(fraction * total)`, with 0.29 of 100 being 29 in spite of rounding."""
    count = jnp.floor(jnp.asarray(fraction, jnp.float32) * total * (1 + 2**-22))
    return jnp.minimum(count.astype(jnp.int32), total)


def least(scores: jax.Array, count: ArrayLike) -> jax.Array:
    """Marks the `count` least of the non-negative `scores` along the first axis. Earlier ones win ties.

    It finds the threshold one bit at a time, which on the CPU is over ten times faster than a sort. The
    bits of non-negative floats are in the same order as their values.
    """
    scores = jnp.abs(jax.lax.stop_gradient(scores).astype(jnp.float32))  # -0.0 has its top bit set.
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)

    def try_bit(position: jax.Array, threshold: jax.Array) -> jax.Array:
        raised = threshold | (1 << (30 - position)).astype(jnp.int32)
        return jnp.where((bits < raised).sum(0) < count, raised, threshold)

    threshold = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros(bits.shape[1:], jnp.int32))
    below, tied = bits < threshold, bits == threshold
    return below | (tied & (tied.cumsum(0) <= count - below.sum(0)))  # type: ignore[no-any-return]
