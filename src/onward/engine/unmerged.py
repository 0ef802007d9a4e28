"""Runs a model on weights that are never formed, whichever library it is written in.

The model is traced on stand-ins that look like plain arrays. The trace is then run with a `Factored` weight
in the place of each, up to the product or convolution that uses it. That computes `x W + (x A) B`, so neither
the merged weight nor its gradient exists. A base that is held in 16 bits is widened only there.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from onward.engine import factored
from onward.engine.dataflow import without_dead_code
from onward.engine.factored import Factored, Term
from onward.utils.trees import key_for

T = TypeVar("T")

# It takes a base and any two factors, and exists only in the traces that `run_unmerged` makes.
stand_in_p = core.Primitive("onward_weight")
stand_in_p.def_abstract_eval(lambda base, *factors, dtype, **_: base.update(dtype=dtype))

# These leave the values alone, and apply to the base as they would to the whole weight.
_ANNOTATIONS = ("sharding_constraint", "name")


def run_unmerged(function: Callable[[], T], key: jax.Array) -> tuple[T, dict[str, str]]:
    """Calls a function that makes stand-ins.

    Args:
        function: It returns a tree of arrays.
        key: What LoRA's dropout draws from.

    Returns:
        The function's result, and for each kernel that had to be merged, the operation that needed it.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    # Model libraries pass all weights in and out of their transformations, which mustn't count as a use.
    jaxpr, _ = without_dead_code(traced.jaxpr)
    interpreter = _Interpreter()
    results = interpreter.run(traced.replace(jaxpr=jaxpr), [], key)
    arrays = interpreter.formed(results, "the result")
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays), interpreter.merged


class _Interpreter:
    """Evaluates a jaxpr in which some values are `Factored`."""

    def __init__(self) -> None:
        self.merged: dict[str, str] = {}
        self._uses = collections.Counter[str]()

    def run(self, program: Any, arguments: Sequence[Any], key: jax.Array) -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            # Profiles and the checks of a loss name the user's lines.
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
                results = self._apply(equation, list(map(read, equation.invars)), key)
            if not equation.primitive.multiple_results:
                results = [results]
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def formed(self, values: Sequence[Any], operation: str) -> list[Any]:
        """The values as plain arrays. It notes which kernels that merges."""
        for value in filter(_is_factored, values):
            for term in value.terms:
                self.merged.setdefault(term.name, operation)
        return [value.formed() if _is_factored(value) else value for value in values]

    def _apply(self, equation: core.JaxprEqn, operands: list[Any], key: jax.Array) -> Any:
        if equation.primitive is stand_in_p:
            return _factored(*operands, **equation.params)
        if not any(map(_is_factored, operands)):
            return _bind(equation, *operands)
        result = self._apply_unmerged(equation, operands, key)
        if result is None:
            return _bind(equation, *self.formed(operands, equation.primitive.name))
        return result

    def _apply_unmerged(self, equation: core.JaxprEqn, operands: list[Any], key: jax.Array) -> Any:
        """The equation's results, or None if it needs plain arrays."""
        name = equation.primitive.name
        params = equation.params
        if name in factored.RULES:
            return factored.RULES[name](*operands, **params)
        if name in _ANNOTATIONS:
            [weight] = operands
            return Factored(_bind(equation, weight.base), weight.terms, weight.dtype)
        if name == "dot_general":
            return self._product(equation, operands, key)
        if name == "conv_general_dilated":
            return self._convolution(equation, operands, key)
        if name == "jit":
            return self.run(params["jaxpr"], operands, key)
        if name == "remat2":
            section = functools.partial(self.run, params["jaxpr"], operands, key)
            return jax.checkpoint(section, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])()
        if name == "cond":
            return self._switch(params["branches"], operands, key)
        if name == "scan":
            return self._scan(equation, operands, key)
        return None

    def _product(self, equation: core.JaxprEqn, operands: list[Any], key: jax.Array) -> jax.Array:
        side = 1 if _is_factored(operands[1]) else 0
        weight = operands[side]
        [x] = self.formed([operands[1 - side]], "dot_general")
        numbers = equation.params["dimension_numbers"]
        precision = equation.params["precision"]
        result = _with_base(equation, x, weight, side)
        x = jnp.asarray(x, result.dtype)
        for term in weight.terms:
            if factored.reads_inputs(term, numbers[0][side]):
                chain = (self._dropped(x, term, key), term.a, term.b)
            else:
                chain = (x, term.b, term.a)
            result += factored.low_rank_product(*chain, side, numbers, precision)
        return _stored(result) if weight.terms else result

    def _convolution(self, equation: core.JaxprEqn, operands: list[Any], key: jax.Array) -> jax.Array | None:
        x, weight = operands
        if _is_factored(x) or not factored.can_convolve(weight, equation.params):
            return None
        result = _with_base(equation, x, weight, side=1)
        for term in weight.terms:
            result += factored.low_rank_convolution(self._dropped(x, term, key), term, equation.params)
        return _stored(result) if weight.terms else result

    def _dropped(self, x: jax.Array, term: Term, key: jax.Array) -> jax.Array:
        if not term.dropout:
            return x
        self._uses[term.name] += 1
        return _dropout(x, key_for(f"{term.name}.lora/{self._uses[term.name]}", key), term.dropout)  # type: ignore[no-any-return]

    def _switch(self, branches: Sequence[Any], operands: list[Any], key: jax.Array) -> Any:
        index, *arguments = operands

        def take(branch: Any) -> list[Any]:
            return self.formed(self.run(branch, arguments, key), "cond")

        return lax.switch(index, [functools.partial(take, branch) for branch in branches])

    def _scan(self, equation: core.JaxprEqn, operands: list[Any], key: jax.Array) -> list[Any]:
        program = equation.params["jaxpr"]
        length = equation.params["length"]
        # The operands are constants, carries and stacked inputs, in that order. Tell them apart by their
        # ranks, because JAX's versions record this in different ways.
        carry_count = _count_unstacked(equation.outvars, program.jaxpr.outvars)
        carry_end = _count_unstacked(equation.invars, program.jaxpr.invars)
        carry_start = carry_end - carry_count

        def step(carry: list[Any], inputs: tuple[jax.Array, list[Any]]) -> tuple[list[Any], list[Any]]:
            index, slices = inputs
            results = self.run(
                program, [*operands[:carry_start], *carry, *slices], jax.random.fold_in(key, index)
            )
            arrays = self.formed(results, "scan")
            return arrays[:carry_count], arrays[carry_count:]

        def for_each_step(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, (length, *array.shape[1:]))

        stacked = [
            each.map(each.base, for_each_step) if _is_factored(each) else each
            for each in operands[carry_end:]
        ]
        start = self.formed(operands[carry_start:carry_end], "scan")
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, outputs = lax.scan(step, start, (jnp.arange(length), stacked), **options)
        return [*carry, *outputs]


def _is_factored(value: object) -> bool:
    return isinstance(value, Factored)


def _bind(equation: core.JaxprEqn, *operands: Any) -> Any:
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def _factored(base: jax.Array, *factors: jax.Array, dtype: Any, **lora: Any) -> Factored:
    if not factors:
        return Factored(base, (), dtype)
    a, b = factored.spread(*factors, lora["scale"], base.shape, lora["axes"])
    return Factored(base, (Term(a, b, lora["name"], lora["dropout"]),), dtype)


def _count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(one.aval.ndim == other.aval.ndim for one, other in zip(outer, inner, strict=True))


@functools.partial(jax.jit, static_argnums=2)
def _dropout(x: jax.Array, key: jax.Array, rate: float) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def _stored(total: jax.Array) -> jax.Array:
    """Keeps a sum for the backward pass. The compiler would keep its terms instead, and add them again."""
    return lax.optimization_barrier(total)  # type: ignore[no-any-return]


def _with_base(equation: core.JaxprEqn, x: jax.Array, weight: Factored, side: int) -> jax.Array:
    """The product or convolution of `x` with the weight's base alone."""

    def apply(x: jax.Array, base: jax.Array) -> jax.Array:
        wide = base.astype(weight.dtype)
        return _bind(equation, x, wide) if side else _bind(equation, wide, x)  # type: ignore[no-any-return]

    if weight.is_narrow:
        return _widening(apply, jax.typeof(x))(x, weight.base)
    return apply(x, weight.base)


def _widening(apply: Callable[..., jax.Array], like: Any) -> Callable[..., jax.Array]:
    """`apply(x, base)`, which widens the frozen base anew in each pass, and only once `x` has arrived.

    The compiler would otherwise widen all weights at the start of a step, and keep them to its end.
    """

    @jax.custom_vjp
    def product(x: jax.Array, base: jax.Array) -> jax.Array:
        return apply(*lax.optimization_barrier((x, base)))

    def forward(x: jax.Array, base: jax.Array) -> tuple[jax.Array, jax.Array]:
        return product(x, base), base

    def backward(base: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None]:
        gradient, base = lax.optimization_barrier((gradient, base))
        [x_gradient] = jax.linear_transpose(lambda x: apply(x, base), like)(gradient)
        return x_gradient, None

    product.defvjp(forward, backward)
    return product
