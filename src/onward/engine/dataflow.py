"""A traced function as a flat graph of values, in which the checks of a loss look for mistakes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

from onward.utils.trees import PyTree

INPUT = "input"
CONSTANT = "constant"

# These primitives only call the jaxpr in this parameter. Loops and branches are not looked into.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """One array in a trace.

    Attributes:
        op: The name of the primitive that made it, or `INPUT` or `CONSTANT`.
        shape: Its shape.
        inputs: The primitive's operands.
        params: The primitive's parameters. A literal has its `value` here.
        fields: The fields of the batch that it depends on, by their place among the batch's leaves.
        is_learned: Whether it depends on the training state.
        source: The line that made it.
        call: The call of the innermost jitted function that it was made in, if there is one.
    """

    op: str
    shape: tuple[int, ...]
    inputs: tuple["Value", ...] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    fields: frozenset[int] = frozenset()
    is_learned: bool = False
    source: Any = None
    call: Any = None

    @property
    def literal(self) -> float | None:
        """The number that it is, if that is written in the program."""
        if self.op == "convert_element_type":
            return self.inputs[0].literal
        if self.op == CONSTANT and "value" in self.params and not self.shape:
            return complex(self.params["value"]).real
        return None

    @property
    def is_activation(self) -> bool:
        """Whether the model computes it from the batch."""
        return self.is_learned and bool(self.fields)

    @property
    def location(self) -> str:
        """The file and line that made it."""
        # JAX caches a jitted function's trace, whose lines are then those of its first caller.
        return str(source_info_util.summarize(self.call.source_info if self.call else self.source))

    def is_made_with(self, other: "Value") -> bool:
        """Whether one call of a `jax.numpy` function made both values."""
        return bool(self.source and other.source) and self.source.traceback is other.source.traceback


@dataclass(frozen=True)
class Graph:
    """All values of a trace, each after its operands, and those that the function returns."""

    values: list[Value]
    outputs: list[Value]

    @classmethod
    def of(cls, jaxpr: core.Jaxpr, state: PyTree, batch: PyTree) -> "Graph":
        """Flattens the jaxpr of a function whose first arguments are a training state and a batch."""
        learned = len(jax.tree.leaves(state))
        fields = range(len(jax.tree.leaves(batch)))
        inputs = []
        for place, variable in enumerate(jaxpr.invars):
            own = frozenset([place - learned] if place - learned in fields else [])
            inputs.append(Value(INPUT, _shape_of(variable), fields=own, is_learned=place < learned))
        values = list(inputs)
        outputs = _flatten(jaxpr, inputs, values, call=None)
        return cls(values, outputs)


def without_dead_code(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Returns only what the results depend on, and for each input whether it is still there."""
    # JAX doesn't promise to keep `dce_jaxpr`, so this is the only place that calls it.
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def _flatten(jaxpr: core.Jaxpr, inputs: Iterable[Value], values: list[Value], call: Any) -> list[Value]:
    """Appends the values that `jaxpr` makes to `values`, and returns its results."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {variable: Value(CONSTANT, _shape_of(variable)) for variable in jaxpr.constvars}

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(CONSTANT, _shape_of(atom), params={"value": atom.val})
        return known[atom]

    for equation in jaxpr.eqns:
        op = equation.primitive.name
        operands = tuple(map(read, equation.invars))
        if op in _CALLS:
            inner = equation.params[_CALLS[op]]
            inner_call = equation if op == "jit" else call
            results = _flatten(getattr(inner, "jaxpr", inner), operands, values, inner_call)
        else:
            fields = frozenset().union(*(operand.fields for operand in operands))
            is_learned = any(operand.is_learned for operand in operands)
            results = [
                Value(op, shape, operands, equation.params, fields, is_learned, equation.source_info, call)
                for shape in map(_shape_of, equation.outvars)
            ]
            values += results
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))  # An effect's token has none.
