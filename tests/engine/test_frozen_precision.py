"""Frozen weights that are held in bfloat16, and the memory that frozen weights take in an update."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import onward
from onward.cpu.chunks import Chunk
from tests.adapters.models import BUILDERS, call_natively
from tests.engine.test_lora import gradients_of
from tests.support import blobs, lowered_update, near, net_trainer, weights_of

BATCH = blobs(8)
NARROW = {"frozen": "bfloat16"}


def narrow_names(trainer):
    return sorted(name for name, array in weights_of(trainer).items() if array.dtype == jnp.bfloat16)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("library", BUILDERS)
def test_the_model_computes_in_float32_with_the_rounded_weights(library):
    options = BUILDERS[library] | {"loss": onward.losses.Classification(), "optimizer": optax.sgd(0.1)}
    narrow = onward.Trainer(**options, freeze="head", precision=NARROW)
    plain = onward.Trainer(**options, freeze="head")
    names = narrow_names(narrow)
    assert [name.partition("/")[0] for name in names] == ["head", "head"]
    plain.warm_start({name: weights_of(plain)[name].astype(jnp.bfloat16) for name in names}, verbose=0)
    expected = gradients_of(plain, BATCH)
    for name, gradient in gradients_of(narrow, BATCH).items():
        assert gradient == near(expected[name], abs=1e-6)
    outputs = call_natively(narrow.model, narrow.state, BATCH["x"])
    assert np.array_equal(outputs, call_natively(plain.model, plain.state, BATCH["x"]))


def test_statistics_and_weights_that_will_train_keep_their_precision(tmp_path):
    trainer = net_trainer(freeze=["hidden", "norm"], unfreeze={"hidden": 2}, precision=NARROW)
    assert narrow_names(trainer) == ["norm/bias", "norm/scale"]
    assert trainer.model.norm.scale.dtype == np.float32
    trainer.model = trainer.model
    trainer.save(tmp_path)
    saved = onward.load_weights(tmp_path)
    assert (saved["norm/scale"].dtype, saved["norm/mean"].dtype) == (jnp.bfloat16, np.float32)


def test_a_keras_layer_that_is_not_trainable_has_its_kernel_narrowed():
    layers = [keras.Input((4,)), keras.layers.Dense(3, name="body", trainable=False), keras.layers.Dense(3)]
    trainer = onward.Trainer(keras.Sequential(layers), lambda model, x: model(x).sum(1), precision=NARROW)
    assert narrow_names(trainer) == ["body/kernel"]
    assert trainer.predict(BATCH) == near(trainer.model(BATCH["x"]), abs=1e-6)


def test_a_trained_kernel_that_is_joined_to_a_frozen_one_keeps_its_gradient():
    def loss(model, x):
        return (x.astype(float) @ jnp.concatenate([model["frozen"], model["live"]], 1).astype(float)).sum()

    model = {"frozen": np.ones((2, 2), np.float32), "live": np.ones((2, 2), np.float32)}
    precision = NARROW | {"compute": "bfloat16"}
    trainer = onward.Trainer(model, loss, optax.sgd(0.1), freeze="frozen", precision=precision)
    assert gradients_of(trainer, np.ones((3, 2), np.float32))["live"].tolist() == [[3, 3], [3, 3]]


@pytest.mark.real_compiler
@pytest.mark.slow_after(2)
@pytest.mark.parametrize("in_chunks", [True, False])
@pytest.mark.parametrize("lora", [2, None])
@pytest.mark.parametrize("precision", [NARROW, {}])
def test_an_update_makes_no_copy_of_the_frozen_weights(precision, lora, in_chunks):
    def loss(model, tokens):
        x = model["embedding"][tokens] + model["shift"]
        for layer in model["layers"]:
            x = jnp.tanh(x @ layer)
        return x.sum(1)

    kernel = np.zeros((256, 256), np.float32)
    model = {"embedding": np.zeros((2048, 256), np.float32), "layers": [kernel] * 8, "shift": kernel[0]}
    trainer = onward.Trainer(model, loss, optax.adam(0.1), lora=lora, train_only="shift", precision=precision)
    batch = np.arange(4, dtype=np.int32)
    plan = lowered_update(trainer, Chunk.empty(batch, 4) if in_chunks else batch).compile().memory_analysis()
    held = sum(array.nbytes for array in jax.tree.leaves(trainer._core.state.frozen))
    assert plan.alias_size_in_bytes >= held
    assert plan.temp_size_in_bytes < 3 * kernel.nbytes
