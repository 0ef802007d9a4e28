"""Rules for the matrix product that gives the gradient of a dense layer's weights."""

import math
from typing import Any

import jax
from jax import lax

_THIN_RATIO = 4

Axes = tuple[int, ...]


def product(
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
    return _dot(left, right, ((0,), (0,)), params).reshape(shape) if count > 1 else None


def divided_product(
    left: jax.Array, right: jax.Array, *, dimension_numbers: lax.DotDimensionNumbers, **params: Any
) -> jax.Array | None:
    """The same rule for a batch that is divided among devices.

    A recurrent layer has the time steps first. To join them with the examples, XLA would gather the batch.
    """
    count = _count_leading_sums(dimension_numbers)
    if count > 1:
        return _transposing_the_smaller(left, right, count, params)
    return product(left, right, dimension_numbers=dimension_numbers, **params)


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
    result = _dot(lax.optimization_barrier(_rotated(left, count)), right, summed, params)
    return lax.optimization_barrier(result)  # type: ignore[no-any-return]


def _rotated(array: jax.Array, count: int) -> jax.Array:
    """Moves the first `count` axes to the end."""
    return array.transpose(*range(count, array.ndim), *range(count))


def _dot(left: jax.Array, right: jax.Array, summed: tuple[Axes, Axes], params: dict[str, Any]) -> jax.Array:
    numbers = (summed, ((), ()))
    return lax.dot_general_p.bind(left, right, dimension_numbers=numbers, out_sharding=None, **params)  # type: ignore[no-any-return]
