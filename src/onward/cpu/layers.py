"""Rules for the gradients of dense and pooling layers."""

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
_THIN_RATIO = 4

Axes = tuple[int, ...]


def weight_gradient(
    left: jax.Array, right: jax.Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: Any
) -> jax.Array | None:
    """The rule for a `dot_general` that sums over the leading axes of both operands.

    A weight's gradient sums over examples and positions, and XLA transposes unless they are one axis.
    """
    count = _count_leading_sums(dimension_numbers)
    if not count:
        return None
    shape = left.shape[count:] + right.shape[count:]
    rows = math.prod(left.shape[:count])
    left = left.reshape(rows, math.prod(left.shape[count:]))
    right = right.reshape(rows, math.prod(right.shape[count:]))
    if _is_thin(left, right) or _is_thin(right, left):
        return _transposing_the_smaller(left, right, 1, params).reshape(shape)
    return _product(left, right, ((0,), (0,)), params).reshape(shape) if count > 1 else None


def divided_weight_gradient(
    left: jax.Array, right: jax.Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: Any
) -> jax.Array | None:
    """The same rule for a batch that is divided among devices.

    A recurrent layer has the time steps first. To join them with the examples, XLA would gather the batch.
    """
    count = _count_leading_sums(dimension_numbers)
    if count > 1:
        return _transposing_the_smaller(left, right, count, params)
    return weight_gradient(left, right, dimension_numbers=dimension_numbers, **params)


def _count_leading_sums(numbers: lax.DotDimensionNumbers) -> int:
    """Returns over how many leading axes a product sums, or 0 if it is another kind of product."""
    summed = tuple(range(len(numbers[0][0])))
    return len(summed) if numbers == ((summed, summed), ((), ())) else 0


def _is_thin(matrix: jax.Array, other: jax.Array) -> bool:
    """Whether transposing `matrix` and the result is cheap beside the product, as for a factor of LoRA."""
    return matrix.shape[1] * _THIN_RATIO <= min(other.shape)


def _transposing_the_smaller(
    left: jax.Array, right: jax.Array, count: int, params: dict[str, Any]
) -> jax.Array:
    """Sums the product over the first `count` axes of both operands."""
    if left.size > right.size:
        swapped = _transposing_the_smaller(right, left, count, params)
        return _rotated(swapped, right.ndim - count)
    summed = tuple(range(left.ndim - count, left.ndim)), tuple(range(count))
    # Without the barriers, XLA would fold both transpositions into a product that is several times slower.
    product = _product(lax.optimization_barrier(_rotated(left, count)), right, summed, params)
    return lax.optimization_barrier(product)  # type: ignore[no-any-return]


def _rotated(array: jax.Array, count: int) -> jax.Array:
    """Moves the first `count` axes to the end."""
    return array.transpose(*range(count, array.ndim), *range(count))


def _product(
    left: jax.Array, right: jax.Array, summed: tuple[Axes, Axes], params: dict[str, Any]
) -> jax.Array:
    numbers = (summed, ((), ()))
    return lax.dot_general_p.bind(left, right, dimension_numbers=numbers, out_sharding=None, **params)  # type: ignore[no-any-return]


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
