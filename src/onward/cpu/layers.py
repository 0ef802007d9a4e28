"""Rules for the gradients of dense and pooling layers."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LARGEST_WINDOW = 27  # The program grows with it.


def flat_product(
    left: jax.Array, right: jax.Array, *, dimension_numbers: Any, **params: Any
) -> jax.Array | None:
    """A weight's gradient sums over examples and positions. XLA transposes unless they are one axis."""
    summed = tuple(range(count := len(dimension_numbers[0][0])))
    if count < 2 or dimension_numbers != ((summed, summed), ((), ())):
        return None
    rows = math.prod(left.shape[:count])
    matrices = (each.reshape(rows, math.prod(each.shape[count:])) for each in (left, right))
    product: jax.Array = lax.dot_general_p.bind(
        *matrices, dimension_numbers=(((0,), (0,)), ((), ())), out_sharding=None, **params
    )
    return product.reshape(left.shape[count:] + right.shape[count:])


def pooling_gradient(
    gradient: jax.Array,
    inputs: jax.Array,
    *,
    select_prim: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Any,
) -> jax.Array | None:
    """For windows that don't overlap. XLA would scatter, and store each element's index along every axis."""
    if (
        window_dimensions != window_strides
        or np.any(padding)
        or math.prod(window_dimensions) > _LARGEST_WINDOW
    ):
        return None
    covered = [count * size for count, size in zip(gradient.shape, window_dimensions, strict=True)]
    # Each axis becomes two: which window, and where in it.
    windows = lax.slice(inputs, [0] * inputs.ndim, covered).reshape(
        _paired(gradient.shape, window_dimensions)
    )
    candidates = [
        windows[_paired([slice(None)] * inputs.ndim, [slice(at, at + 1) for at in place])]
        for place in itertools.product(*map(range, window_dimensions))
    ]
    best, winner = candidates[0], jnp.zeros(candidates[0].shape, jnp.int32)
    for number, candidate in enumerate(candidates[1:], start=1):
        stays = select_prim.bind(best, candidate)
        best, winner = jnp.where(stays, best, candidate), jnp.where(stays, winner, number)
    numbers = lax.iota(jnp.int32, len(candidates)).reshape(_paired([1] * inputs.ndim, window_dimensions))
    spread = jnp.where(winner == numbers, gradient.reshape(winner.shape), 0).reshape(covered)
    return jnp.pad(spread, [(0, whole - part) for whole, part in zip(inputs.shape, covered, strict=True)])


def _paired(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.chain(*zip(first, second, strict=True)))
