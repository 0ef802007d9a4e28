"""The rule for a recurrent layer's gradient: one large product for each weight, not one at each time step."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from onward.cpu.loops import Loop

# The factors that are kept may add this share to the scan's stacked operands, recomputed ones included.
_MAX_GROWTH = 1 / 3
_MAX_DIVIDED_GROWTH = 1
_LINEAR = ("transpose", "reshape", "broadcast_in_dim", "reduce_sum")


class _Sum(NamedTuple):
    """A carry to which each step only adds a term.

    Attributes:
        term: The equation that makes the term: a product for a weight, or a sum over examples for a bias.
        rearranging: The equations that then give it the carry's shape.
    """

    term: Any
    rearranging: list[Any]

    @property
    def is_product(self) -> bool:
        return bool(self.term.primitive.name == "dot_general")


def sums_afterwards(*operands: jax.Array, **params: Any) -> list[jax.Array] | None:
    """The rule for `scan`: it moves the products that are only summed up to after the loop.

    The loop keeps each step's factors instead, of which the layer's inputs are stored already.
    """
    return _sums_afterwards(operands, params, is_divided=False)


def divided_sums_afterwards(*operands: jax.Array, **params: Any) -> list[jax.Array] | None:
    """The same rule for a batch that is divided among devices, where it is worth more memory."""
    return _sums_afterwards(operands, params, is_divided=True)


def _sums_afterwards(
    operands: tuple[jax.Array, ...], params: dict[str, Any], is_divided: bool
) -> list[jax.Array] | None:
    results = jax.eval_shape(functools.partial(core.primitives.scan_p.bind, **params), *operands)
    loop = Loop.of(params, operands, results)
    if loop is None:
        return None
    body = loop.body.jaxpr
    carries = body.invars[loop.carry]
    carry_count = len(carries)
    stored = dict(zip(body.invars[loop.carry.stop :], operands[loop.carry.stop :], strict=True))

    found = _find_sums(body, carries)
    products = {index: each for index, each in found.items() if each.is_product}
    products = {index: each for index, each in products.items() if stored.keys() & each.term.invars}
    factors = []
    for product in products.values():
        factors += [var for var in product.term.invars if var not in stored]
    factors = list(dict.fromkeys(factors))
    returned = set(map(id, body.outvars[carry_count:]))
    added = [var for var in factors if id(var) not in returned]
    # It pays where a step writes less than before, and it must not take much more memory.
    limit = min(_size(carries[index] for index in products), _MAX_GROWTH * _size(stored))
    if is_divided:
        limit = _MAX_DIVIDED_GROWTH * _size(stored)
    if not products or _size(added) >= limit:
        return None
    # A bias's gradient sums up a factor of its weight's gradient.
    biases = {index: each for index, each in found.items() if not each.is_product}
    sums = products | {index: each for index, each in biases.items() if each.term.invars[0] in factors}

    # The new body passes the sums on unchanged, and returns the factors too.
    outvars = [carries[index] if index in sums else var for index, var in enumerate(body.outvars)]
    new_body = core.ClosedJaxpr(body.replace(outvars=[*outvars, *added]), loop.body.consts)
    carry, stacked = loop.run(core.jaxpr_as_fun(new_body), operands)
    stacked_count = len(results) - carry_count
    for var, values in zip(new_body.jaxpr.outvars[carry_count:], stacked, strict=True):
        if isinstance(var, core.Var):
            stored[var] = values
    for index, (term, rearranging) in sums.items():
        total = _over_all_steps(term, [stored[var] for var in term.invars])
        for equation in rearranging:
            total = equation.primitive.bind(total, **equation.params)
        carry[index] += total
    return [*carry, *stacked[:stacked_count]]


def _find_sums(body: core.Jaxpr, carries: list[core.Var]) -> dict[int, _Sum]:
    """Finds the carries that only sum up a term, and returns them by their index."""
    producers = {}
    uses = collections.Counter(map(id, body.outvars))
    for equation in body.eqns:
        producers.update(dict.fromkeys(equation.outvars, equation))
        uses.update(map(id, equation.invars))

    def producer(var: object, *primitives: str) -> Any:
        """Returns the equation that makes `var`, if it has one of these names and `var` has one use."""
        if not isinstance(var, core.Var) or var not in producers or uses[id(var)] != 1:
            return None
        return producers[var] if producers[var].primitive.name in primitives else None

    sums = {}
    for index, (before, after) in enumerate(zip(carries, body.outvars, strict=False)):
        # Only differentiation adds with `add_any`, so a sum over microbatches is left alone.
        addition = producer(after, "add_any")
        if not addition or addition.invars[0] is not before or uses[id(before)] != 1:
            continue
        source = addition.invars[1]
        chain: list[Any] = []
        while producer(source, *_LINEAR):
            chain.insert(0, producers[source])
            source = producers[source].invars[0]
        term = producer(source, "dot_general")
        if not term and chain and chain[0].primitive.name == "reduce_sum":
            term = chain.pop(0)
        if term and _is_plain(term):
            sums[index] = _Sum(term, chain)
    return sums


def _is_plain(term: core.JaxprEqn) -> bool:
    has_batch_axes = term.primitive.name == "dot_general" and any(term.params["dimension_numbers"][1])
    return not has_batch_axes and all(isinstance(var, core.Var) for var in term.invars)


def _over_all_steps(term: core.JaxprEqn, stacked: list[jax.Array]) -> jax.Array:
    """Computes a step's term for stacked operands, and sums over their leading axis of steps too."""
    params = term.params
    if term.primitive.name == "reduce_sum":
        return lax.reduce_sum(stacked[0], _with_steps(params["axes"]))
    left_axes, right_axes = params["dimension_numbers"][0]
    numbers = (_with_steps(left_axes), _with_steps(right_axes)), ((), ())
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    return lax.dot_general(stacked[0], stacked[1], numbers, **options)


def _with_steps(axes: Iterable[int]) -> tuple[int, ...]:
    return (0, *(axis + 1 for axis in axes))


def _size(variables: Iterable[Any]) -> int:
    return sum(var.aval.size for var in variables)
