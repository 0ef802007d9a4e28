"""Two hand-written loops: `bare`, which is one donating `jax.jit` call, and that of Flax's `tutorial`."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.speed import flax_models, jobs, stopwatch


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
            return flax_models.loss(merged, batch), nnx.split(merged, nnx.Param, ...)[2]

        gradients, rest = jax.grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, moments))

    try:
        for batch in batches:
            yield (leaves := update(leaves, batch))
    finally:
        nnx.update(model, *jax.tree.unflatten(tree, leaves)[:2])


def tutorial(model: nnx.Module, batches: Iterator[jobs.Batch]) -> Iterator[Any]:
    optimizer, average = nnx.Optimizer(model, optax.adam(jobs.RATE), wrt=nnx.Param), nnx.metrics.Average()

    @nnx.jit
    def update(
        model: nnx.Module, optimizer: nnx.Optimizer, average: nnx.Metric, batch: jobs.Batch
    ) -> jax.Array:
        loss, gradients = nnx.value_and_grad(flax_models.loss)(model, batch)
        average.update(values=loss)
        optimizer.update(model, gradients)
        return loss

    for batch in batches:
        yield update(model, optimizer, average, batch)


def main() -> None:
    job, folder, [style] = stopwatch.arguments()
    model = flax_models.build(job.model)
    updates = {"bare": bare, "tutorial": tutorial}[style](
        model, jobs.batches(job, jobs.load(job, folder, "train"))
    )
    for step, result in zip(range(1, job.steps + 1), updates, strict=False):
        if stopwatch.is_timed(job, step):
            jax.block_until_ready(result)
            stopwatch.mark(step)
    updates.close()
    model.eval()
    stopwatch.finish(nnx.jit(flax_models.loss)(model, jobs.load(job, folder, "check")))


if __name__ == "__main__":
    main()
