import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import assert_close, blobs, line_trainer, lowered_update, regress


@pytest.mark.parametrize("microbatches", [1, 2, 4, 16])
def test_microbatches_give_the_whole_batchs_loss_and_gradient(microbatches):
    batch = blobs(16) | {"mask": np.array([1] * 4 + [1, 1, 0, 0] + [0] * 4 + [1, 0, 0, 0], bool)}

    def loss(model, batch):
        errors = regress(model, batch)
        return (
            onward.mean(errors, where=batch["mask"]) + 0.3 * onward.mean(errors**2) + model["w"] @ model["w"]
        )

    def reference(model):
        errors = regress(model, batch)
        return errors[batch["mask"]].mean() + 0.3 * (errors**2).mean() + model["w"] @ model["w"]

    trainer = line_trainer(loss, optax.sgd(1.0), microbatches=microbatches)
    start = trainer.model
    value, gradient = jax.value_and_grad(reference)(start)
    assert trainer.step(batch)["loss"] == pytest.approx(float(value), rel=1e-5)
    assert_close(trainer.model, jax.tree.map(jnp.subtract, start, gradient))


def test_a_batch_that_does_not_divide_is_explained():
    with pytest.raises(
        onward.UsageError, match=r"batch of 10 can't be split into 4 equal microbatches.*8 or 12"
    ):
        line_trainer(microbatches=4).step(blobs(10))
    with pytest.raises(onward.UsageError, match=r"8 examples, but its field 'class_weight' has 2 rows"):
        line_trainer(microbatches=2).step(blobs(8) | {"class_weight": np.ones(2)})


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_microbatches():
    def count(layer, operation, microbatches):
        trainer = onward.Trainer(layer, lambda m, b: m(b) ** 2, optax.sgd(0.1), microbatches=microbatches)
        batch = np.ones((4 * microbatches, 5, 2))
        lowered = lowered_update(trainer, batch)
        return lowered.compile().as_text().count(f" {operation}(")

    linear, conv = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Conv(2, 2, 3, rngs=nnx.Rngs(0))
    assert count(linear, "dot", 4) == count(linear, "dot", 2) > 0
    assert count(conv, "convolution", 4) == count(conv, "convolution", 2) > 0
