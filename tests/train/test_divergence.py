import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from tests.support import (
    Examples,
    assert_close,
    blobs,
    line_trainer,
    logged,
    net_trainer,
    record_of,
    regress,
    same_bits,
    saved_steps,
    state_of,
)

QUIET = {"batch_size": 8, "verbose": 0}


def poisoned(index):
    data = blobs()
    data["x"][index, 2] = np.nan
    return data


def examples_by_step():
    data = Examples(blobs())
    line_trainer().fit(data, duration=10, **QUIET)
    return np.reshape(data.reads, (10, 8))


def bad_at(*steps):
    def loss(model, batch, step):
        return regress(model, batch) * jnp.where(jnp.isin(step + 1, jnp.array(steps)), jnp.inf, 1)

    return loss


@pytest.mark.parametrize("cpu_rewrites", [True, False])  # One branches, and the other selects, like a GPU.
def test_a_bad_step_leaves_no_trace_in_any_array(cpu_rewrites):
    trainer, usual = net_trainer(ema=0.9, cpu_rewrites=cpu_rewrites), net_trainer(ema=0.9)
    usual.step(blobs(8))
    trainer.step(blobs(8))
    assert_close(trainer.model.head, usual.model.head)
    before = state_of(trainer)
    assert np.isnan(trainer.step(blobs(8) | {"x": poisoned(3)["x"][:8]})["loss"])
    changed = {name for name, array in state_of(trainer).items() if array.tobytes() != before[name].tobytes()}
    assert changed == {"counters/step", "counters/skipped", "counters/streak"}
    assert (trainer.steps_done, trainer.steps_skipped) == (2, 1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("step", [1, 4])
def test_by_default_it_stops_explains_and_saves_the_last_good_state(step, tmp_path):
    examples = examples_by_step()[step - 1]
    for _ in range(2):  # Going on meets the same step again.
        trainer = net_trainer()
        with pytest.raises(onward.NonFiniteError) as caught:
            trainer.fit(poisoned(examples[0]), duration=100, log={"every": 50}, out=tmp_path, **QUIET)
        message = str(caught.value)
        assert f"diverged at step {step}." in message
        assert "the loss, and the gradient of head/bias, head/kernel" in message
        assert f"'x' is NaN or infinite in these examples: {examples[0]}." in message
        assert ", ".join(map(str, sorted(examples))) in message
        assert (saved_steps(tmp_path), record_of(tmp_path)["state"]) == ([step - 1], "failed")
    good, restored = net_trainer(), net_trainer()
    if step > 1:
        good.fit(blobs(), duration=step - 1, **QUIET)
    restored.restore(tmp_path)
    assert same_bits(restored.model, good.model) and same_bits(trainer.model, good.model)
    trainer.step(blobs(8))
    assert trainer.steps_done == step and not same_bits(trainer.model, good.model)


def test_updates_queued_behind_a_bad_one_change_nothing():
    trainer, good = line_trainer(), line_trainer()
    for batch in (blobs(), poisoned(0), blobs(), blobs()):
        trainer._core.update(batch, trainer._core.controls(skips_allowed=0))
    trainer._core.release_halt()
    good.step(blobs())
    assert same_bits(trainer.model, good.model) and trainer.steps_done == 1


@pytest.mark.parametrize(
    ("loss", "optimizer", "message"),
    [
        (
            lambda model, batch: jnp.sqrt(model["b"]),
            optax.clip(1.0),
            "NaN or infinite values were found in the gradient of b.",
        ),
        (lambda model, batch: jnp.take(model["w"], batch["y"] + 3), optax.sgd(1), "Check the labels"),
        (
            regress,
            onward.optimizer("sgd", lambda step: step**-0.5),
            "step 1. NaN or infinite values were found in the learning rate.",
        ),
    ],
)
def test_a_finite_loss_can_still_diverge(loss, optimizer, message):
    with pytest.raises(onward.NonFiniteError, match=message):
        line_trainer(loss, optimizer).fit(blobs(), duration=3, **QUIET)


@pytest.mark.parametrize("nonfinite", ["stop", "skip"])
@pytest.mark.parametrize("every", [2, 3])
def test_weights_that_the_optimizer_spoils_are_never_saved(nonfinite, every, tmp_path):
    spoiler = optax.scale_by_schedule(lambda count: jnp.where(count == 3, jnp.nan, -0.01))
    options = {"checkpoint": {"every": every}, "nonfinite": nonfinite, **QUIET}
    with pytest.raises(
        onward.NonFiniteError, match=r"the optimizer made these weights NaN or infinite: b, w\."
    ):
        line_trainer(optimizer=spoiler).fit(blobs(), duration=9, out=tmp_path, **options)
    assert (saved_steps(tmp_path), record_of(tmp_path)["state"]) == ([every], "failed")


def test_a_buffer_that_overflows_under_a_finite_loss_is_not_kept():
    def loss(model, batch, state):
        return model["b"], {}, {"least": jnp.minimum(state["least"], 1), "mean": jnp.exp(batch["x"]).mean()}

    trainer = line_trainer(loss, state={"least": np.inf, "mean": 0.0})
    trainer.step({"x": np.zeros(8)})
    with pytest.raises(
        onward.NonFiniteError, match="NaN or infinite values were found in the new value of state/mean"
    ):
        trainer.fit({"x": np.full(8, 1e3)}, duration=2, **QUIET)
    assert trainer.state == {"least": 1, "mean": 1}


def test_a_weight_that_was_infinite_from_the_start_is_no_divergence(tmp_path):
    model = {"logits": np.array([0, 0, -np.inf])}
    trainer = onward.Trainer(model, lambda model, batch: jax.nn.softmax(model["logits"])[0], optax.sgd(1))
    trainer.fit(blobs(), duration=1, out=tmp_path, **QUIET)
    assert onward.load_weights(tmp_path)["logits"].tolist() == [-0.25, 0.25, -np.inf]


def test_skipping_advances_the_data_and_the_schedule_and_nothing_else(tmp_path, capsys):
    schedule, skipped = optax.linear_schedule(0.1, 0.01, 10), (2, 3, 6, 7)
    trainer = line_trainer(bad_at(*skipped), onward.optimizer("adam", schedule))
    params, adam = trainer.model, optax.scale_by_adam()
    options = {"nonfinite": "skip", "nonfinite_limit": 2, "log": {"every": 5}, "out": tmp_path}
    trainer.fit(blobs(), duration=10, **options, **QUIET)
    state, losses = adam.init(params), []
    for step, indices in enumerate(examples_by_step()):
        if step + 1 not in skipped:
            batch = {name: rows[indices] for name, rows in blobs().items()}
            loss, gradient = jax.value_and_grad(lambda p, b: regress(p, b).mean())(params, batch)
            direction, state = adam.update(gradient, state)
            params = optax.tree.add_scale(params, -schedule(step), direction)
            losses.append(float(loss))
    np.testing.assert_allclose(trainer.model["w"], params["w"], rtol=1e-4)
    assert [row["skipped_steps"] for row in logged(tmp_path)] == [2, 4]
    assert [row["train/loss"] for row in logged(tmp_path)] == pytest.approx(
        [np.mean(losses[:3]), np.mean(losses[3:])], 1e-4
    )
    assert "Skipped step 2, 3, because" in capsys.readouterr().err


def test_the_limit_in_a_row_holds_across_a_restart(tmp_path):
    options = {"nonfinite": "skip", "nonfinite_limit": 2, "out": tmp_path, **QUIET}
    line_trainer(bad_at(3, 4, 5)).fit(blobs(), duration=4, **options)
    with pytest.raises(onward.NonFiniteError, match="step 5, after 2 skipped steps in a row"):
        line_trainer(bad_at(3, 4, 5)).fit(blobs(), duration=9, **options)
    trainer = line_trainer(bad_at(3, 4, 5))
    trainer.fit(blobs(), duration=9, **options | {"nonfinite_limit": 3})
    assert (trainer.steps_done, trainer.steps_skipped) == (9, 3)
