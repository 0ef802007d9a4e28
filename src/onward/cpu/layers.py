"""Rules for the gradients of dense and pooling layers."""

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


def flat_product(
    left: jax.Array, right: jax.Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: Any
) -> jax.Array | None:
    """The rule for `dot_general`: it merges several leading axes that are summed over into one.

    A weight's gradient sums over examples and positions, and XLA transposes unless they are one axis.
    """
    count = len(dimension_numbers[0][0])
    summed = tuple(range(count))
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
    select_prim: core.Primitive,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array | None:
    """The rule for `select_and_scatter_add`, the gradient of max pooling, for windows that don't overlap.

    XLA would scatter, and store each element's index along every axis.
    """
    window = window_dimensions
    if window != window_strides or np.any(padding) or math.prod(window) > _LARGEST_WINDOW:
        return None
    covered = [count * size for count, size in zip(gradient.shape, window, strict=True)]
    # Each axis becomes two: which window, and where in it.
    windows = lax.slice(inputs, [0] * inputs.ndim, covered).reshape(_interleave(gradient.shape, window))
    candidates = []
    for offset in np.ndindex(*window):
        within_window = [slice(start, start + 1) for start in offset]
        candidates.append(windows[_interleave([slice(None)] * inputs.ndim, within_window)])
    best = candidates[0]
    winner = jnp.zeros(best.shape, jnp.int32)
    for index, candidate in enumerate(candidates[1:], start=1):
        best_stays = select_prim.bind(best, candidate)
        best = jnp.where(best_stays, best, candidate)
        winner = jnp.where(best_stays, winner, index)
    indices = lax.iota(jnp.int32, len(candidates)).reshape(_interleave([1] * inputs.ndim, window))
    spread = jnp.where(winner == indices, gradient.reshape(winner.shape), 0).reshape(covered)
    return jnp.pad(spread, [(0, whole - part) for whole, part in zip(inputs.shape, covered, strict=True)])


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.chain(*zip(first, second, strict=True)))
