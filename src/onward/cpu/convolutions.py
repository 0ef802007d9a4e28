"""Rules for convolutions. Their gradients are convolutions too, with the axes in other roles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MAX_SLICES = 49  # That is a kernel of 7 x 7.
_FEW_EXAMPLES = 7
_VECTOR_LANES = 16

Params = dict[str, Any]  # The parameters of `conv_general_dilated`.
# A method takes the inputs and the kernel with channels last, the result's shape, and the parameters.
Method = Callable[[jax.Array, jax.Array, jax.ShapeDtypeStruct, Params], jax.Array]


def convolution(inputs: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    """The rule for `conv_general_dilated`: it picks the fastest method for these shapes.

    XLA's kernels work along channels, and crawl where a group has few. Sums over slices don't. A tap is a
    position in the kernel's window, and a place is a position in the result.
    """
    out = _result_shape(inputs, kernel, params)
    _, input_channel_axis, *window_axes = params["dimension_numbers"].rhs_spec
    taps = math.prod(kernel.shape[axis] for axis in window_axes)
    places = math.prod(out.shape[axis] for axis in params["dimension_numbers"].out_spec[2:])
    summed_channels = kernel.shape[input_channel_axis]
    is_grouped = params["feature_group_count"] != 1
    is_empty = 0 in (inputs.size, kernel.size, out.size)
    if window_axes and not is_empty and jnp.issubdtype(out.dtype, jnp.floating):
        if is_grouped and summed_channels == 1 and taps <= _MAX_SLICES:
            return channels_last(inputs, kernel, _tap_by_tap, **params)
        # A weight's gradient has few places, and its summed channels are the examples.
        if not is_grouped and places <= min(taps, _MAX_SLICES):
            if params["batch_group_count"] > 1:
                return channels_last(inputs, kernel, _place_by_place, **params)
            if summed_channels <= _FEW_EXAMPLES:
                return channels_last(inputs, kernel, _in_strips, **params)
    return channels_last(inputs, kernel, **params)


def channels_last(
    inputs: jax.Array, kernel: jax.Array, method: Method | None = None, **params: Any
) -> jax.Array | None:
    """Convolves with the channels last, by `method` or by XLA's own. Returns None if that changes nothing.

    The fast kernels take no other layout, and XLA converts to it only outside loops and branches.
    """
    last = inputs.ndim - 1
    data_spec = (0, last, *range(1, last))
    kernel_spec = (last, last - 1, *range(last - 1))
    fast_layout = lax.ConvDimensionNumbers(data_spec, kernel_spec, data_spec)
    if params["dimension_numbers"] == fast_layout and method is None:
        return None
    (batch, channel, *space), (kernel_out, kernel_in, *window), out_spec = params["dimension_numbers"]
    inputs = inputs.transpose(batch, *space, channel)
    kernel = kernel.transpose(*window, kernel_in, kernel_out)
    params["dimension_numbers"] = fast_layout
    if method:
        convolved = method(inputs, kernel, _result_shape(inputs, kernel, params), params)
    else:
        convolved = _convolve(inputs, kernel, params)
    out_batch, out_channel, *out_space = out_spec
    return convolved.transpose(np.argsort([out_batch, *out_space, out_channel]).tolist())


def _convolve(inputs: jax.Array, kernel: jax.Array, params: Params) -> jax.Array:
    return lax.conv_general_dilated_p.bind(inputs, kernel, out_sharding=None, **params)  # type: ignore[no-any-return]


def _result_shape(inputs: jax.Array, kernel: jax.Array, params: Params) -> Any:
    return jax.eval_shape(functools.partial(_convolve, params=params), inputs, kernel)


def _tap_by_tap(inputs: jax.Array, kernel: jax.Array, out: jax.ShapeDtypeStruct, params: Params) -> jax.Array:
    """Computes a depthwise convolution in one pass over the result."""
    dtype = jnp.promote_types(out.dtype, jnp.float32)
    depth_multiplier = out.shape[-1] // inputs.shape[-1]
    inputs = jnp.repeat(_padded(inputs, params), depth_multiplier, -1).astype(dtype)

    def term(tap: tuple[int, ...]) -> jax.Array:
        corner = np.multiply(tap, params["rhs_dilation"])
        seen = _strided_slice(inputs, corner, out.shape[1:-1], params["window_strides"])
        return seen * jnp.broadcast_to(kernel[tap].astype(dtype), out.shape)

    return functools.reduce(jnp.add, map(term, np.ndindex(kernel.shape[:-2]))).astype(out.dtype)


def _place_by_place(
    inputs: jax.Array, kernel: jax.Array, out: jax.ShapeDtypeStruct, params: Params
) -> jax.Array:
    """Computes the gradient of a grouped convolution's weights. Each of its few places is one product."""
    groups = params["batch_group_count"]
    inputs = _padded(inputs, params)
    columns = kernel.reshape(-1, groups, out.shape[-1] // groups).transpose(1, 0, 2)

    def product(corner: jax.Array) -> jax.Array:
        seen = _strided_slice(inputs, corner, kernel.shape[:-2], params["rhs_dilation"])
        rows = seen.reshape(groups, out.shape[0], -1)
        return jnp.matmul(rows, columns, preferred_element_type=out.dtype)

    # Use a loop, because XLA would otherwise hold a copy of the inputs for every place at once.
    corners = np.multiply(list(np.ndindex(out.shape[1:-1])), params["window_strides"])
    return lax.map(product, corners).transpose(2, 0, 1, 3).reshape(out.shape)  # type: ignore[no-any-return]


def _in_strips(inputs: jax.Array, kernel: jax.Array, out: jax.ShapeDtypeStruct, params: Params) -> jax.Array:
    """Computes a weight's gradient over few examples, whose images are cut into strips to make more."""
    spatial_rank = inputs.ndim - 2
    dilation = params["rhs_dilation"][0]
    examples = kernel.shape[-2]
    height = math.ceil(len(kernel) / (_VECTOR_LANES // examples))
    count = math.ceil(len(kernel) / height)
    spare_rows = count * height - len(kernel)
    kernel = jnp.pad(kernel, [(0, spare_rows)] + [(0, 0)] * (kernel.ndim - 1))
    inputs = jnp.pad(_padded(inputs, params), [(0, 0), (0, spare_rows * dilation)] + [(0, 0)] * spatial_rank)
    stride = height * dilation
    span = inputs.shape[1] - (count - 1) * stride
    strips = jnp.concatenate([inputs[:, strip * stride :][:, :span] for strip in range(count)], -1)
    unpadded = {"padding": ((0, 0),) * spatial_rank, "lhs_dilation": (1,) * spatial_rank}
    return _convolve(strips, jnp.concatenate(jnp.split(kernel, count), -2), params | unpadded)


def _padded(inputs: jax.Array, params: Params) -> jax.Array:
    """Applies the convolution's padding and the dilation of its inputs."""
    per_axis = zip(params["padding"], params["lhs_dilation"], strict=True)
    spatial = [(low, high, dilation - 1) for (low, high), dilation in per_axis]
    return lax.pad(inputs, jnp.zeros((), inputs.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])


def _strided_slice(
    inputs: jax.Array, corner: jax.Array | np.ndarray, shape: Sequence[int], strides: Sequence[int]
) -> jax.Array:
    """Takes `shape` positions from `corner` on, `strides` apart, with all examples and channels."""
    for axis, (start, count, stride) in enumerate(zip(corner, shape, strides, strict=True), start=1):
        span = lax.dynamic_slice_in_dim(inputs, start, (count - 1) * stride + 1, axis)
        inputs = lax.slice_in_dim(span, 0, None, stride, axis)
    return inputs
