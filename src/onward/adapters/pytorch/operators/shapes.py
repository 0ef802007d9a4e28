"""Operators that make tensors, or rearrange their elements."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    first, last, _ = slice(start, end).indices(x.shape[dim])
    return jax.lax.slice_in_dim(x, first, max(first, last), step, dim % x.ndim)


def _select(x: Array, dim: int, index: int) -> Array:
    return jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


def _squeeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    if dim is None or x.ndim == 0:
        return x.squeeze()
    axes = [dim] if isinstance(dim, int) else dim
    return x.squeeze([axis for axis in axes if x.shape[axis] == 1])


def _expand(x: Array, size: Sequence[int], *, implicit: bool = False) -> Array:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, size, strict=True)])


def _split_with_sizes(x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(sizes))[:-1], dim)


def _split(x: Array, size: int, dim: int = 0) -> list[Array]:
    return jnp.split(x, list(range(size, x.shape[dim], size)), dim)


def _unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    axis = dimension % x.ndim
    windows = jnp.arange(0, x.shape[axis] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, axis), axis + 1, -1)


def _cat(tensors: list[Array], dim: int = 0) -> Array:
    kept = [each for each in tensors if each.shape != (0,)]  # PyTorch lets an empty vector go with any shape.
    return jnp.concatenate(kept or tensors, dim if kept else 0)


def _roll(x: Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> Array:
    return jnp.roll(x, tuple(shifts), tuple(dims)) if dims else jnp.roll(x, shifts[0])


def _pad(x: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Array:
    """PyTorch lists the amounts from the last axis to the first, and a negative amount crops."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    widths = [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
    if mode == "constant":
        return jax.lax.pad(x, jnp.asarray(value or 0, x.dtype), [(*pair, 0) for pair in widths])
    padded = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in widths], _PADDING_MODES[mode])
    return jax.lax.pad(padded, x.dtype.type(0), [(min(low, 0), min(high, 0), 0) for low, high in widths])


def _copy(x: Array, source: ArrayLike, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(jnp.asarray(source), x.shape)


def _same(x: Array) -> Array:
    return x


def _filled_like(value: float) -> Callable[..., Array]:
    return lambda x: jnp.full_like(x, value)


def _new_filled(value: float) -> Callable[..., Array]:
    return lambda x, size, stride=None: jnp.full(size, value)


RULES: dict[str, Callable[..., Any]] = {
    # Views
    "alias": _same,
    "detach": jax.lax.stop_gradient,
    "view": jnp.reshape,
    "_reshape_alias": lambda x, size, stride: x.reshape(size),
    "t": jnp.transpose,
    "transpose": lambda x, dim0, dim1: jnp.swapaxes(x, dim0, dim1) if x.ndim else x,
    "permute": jnp.transpose,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "expand": _expand,
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    "unfold": _unfold,
    # Copies
    "clone": _same,
    "_to_copy": _same,
    "_unsafe_view": jnp.reshape,
    "unsafe_split": _split,
    "copy": _copy,
    "fill": _copy,
    "zero": jnp.zeros_like,
    "cat": _cat,
    "stack": lambda tensors, dim=0: jnp.stack(tensors, dim),
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": _roll,
    "tril": lambda x, diagonal=0: jnp.tril(x, diagonal),
    "triu": lambda x, diagonal=0: jnp.triu(x, diagonal),
    "pad": _pad,
    "constant_pad_nd": lambda x, pad, value=0: _pad(x, pad, value=value),
    # New tensors
    "arange": jnp.arange,
    "linspace": jnp.linspace,
    "eye": jnp.eye,
    "empty": jnp.zeros,
    "empty_strided": lambda size, stride: jnp.zeros(size),
    "zeros": jnp.zeros,
    "ones": jnp.ones,
    "full": jnp.full,
    "empty_like": _filled_like(0),
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "full_like": jnp.full_like,
    "new_empty": _new_filled(0),
    "new_empty_strided": _new_filled(0),
    "new_zeros": _new_filled(0),
    "new_ones": _new_filled(1),
    "new_full": lambda x, size, fill_value: jnp.full(size, fill_value),
}
