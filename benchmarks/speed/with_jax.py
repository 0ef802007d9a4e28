"""A hand-written loop around one donating `jax.jit` call."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.speed import flax_models, jobs, turns
from benchmarks.speed.with_onward import loss


def bare(model: nnx.Module, batches: Iterator[jobs.Batch]) -> Iterator[Any]:
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adam(jobs.RATE)
    # Flat, since walking Flax's own containers at each call would slow a small model down.
    leaves, tree = jax.tree.flatten((params, rest, optimizer.init(params)))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(leaves: list[jax.Array], batch: jobs.Batch) -> list[jax.Array]:
        params, rest, moments = jax.tree.unflatten(tree, leaves)

        def objective(params: Any) -> tuple[jax.Array, Any]:
            merged = nnx.merge(graph, params, rest, copy=True)
            return loss(merged, batch), nnx.split(merged, nnx.Param, ...)[2]

        gradients, rest = jax.grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments))

    try:
        for batch in batches:
            leaves = update(leaves, batch)
            yield leaves
    finally:
        nnx.update(model, *jax.tree.unflatten(tree, leaves)[:2])


def main() -> None:
    job, folder, _ = turns.arguments()
    model = flax_models.build(job.model)
    updates = bare(model, jobs.batches(job, jobs.load(job, folder, "train")))

    def train(steps: int) -> None:
        for _ in range(steps):
            result = next(updates)
        jax.block_until_ready(result)

    turns.take_turns(job, train)
    updates.close()
    model.eval()
    turns.report(loss=float(nnx.jit(loss)(model, jobs.load(job, folder, "check"))))


if __name__ == "__main__":
    main()
