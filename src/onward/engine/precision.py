"""Computing in 16 bits over float32 weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters.base import cast_real
from onward.engine.settings import Precision
from onward.utils.patterns import matches, select
from onward.utils.trees import Arrays, named_leaves, path_name

# In float16 small gradients vanish, so the loss is scaled up by as much as doesn't overflow.
SCALE_COUNTERS = {"loss_scale": np.float32(2**15), "steps_at_scale": np.int32(0)}
_STEPS_BEFORE_DOUBLING = 2000
_LARGEST_SCALE = 2.0**24


def lower_batch(batch: Any, precision: Precision, target: str, training: bool) -> Any:
    if precision.compute == "float32":
        return batch
    if training and precision.keep:  # Inputs to predict may well lack the labels.
        select(precision.keep, named_leaves(batch), "precision.keep", "field of the batch")
    later_ones = range(1, len(batch)) if isinstance(batch, tuple | list) else ()
    keep = precision.keep if precision.keep is not None else [target, *map(str, later_ones)]

    def lower(path: Any, field: Any) -> Any:
        kept = any(matches(pattern, path_name(path)) for pattern in keep)
        return field if kept else cast_real(field, precision.compute)

    return jax.tree.map_with_path(lower, batch)


def next_scale(counters: Mapping[str, jax.Array], applied: jax.Array, overflowed: jax.Array) -> Arrays:
    if "loss_scale" not in counters:
        return {}
    scale, steps = counters["loss_scale"], counters["steps_at_scale"] + applied
    doubles = steps >= _STEPS_BEFORE_DOUBLING
    scale = jnp.where(
        overflowed, scale / 2, jnp.where(doubles, jnp.minimum(scale * 2, _LARGEST_SCALE), scale)
    )
    return {"loss_scale": scale, "steps_at_scale": jnp.where(overflowed | doubles, 0, steps)}
