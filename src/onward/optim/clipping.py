"""Gradient clipping. It keeps no state, so a checkpoint fits with or without it."""

import jax
import jax.numpy as jnp

from onward.optim.settings import Clip
from onward.utils.trees import Arrays, squared_norm


def clipped(gradients: Arrays, clip: Clip) -> Arrays:
    """Clips the gradients by value, by each tensor's norm and by the global norm, in that order."""
    if clip.value:
        gradients = {name: jnp.clip(grad, -clip.value, clip.value) for name, grad in gradients.items()}
    if clip.tensor_norm:
        limit = clip.tensor_norm
        gradients = {name: _capped(grad, squared_norm(grad), limit) for name, grad in gradients.items()}
    if clip.global_norm:
        total = squared_norm(gradients)
        gradients = {name: _capped(grad, total, clip.global_norm) for name, grad in gradients.items()}
    return gradients


def _capped(gradient: jax.Array, sum_of_squares: jax.Array, limit: float) -> jax.Array:
    scale = limit / jnp.maximum(jnp.sqrt(sum_of_squares), limit)
    return (gradient * scale).astype(gradient.dtype)
