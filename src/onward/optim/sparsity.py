"""Targeted dropout (Gomez et al. 2019), and the magnitude pruning that it prepares a model for."""

import math
import zlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onward.duration import Horizon, Span
from onward.errors import UsageError
from onward.optim.settings import Kernels, TargetedDropout
from onward.utils.patterns import select
from onward.utils.ranking import least, share_of
from onward.utils.trees import Arrays, Kernel


def choose_kernels(choice: Kernels, kernels: Mapping[str, Kernel], key: str) -> dict[str, Kernel]:
    prefix, kind = key and f"{key}.", "dense or conv kernel"
    chosen = select(choice.match, kernels, f"{prefix}match", kind)
    chosen -= select(choice.exclude, kernels, f"{prefix}exclude", kind)
    if not chosen:
        raise UsageError("no kernel is left. Exclude less, or match more.", f"{prefix}exclude")
    return {name: axes for name, axes in kernels.items() if name in chosen}


def prune(kernel: jax.Array, axes: Kernel, fraction: float, by: str) -> jax.Array:
    return jnp.where(_weakest(kernel, axes, fraction, by), 0, kernel)


def drop_masks(
    settings: TargetedDropout,
    weights: Arrays,
    kernels: Mapping[str, Kernel],
    key: jax.Array,
    step: jax.Array,
    horizon: Horizon,
) -> Arrays:
    """For each kernel, what is zeroed in this step."""

    def ramped(value: float, ramp: Span | None, name: str) -> ArrayLike:
        steps = horizon.steps(ramp, f"targeted_dropout.{name}")
        return value * jnp.minimum(step / steps, 1) if steps else value

    gamma = ramped(settings.gamma, settings.gamma_ramp, "gamma_ramp")
    alpha = ramped(settings.alpha, settings.alpha_ramp, "alpha_ramp")
    masks = {}
    for name, axes in kernels.items():
        candidates = _weakest(weights[name], axes, gamma, settings.by)
        own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
        masks[name] = candidates & jax.random.bernoulli(own_key, alpha, candidates.shape)
    return masks


def _weakest(kernel: jax.Array, axes: Kernel, fraction: ArrayLike, by: str) -> jax.Array:
    """Each unit's least weights, or each layer's least units with length 1 along the inputs."""
    magnitudes = jnp.abs(kernel).astype(jnp.float32)
    if by == "weight":
        return _least_along(magnitudes, axes.inputs, fraction)
    norms = (magnitudes**2).sum(axes.inputs, keepdims=True)
    return _least_along(norms, tuple(range(axes.stack, kernel.ndim)), fraction)


def _least_along(scores: jax.Array, axes: tuple[int, ...], fraction: ArrayLike) -> jax.Array:
    front, rivals = tuple(range(len(axes))), math.prod(scores.shape[axis] for axis in axes)
    moved = jnp.moveaxis(scores, axes, front)
    marked = least(moved.reshape(rivals, -1), share_of(rivals, fraction))
    return jnp.moveaxis(marked.reshape(moved.shape), front, axes)
