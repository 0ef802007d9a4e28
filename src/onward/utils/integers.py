"""Integers that JAX would silently wrap around, because it keeps only 32 bits of them."""

from collections.abc import Mapping

import jax
import numpy as np

from onward.errors import UsageError
from onward.utils.trees import PyTree, named_leaves

# The smallest and largest value of integer arrays, and their dtype, by their place among a pytree's leaves.
Ranges = Mapping[int, tuple[int, int, np.dtype]]

_LIMITS = {"i": (-(2**31), 2**31 - 1), "u": (0, 2**32 - 1)}


def integer_ranges(tree: PyTree) -> Ranges:
    """Measures the integer arrays that are on the host. Images of bytes aren't worth the time."""
    ranges = {}
    for place, leaf in enumerate(jax.tree.leaves(tree)):
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "iu":
            continue
        if leaf.size and (leaf.itemsize > 1 or leaf.ndim < 2):
            ranges[place] = int(leaf.min()), int(leaf.max()), leaf.dtype
    return ranges


def overflowing(ranges: Ranges) -> dict[int, int]:
    """Returns a value that a device can't hold, for each array that has one."""
    values = {}
    for place, (low, high, dtype) in ranges.items():
        least, most = _LIMITS[dtype.kind]
        if (low < least or high > most) and not jax.config.values["jax_enable_x64"]:
            values[place] = low if low < least else high
    return values


def describe_overflow(subject: str, value: int) -> str:
    """Says that `subject`, such as "The field 'x'", holds this value, and what to do about it."""
    return (
        f"{subject} has the integer {value}, which doesn't fit in 32 bits. JAX converts int64 to int32, so "
        "the value would overflow and wrap around. Subtract an offset, renumber the values from 0, or "
        "convert them to floats. To keep 64 bits, set the environment variable JAX_ENABLE_X64=1."
    )


def check_integers(tree: PyTree, key: str) -> None:
    """Raises a `UsageError` for the setting `key` if an array in `tree` would wrap around on a device."""
    for place, value in overflowing(integer_ranges(tree)).items():
        name = list(named_leaves(tree))[place]
        raise UsageError(describe_overflow(f"the array {name!r}", value), key)
