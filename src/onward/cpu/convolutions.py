"""Rules for convolutions. Their gradients are convolutions too, with the axes in other roles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MOST_SLICES = 49  # A kernel of 7 x 7.
_FEW_EXAMPLES, _FULL_VECTOR = 7, 16

# Takes the inputs and the kernel with their channels last, the result's outline, and the parameters.
Method = Callable[[jax.Array, jax.Array, Any, Any], jax.Array]


def convolution(inputs: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    """XLA's kernels work along channels, and crawl where a group has few. Sums over slices don't."""
    out = _outline(inputs, kernel, params)
    _, (_, inner, *taps), (_, _, *space) = params["dimension_numbers"]
    tap_count, places = math.prod(kernel.shape[a] for a in taps), math.prod(out.shape[a] for a in space)
    summed, is_plain = kernel.shape[inner], params["feature_group_count"] == 1
    if taps and inputs.size and kernel.size and out.size and jnp.issubdtype(out.dtype, jnp.floating):
        if not is_plain and summed == 1 and tap_count <= _MOST_SLICES:
            return channels_last(inputs, kernel, _tap_by_tap, **params)
        if is_plain and places <= min(tap_count, _MOST_SLICES):  # As in a weight's gradient.
            if params["batch_group_count"] > 1:
                return channels_last(inputs, kernel, _place_by_place, **params)
            if summed <= _FEW_EXAMPLES:
                return channels_last(inputs, kernel, _in_strips, **params)
    return channels_last(inputs, kernel, **params)


def channels_last(
    inputs: jax.Array, kernel: jax.Array, method: Method | None = None, **params: Any
) -> jax.Array | None:
    """The fast kernels take no other layout, and XLA converts to it only outside loops and branches."""
    last = inputs.ndim - 1
    data = (0, last, *range(1, last))
    usual = lax.ConvDimensionNumbers(data, (last, last - 1, *range(last - 1)), data)
    if params["dimension_numbers"] == usual and not method:
        return None
    (batch, channel, *space), (outer, inner, *taps), result = params["dimension_numbers"]
    inputs, kernel = inputs.transpose(batch, *space, channel), kernel.transpose(*taps, inner, outer)
    params |= {"dimension_numbers": usual}
    if method:
        convolved = method(inputs, kernel, _outline(inputs, kernel, params), params)
    else:
        convolved = _convolve(inputs, kernel, params)
    return convolved.transpose(np.argsort([result[0], *result[2:], result[1]]).tolist())


def _convolve(inputs: jax.Array, kernel: jax.Array, params: Any) -> jax.Array:
    return lax.conv_general_dilated_p.bind(inputs, kernel, out_sharding=None, **params)  # type: ignore[no-any-return]


def _outline(inputs: jax.Array, kernel: jax.Array, params: Any) -> Any:
    return jax.eval_shape(functools.partial(_convolve, params=params), inputs, kernel)


def _tap_by_tap(inputs: jax.Array, kernel: jax.Array, out: Any, params: Any) -> jax.Array:
    """A depthwise convolution, as one pass over the result."""
    wide = jnp.promote_types(out.dtype, jnp.float32)
    inputs = jnp.repeat(_padded(inputs, params), out.shape[-1] // inputs.shape[-1], -1).astype(wide)

    def term(tap: tuple[int, ...]) -> jax.Array:
        seen = _grid(
            inputs, np.multiply(tap, params["rhs_dilation"]), out.shape[1:-1], params["window_strides"]
        )
        return seen * jnp.broadcast_to(kernel[tap].astype(wide), out.shape)

    return functools.reduce(jnp.add, map(term, np.ndindex(kernel.shape[:-2]))).astype(out.dtype)


def _place_by_place(inputs: jax.Array, kernel: jax.Array, out: Any, params: Any) -> jax.Array:
    """The gradient of a grouped convolution's weights. Each of its few places is one product."""
    groups, inputs = params["batch_group_count"], _padded(inputs, params)
    columns = kernel.reshape(-1, groups, out.shape[-1] // groups).transpose(1, 0, 2)

    def product(corner: jax.Array) -> jax.Array:
        rows = _grid(inputs, corner, kernel.shape[:-2], params["rhs_dilation"]).reshape(
            groups, out.shape[0], -1
        )
        return jnp.matmul(rows, columns, preferred_element_type=out.dtype)

    # In a loop, or XLA would hold a copy of the inputs for every place at once.
    corners = np.multiply(list(np.ndindex(out.shape[1:-1])), params["window_strides"])
    return lax.map(product, corners).transpose(2, 0, 1, 3).reshape(out.shape)  # type: ignore[no-any-return]


def _in_strips(inputs: jax.Array, kernel: jax.Array, out: Any, params: Any) -> jax.Array:
    """A weight's gradient over few examples, whose pictures are cut into strips to make more of them."""
    height = math.ceil(len(kernel) / (_FULL_VECTOR // kernel.shape[-2]))
    count, dilation = math.ceil(len(kernel) / height), params["rhs_dilation"][0]
    spare = count * height - len(kernel)
    kernel = jnp.pad(kernel, [(0, spare)] + [(0, 0)] * (kernel.ndim - 1))
    inputs = jnp.pad(_padded(inputs, params), [(0, 0), (0, spare * dilation)] + [(0, 0)] * (inputs.ndim - 2))
    apart = height * dilation
    span = inputs.shape[1] - (count - 1) * apart
    strips = jnp.concatenate([inputs[:, at * apart :][:, :span] for at in range(count)], -1)
    plain = {"padding": ((0, 0),) * (inputs.ndim - 2), "lhs_dilation": (1,) * (inputs.ndim - 2)}
    return _convolve(strips, jnp.concatenate(jnp.split(kernel, count), -2), params | plain)


def _padded(inputs: jax.Array, params: Any) -> jax.Array:
    space = [
        (*edges, spread - 1) for edges, spread in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    return lax.pad(inputs, jnp.zeros((), inputs.dtype), [(0, 0, 0), *space, (0, 0, 0)])


def _grid(inputs: jax.Array, corner: Any, shape: Sequence[int], steps: Sequence[int]) -> jax.Array:
    """So many positions from a corner on, these steps apart, with all examples and channels."""
    for axis, (start, count, step) in enumerate(zip(corner, shape, steps, strict=True), start=1):
        span = lax.dynamic_slice_in_dim(inputs, start, (count - 1) * step + 1, axis)
        inputs = lax.slice_in_dim(span, 0, None, step, axis)
    return inputs
