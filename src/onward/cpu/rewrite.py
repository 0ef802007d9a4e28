"""Replaces operations in a traced function. A rule sees one operation, and never the model."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax.extend import core

from onward.cpu import convolutions, layouts, pooling, products, projections, residuals, scans, threefry
from onward.utils.trees import PyTree

T = TypeVar("T")

# A rule takes a primitive's operands and parameters, and returns its result, or None to leave it alone.
Rules = dict[str, Callable[..., Any]]

# The keys are the names of JAX's primitives. `tests/cpu/test_private_names.py` checks that they still exist.
_RULES: Rules = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": products.product,
    "select_and_scatter_add": pooling.pooling_gradient,
    "scan": scans.sums_afterwards,
    "random_bits": threefry.bits,
    "random_fold_in": threefry.fold_in,
    "random_split": threefry.split,
}
# Several devices would exchange the sums in a loop at every time step, and can't join axes freely.
_DIVIDED_RULES: Rules = _RULES | {
    "dot_general": products.divided_product,
    "scan": scans.divided_sums_afterwards,
}
# Arrays have types of their own in these, which only a transposition is sure to keep.
_RULES_WITHIN: dict[str, Rules] = {
    "shard_map": {"conv_general_dilated": convolutions.channels_last},
    "pallas_call": {},
}


def rewritten(function: Callable[..., T], is_divided: bool = False) -> Callable[..., T]:
    """Returns a version of `function` that is faster on a CPU.

    It gives the same results up to rounding, with the same random draws. `is_divided` says that the batch
    is divided among several devices.
    """
    rules = _DIVIDED_RULES if is_divided else _RULES

    def run(*arguments: PyTree) -> T:
        if jax.config.values["jax_disable_jit"]:
            return function(*arguments)
        # Trace it as one call, so that running the result takes one step and not one for each operation.
        traced, shapes = jax.make_jaxpr(jax.jit(function), return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(_rewrite(traced, rules))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)  # type: ignore[no-any-return]

    return run


def _rewrite(node: Any, rules: Rules) -> Any:
    """Applies the rules within a jaxpr, or within any parameter of an equation that holds jaxprs.

    What has nothing to replace stays the same object, which JAX lowers only once.
    """
    if isinstance(node, tuple):
        parts = [_rewrite(part, rules) for part in node]
        make_tuple = getattr(node, "_make", tuple)  # A named tuple keeps its class.
        return node if _are_same(parts, node) else make_tuple(parts)
    # The passes that change several operations together run only where all the rules apply.
    has_all_rules = rules.keys() == _RULES.keys()
    if isinstance(node, core.ClosedJaxpr) and has_all_rules and not any(map(_has_split_types, node.eqns)):
        node = layouts.with_channels_last(node)
        # This comes first of the two, since the other hides each loop that it changes inside a call.
        node = residuals.with_fewer_residuals(node)
        node = projections.with_projections_inside(node)
    if isinstance(node, core.Jaxpr):
        equations = [_replacement(equation, rules) for equation in node.eqns]
        return node if _are_same(equations, node.eqns) else node.replace(eqns=equations)
    if isinstance(node, core.ClosedJaxpr):
        inner = _rewrite(node.jaxpr, rules)
        return node if inner is node.jaxpr else node.replace(jaxpr=inner)
    return node


def _replacement(equation: core.JaxprEqn, rules: Rules) -> Any:
    """Returns the equation with the rules applied to it, and to the jaxprs that it holds."""
    name = equation.primitive.name
    # A loop's rule comes before those for its body, which would hide the products that it looks for.
    if name == "scan":
        return _rewrite_within(_call_of_rule(equation, rules), rules)
    return _call_of_rule(_rewrite_within(equation, _RULES_WITHIN.get(name, rules)), rules)


def _rewrite_within(equation: core.JaxprEqn, rules: Rules) -> Any:
    params = {key: _rewrite(value, rules) for key, value in equation.params.items()}
    is_same = _are_same(params.values(), equation.params.values())
    return equation if is_same else equation.replace(params=params)


def _call_of_rule(equation: core.JaxprEqn, rules: Rules) -> Any:
    """Returns a call of the rule for this equation, or the equation if no rule applies."""
    name = equation.primitive.name
    if name not in rules or equation.effects or _has_split_types(equation):
        return equation
    given = {key: value for key, value in equation.params.items() if key != "out_sharding"}
    with equation.ctx.manager:
        # With static parameters, equal operations in many layers share one trace.
        rule = functools.partial(jax.jit(rules[name], static_argnames=tuple(given)), **given)
        traced = jax.make_jaxpr(rule)(*(operand.aval for operand in equation.invars))
    if not traced.out_avals:  # The rule returned None.
        return equation
    [call] = traced.eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def _has_split_types(equation: core.JaxprEqn) -> bool:
    """Detects explicit sharding, under which a rule would have to say how its own steps are split."""
    types = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    return any(hasattr(each, "sharding") and any(each.sharding.spec) for each in types)


def _are_same(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(one is other for one, other in zip(new, old, strict=True))
