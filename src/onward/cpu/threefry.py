"""JAX's own random draws, bit for bit, from one pass. On the CPU, JAX loops over the rounds and stores each.

The cipher is Threefry-2x32-20, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_NAME = "threefry2x32"
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def bits(
    keys: jax.Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1
) -> jax.Array | None:
    if (bit_width, num_streams) != (32, 1) or not _is_usual(keys, shape):
        return None
    return _kept(jnp.bitwise_xor(*_encrypt_places(keys, shape)))


def split(keys: jax.Array, *, shape: tuple[int, ...]) -> jax.Array | None:
    return _as_keys(_encrypt_places(keys, shape)) if _is_usual(keys, shape) else None


def fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array | None:
    if not _is_usual(keys, ()):
        return None
    return _as_keys(_encrypt(jax.random.key_data(keys), numbers.astype(np.uint32)))


def _is_usual(keys: jax.Array, shape: tuple[int, ...]) -> bool:
    counts_places = jax.config.values.get("jax_threefry_partitionable", True)
    return bool(counts_places and jax.random.key_impl(keys) == _NAME and math.prod(shape) < 2**32)


def _encrypt_places(keys: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    words = jax.random.key_data(keys).reshape(*keys.shape, *[1] * len(shape), 2)
    return _encrypt(words, lax.iota(np.uint32, math.prod(shape)).reshape(shape))  # type: ignore[no-any-return]


@jax.jit
def _encrypt(words: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The block is a zero and `counter`."""
    first, second, counter = jnp.broadcast_arrays(words[..., 0], words[..., 1], counter)
    schedule = first, second, first ^ second ^ _PARITY
    left, right = first, counter + second
    for group, rotations in zip(range(1, 6), itertools.cycle(_ROTATIONS)):
        for by in np.array(rotations, np.uint32):
            left = lax.add(left, right)
            rotated = lax.bitwise_or(lax.shift_left(right, by), lax.shift_right_logical(right, 32 - by))
            right = lax.bitwise_xor(left, rotated)
        left, right = left + schedule[group % 3], right + schedule[(group + 1) % 3] + np.uint32(group)
    return left, right


def _as_keys(words: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jax.random.wrap_key_data(_kept(jnp.stack(words, -1)), impl=_NAME)  # type: ignore[no-any-return]


def _kept(words: jax.Array) -> jax.Array:
    """Or XLA would work the cipher out again in each place that uses the result."""
    return lax.optimization_barrier(words)  # type: ignore[no-any-return]
