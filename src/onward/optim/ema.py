"""The EMA of the weights, debiased as Adam's moments are, so that the initial weights have no share in it."""

import jax
import jax.numpy as jnp
import optax

from onward.utils.trees import Arrays, widened

# The counter of the weight that has been averaged so far. After t updates it is 1 - decay ** t.
EMA_WEIGHT = "ema_weight"


def next_weight(weight: jax.Array, decay: float) -> jax.Array:
    """Returns the total weight after one more update."""
    return weight + (1 - decay) * (1 - weight)


def updated_ema(ema: Arrays, params: Arrays, weight: jax.Array | None, decay: float) -> Arrays:
    """Averages `params` in, given the total `weight` of what `ema` holds.

    A run of format 2 has no weight. It keeps its very program, since one that multiplied by a weight of 1
    would have other products fused, and so would round differently.
    """
    params = jax.tree.map(widened, params)
    if weight is None:
        return optax.incremental_update(params, ema, 1 - decay)  # type: ignore[no-any-return]
    share = (1 - decay) / next_weight(weight, decay)
    # An infinite weight, as in a mask, would become NaN where the first update multiplies it by 0.
    kept = {name: jnp.where(weight == 0, 0, mean) for name, mean in ema.items()}
    return optax.incremental_update(params, kept, share)  # type: ignore[no-any-return]
