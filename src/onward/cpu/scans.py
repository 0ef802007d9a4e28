"""The rule for a recurrent layer's gradient: one large product for each weight, not one at each time step."""

import collections
import functools
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from onward.cpu.layers import flat_product

_MOST_GROWTH = 1 / 3


class _Sum(NamedTuple):
    """A carry to which each step only adds a product, in this order of axes."""

    product: Any
    axes: tuple[int, ...]


def products_afterwards(*operands: jax.Array, **params: Any) -> list[jax.Array] | None:
    """Keeps each step's factors instead, of which the layer's inputs are stored already."""
    closed, body = params["jaxpr"], params["jaxpr"].jaxpr
    if not params["length"] or len(operands) != len(body.invars):
        return None
    # By their ranks, since JAX's versions record in different ways what is carried and what is stacked.
    results = jax.eval_shape(functools.partial(core.primitives.scan_p.bind, **params), *operands)
    stored = {var: each for var, each in zip(body.invars, operands, strict=True) if each.ndim > var.aval.ndim}
    count = sum(each.ndim == var.aval.ndim for var, each in zip(body.outvars, results, strict=True))
    carried = slice(len(operands) - len(stored) - count, len(operands) - len(stored))
    carries = body.invars[carried]

    sums = {
        place: each for place, each in _sums(body, carries).items() if stored.keys() & each.product.invars
    }
    factors = list({var: None for each in sums.values() for var in each.product.invars if var not in stored})
    # It pays where a step writes less than before, and it must not take much more memory.
    if _size(factors) >= min(_size(carries[place] for place in sums), _MOST_GROWTH * _size(stored)):
        return None

    outputs = [carries[place] if place in sums else var for place, var in enumerate(body.outvars)]
    step = core.jaxpr_as_fun(core.ClosedJaxpr(body.replace(outvars=[*outputs, *factors]), closed.consts))

    def advance(carry: Any, inputs: Any) -> Any:
        outputs = step(*operands[: carried.start], *carry, *inputs)
        return outputs[:count], outputs[count:]

    how = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(advance, list(operands[carried]), list(stored.values()), **how)
    stored |= zip(factors, stacked[len(results) - count :], strict=True)
    for place, (product, axes) in sums.items():
        left, right = (stored[var] for var in product.invars)
        carry[place] += _over_all_steps(left, right, product.params).transpose(axes)
    return [*carry, *stacked][: len(results)]


def _sums(body: Any, carries: list[Any]) -> dict[int, _Sum]:
    makers = {var: equation for equation in body.eqns for var in equation.outvars}
    read = [*body.outvars, *(var for equation in body.eqns for var in equation.invars)]
    uses = collections.Counter(map(id, read))

    def made_by(name: str, var: Any) -> Any:
        is_private = isinstance(var, core.Var) and var in makers and uses[id(var)] == 1
        return makers[var] if is_private and makers[var].primitive.name == name else None

    found = {}
    for place, (before, after) in enumerate(zip(carries, body.outvars, strict=False)):
        # Only differentiation adds with `add_any`, so a sum over microbatches is left alone.
        if (total := made_by("add_any", after)) and total.invars[0] is before and uses[id(before)] == 1:
            turned = made_by("transpose", term := total.invars[1])
            product = made_by("dot_general", turned.invars[0] if turned else term)
            if product and _is_plain(product):
                found[place] = _Sum(
                    product, turned.params["permutation"] if turned else tuple(range(term.aval.ndim))
                )
    return found


def _is_plain(product: Any) -> bool:
    has_batch_axes = any(product.params["dimension_numbers"][1])
    return not has_batch_axes and all(isinstance(var, core.Var) for var in product.invars)


def _over_all_steps(left: jax.Array, right: jax.Array, params: Any) -> jax.Array:
    summed = tuple((0, *(axis + 1 for axis in axes)) for axes in params["dimension_numbers"][0])
    how = {name: params[name] for name in ("precision", "preferred_element_type")}
    how["dimension_numbers"] = summed, ((), ())
    flat = flat_product(left, right, **how)
    return lax.dot_general(left, right, **how) if flat is None else flat


def _size(variables: Any) -> int:
    return sum(var.aval.size for var in variables)
