"""Lets the backward pass of a loop recompute what is cheaper to compute than to store.

At each time step of an LSTM, JAX stores twelve arrays for the gradient, its residuals. Six of them follow
from the others elementwise, as a sigmoid's derivative does from its value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from onward.cpu.layouts import ELEMENTWISE
from onward.cpu.loops import Loop, call_in_place_of, with_loops_replaced


class _Recomputation(NamedTuple):
    """How a loop can compute some of the rows that it reads from an earlier loop.

    Attributes:
        constants: The earlier loop's constant operands, by the variables that hold them in its body.
        stored: The variables of that body that must be read, by their index among the later loop's operands.
        recomputed: Those that needn't be read, in the same form.
        steps: The equations of that body that lead from the constants and the stored rows to those.
    """

    constants: dict[core.Var, Any]
    stored: dict[int, core.Var]
    recomputed: dict[int, core.Var]
    steps: list[Any]


def with_fewer_residuals(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Returns a program with the same results, or this one if there is nothing to recompute.

    The loops keep their operands and results. XLA deletes those that nothing uses any more.
    """
    earlier_loops: list[tuple[Any, Loop]] = []

    def replace(scan: Any, loop: Loop) -> Any:
        candidates = []
        for writer, writing in earlier_loops:
            rows = _rows_passed(writer, writing, scan, loop)
            if rows:
                candidates.append(_find_recomputation(rows, writer, writing, loop))
        earlier_loops.append((scan, loop))
        recomputations = [each for each in candidates if each.recomputed]
        return _loop_with(recomputations, scan, loop) if recomputations else scan

    return with_loops_replaced(program, replace)


def _find_recomputation(
    rows: dict[int, core.Var], writer: Any, writing: Loop, reading: Loop
) -> _Recomputation:
    """Goes through the body of the loop that writes the rows, with only the values that the other reads."""
    body = writing.body.jaxpr
    constant_count = writing.carry.start
    constants = dict(zip(body.invars[:constant_count], writer.invars[:constant_count], strict=True))

    known = {*constants, *rows.values()}
    steps = []
    computed = set()
    for equation in body.eqns:
        operands = [var for var in equation.invars if isinstance(var, core.Var)]
        if _can_repeat(equation) and known.issuperset(operands):
            steps.append(equation)
            known.update(equation.outvars)
            computed.update(equation.outvars)

    # A matrix product needs its operand in memory anyway, and the rule for sums looks for stored operands.
    materialized = _materialized(reading.body.jaxpr)
    stored = {}
    recomputed = {}
    for index, row in rows.items():
        if row not in computed:
            stored[index] = row
        elif reading.body.jaxpr.invars[index] not in materialized:
            recomputed[index] = row
    return _Recomputation(constants, stored, recomputed, steps)


def _rows_passed(writer: Any, writing: Loop, reader: Any, reading: Loop) -> dict[int, core.Var]:
    """Returns the variables whose values one loop stacks for another, by their index among its operands."""
    carry_count = writing.carry.stop - writing.carry.start
    row_of = dict(zip(writer.outvars[carry_count:], writing.body.jaxpr.outvars[carry_count:], strict=True))
    rows = {}
    for index in range(reading.carry.stop, len(reader.invars)):
        operand = reader.invars[index]
        row = row_of.get(operand) if isinstance(operand, core.Var) else None
        if isinstance(row, core.Var):
            rows[index] = row
    return rows


def _can_repeat(equation: Any) -> bool:
    """A comparison isn't repeated, because a change in the last bit of an operand could reverse it."""
    if equation.primitive.name not in ELEMENTWISE:
        return False
    return bool(jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating))


def _materialized(body: core.Jaxpr) -> set[core.Var]:
    """Returns the operands of the operations that aren't elementwise."""
    operands: set[core.Var] = set()
    for equation in body.eqns:
        if equation.primitive.name not in ELEMENTWISE:
            operands.update(var for var in equation.invars if isinstance(var, core.Var))
    return operands


def _loop_with(recomputations: list[_Recomputation], scan: Any, loop: Loop) -> Any:
    """Returns a call of the same loop, which ignores the rows that it can compute."""

    def run(operands: list[jax.Array], constants: list[list[jax.Array]]) -> list[jax.Array]:
        def body(*given: jax.Array) -> Any:
            inputs = list(given)
            for recomputation, its_constants in zip(recomputations, constants, strict=True):
                for index, row in _recompute(recomputation, its_constants, given).items():
                    inputs[index] = row
            return core.jaxpr_as_fun(loop.body)(*inputs)

        carry, outputs = loop.run(body, operands)
        return [*carry, *outputs]

    constants = [list(each.constants.values()) for each in recomputations]
    return call_in_place_of(scan, run, list(scan.invars), constants)


def _recompute(
    recomputation: _Recomputation, constants: Sequence[jax.Array], given: Sequence[jax.Array]
) -> dict[int, jax.Array]:
    """Computes one time step's rows from the inputs of the later loop's body."""
    values = dict(zip(recomputation.constants, constants, strict=True))
    for index, row in recomputation.stored.items():
        values[row] = given[index]
    for step in recomputation.steps:
        operands = [var.val if isinstance(var, core.Literal) else values[var] for var in step.invars]
        values[step.outvars[0]] = step.primitive.bind(*operands, **step.params)
    return {index: values[row] for index, row in recomputation.recomputed.items()}
