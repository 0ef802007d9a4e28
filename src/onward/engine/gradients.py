"""The gradient of a batch's loss, taken whole or accumulated over microbatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from onward.engine.loss import Measurement
from onward.engine.sharding import Placement
from onward.engine.state import TrainState
from onward.errors import UsageError, sizes_near
from onward.metrics import ratio
from onward.utils.trees import Arrays, PyTree, count_rows, named_leaves

WEIGHING = "weighing_microbatches"


def differentiate(
    measure: Callable[[Arrays, Arrays, PyTree, jax.Array], Measurement],
    state: TrainState,
    batch: PyTree,
    key: jax.Array,
    microbatches: int,
    placement: Placement,
) -> tuple[Arrays, Measurement, set[str]]:
    """Differentiates the loss of `measure(params, buffers, batch, key)` with respect to `state.params`.

    In float16, the backward pass runs on the loss times the state's loss scale, which is then divided out.

    Returns:
        The gradients, the whole batch's measurement, and the names of the weights that the loss depends on.
    """
    scale = state.counters.get("loss_scale")
    reached: set[str] = set()

    def backward(
        buffers: Arrays, batch: PyTree, key: jax.Array, weights: jax.Array | None
    ) -> tuple[Arrays, Measurement]:
        def objective(params: Arrays) -> tuple[jax.Array, Measurement]:
            measured = measure(_noting_reach(params, reached), buffers, batch, key)
            loss = ratio(measured.tallies["loss"], weights)
            return loss if scale is None else loss * scale, measured

        gradients, measured = jax.grad(objective, has_aux=True)(state.params)
        if scale is not None:
            gradients = {name: (each / scale).astype(each.dtype) for name, each in gradients.items()}
        return placement.pin(gradients), measured

    if microbatches == 1:
        gradients, measured = backward(state.buffers, batch, key, None)
        return gradients, measured, reached

    stacked_batch = placement.pin_microbatches(split_microbatches(batch, microbatches))
    parts = (stacked_batch, jax.random.split(key, microbatches))

    # Each term is divided by its weight in the whole batch, which must be known first. Where weights
    # come from masks in the data, the compiler drops the model from this pass.
    def weigh(buffers: Arrays, part: tuple[PyTree, jax.Array]) -> tuple[Arrays, jax.Array]:
        measured = measure(state.params, buffers, *part)
        return measured.buffers, measured.tallies["loss"][1]

    def accumulate(carry: tuple[Arrays, Arrays], part: tuple[PyTree, jax.Array]) -> PyTree:
        total, buffers = carry
        gradients, measured = backward(buffers, *part, weights)
        return (jax.tree.map(jnp.add, total, gradients), measured.buffers), measured._replace(buffers={})

    with jax.named_scope(WEIGHING):
        weights = jax.lax.scan(weigh, state.buffers, parts)[1].sum(0)
    start = (jax.tree.map(jnp.zeros_like, state.params), state.buffers)
    (gradients, buffers), stacked = jax.lax.scan(accumulate, start, parts)
    tallies = jax.tree.map(lambda sums: sums.sum(0), stacked.tallies)
    images = jax.tree.map(lambda each_part: each_part[0], stacked.images)
    examples = jax.tree.map(jnp.ravel, stacked.examples)
    return gradients, Measurement(tallies, examples, images, buffers), reached


def split_microbatches(batch: PyTree, parts: int) -> PyTree:
    """The batch with a new first axis, which counts its `parts`."""
    rows = count_rows(batch)
    for name, leaf in named_leaves(batch).items():
        if leaf.ndim and len(leaf) != rows:
            raise UsageError(
                f"the batch has {rows} examples, but its field {name!r} has {len(leaf)} rows, so it can't be "
                "split into microbatches. Pass arrays that aren't per example as `context`.",
                "microbatches",
            )
    if rows % parts:
        sizes = sizes_near(rows, parts)
        raise UsageError(
            f"a batch of {rows} can't be split into {parts} equal microbatches. Use a batch size of {sizes}.",
            "microbatches",
        )

    def split(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 0:
            return jnp.broadcast_to(leaf, (parts,))
        return leaf.reshape(parts, len(leaf) // parts, *leaf.shape[1:])

    return jax.tree.map(split, batch)


def _noting_reach(params: Arrays, reached: set[str]) -> Arrays:
    """`params` as they are. Tracing the backward pass adds to `reached`, and nothing to the program.

    This tells a weight that the loss doesn't depend on from one whose gradient happens to be zero.
    """

    @jax.custom_vjp
    def identity(params: Arrays) -> Arrays:
        return params

    def forward(params: dict[str, Any]) -> tuple[Arrays, None]:
        return {name: primal.value for name, primal in params.items()}, None

    def backward(_: None, gradients: Arrays) -> tuple[Arrays]:
        reached.update(name for name, each in gradients.items() if not isinstance(each, SymbolicZero))
        return (gradients,)

    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(params)
