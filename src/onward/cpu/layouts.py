"""Keeps images with their channels last between the layers of a model that is written with channels first.

XLA's fast convolutions take only that layout. Without this pass, each of them transposes its input and its
result, and pooling and normalization run along the slow axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

Order = tuple[int, ...]

# These are the names of JAX's primitives. Any other operation gets its operands in the model's own layout.
ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "convert_element_type", "div", "eq", "erf", "erfc", "exp", "expm1", "ge",
    "gt", "integer_pow", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not",
    "one_minus_square", "or", "rsqrt", "select_n", "sqrt", "square", "stop_gradient", "sub", "tanh",
})  # fmt: skip
WINDOWED = frozenset({"reduce_window_max", "reduce_window_sum", "select_and_scatter_add"})
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # The values name the parameter with the body.
_PER_AXIS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")


class _Moved(NamedTuple):
    """Stands for an array `x`, and holds `x.transpose(order)`."""

    array: jax.Array
    order: Order


Value = Any  # An array, a scalar or a `_Moved`.


def with_channels_last(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Returns a program with the same inputs and results, or this one if there is nothing to move."""
    if program.effects or not any(map(_has_channels_first, program.eqns)):
        return program

    def run(*operands: jax.Array) -> list[jax.Array]:
        return [_in_order(result) for result in _evaluate(program, operands)]

    return jax.make_jaxpr(run)(*program.in_avals)


def _has_channels_first(equation: core.JaxprEqn) -> bool:
    """Finds a convolution that goes from examples to examples. A weight's gradient has other roles."""
    if equation.primitive.name != "conv_general_dilated":
        return False
    numbers = equation.params["dimension_numbers"]
    return len(numbers.lhs_spec) > 2 and numbers.lhs_spec[:2] == numbers.out_spec[:2] == (0, 1)


def _evaluate(program: core.ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *operands], strict=True))

    def read(atom: Any) -> Value:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    name = equation.primitive.name
    params = equation.params
    order = next((each.order for each in operands if isinstance(each, _Moved)), None)
    if _has_channels_first(equation):
        return [_convolve(equation, *operands)]
    if order and name in CALLS:
        return _evaluate(params[CALLS[name]], operands)
    if order and (name in ELEMENTWISE or name in WINDOWED):
        moved = {key: tuple(params[key][axis] for axis in order) for key in _PER_AXIS if key in params}
        arrays = [_in_order(each, order) for each in operands]
        return [_Moved(equation.primitive.bind(*arrays, **params | moved), order)]
    if order and name == "reduce_sum":
        axes = tuple(sorted(order.index(axis) for axis in params["axes"]))
        sums = equation.primitive.bind(operands[0].array, **params | {"axes": axes})
        kept = [axis for axis in order if axis not in params["axes"]]
        return [sums.transpose(np.argsort(kept).tolist())]
    return _as_written(equation, [_in_order(each) for each in operands])


def _convolve(equation: core.JaxprEqn, inputs: Value, kernel: Value) -> _Moved:
    numbers = equation.params["dimension_numbers"]
    last = len(numbers.lhs_spec) - 1
    spec = (0, last, *range(1, last))
    params = equation.params | {"dimension_numbers": lax.ConvDimensionNumbers(spec, numbers.rhs_spec, spec)}
    inputs = _in_order(inputs, (0, *numbers.lhs_spec[2:], 1))
    result = equation.primitive.bind(inputs, _in_order(kernel), **params)
    return _Moved(result, (0, *numbers.out_spec[2:], 1))


def _as_written(equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
    params = equation.primitive.get_bind_params(equation.params)
    results = equation.primitive.bind(*operands, **params)
    return results if equation.primitive.multiple_results else [results]


def _in_order(value: Value, order: Order | None = None) -> Any:
    """Returns the array with its axes in this order, or else in the model's own."""
    if not isinstance(value, _Moved):
        return lax.transpose(value, order) if order and np.ndim(value) else value
    wanted = order or range(len(value.order))
    return lax.transpose(value.array, [value.order.index(axis) for axis in wanted])
