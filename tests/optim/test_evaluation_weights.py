"""The weights that a run is judged by, where they aren't those that it trains on."""

import jax
import numpy as np
import optax
import pytest

import onward
from tests.support import (
    assert_close,
    blobs,
    line_trainer,
    near,
    read_checkpoint,
    regress,
    same_bits,
    write_checkpoint,
)

DATA = blobs(8)


def test_the_ema_of_a_short_run_has_nothing_of_the_initial_weights():
    trainer = line_trainer(ema=0.999)
    assert same_bits(trainer.ema_model, trainer.model)
    weights = []
    for _ in range(4):
        trainer.step(DATA)
        trainer.step(DATA | {"x": DATA["x"] * np.nan})  # A skipped step adds no weight.
        weights.append(trainer.model["w"])
    assert trainer.ema_model["w"] == near(np.average(weights, 0, 0.999 ** np.arange(4)[::-1]))
    trainer.warm_start({"w": np.ones(4)}, verbose=0)
    trainer.step(DATA)
    assert same_bits(trainer.ema_model, trainer.model)


def test_an_ema_that_was_saved_without_its_weight_goes_on_as_it_began(tmp_path):
    trainer = line_trainer(ema=0.9)
    trainer.save(tmp_path)
    arrays = read_checkpoint(tmp_path)
    del arrays["counters/ema_weight"]
    write_checkpoint(tmp_path, arrays)
    trainer.restore(tmp_path)
    expected = trainer.model
    for _ in range(3):
        trainer.step(DATA)
        expected = optax.incremental_update(trainer.model, expected, 1 - 0.9)
    assert_close(trainer.ema_model, expected, 1e-7)


def reference(steps):
    optimizer = optax.contrib.schedule_free_adamw(0.1)
    params = line_trainer().model
    state = optimizer.init(params)

    @jax.jit
    def update(params, state):
        updates, state = optimizer.update(jax.grad(lambda p: regress(p, DATA).mean())(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = update(params, state)
    return optax.contrib.schedule_free_eval_params(state, params), params


@pytest.mark.parametrize(
    "optimizer",
    [
        onward.optimizer("schedule_free_adamw", 0.1),
        onward.optimizer("schedule_free_adamw", 0.1, groups={"b": {"lr_factor": 1}}),
        optax.chain(optax.clip(1e9), optax.contrib.schedule_free_adamw(0.1)),
    ],
)
@pytest.mark.slow_after(1)
def test_a_schedule_free_run_is_used_at_its_evaluation_iterate(optimizer, tmp_path):
    expected, trained_on = reference(6)
    assert abs(expected["w"] - trained_on["w"]).max() > 1e-3
    trainer = line_trainer(optimizer=optimizer)
    for _ in range(6):
        trainer.step(DATA)
    trainer.save(tmp_path)
    idle = onward.Trainer(trained_on, regress)
    idle.restore(tmp_path)
    for model in (trainer.model, idle.model, onward.load_weights(tmp_path)):
        assert_close(model, expected)
    assert trainer.evaluate(DATA)["loss"] == near(regress(expected, DATA).mean())
    assert trainer.predict(DATA, regress) == near(regress(expected, DATA), abs=1e-5)
    trainer.reset_optimizer()
    assert_close(trainer.model, expected)


@pytest.mark.slow
def test_a_schedule_free_run_resumes_at_its_training_iterate(tmp_path):
    def fit(steps, out=None):
        trainer = line_trainer(optimizer=onward.optimizer("schedule_free_adamw", 0.1))
        rows = trainer.fit(DATA, batch_size=8, duration=steps, eval={"val": DATA}, out=out, verbose=0)
        return trainer, rows[-1]["val/loss"]

    fit(3, tmp_path)
    resumed, loss = fit(6, tmp_path)
    assert same_bits(resumed.model, fit(6)[0].model)
    assert loss == near(regress(reference(6)[0], DATA).mean())

    before = resumed.model
    resumed.warm_start({"b": np.float32(2)}, verbose=0)
    assert same_bits(resumed.model, before | {"b": np.float32(2)})
    resumed.step(DATA)
    resumed.model = before
    assert_close(resumed.model, before)


def test_a_bare_array_is_evaluated_schedule_free_too():
    trainer = onward.Trainer(np.zeros(()), lambda w, y: (w - y) ** 2, optax.contrib.schedule_free_sgd(0.25))
    trainer.step(1.0)
    trainer.step(1.0)
    assert float(trainer.model) == near((0.5 + 0.75) / 2)
