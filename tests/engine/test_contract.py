import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import Net, arrays_of, assert_close, blobs, classify, line_trainer, regress, same_bits

BATCH = blobs(8)


def test_key_step_and_training():
    def loss(model, batch, key, step, training):
        return regress(model, batch), {"draw": jax.random.uniform(key), "step": step, "training": training}

    def draws(seed):
        trainer = line_trainer(loss, seed=seed)
        before = trainer.evaluate(BATCH, 4)
        steps = [jax.device_get(trainer.step(BATCH)) for _ in range(3)]
        after = trainer.evaluate(BATCH, 4)
        assert [(each["step"], each["training"]) for each in steps] == [(0, 1), (1, 1), (2, 1)]
        assert (after["step"], after["training"], after["draw"]) == (3, 0, before["draw"])
        by_batch = trainer.predict(BATCH, lambda model, batch, key: jax.random.uniform(key, (4,)), 4)
        return [float(each["draw"]) for each in steps] + by_batch.tolist()

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 22


def test_ema_follows_its_formula_and_gets_no_gradient():
    def loss(model, batch, ema):
        return model["w"] * ema["w"]

    trainer, weight, average = onward.Trainer({"w": 1.0}, loss, optax.sgd(0.1), ema=0.8), 1.0, 1.0
    total = 0.0
    for step in range(1, 6):
        assert trainer.step(BATCH)["loss"] == pytest.approx(weight * average, rel=1e-5)
        weight -= 0.1 * average
        total = 0.8 * total + 0.2 * weight
        average = total / (1 - 0.8**step)


def test_a_teacher_in_context_is_in_evaluation_mode_and_unchanged(compilations):
    def distil(model, batch, context):
        target = context["teacher"](batch["x"]) * context["scale"]
        return (model(batch["x"]) - target) ** 2, {"target": target}

    teacher, other = Net(nnx.Rngs(1)), Net(nnx.Rngs(2))
    original = arrays_of(teacher)
    trainer = onward.Trainer(Net, distil, optax.sgd(0.1), context={"teacher": teacher, "scale": 2})
    usual = trainer.step(BATCH)["target"]
    replaced = trainer.step(BATCH, context={"teacher": other, "scale": 3})["target"]
    assert trainer.step(BATCH)["target"] == usual
    teacher.eval(), other.eval()
    assert usual == pytest.approx(2 * float(teacher(BATCH["x"]).mean()), rel=1e-5)
    assert replaced == pytest.approx(3 * float(other(BATCH["x"]).mean()), rel=1e-5)
    assert trainer.evaluate(BATCH, context={"teacher": other, "scale": 3})["target"] == pytest.approx(
        replaced
    )
    assert same_bits(teacher, original)
    assert (
        compilations.count("jit(_update)") <= 2
    )  # Arrays that are committed to a device, and arrays that aren't.


def test_state_is_passed_by_hand_updated_in_training_only_and_saved(tmp_path):
    def loss(model, batch, state):
        return (
            regress(model, batch),
            {},
            {"sum": state["sum"] + batch["x"].sum(0), "calls": state["calls"] + 1},
        )

    trainer, restored = (line_trainer(loss, state={"sum": np.zeros(4), "calls": 0}) for _ in range(2))
    trainer.step(BATCH), trainer.evaluate(BATCH), trainer.step(BATCH)
    trainer.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved")
    assert_close(restored.state, {"sum": 2 * BATCH["x"].sum(0), "calls": 2})
    assert (
        restored.predict(BATCH, lambda model, batch, state: batch["y"] * 0 + state["calls"]).tolist()
        == [2] * 8
    )


def test_arguments_with_defaults_or_bound_values_are_left_alone():
    def loss(model, batch, context=None, scale=1.0, step=None, **others):
        assert context is None and step == "mine" and not others
        return scale * regress(model, batch)

    scaled = line_trainer(functools.partial(loss, scale=2.0, step="mine")).evaluate(BATCH)
    assert scaled["loss"] == pytest.approx(2 * line_trainer().evaluate(BATCH)["loss"])


@pytest.mark.parametrize("batch_size", [1, 7, 40])
def test_predictions_come_in_order_with_their_structure(batch_size):
    data = blobs(40)
    outputs = line_trainer().predict(
        data, lambda m, b: {"y": b["y"], "pair": (b["x"] @ m["w"], b["x"])}, batch_size
    )
    assert isinstance(outputs["y"], np.ndarray)
    assert_close(outputs, {"y": data["y"], "pair": (data["x"].sum(1) / 10, data["x"])})


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (None, {}, "expected a function"),
        (lambda batch: 0.0, {}, r"must take \(model, batch\) first"),
        (lambda model, batch, keys: 0.0, {}, "needs the argument 'keys'.*Did you mean 'key'"),
        (lambda model, batch, ema: 0.0, {}, "parameter called 'ema'.*ema=0.999"),
        (lambda model, batch, context: 0.0, {}, "has a parameter called 'context'"),
        (lambda model, batch: None, {}, "invalid 'loss': expected an array"),
        (lambda model, batch: {"loss": 0.0}, {}, "invalid 'loss': expected an array"),
        (lambda model, batch: (model["b"], model["b"]), {}, r"returned \(array, array\)"),
        (lambda model, batch: (0.0, {"loss": 0.0}), {}, "metric named 'loss'"),
        (lambda model, batch: (0.0, {"name": "text"}), {}, "invalid 'name': expected an array"),
        (classify, {"state": {"n": 0}}, "no `state` parameter"),
        (lambda model, batch, state: 0.0, {"state": {"n": 0}}, "because it has a `state` parameter"),
        (lambda model, batch, state: (0.0, {}, {"m": 0}), {"state": {"n": 0}}, "same structure"),
        (lambda model, batch, state: (0.0, {}, {"n": jnp.ones(2)}), {"state": {"n": 0}}, "changed the shape"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_explained(loss, options, message):
    with pytest.raises(onward.UsageError, match=message):
        line_trainer(loss, **options).step(BATCH)


def test_a_bad_predict_function_is_explained():
    with pytest.raises(onward.UsageError, match="one row for each example"):
        line_trainer().predict(BATCH, lambda model, batch: batch["x"].sum())
    with pytest.raises(onward.UsageError, match="the model isn't callable"):
        line_trainer().predict(BATCH)
