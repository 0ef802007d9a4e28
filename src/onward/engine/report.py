"""What an update tells the host, whenever the host cares to look."""

from typing import TypedDict

import jax

from onward.metrics import Tallies
from onward.pictures import Images
from onward.trees import Arrays

APPLIED, SKIPPED, HALTED, OVERFLOWED = range(4)


class Report(TypedDict):
    metrics: Arrays
    tallies: Tallies
    examples: Arrays
    images: dict[str, Images]
    unreached: dict[str, None]  # The weights that get no gradient. Only its keys count, so it costs nothing.
    lr: jax.Array
    grad_norm: jax.Array
    outcome: jax.Array
