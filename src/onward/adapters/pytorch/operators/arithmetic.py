"""Elementwise operators, reductions and matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from onward.utils.trees import widened

Dims = int | Sequence[int] | None


def _add(x: Array, other: ArrayLike, alpha: float = 1) -> Array:
    return x + other if alpha == 1 else x + alpha * other


def _sub(x: Array, other: ArrayLike, alpha: float = 1) -> Array:
    return x - other if alpha == 1 else x - alpha * other


def _div(x: Array, other: ArrayLike, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    return jnp.sign(x) * jnp.sign(other) * (jnp.abs(x) // jnp.abs(other))


def _pow(x: ArrayLike, exponent: Any) -> Array:
    if isinstance(exponent, float) and exponent.is_integer() and exponent >= 0:
        exponent = int(exponent)  # Multiplying is much faster than the general power.
    return jnp.power(x, exponent)


def _abs(x: Array) -> Array:
    return (
        jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x)
    )  # PyTorch's gradient at 0 is 0, and JAX's is 1.


def _clamp(x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    # At a limit, PyTorch passes the whole gradient on, where `jnp.clip` would pass half.
    if min is not None:
        x = jnp.where(x < min, min, x)
    if max is not None:
        x = jnp.where(x > max, max, x)
    return x


def _hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """To PyTorch, an empty list means all axes, and a scalar has an axis 0."""
    axes = (dim,) if isinstance(dim, int) else tuple(dim or ())
    return axes if axes and x.ndim else None


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return reduce(x, axis=_axes(x, dim), keepdims=keepdim)

    return rule


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def rule(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return find(x, axis=dim if x.ndim else None, keepdims=keepdim)

    return rule


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array], pair: Callable[..., Array]) -> Any:
    """`max` or `min`: of everything, of two tensors, or along an axis together with its position."""

    def rule(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x)
        if not isinstance(dim, int):
            return pair(x, dim)
        indices = find(x, axis=dim, keepdims=True)
        values = jnp.take_along_axis(x, indices, dim)  # In a tie, only that position gets a gradient.
        return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))

    return rule


def _var(
    x: Array,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Array:
    if isinstance(dim, bool):  # This is the overload without axes.
        dim, unbiased = None, dim
    lost = int(unbiased) if correction is None else correction
    return jnp.var(x, _axes(x, dim), correction=lost, keepdims=keepdim)


def _var_mean(x: Array, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **options: Any) -> Any:
    axes = None if isinstance(dim, bool) else _axes(x, dim)
    return _var(x, dim, unbiased, keepdim, **options), x.mean(axes, keepdims=keepdim)


def _vector_norm(x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    axes = _axes(x, dim)
    sizes = _abs(widened(x))
    if ord == 0:
        return (sizes != 0).sum(axes, keepdims=keepdim)
    if math.isinf(ord):
        return (jnp.max if ord > 0 else jnp.min)(sizes, axes, keepdims=keepdim)
    total = _pow(sizes, ord).sum(axes, keepdims=keepdim)
    # The root has no gradient at 0, where PyTorch takes 0.
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / ord))


def _along(function: Callable[..., Array]) -> Callable[..., Array]:
    """A softmax, which is worked out in at least float32."""
    return lambda x, dim, half_to_float=False: function(widened(x), axis=dim if x.ndim else None)


def _sort(x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    indices = jnp.argsort(x, axis=dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, indices, dim), indices


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    scores = jnp.moveaxis(x if largest else -x, dim, -1)
    indices = jnp.moveaxis(jax.lax.top_k(scores, k)[1], -1, dim)
    return jnp.take_along_axis(x, indices, dim), indices


def _add_product(x: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else _add(product, x, beta)  # With a beta of 0, even a NaN in `x` is ignored.


def _einsum(equation: str, operands: list[Array], *, path: object = None) -> Array:
    return jnp.einsum(equation, *operands)


# JAX has these under the same names, with the same meaning.
SAME_IN_JAX = [
    *(
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cos",
        "cosh",
        "sin",
        "sinh",
        "tan",
        "tanh",
    ),
    *("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "logaddexp", "sqrt", "reciprocal", "hypot"),
    *("ceil", "floor", "trunc", "sign", "fmod", "remainder", "floor_divide", "maximum", "minimum"),
    *("isfinite", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "matmul", "dot", "where"),
]

RULES: dict[str, Callable[..., Any]] = {name: getattr(jnp, name) for name in SAME_IN_JAX} | {
    "add": _add,
    "sub": _sub,
    "rsub": lambda x, other, alpha=1: _sub(other, x, alpha),
    "mul": jnp.multiply,
    "div": _div,
    "neg": jnp.negative,
    "abs": _abs,
    "pow": _pow,
    "rsqrt": lambda x: jax.lax.rsqrt(widened(x)),
    "round": lambda x, *, decimals=0: jnp.round(x, decimals),
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "erfinv": jax.scipy.special.erfinv,
    "lgamma": jax.scipy.special.gammaln,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value).astype(x.dtype), x),
    # Activations
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, negative_slope=0.01: jnp.where(x > 0, x, negative_slope * x),
    "sigmoid": lambda x: jax.nn.sigmoid(widened(x)),
    "silu": jax.checkpoint(jax.nn.silu),  # As in PyTorch, the backward pass keeps only its input.
    "gelu": lambda x, *, approximate="none": jax.nn.gelu(x, approximate=approximate == "tanh"),
    "elu": _elu,
    "hardtanh": _hardtanh,
    "softplus": _softplus,
    "_softmax": _along(jax.nn.softmax),
    "_log_softmax": _along(jax.nn.log_softmax),
    # Reductions
    "sum": _reduction(jnp.sum),
    "mean": _reduction(jnp.mean),
    "prod": _reduction(jnp.prod),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "any": _reduction(jnp.any),
    "all": _reduction(jnp.all),
    "logsumexp": _reduction(jax.nn.logsumexp),
    "argmax": _position(jnp.argmax),
    "argmin": _position(jnp.argmin),
    "max": _extreme(jnp.max, jnp.argmax, jnp.maximum),
    "min": _extreme(jnp.min, jnp.argmin, jnp.minimum),
    "var": _var,
    "std": lambda *arguments, **options: jnp.sqrt(_var(*arguments, **options)),
    "var_mean": _var_mean,
    "linalg_vector_norm": _vector_norm,
    "cumsum": jnp.cumsum,
    "cumprod": jnp.cumprod,
    "sort": _sort,
    "topk": _topk,
    # Products
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "mv": jnp.matmul,
    "addmm": _add_product,
    "baddbmm": _add_product,
    "einsum": _einsum,
}
