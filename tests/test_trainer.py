import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import (
    Net,
    arrays_of,
    assert_close,
    blobs,
    classify,
    contents,
    flip_a_byte,
    line_trainer,
    net_trainer,
    regress,
    same_bits,
)

BATCHES = [blobs(8, seed) for seed in range(12)]
START = {"w": jnp.full(4, 0.1), "b": jnp.float32(0)}


def gradient(params, batch):
    return jax.grad(lambda params: regress(params, batch).mean())(params)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), onward.optimizer("adam", lr=0.05)])
def test_a_pytree_matches_a_hand_written_loop(optimizer):
    trainer = line_trainer(optimizer=optimizer)
    params, reference = START, optax.adam(0.05)
    state = reference.init(params)
    for batch in BATCHES:
        metrics = trainer.step(batch)
        assert isinstance(metrics["loss"], jax.Array)
        np.testing.assert_allclose(metrics["loss"], regress(params, batch).mean(), rtol=1e-5)
        updates, state = reference.update(gradient(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(trainer.model, params)
    assert trainer.steps_done == len(BATCHES)


def test_an_nnx_model_with_batchnorm_matches_flaxs_own_loop():
    model = Net(nnx.Rngs(0), dropout=0.0)
    trainer = onward.Trainer(model, classify, optax.sgd(0.1, momentum=0.9))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda model: classify(model, batch)[0].mean())(model))

    for batch in BATCHES:
        trainer.step(batch)
        step(model, optimizer, batch)
    assert_close(trainer.model, model)


def test_the_update_compiles_once_and_donates_its_state(compilations, tmp_path):
    trainer = onward.Trainer({"w": np.zeros(4), "b": 0.0}, regress, onward.optimizer("adam"), ema=0.9)
    before = jax.tree.leaves(
        [getattr(trainer._core.state, group) for group in ("params", "optimizer", "ema")]
    )
    trainer.step(BATCHES[0])
    assert all(array.is_deleted() for array in before)
    trainer.step(BATCHES[1], lr=1e-5)
    trainer.step(BATCHES[2], lr=jnp.asarray(0.1), loss_weight=0.5)
    trainer.reset_optimizer()
    trainer.step(BATCHES[3])
    trainer.model = trainer.model
    trainer.save(tmp_path / "saved")
    trainer.restore(tmp_path / "saved")
    trainer.step(BATCHES[4])
    trainer.fit(blobs(), batch_size=8, duration=9, updates_per_dispatch=1, verbose=0)
    assert compilations.count("jit(_update)") == 1
    before = jax.tree.leaves(trainer._core.state.params)
    for duration in (19, 70):  # Chunks are a program of their own, whatever their length.
        trainer.fit(blobs(), batch_size=8, duration=duration, verbose=0)
    assert compilations.count("jit(_update)") == 2 and all(array.is_deleted() for array in before)


def test_rate_and_loss_weight_hold_for_one_step():
    trainer, params = line_trainer(optimizer=onward.optimizer("sgd", lr=0.1)), START
    for batch, options, factor in zip(
        BATCHES,
        [{}, {"lr": 0.01}, {"loss_weight": 0.5}, {"lr": 0}, {}],
        [0.1, 0.01, 0.05, 0, 0.1],
        strict=False,
    ):
        trainer.step(batch, **options)
        params = optax.tree.add_scale(params, -factor, gradient(params, batch))
        assert_close(trainer.model, params)


def test_resetting_the_optimizer_equals_a_new_one():
    trainer = line_trainer()
    for batch in BATCHES[:5]:
        trainer.step(batch)
    new = onward.Trainer(trainer.model, regress, onward.optimizer("adam", lr=0.05))
    trainer.reset_optimizer()
    for batch in BATCHES[5:]:
        trainer.step(batch), new.step(batch)
    assert same_bits(trainer.model, new.model)
    assert trainer.steps_done == len(BATCHES)


@pytest.mark.parametrize("kind", ["nnx", "jax", "numpy"])
def test_models_passed_in_or_read_out_never_change(kind):
    model = {"nnx": Net(nnx.Rngs(0)), "jax": START, "numpy": jax.tree.map(np.array, START)}[kind]
    original = arrays_of(model)
    trainer = onward.Trainer(model, classify if kind == "nnx" else regress, optax.sgd(0.1))
    trainer.step(BATCHES[0])
    read = trainer.model
    as_read = arrays_of(read)
    trainer.model = read
    trainer.step(BATCHES[1])
    assert same_bits(model, original) and same_bits(read, as_read)
    assert not same_bits(trainer.model, read)
    assert kind != "nnx" or model.dropout.deterministic is False


def test_assigning_a_model_replaces_the_weights_without_compiling(compilations):
    trainer, other = net_trainer(), Net(nnx.Rngs(5))
    trainer.step(BATCHES[0])
    trainer.model = other
    assert same_bits(trainer.model, other)
    trainer.step(BATCHES[0])
    assert compilations.count("jit(_update)") == 1
    trainer.model = Net(nnx.Rngs(5), dropout=0.5)
    assert trainer.model.dropout.rate == 0.5
    with pytest.raises(onward.UsageError, match=r"head/kernel is float32\[9, 3\], not float32\[8, 3\]"):
        trainer.model = Net(nnx.Rngs(0), width=9)


def test_save_and_restore_go_on_with_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = net_trainer(seed=3, ema=0.9)
    for batch in BATCHES[:5]:
        trainer.step(batch)
        trainer.save("deep/saved")
    restored = net_trainer(seed=4, ema=0.9)
    restored.restore("deep/saved")
    assert restored.steps_done == 5
    for batch in BATCHES[5:]:
        trainer.step(batch), restored.step(batch)
    assert same_bits(trainer.model, restored.model)
    assert len(list((tmp_path / "deep/saved").iterdir())) == 2


def test_unusual_arrays_survive_a_save(tmp_path):
    model = {
        "half": jnp.ones(3, jnp.bfloat16),
        "empty": np.zeros((0, 2), np.float32),
        "a.b c": {"é": np.float32(2)},
        "flags": np.array([True, False]),
        "key": jax.random.key(7),
        "heads": 4,
    }

    def build():
        optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1))
        return onward.Trainer(model, lambda m, b: m["half"].sum() * m["a.b c"]["é"] * m["heads"], optimizer)

    trainer, restored = build(), build()
    trainer.step(None)
    trainer.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved")
    trainer.step(None), restored.step(None)
    assert jax.tree.all(jax.tree.map(lambda a, b: bool(jnp.all(a == b)), trainer.model, restored.model))
    assert restored.model["half"].dtype == jnp.bfloat16
    assert not (restored.model["half"] == 1).any()
    assert onward.load_weights(tmp_path / "saved")["empty"].shape == (0, 2)


def test_restore_refuses_what_does_not_fit(tmp_path):
    net_trainer().save(tmp_path / "saved")
    wider = onward.Trainer(functools.partial(Net, width=9), classify)
    with pytest.raises(
        onward.UsageError,
        match=r"head/kernel is float32\[8, 3\] in the checkpoint but float32\[9, 3\] in the trainer",
    ):
        wider.restore(tmp_path / "saved")
    with pytest.raises(onward.UsageError, match="doesn't exist"):
        wider.restore(tmp_path / "nothing")
    flip_a_byte(tmp_path / "saved")
    with pytest.raises(onward.CheckpointError, match="checksum"):
        net_trainer().restore(tmp_path / "saved")


def test_save_never_overwrites_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(onward.UsageError, match="other than a checkpoint"):
            line_trainer().save(path)
    assert contents(tmp_path) == before


def test_without_an_optimizer_it_restores_evaluates_and_predicts(tmp_path):
    trained, idle = net_trainer(ema=0.5), onward.Trainer(Net, classify)
    trained.step(BATCHES[0])
    trained.save(tmp_path / "saved")
    idle.restore(tmp_path / "saved")
    assert idle.evaluate(blobs()) == trained.evaluate(blobs())
    np.testing.assert_allclose(idle.predict(blobs()), trained.model(blobs()["x"]), atol=1e-6)
    with pytest.raises(onward.UsageError, match="no optimizer"):
        idle.step(BATCHES[0])


def test_a_builder_follows_the_seed():
    def build(key):
        return {"w": jax.random.normal(key, (4,)), "b": 0.0}

    for builder, loss in ((build, regress), (Net, classify)):
        first, again, other = (onward.Trainer(builder, loss, seed=seed).model for seed in (1, 1, 2))
        assert same_bits(first, again) and not same_bits(first, other)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: onward.Trainer(START, regress, "adam"),
            r"optimizer: expected an optimizer such as onward.optimizer\('adam'",
        ),
        (lambda: onward.Trainer(START, regress, optax.adam), "optimizer: expected"),
        (lambda: onward.Trainer(START, regress, seed=-1), "seed: expected greater than or equal to 0"),
        (lambda: onward.Trainer(START, regress, seed="1"), "seed: expected a whole number, but got the text"),
        (lambda: onward.Trainer(object(), regress), "no floating-point arrays"),
        (lambda: onward.Trainer(lambda width: START, regress), "needs the argument 'width'"),
        (lambda: onward.Trainer({"a/b": 1.0, "a": {"b": 1.0}}, regress), "both named 'a/b'"),
        (lambda: line_trainer(optimizer=optax.sgd(1)).step(BATCHES[0], lr=0.1), "hides its learning rate"),
        (lambda: line_trainer().step(BATCHES[0], lr=float("nan")), "lr: expected a number"),
        (lambda: line_trainer().evaluate(blobs(), batch_size=0), "batch_size: expected greater"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()


def test_changing_an_array_afterwards_does_not_reach_the_trainer():
    memory = np.ones(64, np.float32)
    arrays = {f"at{start}": memory[start : start + 32] for start in range(16)}  # One of them is aligned.
    trainer = onward.Trainer(arrays, lambda model, batch: 0.0)
    assert trainer.evaluate(np.ones(1)) == {"loss": 0.0}
    memory[:] = 2
    assert all((array == 1).all() for array in trainer.model.values())
