"""What holds for a model of every library."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from tests.adapters.models import BUILDERS, MOMENTUM, NATIVE, PENALTY, call_natively
from tests.support import blobs, logged, lowered_update, near, weights_of

BATCH = blobs(32)
every_library = pytest.mark.parametrize("library", BUILDERS)
with_modules = pytest.mark.parametrize("library", [name for name in BUILDERS if name != "pytree"])


def make(library, lr=0.1, name="sgd", weight_decay=None, loss=None, **options):
    optimizer = onward.optimizer(name, lr, weight_decay=weight_decay)
    loss = loss or onward.losses.Classification()
    return onward.Trainer(loss=loss, optimizer=optimizer, **BUILDERS[library], **options)


def layer(weights, path):
    """A dense layer's kernel, as inputs by units, and its bias."""
    kernel = weights[f"{path}/kernel"] if f"{path}/kernel" in weights else weights[f"{path}/weight"].T
    return kernel, weights[f"{path}/bias"]


def changed(before, after):
    return {name for name in before if before[name].tobytes() != after[name].tobytes()}


def running_mean(weights):
    (name,) = (name for name in weights if name.endswith(("mean", "batch_state_index/0")))
    return weights[name]


@pytest.mark.slow_after(1)
@every_library
def test_it_learns_resumes_bit_for_bit_and_hands_back_a_native_model(library, tmp_path, compilations):
    def fit(duration, out):
        trainer = make(library, 0.03, "adam", ema=0.5)
        settings = {"batch_size": 32, "log": {"every": 5, "tensorboard": False}, "verbose": 0}
        trainer.fit(blobs(256), duration=duration, out=tmp_path / out, **settings)
        return trainer

    whole = fit(60, "whole")
    assert sum("_update" in name for name in compilations) == 1
    fit(25, "parts")
    assert not changed(weights_of(whole), weights_of(fit(60, "parts")))
    assert logged(tmp_path / "whole") == logged(tmp_path / "parts")

    held_out = blobs(200, seed=1)
    assert isinstance(whole.model, NATIVE[library]) and isinstance(whole.ema_model, NATIVE[library])
    logits = call_natively(whole.model, whole.state, held_out["x"])
    assert (logits.argmax(-1) == held_out["y"]).mean() > 0.85
    np.testing.assert_allclose(whole.predict(held_out), logits, atol=1e-5)

    other = make(library, seed=1)
    other.model = whole.model
    np.testing.assert_array_equal(layer(weights_of(other), "head")[0], layer(weights_of(whole), "head")[0])


@pytest.mark.slow_after(1)
@every_library
def test_dropout_follows_the_seed_differs_by_step_and_is_off_in_evaluation(library):
    start = weights_of(make(library))

    def losses(seed):
        trainer = make(library, lr=0, seed=seed)
        assert bool(changed(start, weights_of(trainer))) == bool(seed)
        trainer.warm_start(start, verbose=0)
        return trainer, [float(trainer.step(BATCH)["loss"]) for _ in range(3)]

    (trainer, first), (_, again), (_, other) = losses(0), losses(0), losses(1)
    assert first == again and len({*first, *other}) == 6
    twice = trainer.predict({"x": np.tile(BATCH["x"], (2, 1))}, batch_size=32)
    np.testing.assert_array_equal(twice[:32], twice[32:])


@pytest.mark.slow_after(1)
@every_library
def test_batchnorm_updates_in_training_only_and_the_models_own_loss_counts(library):
    trainer, without = make(library), make(library, model_losses=False)
    start = weights_of(trainer)
    kernel, bias = layer(start, "block/hidden")
    evaluated = trainer.evaluate(BATCH)
    assert not changed(start, weights_of(trainer))

    metrics, bare = trainer.step(BATCH), without.step(BATCH)
    expected = (1 - MOMENTUM) * (BATCH["x"] @ kernel + bias).mean(0)
    np.testing.assert_allclose(running_mean(weights_of(trainer)), expected, atol=1e-6)

    for each in (metrics, evaluated):
        penalty = each["loss"] - each["loss_without_penalties"]
        assert penalty == near(PENALTY * (kernel**2).sum(), rel=1e-3)
    assert bare.keys() == {"loss", "accuracy"}
    assert bare["loss"] == near(metrics["loss_without_penalties"], rel=1e-6)
    pull = layer(weights_of(without), "block/hidden")[0] - layer(weights_of(trainer), "block/hidden")[0]
    np.testing.assert_allclose(pull, 0.1 * 2 * PENALTY * kernel, atol=1e-6)


@pytest.mark.slow_after(1)
@every_library
def test_frozen_weights_keep_their_bits_under_decay_and_hold_no_optimizer_state(library):
    trainer = make(library, 0.1, "adamw", weight_decay=0.5, freeze=["block*"])
    start = weights_of(trainer)
    for _ in range(2):
        trainer.step(BATCH)
    moved = {name for name in changed(start, weights_of(trainer)) if not name.startswith("state/")}
    assert moved == {name for name in start if name.startswith("head/")}
    moments = [name for name in trainer._core.state.flatten() if name.startswith("optimizer/")]
    assert len(moments) == 1 + 2 * 2 and not any("block" in name for name in moments)


@pytest.mark.slow_after(1)
@with_modules
@pytest.mark.parametrize(
    "switch",
    [{"train_only": "head"}, pytest.param({"freeze_batchnorm": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_a_frozen_batchnorm_uses_its_running_statistics_and_leaves_them_alone(library, switch):
    warmed = make(library)
    warmed.step(BATCH)
    trainer, start = make(library, **switch), weights_of(warmed)
    trainer.warm_start(start, verbose=0)
    own = trainer.step(BATCH, lr=0, per_example=True)["loss"]

    # The same step with other neighbours: on the batch's statistics, the first example's loss would move.
    twin = make(library, **switch)
    twin.warm_start(start, verbose=0)
    others = {"x": np.concatenate([BATCH["x"][:1], 5 + BATCH["x"][1:]]), "y": BATCH["y"]}
    assert twin.step(others, per_example=True)["loss"][0] == own[0]
    moved = changed(start, weights_of(twin))
    np.testing.assert_array_equal(running_mean(weights_of(twin)), running_mean(start))
    assert sum("norm" in name for name in moved) == (2 if "freeze_batchnorm" in switch else 0)


@pytest.mark.slow_after(1)
@with_modules
def test_recomputing_keeps_the_dropout_draws_and_updates_batchnorm_once(library):
    stored, recomputed = make(library), make(library, recompute="block")
    for _ in range(2):
        assert recomputed.step(BATCH)["loss"] == near(stored.step(BATCH)["loss"], rel=1e-6)
    expected = weights_of(stored)
    for name, array in weights_of(recomputed).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-6, err_msg=name)
    assert lowered(recomputed).count("dot_general") == lowered(stored).count("dot_general") + 1


@pytest.mark.slow_after(1)
@every_library
@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_half_precision_computes_in_16_bits_over_float32_weights(library, precision):
    full, half = make(library), make(library, precision=precision)
    start = weights_of(half)
    assert half.step(BATCH)["loss"] == near(full.step(BATCH)["loss"], rel=0.02)
    after, expected = weights_of(half), weights_of(full)
    for name, array in after.items():
        assert array.dtype == start[name].dtype
        np.testing.assert_allclose(array, expected[name], atol=0.01, err_msg=name)
    products = [line for line in lowered(half).splitlines() if "dot_general" in line]
    assert len(products) == 5 and not any("f32" in line for line in products)
    assert half.predict(BATCH).dtype == np.float32


@pytest.mark.slow
@every_library
def test_decay_and_pruning_know_the_kernels_and_their_units(library):
    def no_gradient(model, batch, state=None):
        return jnp.zeros(()) if state is None else (jnp.zeros(()), {}, state)

    trainer = make(library, 0.5, weight_decay=1.0, loss=no_gradient, model_losses=False)
    trainer.warm_start({n: a + 1 for n, a in weights_of(trainer).items() if a.dtype == "f4"}, verbose=0)
    start = weights_of(trainer)
    trainer.step(BATCH)
    assert changed(start, weights_of(trainer)) == set(kernels := trainer.prune(0.5))
    assert [name.rpartition("/")[0] for name in kernels] == ["block/hidden", "head"]
    assert (layer(weights_of(trainer), "head")[0] == 0).sum(0).tolist() == [8, 8, 8]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["nnx", "linen", "keras"])
def test_a_teacher_of_any_library_is_in_evaluation_mode_and_can_change_without_compiling(
    library, compilations
):
    def distil(model, batch, context):
        return (batch["x"] @ model - context(batch["x"])) ** 2

    teacher = make(library)
    student = onward.Trainer(np.zeros((4, 3)), distil, optax.sgd(0), context=teacher.model)
    teacher.step(BATCH), student.step(BATCH)
    newer, expected = teacher.model, (teacher.predict(BATCH) ** 2).mean()
    compilations.clear()
    assert student.step(BATCH, context=newer)["loss"] == near(expected, rel=1e-5)
    assert not any("_update" in name for name in compilations)


def lowered(trainer):
    return lowered_update(trainer, BATCH).as_text()
