"""Random keys, each a function of the seed, a purpose and an index."""

from enum import IntEnum

import jax
from jax.typing import ArrayLike


class Purpose(IntEnum):
    """The numbers are part of every saved run: changing one changes its draws."""

    BUILD = 0
    TRAIN = 1
    EVALUATE = 2
    TARGETED_DROPOUT = 3


def derive_key(seed: ArrayLike, purpose: Purpose, index: ArrayLike = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), int(purpose)), index)
