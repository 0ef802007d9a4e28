"""A weight that is never formed: a frozen base plus low-rank terms, and what can be done with it as such."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onward.optim.lora import unit_axes
from onward.utils.trees import Kernel

Shape = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """Stands for `(a * b).sum(-1)`.

    Each factor has the weight's axes, with length 1 along those that it doesn't vary on, and then the rank.

    Attributes:
        a: The factor that varies along the inputs.
        b: The factor that varies along the units. It includes the scale.
        name: The name of the kernel.
        dropout: The rate at which the inputs of `a` are dropped.
    """

    a: jax.Array
    b: jax.Array
    name: str = field(metadata={"static": True})
    dropout: float = field(metadata={"static": True})

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        return dataclasses.replace(self, a=function(self.a), b=function(self.b))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factored:
    """Stands for `base` plus the `terms`, in `dtype`. The base may be held in fewer bits."""

    base: jax.Array
    terms: tuple[Term, ...]
    dtype: Any = field(metadata={"static": True})

    @property
    def is_narrow(self) -> bool:
        """Whether the base is still as it is held, in fewer bits. Such a base has no gradient."""
        return bool(self.base.dtype != self.dtype)

    def map(self, base: jax.Array, function: Callable[[jax.Array], jax.Array]) -> "Factored":
        """The weight with a new base, and with `function` applied to each factor."""
        return Factored(base, tuple(term.map(function) for term in self.terms), self.dtype)

    def formed(self) -> jax.Array:
        """The weight as a plain array."""
        weight = self.base
        for term in self.terms:
            weight = weight + jnp.einsum("...r,...r->...", term.a, term.b)
        return weight.astype(self.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def spread(a: jax.Array, b: jax.Array, scale: float, shape: Shape, axes: Kernel) -> tuple[jax.Array, ...]:
    """Turns the factors as they are stored into those of a `Term`, for a kernel of this shape."""

    def along(factor: jax.Array, own_axes: Sequence[int]) -> jax.Array:
        lengths = [size if axis < axes.stack or axis in own_axes else 1 for axis, size in enumerate(shape)]
        return factor.reshape(*lengths, factor.shape[-1])

    return along(a.swapaxes(-1, -2), axes.inputs), along(scale * b, unit_axes(axes, len(shape)))


# Each rule below takes a primitive's operands and parameters. It returns None if it can't keep the factors.


def _convert(weight: Factored, *, new_dtype: Any, **_: Any) -> Factored | None:
    if not jnp.issubdtype(new_dtype, jnp.floating):
        return None
    # Widening waits for the product, so that the wide copies of all weights never exist at once.
    waits = weight.is_narrow and jnp.dtype(new_dtype).itemsize > weight.base.dtype.itemsize
    return Factored(weight.base if waits else weight.base.astype(new_dtype), weight.terms, new_dtype)


def _transpose(weight: Factored, *, permutation: Shape) -> Factored:
    base = weight.base.transpose(permutation)
    return weight.map(base, lambda factor: factor.transpose(*permutation, base.ndim))


def _reshape(weight: Factored, *, new_sizes: Shape, dimensions: Any = None, **_: Any) -> Factored | None:
    factors = jax.tree.leaves(weight.terms)
    shapes = {each.shape: _reshaped(each.shape, weight.base.shape, new_sizes) for each in factors}
    if dimensions is not None or None in shapes.values():
        return None
    return weight.map(weight.base.reshape(new_sizes), lambda factor: factor.reshape(shapes[factor.shape]))


def _reshaped(factor: Shape, old: Shape, new: Shape) -> Shape | None:
    """A factor's shape once its weight is reshaped, or None if that mixes its axes with the other's."""

    def spans(shape: Shape) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    sizes = []
    for size, (start, end) in zip(new, spans(new), strict=True):
        overlapping = [
            axis for axis, span in enumerate(spans(old)) if max(start, span[0]) < min(end, span[1])
        ]
        varies = {factor[axis] > 1 for axis in overlapping}
        if len(varies) > 1:
            return None
        sizes.append(size if True in varies else 1)
    return (*sizes, factor[-1])


def _squeeze(weight: Factored, *, dimensions: Shape) -> Factored:
    return weight.map(weight.base.squeeze(dimensions), lambda factor: factor.squeeze(dimensions))


def _broadcast(weight: Factored, *, shape: Shape, broadcast_dimensions: Shape, **_: Any) -> Factored | None:
    keeps_order = list(broadcast_dimensions) == sorted(broadcast_dimensions)
    only_adds_axes = keeps_order and np.prod(shape) == weight.base.size
    return _reshape(weight, new_sizes=shape) if only_adds_axes else None


def _index(weight: Factored, index: Sequence[slice]) -> Factored:
    def cut(factor: jax.Array) -> jax.Array:
        parts = [part if size > 1 else slice(None) for part, size in zip(index, factor.shape, strict=False)]
        return factor[tuple(parts)]

    return weight.map(weight.base[tuple(index)], cut)


def _slice(weight: Factored, *, start_indices: Shape, limit_indices: Shape, strides: Any) -> Factored:
    steps = strides or [1] * weight.base.ndim
    return _index(weight, list(map(slice, start_indices, limit_indices, steps)))


def _split(weight: Factored, *, sizes: Shape, axis: int) -> list[Factored]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [_index(weight, [*[slice(None)] * axis, slice(start, end)]) for start, end in bounds]


def _dynamic_slice(weight: Factored, *starts: jax.Array, slice_sizes: Shape) -> Factored:
    take = functools.partial(lax.dynamic_slice, allow_negative_indices=False)

    def cut(factor: jax.Array) -> jax.Array:
        # Along an axis of length 1, the start is clamped to 0.
        sizes = [*map(min, slice_sizes, factor.shape), factor.shape[-1]]
        return take(factor, [*starts, jnp.zeros_like(starts[0])], sizes)

    return weight.map(take(weight.base, starts, slice_sizes), cut)


def _reverse(weight: Factored, *, dimensions: Shape) -> Factored:
    return weight.map(lax.rev(weight.base, dimensions), lambda factor: lax.rev(factor, dimensions))


def _concatenate(*parts: Any, dimension: int) -> Factored:
    weights = [part if isinstance(part, Factored) else Factored(part, (), part.dtype) for part in parts]
    base = jnp.concatenate([weight.base for weight in weights], dimension)

    def pad(start: int, length: int, factor: jax.Array) -> jax.Array:
        widths = [(0, 0)] * factor.ndim
        if factor.shape[dimension] == length:
            widths[dimension] = (start, base.shape[dimension] - start - length)
        return jnp.pad(factor, widths)

    terms: list[Term] = []
    start = 0
    for weight in weights:
        length = weight.base.shape[dimension]
        terms += [term.map(functools.partial(pad, start, length)) for term in weight.terms]
        start += length
    return Factored(base, tuple(terms), weights[0].dtype)


def _gather(weight: Factored, indices: jax.Array, **params: Any) -> jax.Array | None:
    """Of an embedding that is held in 16 bits, only the rows that are looked up are widened."""
    if weight.terms or not weight.is_narrow:
        return None
    # The CPU's compiler would widen the whole table once, before a loop of updates.
    table, indices = lax.optimization_barrier((weight.base, indices))
    rows: jax.Array = lax.gather_p.bind(table, indices, **params)
    return rows.astype(weight.dtype)


def _stop_gradient(weight: Factored) -> Factored:
    return weight.map(lax.stop_gradient(weight.base), lax.stop_gradient)


# By the names of JAX's primitives.
RULES: dict[str, Callable[..., Any]] = {
    "convert_element_type": _convert,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "dynamic_slice": _dynamic_slice,
    "rev": _reverse,
    "concatenate": _concatenate,
    "gather": _gather,
    "stop_gradient": _stop_gradient,
    "copy": lambda weight: weight,
}


def reads_inputs(term: Term, summed: Shape) -> bool:
    """Whether a product over these axes uses the kernel forwards, and not as its transpose."""
    return not any(term.a.shape[axis] < term.b.shape[axis] for axis in summed)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def low_rank_product(
    x: jax.Array, first: jax.Array, second: jax.Array, side: int, numbers: Any, precision: Any
) -> jax.Array:
    """A `dot_general` of `x` and a term, as two small products.

    Args:
        x: The other operand.
        first: The factor that `x` meets first.
        second: The other factor.
        side: 0 if the weight is the left operand, and 1 if it is the right one.
        numbers: The product's dimension numbers.
        precision: The product's precision.
    """
    summed, batched = numbers
    rank = first.ndim - 1
    weight_labels = list(range(rank))
    x_labels = list(range(rank + 1, rank + 1 + x.ndim))
    for pair in (summed, batched):
        for x_axis, weight_axis in zip(pair[1 - side], pair[side], strict=True):
            x_labels[x_axis] = weight_axis
    operands = [x_labels, weight_labels] if side else [weight_labels, x_labels]
    shared = {*summed[side], *batched[side]}
    result_labels = [*batched[side], *(label for each in operands for label in each if label not in shared)]

    def labelled(factor: jax.Array, other: jax.Array) -> tuple[jax.Array, list[int]]:
        absent = tuple(axis for axis in weight_labels if factor.shape[axis] < other.shape[axis])
        labels = [axis for axis in range(rank + 1) if axis not in absent]
        return factor.squeeze(absent).astype(x.dtype), labels

    down, down_labels = labelled(first, second)
    up, up_labels = labelled(second, first)
    needed = {*result_labels, *up_labels}
    low_labels = [label for label in dict.fromkeys(x_labels + down_labels) if label in needed]
    low = jnp.einsum(x, x_labels, down, down_labels, low_labels, precision=precision)
    return jnp.einsum(low, low_labels, up, up_labels, result_labels, precision=precision)


def can_convolve(weight: Factored, params: dict[str, Any]) -> bool:
    """Whether a convolution with each term is one with `rank` filters, followed by a dense layer."""
    if not weight.terms:
        return True
    units, *inputs = params["dimension_numbers"].rhs_spec
    is_grouped = params["feature_group_count"] > 1 or params["batch_group_count"] > 1
    lengths = [term.a.shape[units] for term in weight.terms]
    lengths += [term.b.shape[axis] for term in weight.terms for axis in inputs]
    return not is_grouped and max(lengths) == 1


def low_rank_convolution(x: jax.Array, term: Term, params: dict[str, Any]) -> jax.Array:
    """A `conv_general_dilated` of `x` with a term that `can_convolve`."""
    numbers = params["dimension_numbers"]
    filters = term.a.swapaxes(numbers.rhs_spec[0], -1).squeeze(-1).astype(x.dtype)
    low = lax.conv_general_dilated_p.bind(x, filters, **params)
    channels = numbers.out_spec[1]
    up = term.b.reshape(-1, term.b.shape[-1]).astype(low.dtype)
    return jnp.moveaxis(jnp.tensordot(low, up, (channels, 1), precision=params["precision"]), -1, channels)
