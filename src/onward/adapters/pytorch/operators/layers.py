"""The operators behind `torch.nn`'s layers: dense, convolution, pooling, normalization and attention."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onward.adapters.pytorch.operators.sampling import dropout
from onward.utils.trees import widened

Sizes = Sequence[int]


class WithUpdates(NamedTuple):
    """An operator's result, and the new values of the arguments that it changes, by their position."""

    result: Array
    updates: dict[int, Array]


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    product = jax.lax.dot_general(x, weight, (((x.ndim - 1,), (weight.ndim - 1,)), ((), ())))
    return product if bias is None else product + bias


def _each(sizes: Sizes | int, count: int) -> list[int]:
    """One size may stand for all spatial axes."""
    return np.broadcast_to(sizes, count).tolist()  # type: ignore[no-any-return]


def _per_channel(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    count = weight.ndim - 2
    stride, padding, dilation = (_each(sizes, count) for sizes in (stride, padding, dilation))
    convolve = functools.partial(
        jax.lax.conv_general_dilated, rhs_dilation=dilation, feature_group_count=groups
    )
    if transposed:
        # This is a convolution of the spread-out input, with a mirrored kernel from outputs to inputs.
        window = weight.shape[2:]
        kernel = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(kernel.reshape(-1, kernel.shape[2], *window), range(2, weight.ndim))
        margins = np.multiply(dilation, np.subtract(window, 1)) - padding
        widths = list(zip(margins.tolist(), (margins + output_padding).tolist(), strict=True))
        result = convolve(x, kernel, [1] * count, widths, lhs_dilation=stride)
    else:
        result = convolve(x, weight, stride, [(size, size) for size in padding])
    return result if bias is None else result + _per_channel(bias, result)


class _Windows:
    """Where a pooling layer's windows lie, along the last axes of an array."""

    def __init__(
        self,
        count: int,
        x: Array,
        size: Sizes,
        stride: Sizes,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        lead = x.ndim - count
        self.size = [1] * lead + _each(size, count)
        self.stride = [1] * lead + _each(stride or size, count)
        self.padding = [0] * lead + _each(padding, count)
        self.dilation = [1] * lead + _each(dilation, count)
        self.overhang = [0] * x.ndim  # With `ceil_mode`, the last window may reach beyond the padding.
        for axis in range(lead, x.ndim) if ceil_mode else ():
            extent = self.dilation[axis] * (self.size[axis] - 1) + 1
            room = x.shape[axis] + 2 * self.padding[axis] - extent
            last_start = math.ceil(room / self.stride[axis]) * self.stride[axis]
            if last_start < x.shape[axis] + self.padding[axis]:  # It must begin inside the input.
                self.overhang[axis] = last_start - room

    def reduce(self, x: Array, initial: Any, combine: Callable[..., Array], padded: bool = True) -> Array:
        padding = self.padding if padded else [0] * x.ndim
        widths = [(low, low + extra) for low, extra in zip(padding, self.overhang, strict=True)]
        start = np.array(initial, x.dtype)
        return jax.lax.reduce_window(x, start, combine, self.size, self.stride, widths, None, self.dilation)  # type: ignore[no-any-return]


def _max_pool(
    count: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Array:
    if max(dilation) > 1:  # JAX has no gradient for it.
        raise NotImplementedError("dilation")
    windows = _Windows(count, x, kernel_size, stride, padding, dilation, ceil_mode)
    return windows.reduce(x, -np.inf, jax.lax.max)


def _avg_pool(
    count: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    windows = _Windows(count, x, kernel_size, stride, padding, (1,), ceil_mode)
    sums = windows.reduce(widened(x), 0, jax.lax.add)
    if divisor_override:
        return sums / divisor_override
    counted = jnp.ones((1,) * (x.ndim - count) + x.shape[-count:], sums.dtype)
    if count_include_pad:
        counted = jnp.pad(counted, [(size, size) for size in windows.padding], constant_values=1)
    return sums / windows.reduce(counted, 0, jax.lax.add, padded=not count_include_pad)


def _adaptive_pool(reduce: Callable[..., Array], x: Array, output_size: Sizes) -> Array:
    for axis, bins in enumerate(output_size, start=x.ndim - len(output_size)):
        length = x.shape[axis]
        if length % bins == 0:
            x = reduce(x.reshape(*x.shape[:axis], bins, length // bins, *x.shape[axis + 1 :]), axis + 1)
            continue
        edges = [(place * length // bins, math.ceil((place + 1) * length / bins)) for place in range(bins)]
        x = jnp.stack([reduce(jax.lax.slice_in_dim(x, *edge, axis=axis), axis) for edge in edges], axis)
    return x


def _adaptive_max_pool(x: Array, output_size: Sizes) -> tuple[Array, None]:
    return _adaptive_pool(jnp.max, x, output_size), None  # The positions are refused if anything reads them.


def _normalized(x: Array, axes: Sequence[int], eps: float) -> Array:
    x = widened(x)
    centred = x - x.mean(tuple(axes), keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(tuple(axes), keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None, by_channel: bool) -> Array:
    if weight is not None:
        x = x * (_per_channel(weight, x) if by_channel else weight)
    if bias is not None:
        x = x + (_per_channel(bias, x) if by_channel else bias)
    return x


def _layer_norm(
    x: Array,
    normalized_shape: Sizes,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    return _affine(_normalized(x, range(-len(normalized_shape), 0), eps), weight, bias, by_channel=False)


def _rms_norm(
    x: Array, normalized_shape: Sizes, weight: Array | None = None, eps: float | None = None
) -> Array:
    x = widened(x)
    squares = (x**2).mean(tuple(range(-len(normalized_shape), 0)), keepdims=True)
    scale = jax.lax.rsqrt(squares + (np.finfo(x.dtype).eps if eps is None else eps))
    return _affine(x * scale, weight, None, by_channel=False)


def _group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Array:
    grouped = _normalized(x.reshape(x.shape[0], num_groups, -1), [2], eps)
    return _affine(grouped.reshape(x.shape), weight, bias, by_channel=True)


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> WithUpdates:
    x = widened(x)
    mean, var = running_mean, running_var
    axes = (0, *range(2, x.ndim))
    if training or mean is None or var is None:
        mean = x.mean(axes)
        var = x.var(axes)
    updates = {}
    if training and running_mean is not None and running_var is not None:
        count = x.shape[0] * math.prod(x.shape[2:])
        # PyTorch normalizes by the biased variance, but keeps the unbiased one.
        updates[3] = running_mean + momentum * (mean - running_mean)
        updates[4] = running_var + momentum * (var * count / (count - 1) - running_var)
    scale = _affine(jax.lax.rsqrt(var + eps), weight, None, by_channel=False)
    result = _affine(x - _per_channel(mean, x), scale, bias, by_channel=True)
    return WithUpdates(result, jax.lax.stop_gradient(updates))


def _attention(
    random_key: Array,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if enable_gqa:
        key = jnp.repeat(key, query.shape[-3] // key.shape[-3], axis=-3)
        value = jnp.repeat(value, query.shape[-3] // value.shape[-3], axis=-3)
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    scores = widened(jnp.einsum("...qd,...kd->...qk", query, key)) * scale
    if is_causal:
        attn_mask = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool)
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = jnp.where(attn_mask, scores, -jnp.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    sees_nothing = jnp.isneginf(scores).all(-1, keepdims=True)  # Such a query gives zeros, and not NaN.
    weights = jax.nn.softmax(jnp.where(sees_nothing, 0, scores))
    weights = dropout(random_key, weights, dropout_p, train=True)
    return jnp.where(sees_nothing, 0, weights.astype(value.dtype) @ value)


def _lean_attention(
    random_key: Array, query: Array, key: Array, value: Array, *args: Any, **kwargs: Any
) -> Any:
    """Like PyTorch's fused kernel, it keeps no attention weights for the backward pass."""

    def attend(query: Array, key: Array, value: Array) -> Array:
        return _attention(random_key, query, key, value, *args, **kwargs)

    return jax.checkpoint(attend)(query, key, value)


RULES: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "convolution": _convolution,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
for _count in (1, 2, 3):
    RULES[f"max_pool{_count}d"] = functools.partial(_max_pool, _count)
    RULES[f"avg_pool{_count}d"] = functools.partial(_avg_pool, _count)
    RULES[f"adaptive_avg_pool{_count}d"] = functools.partial(_adaptive_pool, jnp.mean)
    RULES[f"adaptive_max_pool{_count}d"] = _adaptive_max_pool

RANDOM_RULES: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": _lean_attention}
