"""Computing in 16 bits over float32 weights."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters.base import cast_real
from onward.engine.settings import Precision
from onward.utils.patterns import matches, select
from onward.utils.trees import Arrays, KeyPath, PyTree, named_leaves, path_name

# In float16 small gradients vanish, so the loss is scaled up by as much as doesn't overflow.
SCALE_COUNTERS = {"loss_scale": np.float32(2**15), "steps_at_scale": np.int32(0)}
_STEPS_BEFORE_DOUBLING = 2000
_LARGEST_SCALE = 2.0**24


def lower_batch(batch: PyTree, precision: Precision, target: str, training: bool) -> PyTree:
    """The batch in the precision to compute in, except for the fields that keep theirs."""
    if precision.compute == "float32":
        return batch
    if training and precision.keep:  # Inputs to predict may well lack the labels.
        select(precision.keep, named_leaves(batch), "precision.keep", "field of the batch")
    keep = precision.keep
    if keep is None:
        keep = [target]
        if isinstance(batch, tuple | list):
            keep += map(str, range(1, len(batch)))

    def lower(path: KeyPath, field: jax.Array) -> PyTree:
        kept = any(matches(pattern, path_name(path)) for pattern in keep)
        return field if kept else cast_real(field, precision.compute)

    return jax.tree.map_with_path(lower, batch)


def next_scale(counters: Mapping[str, jax.Array], applied: jax.Array, overflowed: jax.Array) -> Arrays:
    """The loss scale's counters after an update. An overflow halves it, and a long calm doubles it."""
    if "loss_scale" not in counters:
        return {}
    scale = counters["loss_scale"]
    steps = counters["steps_at_scale"] + applied
    doubles = steps >= _STEPS_BEFORE_DOUBLING
    raised = jnp.where(doubles, jnp.minimum(scale * 2, _LARGEST_SCALE), scale)
    scale = jnp.where(overflowed, scale / 2, raised)
    return {"loss_scale": scale, "steps_at_scale": jnp.where(overflowed | doubles, 0, steps)}
