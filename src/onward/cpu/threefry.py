"""JAX's own random draws, bit for bit, from one pass. On the CPU, JAX loops over the rounds and stores each.

The cipher is Threefry-2x32-20, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
"""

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
    """The rule for `random_bits`, in its usual form of one stream of 32-bit words."""
    if bit_width != 32 or num_streams != 1 or not _is_usual(keys, shape):
        return None
    return _computed_once(jnp.bitwise_xor(*_encrypt_indices(keys, shape)))


def split(keys: jax.Array, *, shape: tuple[int, ...]) -> jax.Array | None:
    """The rule for `random_split`."""
    return _as_keys(_encrypt_indices(keys, shape)) if _is_usual(keys, shape) else None


def fold_in(keys: jax.Array, numbers: jax.Array) -> jax.Array | None:
    """The rule for `random_fold_in`."""
    if not _is_usual(keys, ()):
        return None
    return _as_keys(_encrypt(jax.random.key_data(keys), numbers.astype(np.uint32)))


def _is_usual(keys: jax.Array, shape: tuple[int, ...]) -> bool:
    """Returns whether JAX draws by encrypting each element's index with Threefry, and 32 bits hold those."""
    is_partitionable = jax.config.values.get("jax_threefry_partitionable", True)
    return bool(is_partitionable and jax.random.key_impl(keys) == _NAME and math.prod(shape) < 2**32)


def _encrypt_indices(keys: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    key_words = jax.random.key_data(keys).reshape(*keys.shape, *[1] * len(shape), 2)
    indices = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _encrypt(key_words, indices)  # type: ignore[no-any-return]


@jax.jit
def _encrypt(key_words: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Encrypts the block `(0, counter)`, in five groups of four rounds."""
    first, second, counter = jnp.broadcast_arrays(key_words[..., 0], key_words[..., 1], counter)
    key_schedule = (first, second, first ^ second ^ _PARITY)
    left = first
    right = counter + second
    for group in range(1, 6):
        for by in np.array(_ROTATIONS[(group - 1) % 2], np.uint32):
            left = lax.add(left, right)
            rotated = lax.bitwise_or(lax.shift_left(right, by), lax.shift_right_logical(right, 32 - by))
            right = lax.bitwise_xor(left, rotated)
        left = left + key_schedule[group % 3]
        right = right + key_schedule[(group + 1) % 3] + np.uint32(group)
    return left, right


def _as_keys(words: tuple[jax.Array, jax.Array]) -> jax.Array:
    key_data = _computed_once(jnp.stack(words, -1))
    return jax.random.wrap_key_data(key_data, impl=_NAME)  # type: ignore[no-any-return]


def _computed_once(words: jax.Array) -> jax.Array:
    """Keeps XLA from working the cipher out again in each place that uses the result."""
    return lax.optimization_barrier(words)  # type: ignore[no-any-return]
