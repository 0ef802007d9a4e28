"""Moves the product of a recurrent layer's narrow input into its loop.

Layers usually multiply the inputs of all time steps at once. If an input has only a few features, a time
step computes its own product faster than it could read a stored one.
"""

from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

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

    equations = list(program.eqns)
    has_changed = False
    for index, equation in enumerate(program.eqns):
        projections = _find_projections(equation, producers)
        if projections:
            equations[index] = _loop_with(projections, equation)
            has_changed = True
    if not has_changed:
        return program
    return core.ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def _find_projections(loop: Any, producers: dict[core.Var, Any]) -> dict[int, _Projection]:
    """Finds the narrow products that a loop runs over, and returns them by their index among its operands."""
    if loop.primitive.name != "scan" or loop.effects:
        return {}
    body = loop.params["jaxpr"].jaxpr
    if len(loop.invars) != len(body.invars):
        return {}

    def producer(var: object, primitive: str) -> Any:
        equation = producers.get(var) if isinstance(var, core.Var) else None
        return equation if equation and equation.primitive.name == primitive else None

    projections = {}
    for index in _stacked(loop):
        source = loop.invars[index]
        bias = []
        addition = producer(source, "add")
        if addition and addition.invars[1].aval.shape[:1] == (1,):  # All time steps have the same bias.
            source, *bias = addition.invars
        product = producer(source, "dot_general")
        if product and _is_narrow(product) and source.aval == loop.invars[index].aval:
            projections[index] = _Projection(product, bias)
    return projections


def _is_narrow(product: Any) -> bool:
    steps = product.invars[0].aval
    (summed_axes, _), (batch_axes, _) = product.params["dimension_numbers"]
    if batch_axes or steps.ndim < 2 or tuple(summed_axes) != (steps.ndim - 1,):
        return False
    return bool(product.outvars[0].aval.size >= _LEAST_WIDENING * steps.size)


def _stacked(loop: Any) -> list[int]:
    """Returns the indices of the operands that have a row for each time step, which are the last ones."""
    pairs = zip(loop.invars, loop.params["jaxpr"].jaxpr.invars, strict=True)
    return [index for index, (outer, inner) in enumerate(pairs) if outer.aval.ndim > inner.aval.ndim]


def _loop_with(projections: dict[int, _Projection], loop: Any) -> Any:
    """Returns a call of the same loop, which runs over the projections' inputs and multiplies them itself."""
    body = loop.params["jaxpr"]
    stacked = _stacked(loop)
    results = zip(loop.outvars, body.jaxpr.outvars, strict=True)
    carry_count = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in results)
    carry_end = stacked[0]
    carry_start = carry_end - carry_count
    options = {name: loop.params[name] for name in ("length", "reverse", "unroll")}

    operands = list(loop.invars)
    weights = {}
    for index, (product, bias) in projections.items():
        operands[index], weight = product.invars
        weights[index] = [weight, *bias]

    def run(operands: list[jax.Array], weights: dict[int, list[jax.Array]]) -> list[jax.Array]:
        def step(carry: list[jax.Array], rows: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            inputs = [*operands[:carry_start], *carry, *rows]
            for index, projection in projections.items():
                inputs[index] = _project(projection.product, inputs[index], *weights[index])
            outputs = core.jaxpr_as_fun(body)(*inputs)
            return outputs[:carry_count], outputs[carry_count:]

        carry, outputs = lax.scan(step, operands[carry_start:carry_end], operands[carry_end:], **options)
        return [*carry, *outputs]

    arguments = (operands, weights)
    with loop.ctx.manager:
        traced = jax.make_jaxpr(jax.jit(run))(*jax.tree.map(lambda var: var.aval, arguments))
    [call] = traced.eqns
    return call.replace(invars=jax.tree.leaves(arguments), outvars=loop.outvars, source_info=loop.source_info)


def _project(product: Any, row: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Computes one time step's row of a projection."""
    (_, weight_axes), no_batch = product.params["dimension_numbers"]
    numbers = ((row.ndim - 1,), weight_axes), no_batch
    result = product.primitive.bind(row, weight, **product.params | {"dimension_numbers": numbers})
    return result if bias is None else result + bias[0]  # type: ignore[no-any-return]
