"""The gradient of a batch's loss, taken whole or in microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp

from onward.errors import UsageError
from onward.metrics import Tally, ratio
from onward.trees import Arrays, count_rows

# (params, buffers, batch, key) -> (tallies, buffers)
Measure = Callable[[Arrays, Arrays, Any, jax.Array], tuple[dict[str, Tally], Arrays]]


class Backward(NamedTuple):
    gradients: Arrays
    tallies: dict[str, Tally]
    buffers: Arrays


def differentiate(
    measure: Measure, params: Arrays, buffers: Arrays, batch: Any, key: jax.Array, microbatches: int
) -> Backward:
    def backward(buffers: Arrays, batch: Any, key: jax.Array, weights: jax.Array | None) -> Backward:
        def objective(params: Arrays) -> tuple[jax.Array, tuple[dict[str, Tally], Arrays]]:
            tallies, new_buffers = measure(params, buffers, batch, key)
            return ratio(tallies["loss"], weights), (tallies, new_buffers)

        gradients, (tallies, new_buffers) = jax.grad(objective, has_aux=True)(params)
        return Backward(gradients, tallies, new_buffers)

    if microbatches == 1:
        return backward(buffers, batch, key, None)

    parts = (_split(batch, microbatches), jax.random.split(key, microbatches))

    # Each term is divided by its weight in the whole batch, which must be known first. Where weights
    # come from masks in the data, the compiler drops the model from this pass.
    def weigh(buffers: Arrays, part: tuple[Any, jax.Array]) -> tuple[Arrays, jax.Array]:
        tallies, buffers = measure(params, buffers, *part)
        return buffers, tallies["loss"][1]

    def accumulate(carry: tuple[Arrays, Arrays], part: tuple[Any, jax.Array]) -> Any:
        gradients, tallies, buffers = backward(carry[1], *part, weights)
        return (jax.tree.map(jnp.add, carry[0], gradients), buffers), tallies

    # On the CPU, a convolution's gradient is over ten times slower inside a loop.
    first = jax.tree.map(lambda leaf: leaf[0], parts)
    unroll = jax.default_backend() == "cpu" and _convolves(jax.make_jaxpr(weigh)(buffers, first).jaxpr)
    weights = jax.lax.scan(weigh, buffers, parts, unroll=unroll)[1].sum(0)
    start = (jax.tree.map(jnp.zeros_like, params), buffers)
    (gradients, buffers), tallies = jax.lax.scan(accumulate, start, parts, unroll=unroll)
    return Backward(gradients, {name: tally.sum(0) for name, tally in tallies.items()}, buffers)


def _split(batch: Any, parts: int) -> Any:
    rows = count_rows(batch)
    if rows % parts:
        sizes = " or ".join(str(size) for size in (rows - rows % parts, rows - rows % parts + parts) if size)
        problem = f"a batch of {rows} doesn't divide into {parts} equal parts. Use a batch of {sizes}."
        raise UsageError(problem, "microbatches")

    def split(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 0:
            return jnp.broadcast_to(leaf, (parts,))
        return leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:])

    return jax.tree.map(split, batch)


def _convolves(jaxpr: Any) -> bool:
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p
        or any(_convolves(inner) for inner in jax.extend.core.jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
