"""Distillation and a GAN, each against the loop that one would write by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import Net, assert_close, blobs, net_trainer, same_bits


def descend(model, loss, rate):
    gradients = nnx.grad(loss)(model)
    nnx.update(model, jax.tree.map(lambda w, g: w - rate * g, nnx.state(model, nnx.Param), gradients))


def distil(model, batch, context):
    return optax.softmax_cross_entropy(model(batch["x"]), jax.nn.softmax(context(batch["x"]) / 2))


@pytest.mark.slow
def test_a_student_learns_from_a_teacher_in_its_context(tmp_path):
    trained, batch = net_trainer(), blobs(32)
    trained.step(batch)
    teacher, student = trained.model, nnx.Linear(4, 3, rngs=nnx.Rngs(1))
    left_training = nnx.clone(teacher)
    left_training.train()  # The trainer must switch its dropout and BatchNorm off itself.
    trainer = onward.Trainer(student, distil, optax.sgd(0.5), context=left_training)
    trainer.fit(batch, batch_size=32, duration=3, out=tmp_path, verbose=0)
    for _ in range(3):
        descend(student, lambda model: distil(model, batch, teacher).mean(), 0.5)
    assert_close(trainer.model, student)
    assert isinstance(left_training, Net) and same_bits(left_training, teacher)
    assert list(onward.load_weights(tmp_path)) == ["bias", "kernel"]


def critic_loss(critic, batch, context):
    return nnx.softplus(-critic(batch["real"])) + nnx.softplus(critic(context(batch["noise"])))


def generator_loss(generator, batch, context):
    return nnx.softplus(-context(generator(batch["noise"])))


def test_a_gan_is_two_trainers_that_each_compile_once(compilations):
    generator, critic = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(1))
    forger = onward.Trainer(generator, generator_loss, optax.sgd(0.2))
    judge = onward.Trainer(critic, critic_loss, optax.sgd(0.3))
    rng = np.random.default_rng(0)
    for _ in range(4):
        batch = {"real": jnp.array(rng.normal(3, 1, (8, 2))), "noise": jnp.array(rng.normal(size=(8, 2)))}
        judge.step(batch, context=forger.model)
        forger.step(batch, context=judge.model)
        descend(critic, lambda model, batch=batch: critic_loss(model, batch, generator).mean(), 0.3)
        descend(generator, lambda model, batch=batch: generator_loss(model, batch, critic).mean(), 0.2)
    assert_close(forger.model, generator)
    assert_close(judge.model, critic)
    assert sum("_update" in name for name in compilations) == 2
