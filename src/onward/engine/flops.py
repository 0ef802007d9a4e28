"""Counts the arithmetic in a program's matrix products and convolutions.

XLA's own estimate counts a loop's body once, and so misses most of an RNN or of microbatches.
"""

import math
from typing import Any

import jax
import jax.extend
from jax.interpreters.partial_eval import dce_jaxpr

from onward.engine.gradients import WEIGHING


def count_flops(jaxpr: Any) -> int:
    """Two for each multiply-add that the results depend on. A `while_loop` counts as one round."""
    return _count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr: Any) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Any) -> int:
    params = equation.params
    if WEIGHING in str(equation.source_info.name_stack):  # The compiler usually drops the model from it.
        return 0
    if equation.primitive is jax.lax.dot_general_p:
        summed = (equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        return int(2 * equation.outvars[0].aval.size * math.prod(summed))
    if equation.primitive is jax.lax.conv_general_dilated_p:
        kernel = equation.invars[1].aval
        per_output = kernel.size // max(1, kernel.shape[params["dimension_numbers"].rhs_spec[0]])
        # A stride's gradient spreads its input out with zeros, which cost nothing.
        return int(2 * equation.outvars[0].aval.size * per_output // math.prod(params["lhs_dilation"]))
    inner = [_count(each) for each in jax.extend.core.jaxprs_in_params(params)]
    if equation.primitive is jax.lax.cond_p:
        return max(inner)
    return sum(inner) * int(params["length"] if equation.primitive is jax.lax.scan_p else 1)
