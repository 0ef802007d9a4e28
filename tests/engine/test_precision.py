import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from tests.support import logged, near


def product(model, batch):
    return (model["w"] * batch["x"]).astype(jnp.float32) * batch["y"]


def half(precision="float16", lr=1.0, **options):
    return onward.Trainer({"w": 1.0}, product, optax.sgd(lr), precision=precision, **options)


def examples(y, size=4):
    return {"x": np.ones(size, np.float32), "y": np.full(size, y, np.float32)}


@pytest.mark.parametrize("microbatches", [1, 2])
def test_loss_scaling_keeps_a_gradient_that_float16_would_flush_to_zero(microbatches):
    assert np.float16(1e-8) == 0
    trainer = half(lr=1e7, microbatches=microbatches)
    assert trainer.step(examples(1e-8))["loss"] == near(1e-8, abs=0)
    assert trainer.model["w"] == near(0.9, rel=1e-3)


def test_master_weights_gather_updates_that_bfloat16_would_round_away():
    trainer = half("bfloat16", lr=1e-4)
    for _ in range(10):
        trainer.step(examples(1))
    assert trainer.model["w"] == near(0.999) and trainer.model["w"].dtype == np.float32


def test_overflows_halve_the_scale_and_are_no_divergence_and_a_resume_keeps_the_scale(tmp_path):
    def fit(duration, out):
        options = {"batch_size": 4, "log": {"every": 1, "tensorboard": False}, "verbose": 0}
        (trainer := half(lr=1e-3)).fit(examples(100), duration=duration, out=tmp_path / out, **options)
        return trainer

    # The gradient is 100 times the scale, which float16 holds once that has fallen from 2**15 to 2**9.
    trainer, rows = fit(9, "whole"), logged(tmp_path / "whole")
    assert [row["loss_scale"] for row in rows] == [2**14, 2**13, 2**12, 2**11, 2**10] + [2**9] * 4
    assert rows[-1]["skipped_steps"] == trainer.steps_skipped == 6
    assert trainer.model["w"] == near(1 - 3 * 0.1) and rows[-1]["grad_norm"] == 100
    fit(4, "parts")
    assert fit(9, "parts").model["w"] == trainer.model["w"] and logged(tmp_path / "parts") == rows


def test_the_scale_doubles_after_2000_good_steps():
    history = half(lr=0).fit(examples(0.01), batch_size=4, duration=2000, log={"every": 1999}, verbose=0)
    assert [row["loss_scale"] for row in history] == [2**15, 2**16]


@pytest.mark.parametrize(("y", "step"), [(np.nan, 1), (1e6, 16)])
def test_a_bad_loss_or_an_overflow_at_scale_1_is_still_divergence(y, step):
    with pytest.raises(onward.NonFiniteError, match=f"diverged at step {step}\\b"):
        half().fit(examples(y), batch_size=4, duration=30, verbose=0)


@pytest.mark.parametrize(("keep", "kept"), [(None, {"y"}), (["time"], {"time"}), ([], set())])
def test_inputs_are_lowered_and_targets_are_not(keep, kept):
    def loss(model, batch):
        assert model["w"].dtype == jnp.bfloat16 and batch["token"].dtype == np.int32
        assert {name for name, field in batch.items() if field.dtype == np.float32} == kept
        return model["w"] * batch["x"]

    trainer = onward.Trainer({"w": 1.0}, loss, optax.sgd(1), precision={"compute": "bfloat16", "keep": keep})
    assert trainer.step(examples(1) | {"time": np.ones(4), "token": np.arange(4)})["loss"] == 1


def test_a_ready_losss_target_keeps_its_digits():
    loss = onward.losses.Regression(target="price", forward=lambda model, batch: model["w"] * batch["x"])
    data = {"x": np.zeros(2), "price": np.full(2, 1001.0)}
    assert onward.Trainer({"w": 1.0}, loss, precision="bfloat16").evaluate(data)["mae"] == 1001
    loss = onward.losses.Regression(mask="mask", forward=lambda model, batch: batch[0])
    triple = (*data.values(), np.ones(2))
    assert onward.Trainer({"w": 1.0}, loss, precision="bfloat16").evaluate(triple)["mae"] == 1001
