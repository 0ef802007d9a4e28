"""Gradient clipping. It keeps no state, so a checkpoint fits with or without it."""

import jax
import jax.numpy as jnp

from onward.optim.settings import Clip
from onward.utils.trees import Arrays, squared_norm


def clipped(gradients: Arrays, clip: Clip) -> Arrays:
    if clip.value:
        gradients = {name: jnp.clip(g, -clip.value, clip.value) for name, g in gradients.items()}
    if clip.tensor_norm:
        gradients = {name: _capped(g, squared_norm(g), clip.tensor_norm) for name, g in gradients.items()}
    if clip.global_norm:
        total = squared_norm(gradients)
        gradients = {name: _capped(g, total, clip.global_norm) for name, g in gradients.items()}
    return gradients


def _capped(gradient: jax.Array, squares: jax.Array, limit: float) -> jax.Array:
    return (gradient * (limit / jnp.maximum(jnp.sqrt(squares), limit))).astype(gradient.dtype)
