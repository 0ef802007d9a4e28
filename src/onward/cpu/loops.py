"""Takes a `scan` apart, and runs it again with another body."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from onward.utils.trees import PyTree


class Loop(NamedTuple):
    """A scan, whose operands are constants, carries and stacked inputs, in that order.

    Attributes:
        body: One step. It returns the carries, and then a row of each stacked result.
        carry: Where the carries lie among the operands.
        options: The remaining arguments of `lax.scan`.
    """

    body: core.ClosedJaxpr
    carry: slice
    options: dict[str, Any]

    @classmethod
    def of(cls, params: Mapping[str, Any], operands: Sequence[Any], results: Sequence[Any]) -> "Loop | None":
        """Describes a `scan` by its parameters and the shapes around it. Returns None for an unusual one."""
        body = params["jaxpr"]
        if not params["length"] or len(operands) != len(body.in_avals):
            return None
        # JAX's versions record the kinds of operands in different ways, but a stacked one has an axis more.
        carry_end = _count_unstacked(operands, body.in_avals)
        carry_start = carry_end - _count_unstacked(results, body.out_avals)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        return cls(body, slice(carry_start, carry_end), options)

    @classmethod
    def of_equation(cls, equation: Any) -> "Loop | None":
        """Returns None for anything but an ordinary `scan` without side effects."""
        if equation.primitive.name != "scan" or equation.effects:
            return None
        operands = [var.aval for var in equation.invars]
        results = [var.aval for var in equation.outvars]
        return cls.of(equation.params, operands, results)

    def run(
        self, body: Callable[..., list[jax.Array]], operands: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Runs the loop with this function for its body. Returns the last carries and the stacked results."""
        constants = operands[: self.carry.start]

        def step(carry: list[jax.Array], rows: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = body(*constants, *carry, *rows)
            return outputs[: len(carry)], outputs[len(carry) :]

        return lax.scan(step, list(operands[self.carry]), list(operands[self.carry.stop :]), **self.options)


def with_loops_replaced(program: core.ClosedJaxpr, replace: Callable[[Any, Loop], Any]) -> core.ClosedJaxpr:
    """Calls `replace(scan, loop)` for each loop in order, which returns another equation or the same one.

    If no loop is replaced, the program stays the same object.
    """
    equations = []
    for equation in program.eqns:
        loop = Loop.of_equation(equation)
        equations.append(equation if loop is None else replace(equation, loop))
    if all(new is old for new, old in zip(equations, program.eqns, strict=True)):
        return program
    return core.ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def call_in_place_of(scan: Any, function: Callable[..., list[jax.Array]], *arguments: PyTree) -> Any:
    """Returns an equation that makes the scan's results by calling `function` on trees of variables."""
    with scan.ctx.manager:
        traced = jax.make_jaxpr(jax.jit(function))(*jax.tree.map(lambda var: var.aval, arguments))
    [call] = traced.eqns
    return call.replace(invars=jax.tree.leaves(arguments), outvars=scan.outvars, source_info=scan.source_info)


def _count_unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(outer.ndim == inner.ndim for outer, inner in zip(outside, inside, strict=True))
