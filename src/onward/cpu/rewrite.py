"""Replaces operations in a traced function. A rule sees one operation, and never the model."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core

from onward.cpu import convolutions, layers, scans, threefry

T = TypeVar("T")

# A rule takes a primitive's operands and parameters, and returns its result, or None to leave it alone.
Rules = dict[str, Callable[..., Any]]

_RULES: Rules = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": layers.flat_product,
    "select_and_scatter_add": layers.pooling_gradient,
    "scan": scans.products_afterwards,
    "random_bits": threefry.bits,
    "random_fold_in": threefry.fold_in,
    "random_split": threefry.split,
}
# Arrays have types of their own in these, which only a transposition is sure to keep.
_RULES_WITHIN: dict[str, Rules] = {
    "shard_map": {"conv_general_dilated": convolutions.channels_last},
    "pallas_call": {},
}


def rewritten(function: Callable[..., T]) -> Callable[..., T]:
    """The same function up to rounding, with the same random draws."""

    def run(*arguments: Any) -> T:
        if jax.config.values["jax_disable_jit"]:
            return function(*arguments)
        # As one call, so that running the result takes one step and not one for each operation.
        traced, outline = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewrite(traced, _RULES))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outline), results)  # type: ignore[no-any-return]

    return run


def _rewrite(node: Any, rules: Rules) -> Any:
    """What has nothing to replace stays the same object, which JAX lowers only once."""
    if isinstance(node, tuple):
        parts = [_rewrite(part, rules) for part in node]
        return node if _are_same(parts, node) else getattr(node, "_make", tuple)(parts)
    if isinstance(node, core.Jaxpr):
        equations = [_replacement(equation, rules) for equation in node.eqns]
        return node if _are_same(equations, node.eqns) else node.replace(eqns=equations)
    if isinstance(node, core.ClosedJaxpr) and (inner := _rewrite(node.jaxpr, rules)) is not node.jaxpr:
        return node.replace(jaxpr=inner)
    return node


def _replacement(equation: Any, rules: Rules) -> Any:
    name = equation.primitive.name
    params = {key: _rewrite(value, _RULES_WITHIN.get(name, rules)) for key, value in equation.params.items()}
    if not _are_same(params.values(), equation.params.values()):
        equation = equation.replace(params=params)
    if (
        name not in rules
        or equation.effects
        or any(map(_has_split_type, [*equation.invars, *equation.outvars]))
    ):
        return equation
    given = {key: value for key, value in params.items() if key != "out_sharding"}
    with equation.ctx.manager:
        rule = jax.jit(functools.partial(rules[name], **given))
        traced = jax.make_jaxpr(rule)(*(operand.aval for operand in equation.invars))
    if not traced.out_avals:
        return equation
    [call] = traced.eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def _has_split_type(variable: Any) -> bool:
    """Only under explicit sharding, where a rule would have to say how its own steps are split."""
    return hasattr(variable.aval, "sharding") and any(variable.aval.sharding.spec)


def _are_same(new: Any, old: Any) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
