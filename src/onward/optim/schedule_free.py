"""The weights that a schedule-free optimizer is evaluated at (Defazio et al. 2024).

Such an optimizer trains at `y = b1 * x + (1 - b1) * z`, but its result is `x`. Optax keeps `z` and `b1` in
its state. They are found here by their names, so that a checkpoint can be read without the optimizer, and
however deeply a chain or parameter groups have nested them.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

_STATE_FIELDS = ("b1", "weight_sum", "max_lr")  # With `z`, these mark Optax's `ScheduleFreeState`.


def find_iterates(optimizer: Collection[str]) -> dict[str, tuple[str, str]]:
    """Maps each weight that is trained schedule-free to the names of its `z` and `b1`.

    Args:
        optimizer: The names of the optimizer's arrays.
    """
    iterates = {}
    for prefix in [name.removesuffix("weight_sum") for name in optimizer if name.endswith("weight_sum")]:
        if not all(prefix + field in optimizer for field in _STATE_FIELDS):
            continue
        for name in optimizer:
            if name == f"{prefix}z":  # The model is a bare array.
                iterates["value"] = name, f"{prefix}b1"
            elif name.startswith(f"{prefix}z/"):
                iterates[name.removeprefix(f"{prefix}z/")] = name, f"{prefix}b1"
    return iterates


def evaluation_weights(weights: Mapping[str, Any], optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `x` for each weight that is trained schedule-free. It takes NumPy's arrays or JAX's."""
    iterates = find_iterates(optimizer).items()
    return {name: evaluation_weight(weights[name], optimizer[z], optimizer[b1]) for name, (z, b1) in iterates}


def evaluation_weight(y: Any, z: Any, b1: Any) -> Any:
    """Returns `x` for one weight."""
    dtype = y.dtype if y.dtype.itemsize >= 4 else np.float32
    b1 = b1.astype(dtype)
    # In this form, `x` is exactly `y` before the first update.
    lead = y.astype(dtype) - z.astype(dtype)
    return (y.astype(dtype) + lead * ((1 - b1) / b1)).astype(y.dtype)
