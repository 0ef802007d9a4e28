"""Targeted dropout (Gomez et al. 2019), and the magnitude pruning that it prepares a model for."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from onward.duration import Horizon, Span
from onward.errors import UsageError
from onward.optim.settings import Kernels, TargetedDropout
from onward.utils.patterns import Aliases, select
from onward.utils.ranking import least, share_of
from onward.utils.trees import Arrays, Kernel, key_for


def choose_kernels(
    choice: Kernels, kernels: Mapping[str, Kernel], aliases: Aliases, key: str
) -> dict[str, Kernel]:
    """Returns the kernels that `choice` matches and doesn't exclude.

    Raises:
        UsageError: If a pattern matches nothing, or no kernel is left. It names a setting under `key`.
    """
    prefix = f"{key}." if key else ""
    kind = "dense or conv kernel"
    chosen = select(choice.match, kernels, f"{prefix}match", kind, aliases)
    chosen -= select(choice.exclude, kernels, f"{prefix}exclude", kind, aliases)
    if not chosen:
        raise UsageError(
            "every matching kernel is excluded. Remove a pattern from `exclude`, or add one to `match`.",
            f"{prefix}exclude",
        )
    return {name: axes for name, axes in kernels.items() if name in chosen}


def prune(kernel: jax.Array, axes: Kernel, fraction: float, by: str) -> jax.Array:
    """Sets the weakest `fraction` of a kernel to zero, `by` weight or by unit."""
    return jnp.where(_weakest(kernel, axes, fraction, by), 0, kernel)


def drop_masks(
    settings: TargetedDropout,
    weights: Arrays,
    kernels: Mapping[str, Kernel],
    key: jax.Array,
    step: jax.Array,
    horizon: Horizon,
) -> Arrays:
    """Returns a mask for each of the `kernels`, which is true where targeted dropout zeroes it this step."""

    def ramped(value: float, ramp: Span | None, name: str) -> ArrayLike:
        steps = horizon.steps(ramp, f"targeted_dropout.{name}")
        return value * jnp.minimum(step / steps, 1) if steps else value

    gamma = ramped(settings.gamma, settings.gamma_ramp, "gamma_ramp")
    alpha = ramped(settings.alpha, settings.alpha_ramp, "alpha_ramp")
    masks = {}
    for name, axes in kernels.items():
        candidates = _weakest(weights[name], axes, gamma, settings.by)
        masks[name] = candidates & jax.random.bernoulli(key_for(name, key), alpha, candidates.shape)
    return masks


def _weakest(kernel: jax.Array, axes: Kernel, fraction: ArrayLike, by: str) -> jax.Array:
    """Marks each unit's least weights, or each layer's least units. The latter has input axes of length 1."""
    magnitudes = jnp.abs(kernel).astype(jnp.float32)
    if by == "weight":
        return _least_along(magnitudes, axes.inputs, fraction)
    norms = (magnitudes**2).sum(axes.inputs, keepdims=True)
    return _least_along(norms, tuple(range(axes.stack, kernel.ndim)), fraction)


def _least_along(scores: jax.Array, axes: tuple[int, ...], fraction: ArrayLike) -> jax.Array:
    """Marks the least `fraction` of the scores among those that differ only along `axes`."""
    leading_axes = tuple(range(len(axes)))
    group_size = math.prod(scores.shape[axis] for axis in axes)
    moved = jnp.moveaxis(scores, axes, leading_axes)
    marked = least(moved.reshape(group_size, -1), share_of(group_size, fraction))
    return jnp.moveaxis(marked.reshape(moved.shape), leading_axes, axes)
