"""The rule for a recurrent layer's gradient: one large product for each weight, not one at each time step."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

_MAX_GROWTH = 1 / 3  # The factors that are kept may add this share to what the scan stores already.


class _Sum(NamedTuple):
    """A carry to which each step only adds the result of `product`, transposed by `permutation`."""

    product: Any
    permutation: tuple[int, ...]


def products_afterwards(*operands: jax.Array, **params: Any) -> list[jax.Array] | None:
    """The rule for `scan`: it moves the products that are only summed up to after the loop.

    The loop keeps each step's factors instead, of which the layer's inputs are stored already.
    """
    body = params["jaxpr"].jaxpr
    if not params["length"] or len(operands) != len(body.invars):
        return None
    # The operands are constants, carries and stacked inputs, in that order. Tell them apart by their ranks,
    # because JAX's versions record this in different ways.
    results = jax.eval_shape(functools.partial(core.primitives.scan_p.bind, **params), *operands)
    inputs = dict(zip(body.invars, operands, strict=True))
    stored = {var: operand for var, operand in inputs.items() if operand.ndim > var.aval.ndim}
    is_carry = [result.ndim == var.aval.ndim for var, result in zip(body.outvars, results, strict=True)]
    carry_count = is_carry.count(True)
    carry_end = len(operands) - len(stored)
    carry_start = carry_end - carry_count
    carries = body.invars[carry_start:carry_end]

    sums = _find_sums(body, carries)
    sums = {index: each for index, each in sums.items() if stored.keys() & each.product.invars}
    factors = []
    for product, _ in sums.values():
        factors += [var for var in product.invars if var not in stored]
    factors = list(dict.fromkeys(factors))
    returned = set(map(id, body.outvars[carry_count:]))
    added = [var for var in factors if id(var) not in returned]
    # It pays where a step writes less than before, and it must not take much more memory.
    if not sums or _size(added) >= min(_size(carries[index] for index in sums), _MAX_GROWTH * _size(stored)):
        return None

    # The new body passes the sums on unchanged, and returns the factors too.
    outvars = [carries[index] if index in sums else var for index, var in enumerate(body.outvars)]
    new_body = core.ClosedJaxpr(body.replace(outvars=[*outvars, *added]), params["jaxpr"].consts)

    def step(carry: list[jax.Array], slices: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs = core.jaxpr_as_fun(new_body)(*operands[:carry_start], *carry, *slices)
        return outputs[:carry_count], outputs[carry_count:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, list(operands[carry_start:carry_end]), list(stored.values()), **options)
    stacked_count = len(results) - carry_count
    for var, values in zip(new_body.jaxpr.outvars[carry_count:], stacked, strict=True):
        if isinstance(var, core.Var):
            stored[var] = values
    for index, (product, permutation) in sums.items():
        left, right = (stored[var] for var in product.invars)
        carry[index] += _over_all_steps(left, right, product.params).transpose(permutation)
    return [*carry, *stacked[:stacked_count]]


def _find_sums(body: core.Jaxpr, carries: list[core.Var]) -> dict[int, _Sum]:
    """Finds the carries that only sum up a product, and returns them by their index."""
    producers = {}
    uses = collections.Counter(map(id, body.outvars))
    for equation in body.eqns:
        producers.update(dict.fromkeys(equation.outvars, equation))
        uses.update(map(id, equation.invars))

    def producer(var: object, primitive: str) -> Any:
        """Returns the equation that makes `var`, if it is this primitive and `var` is used only once."""
        if not isinstance(var, core.Var) or var not in producers or uses[id(var)] != 1:
            return None
        return producers[var] if producers[var].primitive.name == primitive else None

    sums = {}
    for index, (before, after) in enumerate(zip(carries, body.outvars, strict=False)):
        # Only differentiation adds with `add_any`, so a sum over microbatches is left alone.
        addition = producer(after, "add_any")
        if not addition or addition.invars[0] is not before or uses[id(before)] != 1:
            continue
        term = addition.invars[1]
        permutation = tuple(range(term.aval.ndim))
        transpose = producer(term, "transpose")
        if transpose:
            term = transpose.invars[0]
            permutation = transpose.params["permutation"]
        product = producer(term, "dot_general")
        if product and _is_plain(product):
            sums[index] = _Sum(product, permutation)
    return sums


def _is_plain(product: core.JaxprEqn) -> bool:
    has_batch_axes = any(product.params["dimension_numbers"][1])
    return not has_batch_axes and all(isinstance(var, core.Var) for var in product.invars)


def _over_all_steps(left: jax.Array, right: jax.Array, params: dict[str, Any]) -> jax.Array:
    """Computes a step's product for stacked factors, and sums over their leading axis of steps too."""
    left_axes, right_axes = params["dimension_numbers"][0]
    left_axes = (0, *(axis + 1 for axis in left_axes))
    right_axes = (0, *(axis + 1 for axis in right_axes))
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    return lax.dot_general(left, right, ((left_axes, right_axes), ((), ())), **options)


def _size(variables: Iterable[Any]) -> int:
    return sum(var.aval.size for var in variables)
