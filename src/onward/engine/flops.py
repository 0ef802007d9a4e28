"""Counts the arithmetic in a program's matrix products and convolutions.

XLA's own estimate counts a loop's body once, and so misses most of an RNN or of microbatches.
"""

import math
from typing import Any

import jax
from jax.extend import core

from onward.cpu.parts import product_flops
from onward.engine.dataflow import without_dead_code
from onward.engine.gradients import WEIGHING

_RECOMPUTING = "rematted_computation"  # JAX puts this in the names of what `jax.checkpoint` repeats.


def count_flops(jaxpr: core.Jaxpr, with_recomputation: bool = True) -> int:
    """Counts two for each multiply-add that the results depend on. A `while_loop` counts as one round."""
    live_jaxpr, _ = without_dead_code(jaxpr)
    # The compiler usually drops the model from the weighing.
    return _count(live_jaxpr, (WEIGHING,) if with_recomputation else (WEIGHING, _RECOMPUTING))


def live_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """Returns for each of a program's inputs whether its results depend on it."""
    _, is_live = without_dead_code(jaxpr)
    return is_live


def _count(jaxpr: core.Jaxpr, left_out: tuple[str, ...]) -> int:
    return sum(_count_equation(equation, left_out) for equation in jaxpr.eqns)


def _count_equation(equation: Any, left_out: tuple[str, ...]) -> int:
    params = equation.params
    names = str(equation.source_info.name_stack)
    if any(name in names for name in left_out):
        return 0
    if equation.primitive is jax.lax.dot_general_p:
        return product_flops(equation)
    if equation.primitive is jax.lax.conv_general_dilated_p:
        kernel = equation.invars[1].aval
        output_channels = kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        per_output = kernel.size // max(1, output_channels)
        # A stride's gradient spreads its input out with zeros, which cost nothing.
        return int(2 * equation.outvars[0].aval.size * per_output // math.prod(params["lhs_dilation"]))
    inner_counts = [_count(inner, left_out) for inner in core.jaxprs_in_params(params)]
    if equation.primitive is jax.lax.cond_p:
        return max(inner_counts)
    if equation.primitive is jax.lax.scan_p:
        return sum(inner_counts) * int(params["length"])
    return sum(inner_counts)
