"""Operators that draw random numbers. Each rule takes a key first."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def dropout(key: Array, x: Array, p: float, train: bool) -> Array:
    if not train or p == 0:
        return x
    if p == 1:
        return jnp.zeros_like(x)
    return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)


def _bernoulli(key: Array, x: Array, p: ArrayLike | None = None) -> Array:
    return jax.random.bernoulli(key, x if p is None else p, x.shape)


def _normal(key: Array, mean: ArrayLike, std: ArrayLike = 1.0, size: Sequence[int] | None = None) -> Array:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if size is None else size
    return jax.lax.stop_gradient(jax.random.normal(key, shape) * std + mean)


def _randint(key: Array, *arguments: Any) -> Array:
    *low, high, size = arguments
    return jax.random.randint(key, size, low[0] if low else 0, high)


def _multinomial(key: Array, weights: Array, num_samples: int, replacement: bool = False) -> Array:
    shape = (num_samples, *weights.shape[:-1])
    return jnp.moveaxis(
        jax.random.categorical(key, jnp.log(weights), shape=shape, replace=replacement), 0, -1
    )


RULES: dict[str, Callable[..., Any]] = {
    "dropout": dropout,
    "bernoulli": _bernoulli,
    "rand": jax.random.uniform,
    "rand_like": lambda key, x: jax.random.uniform(key, x.shape),
    "uniform": lambda key, x, low=0.0, high=1.0: jax.random.uniform(key, x.shape, minval=low, maxval=high),
    "randn": jax.random.normal,
    "randn_like": lambda key, x: jax.random.normal(key, x.shape),
    "normal": _normal,
    "normal_functional": lambda key, x, mean=0.0, std=1.0: _normal(key, mean, std, x.shape),
    "exponential": lambda key, x, lambd=1.0: jax.random.exponential(key, x.shape) / lambd,
    "randint": _randint,
    "randperm": jax.random.permutation,
    "multinomial": _multinomial,
}
