"""Gives each core its own part of the batch, for models whose time goes into a recurrent layer.

XLA spreads only large operations over the cores, and a time step has none. With a CPU device for each part,
the parts go through all time steps side by side. The compiler divides the update as it does for GPUs, so
BatchNorm, masks and random draws still see the whole batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

# With fewer rows in a part, a time step mostly reads the weights. A second core is worth that, though.
_ROWS_IN_PART = 32
_LEAST_ROWS_IN_HALF = 16
_MOST_PARTS = 4
_LEAST_STEPS = 16  # A shorter loop is likely to be over layers.
_SMALL_PRODUCT = 2**25  # In FLOPs. XLA divides a larger product among the cores by itself.
_LEAST_FLOPS = 10**9  # A shorter update gains more from sharing a call with others.
_LEAST_SHARE = 0.2  # Of all FLOPs. The other operations gain nothing, and lose a little.
_FLOPS_PER_BYTE = 50  # Of the state, which every part holds and updates in full.
CALLS_OF_OTHER_CODE = ("pure_callback", "ffi_call", "pallas_call")  # These are names of JAX's primitives.


def are_parts_allowed() -> bool:
    """They aren't while the user has set a mesh, or has turned `jit` off to look at a loss's values."""
    is_debugging = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return jax.sharding.get_abstract_mesh().empty and not is_debugging


def count_parts(jaxpr: core.Jaxpr, rows: int, state_bytes: int, all_flops: Callable[[], int]) -> int:
    """Returns into how many parts to divide the batch of an update. It goes by shapes alone.

    Args:
        jaxpr: The update for the whole batch.
        rows: The examples in the batch.
        state_bytes: The size of the training state.
        all_flops: Counts the update's FLOPs, which takes a while for a large model.
    """
    if rows < 2 * _LEAST_ROWS_IN_HALF:
        return 1
    flops = _recurrent_flops(jaxpr, rows, steps=1)
    if flops < max(_LEAST_FLOPS, _FLOPS_PER_BYTE * state_bytes) or flops < _LEAST_SHARE * all_flops():
        return 1
    if jaxpr.effects or _calls_other_code(jaxpr):
        return 1
    most = min(_MOST_PARTS, max(2, rows // _ROWS_IN_PART))
    return max(count for count in range(1, most + 1) if rows % count == 0)


def _calls_other_code(jaxpr: core.Jaxpr) -> bool:
    """If such code fails or is slow in one part, the others wait for it until XLA ends the process."""
    if any(equation.primitive.name in CALLS_OF_OTHER_CODE for equation in jaxpr.eqns):
        return True
    return any(map(_calls_other_code, core.subjaxprs(jaxpr)))


def _recurrent_flops(jaxpr: Any, rows: int, steps: int) -> int:
    """Counts the small products of all examples that a long loop repeats. `steps` is that loop's length."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general" and steps >= _LEAST_STEPS:
            flops = product_flops(equation)
            if flops <= _SMALL_PRODUCT and rows in equation.outvars[0].aval.shape:
                total += steps * flops
        inner_steps = steps * equation.params["length"] if name == "scan" else steps
        for inner in core.jaxprs_in_params(equation.params):
            total += _recurrent_flops(inner, rows, inner_steps)
    return total


def product_flops(equation: Any) -> int:
    """Counts two for each multiply-add of a `dot_general`."""
    (summed_axes, _), _ = equation.params["dimension_numbers"]
    per_output = math.prod(equation.invars[0].aval.shape[axis] for axis in summed_axes)
    return int(2 * equation.outvars[0].aval.size * per_output)


@functools.cache
def devices_for(parts: int) -> list[Any]:
    """Returns CPU devices that only Onward knows of, so that `jax.devices()` stays as it is.

    It returns none if JAX has moved the private function that makes them.
    """
    try:
        from jaxlib.xla_client import make_cpu_client
    except ImportError:
        return []
    return list(make_cpu_client(num_devices=parts).devices())
