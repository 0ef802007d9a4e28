"""Trains the GPT with Onward or with a bare `jax.jit` loop: `with_jax TOOL SIZE PRECISION [SETTINGS]`."""

import functools
import json
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import optax

import onward
from benchmarks.gpu_check import job

Arrays = dict[str, Any]


def normalize(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5).astype(x.dtype)


def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Causal attention. `jax.nn.dot_product_attention` can't run in float16 on a CPU."""
    _, length, _, depth = query.shape
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32) / depth**0.5
    weights = jax.nn.softmax(scores, where=jnp.tri(length, dtype=bool))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


def gpt_loss(size: job.Size, weights: Arrays, batch: Arrays) -> jax.Array:
    x = weights["tokens"][batch["x"]] + weights["positions"]
    for layer in range(size.layers):
        qkv = (normalize(x) @ weights[f"qkv{layer}"]).reshape(
            -1, size.length, 3, size.heads, size.width // size.heads
        )
        attended = attend(*jnp.unstack(qkv, axis=2))
        x += attended.reshape(x.shape) @ weights[f"mix{layer}"]
        x += jax.nn.gelu(normalize(x) @ weights[f"up{layer}"]) @ weights[f"down{layer}"]
    logits = (normalize(x) @ weights["tokens"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def train_bare(size: job.Size, precision: str, stopwatch: job.Stopwatch) -> float:
    optimizer = optax.adam(job.LEARNING_RATE)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: Arrays, moments: Any, batch: Arrays) -> tuple[Arrays, Any, jax.Array]:
        def lowered_loss(weights: Arrays) -> jax.Array:
            return gpt_loss(size, optax.tree.cast(weights, precision), batch)

        loss, gradients = jax.value_and_grad(lowered_loss)(weights)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), moments, loss

    weights = jax.device_put(job.initial_weights(size))
    moments = optimizer.init(weights)
    for step, batch in enumerate(job.batches(size), start=1):
        weights, moments, loss = update(weights, moments, batch)
        if stopwatch.is_timed(step):
            jax.block_until_ready(weights)
            stopwatch.mark(step)
    return float(loss)


def train_onward(size: job.Size, precision: str, stopwatch: job.Stopwatch, settings: dict[str, Any]) -> float:
    def loss(model: Arrays, batch: Arrays) -> jax.Array:
        return gpt_loss(size, model, batch)

    optimizer = onward.optimizer("adam", job.LEARNING_RATE)
    trainer = onward.Trainer(job.initial_weights(size), loss, optimizer, precision=precision, **settings)
    timer = onward.Callback(lambda run: stopwatch.mark(run.step), every=size.warm_up)
    with tempfile.TemporaryDirectory() as out:
        history = trainer.fit(
            iter(job.batches(size)),  # Unlike a list, it isn't shuffled.
            batch_size=None,
            duration=size.steps,
            callbacks=[timer],
            log={"every": size.steps - 1},  # The last row then has the loss of the last step alone.
            out=out,
            verbose=0,
        )
    return history[-1]["train/loss"]


def main() -> None:
    tool, size_name, precision, *settings = sys.argv[1:]
    size = job.SIZES[size_name]
    stopwatch = job.Stopwatch(size)
    if tool == "bare":
        loss = train_bare(size, precision, stopwatch)
    else:
        loss = train_onward(size, precision, stopwatch, json.loads(settings[0]))
    stopwatch.report(loss, (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"))


if __name__ == "__main__":
    main()
