"""The rule for the gradient of max pooling."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

_LARGEST_WINDOW = 27  # The program grows with the window.


def pooling_gradient(
    gradient: jax.Array,
    inputs: jax.Array,
    *,
    select_prim: core.Primitive,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array | None:
    """The rule for `select_and_scatter_add`, the gradient of max pooling.

    XLA would scatter, and store each element's index along every axis. Here each window notes which of its
    elements won, and each element looks that up in the few windows that it belongs to.
    """
    window, strides = window_dimensions, window_strides
    if math.prod(window) > _LARGEST_WINDOW or not gradient.size:
        return None
    loser = jnp.array(-np.inf if select_prim is lax.ge_p else np.inf, inputs.dtype)
    padded = lax.pad(inputs, loser, [(low, high, 0) for low, high in padding])
    winners = _winners(padded, select_prim, window, strides, gradient.shape)

    # The elements are taken in blocks of one stride, so each axis becomes two: which block, and where in it.
    reach = np.ceil(np.divide(window, strides)).astype(int)  # So many blocks does a window touch.
    places = np.full(reach * strides, -1, np.int32)  # Each element's number in a window, or -1 outside it.
    places[tuple(map(slice, window))] = np.arange(math.prod(window)).reshape(window)
    blocks = (gradient.shape + reach - 1).tolist()
    ones = [1] * inputs.ndim
    terms = []
    for shift in np.ndindex(*reach):
        margins = list(zip(shift, reach - 1 - shift, strict=True))
        shifted_winners = jnp.pad(winners, margins).reshape(_interleave(blocks, ones))
        shifted_gradient = jnp.pad(gradient, margins).reshape(_interleave(blocks, ones))
        corner = np.multiply(shift, strides)
        in_block = places[tuple(map(slice, corner, corner + strides))]
        has_won = shifted_winners == in_block.reshape(_interleave(ones, strides))
        terms.append(jnp.where(has_won, shifted_gradient, 0))
    spread = functools.reduce(jnp.add, terms).reshape(np.multiply(blocks, strides))
    # This cuts off the padding, and adds zeros for elements beyond the last block.
    sizes = zip(padding, inputs.shape, spread.shape, strict=True)
    changes = [(-low, size + low - covered, 0) for (low, _), size, covered in sizes]
    return lax.pad(spread, jnp.zeros((), spread.dtype), changes)


def _winners(
    padded: jax.Array,
    select_prim: core.Primitive,
    window: Sequence[int],
    strides: Sequence[int],
    shape: Sequence[int],
) -> jax.Array:
    """Returns the number of the element that each window selects. Among equals, that is the first."""
    span = np.multiply(np.subtract(shape, 1), strides) + 1
    best, *others = (lax.slice(padded, corner, span + corner, strides) for corner in np.ndindex(*window))
    winners = jnp.zeros(shape, jnp.int32)
    for number, candidate in enumerate(others, start=1):
        best_stays = select_prim.bind(best, candidate)
        best = jnp.where(best_stays, best, candidate)
        winners = jnp.where(best_stays, winners, number)
    return winners


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.chain(*zip(first, second, strict=True)))
