"""The gradient of a batch's loss, taken whole or in microbatches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from onward.engine.sharding import Placement
from onward.errors import UsageError, sizes_near
from onward.metrics import Tallies, ratio
from onward.utils.images import Images
from onward.utils.trees import Arrays, count_rows, named_leaves

WEIGHING = "weighing_microbatches"


class Measurement(NamedTuple):
    tallies: Tallies
    examples: Arrays  # Each example's own value, for the metrics that have one.
    images: dict[str, Images]
    buffers: Arrays


# (params, buffers, batch, key) -> Measurement
Measure = Callable[[Arrays, Arrays, Any, jax.Array], Measurement]


def differentiate(
    measure: Measure,
    params: Arrays,
    buffers: Arrays,
    batch: Any,
    key: jax.Array,
    microbatches: int,
    placement: Placement,
    scale: jax.Array | None,
    reached: set[str],
) -> tuple[Arrays, Measurement]:
    """The backward pass runs on the loss times `scale`, which is then divided out.

    The names of the weights that it reaches are added to `reached`.
    """

    def backward(buffers: Arrays, batch: Any, key: jax.Array, weights: jax.Array | None) -> Any:
        def objective(params: Arrays) -> tuple[jax.Array, Measurement]:
            measured = measure(noting_reach(params, reached), buffers, batch, key)
            loss = ratio(measured.tallies["loss"], weights)
            return loss if scale is None else loss * scale, measured

        gradients, measured = jax.grad(objective, has_aux=True)(params)
        if scale is not None:
            gradients = {name: (each / scale).astype(each.dtype) for name, each in gradients.items()}
        return placement.pin(gradients), measured

    if microbatches == 1:
        return backward(buffers, batch, key, None)  # type: ignore[no-any-return]

    parts = (placement.pin_microbatches(_split(batch, microbatches)), jax.random.split(key, microbatches))

    # Each term is divided by its weight in the whole batch, which must be known first. Where weights
    # come from masks in the data, the compiler drops the model from this pass.
    def weigh(buffers: Arrays, part: tuple[Any, jax.Array]) -> tuple[Arrays, jax.Array]:
        measured = measure(params, buffers, *part)
        return measured.buffers, measured.tallies["loss"][1]

    def accumulate(carry: tuple[Arrays, Arrays], part: tuple[Any, jax.Array]) -> Any:
        gradients, measured = backward(carry[1], *part, weights)
        return (jax.tree.map(jnp.add, carry[0], gradients), measured.buffers), measured[:3]

    with jax.named_scope(WEIGHING):
        weights = jax.lax.scan(weigh, buffers, parts)[1].sum(0)
    start = (jax.tree.map(jnp.zeros_like, params), buffers)
    (gradients, buffers), (tallies, examples, images) = jax.lax.scan(accumulate, start, parts)
    tallies = jax.tree.map(lambda sums: sums.sum(0), tallies)
    images = jax.tree.map(lambda each_part: each_part[0], images)
    return gradients, Measurement(tallies, jax.tree.map(jnp.ravel, examples), images, buffers)


def _split(batch: Any, parts: int) -> Any:
    rows = count_rows(batch)
    for name, leaf in named_leaves(batch).items():
        if leaf.ndim and len(leaf) != rows:
            problem = f"the batch has {rows} examples, but its field {name!r} has {len(leaf)} rows."
            raise UsageError(f"{problem} Pass what isn't per example as `context`.", "microbatches")
    if rows % parts:
        sizes = sizes_near(rows, parts)
        problem = f"a batch of {rows} doesn't divide into {parts} equal parts. Use a batch of {sizes}."
        raise UsageError(problem, "microbatches")

    def split(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 0:
            return jnp.broadcast_to(leaf, (parts,))
        return leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:])

    return jax.tree.map(split, batch)


def noting_reach(params: Arrays, reached: set[str]) -> Arrays:
    """`params` as they are. Tracing the backward pass adds to `reached`, and nothing to the program."""

    @jax.custom_vjp
    def identity(params: Arrays) -> Arrays:
        return params

    def forward(params: Any) -> tuple[Arrays, None]:
        return {name: primal.value for name, primal in params.items()}, None

    def backward(_: None, gradients: Any) -> tuple[Any]:
        reached.update(name for name, each in gradients.items() if not isinstance(each, SymbolicZero))
        return (gradients,)

    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(params)
