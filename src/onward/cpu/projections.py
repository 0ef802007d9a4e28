"""Moves the product of a recurrent layer's narrow input into its loop.

Layers usually multiply the inputs of all time steps at once. If an input has only a few features, a time
step computes its own product faster than it could read a stored one.
"""

from typing import Any, NamedTuple

import jax
from jax.extend import core

from onward.cpu.loops import Loop, call_in_place_of, with_loops_replaced

_LEAST_WIDENING = 16  # This is how many outputs the product must have for each feature of its input.


class _Projection(NamedTuple):
    """An operand of a loop that is `steps @ weight + bias`, with a row of `steps` for each time step."""

    product: Any
    bias: list[core.Var]  # It is empty if the layer has none.


def with_projections_inside(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Returns a program with the same results, or this one if there is nothing to move.

    The products before the loops stay in it. XLA deletes those that nothing uses any more.
    """
    if not any(equation.primitive.name == "scan" for equation in program.eqns):
        return program
    producers = {}
    for equation in program.eqns:
        producers.update(dict.fromkeys(equation.outvars, equation))

    def replace(scan: Any, loop: Loop) -> Any:
        projections = _find_projections(scan, loop, producers)
        return _loop_with(projections, scan, loop) if projections else scan

    return with_loops_replaced(program, replace)


def _find_projections(scan: Any, loop: Loop, producers: dict[core.Var, Any]) -> dict[int, _Projection]:
    """Finds the narrow products that a loop runs over, and returns them by their index among its operands."""

    def producer(var: object, primitive: str) -> Any:
        equation = producers.get(var) if isinstance(var, core.Var) else None
        return equation if equation and equation.primitive.name == primitive else None

    projections = {}
    for index in range(loop.carry.stop, len(scan.invars)):
        source = scan.invars[index]
        bias = []
        addition = producer(source, "add")
        if addition and addition.invars[1].aval.shape[:1] == (1,):  # All time steps have the same bias.
            source, *bias = addition.invars
        product = producer(source, "dot_general")
        if product and _is_narrow(product) and source.aval == scan.invars[index].aval:
            projections[index] = _Projection(product, bias)
    return projections


def _is_narrow(product: Any) -> bool:
    steps = product.invars[0].aval
    (summed_axes, _), (batch_axes, _) = product.params["dimension_numbers"]
    if batch_axes or steps.ndim < 2 or tuple(summed_axes) != (steps.ndim - 1,):
        return False
    return bool(product.outvars[0].aval.size >= _LEAST_WIDENING * steps.size)


def _loop_with(projections: dict[int, _Projection], scan: Any, loop: Loop) -> Any:
    """Returns a call of the same loop, which runs over the projections' inputs and multiplies them itself."""
    operands = list(scan.invars)
    weights = {}
    for index, (product, bias) in projections.items():
        operands[index], weight = product.invars
        weights[index] = [weight, *bias]

    def run(operands: list[jax.Array], weights: dict[int, list[jax.Array]]) -> list[jax.Array]:
        def body(*given: jax.Array) -> Any:
            inputs = list(given)
            for index, projection in projections.items():
                inputs[index] = _project(projection.product, inputs[index], *weights[index])
            return core.jaxpr_as_fun(loop.body)(*inputs)

        carry, outputs = loop.run(body, operands)
        return [*carry, *outputs]

    return call_in_place_of(scan, run, operands, weights)


def _project(product: Any, row: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Computes one time step's row of a projection."""
    (_, weight_axes), no_batch = product.params["dimension_numbers"]
    numbers = ((row.ndim - 1,), weight_axes), no_batch
    result = product.primitive.bind(row, weight, **product.params | {"dimension_numbers": numbers})
    return result if bias is None else result + bias[0]  # type: ignore[no-any-return]
