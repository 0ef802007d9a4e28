"""A recurrent model's batch is divided among the cores, and trains as it would whole."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml
from flax import nnx
from jax import lax

import onward
from onward.cpu import parts
from tests.support import (
    ONWARD,
    assert_close,
    fingerprint_of,
    finish,
    logged,
    record_of,
    same_bits,
    start,
    wait_for,
    without_perf,
)

pytestmark = pytest.mark.real_compiler


@pytest.fixture
def small_models_too(monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_FLOPS", 1)
    monkeypatch.setattr(parts, "_FLOPS_PER_BYTE", 0)


class Recurrent(nnx.Module):
    def __init__(self, rngs, width=8, cell=nnx.OptimizedLSTMCell, words=10):
        self.embed = nnx.Embed(words, 4, rngs=rngs)
        self.rnn = nnx.RNN(cell(4, width, rngs=rngs))
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x, mask):
        pooled = self.rnn(self.embed(x)).mean(1, where=mask[..., None])
        return self.head(self.dropout(self.norm(pooled)))


def loss(model, batch):
    """Each example's loss depends on the others, through BatchNorm and through the batch's mean."""
    logits = model(batch["x"], batch["x_mask"])
    return optax.softmax_cross_entropy_with_integer_labels(logits - logits.mean(0) / 2, batch["y"])


def sequences(rows, steps=16, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(steps) < rng.integers(1, steps + 1, (rows, 1))
    return {"x": rng.integers(0, 10, (rows, steps)), "x_mask": mask, "y": rng.integers(0, 3, rows)}


def trainer_for(loss=loss, model=Recurrent, **options):
    return onward.Trainer(model, loss, onward.optimizer("momentum", 0.1), **options)


def parts_of(trainer, batch):
    return trainer._core.compiled_for(batch).train_step.placement.mesh.size


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(6))
def test_batch_norm_masks_and_dropout_mean_what_they_do_for_the_whole_batch(seed, small_models_too):
    rng = np.random.default_rng(seed)
    rows, count = [(32, 2), (96, 3), (128, 4)][seed % 3]
    cell = [nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.LSTMCell][seed // 2]
    width, steps = rng.integers(6, 20).item(), rng.integers(16, 24).item()
    divided, whole = (
        trainer_for(model=Recurrent(nnx.Rngs(seed), width, cell), cpu_rewrites=is_on)
        for is_on in (True, False)
    )
    batches = [sequences(rows, steps, number) for number in range(3)]
    assert (parts_of(divided, batches[0]), parts_of(whole, batches[0])) == (count, 1)
    for batch in batches:
        # Subtracting fails unless both are on the same device.
        assert abs(divided.step(batch, lr=0.2)["loss"] - whole.step(batch, lr=0.2)["loss"]) < 1e-5
    assert_close(divided.model, whole.model)

    core = divided._core
    compiled = core.compiled_for(batch)
    program = compiled.update.lower(*core.inputs_for(compiled, batch)).compile().as_text()
    assert " all-reduce(" in program
    assert not re.findall(r" all-(?:reduce|gather)\(.*while/body", program)


@pytest.mark.slow
def test_fit_gives_the_same_bits_however_often_the_state_is_read(small_models_too, tmp_path):
    def fit(name, duration=9, **options):
        trainer = trainer_for(ema=0.9)
        # The short sequences make too short a loop to be divided, so the state goes back and forth.
        rows = [np.arange(length) % 10 for length in [8] * 64 + [20] * 64]
        data = {"x": rows, "y": np.arange(128) % 3}
        out = tmp_path / name
        trainer.fit(data, batch_size=32, buckets=2, duration=duration, out=out, verbose=0, **options)
        counts = {each.train_step.placement.mesh.size for each in trainer._core._compiled_by_form.values()}
        assert counts == {1, 2}
        return trainer

    devices = jax.devices()
    calm = fit("calm")
    seen = []
    fit("busy", duration=4)
    busy = fit(
        "busy",
        eval={"val": sequences(7, 20)},
        log={"every": 1, "histograms": 2},
        callbacks=[onward.Callback(lambda run: seen.append(run.model.head.bias[...].devices()), every=1)],
    )
    assert same_bits(calm.model, busy.model)
    assert seen == [{devices[0]}] * 5
    assert jax.devices() == devices


@pytest.mark.slow
def test_the_state_stays_on_the_parts_between_updates(small_models_too, monkeypatch, tmp_path):
    trainer = trainer_for()
    moves = []
    own = trainer._core.placement.own
    monkeypatch.setattr(trainer._core.placement, "own", lambda tree: moves.append(tree) or own(tree))
    options = {"batch_size": 32, "duration": 30, "log": {"every": 30}, "verbose": 0}
    history = trainer.fit(sequences(64), out=tmp_path / "run", **options)
    assert 1 <= sum("optimizer" in tree for tree in moves) <= 3
    [begun] = record_of(tmp_path / "run")["starts"]
    assert (begun["batch_parts"], begun["updates_per_dispatch"]) == (2, 1)

    chunked = trainer_for().fit(sequences(64), out=tmp_path / "chunked", updates_per_dispatch=4, **options)
    assert record_of(tmp_path / "chunked")["starts"][0]["batch_parts"] == 1
    assert without_perf(history)[-1] == pytest.approx(without_perf(chunked)[-1], rel=1e-3)


@pytest.mark.parametrize(
    ("rows", "steps", "width", "words", "count"),
    [
        (64, 32, 128, 10, 1),  # There is too little work.
        (64, 128, 128, 10, 2),
        (32, 256, 128, 10, 2),
        (30, 512, 128, 10, 1),  # The parts would be too small.
        (65, 128, 128, 10, 1),  # It can't be halved.
        (256, 128, 64, 10, 4),
        (64, 128, 512, 10, 1),  # XLA divides these products by itself.
        (64, 128, 128, 4 * 10**6, 1),  # Each part would update a large embedding.
    ],
)
@pytest.mark.slow_after(2)
def test_the_number_of_parts_follows_from_the_shapes(rows, steps, width, words, count):
    trainer = trainer_for(model=Recurrent(nnx.Rngs(0), width, words=words))
    assert parts_of(trainer, sequences(rows, steps)) == count


def printing(model, batch):
    jax.debug.print("{}", batch["y"][0], ordered=True)
    return loss(model, batch)


def calling_python(model, batch):
    labels = jax.pure_callback(np.asarray, batch["y"], batch["y"])
    return loss(model, batch | {"y": labels})


def placing(model, batch):
    place = jax.sharding.make_single_device_sharding(jax.devices()[0])
    return lax.with_sharding_constraint(loss(model, batch), place)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"loss": printing}, {"loss": calling_python}, {"loss": placing}, {"microbatches": 2}]
)
def test_an_update_that_cannot_be_divided_trains_whole(options, small_models_too):
    trainer = trainer_for(**options)
    batch = sequences(64)
    assert np.isfinite(trainer.step(batch)["loss"])
    assert parts_of(trainer, batch) == 1


@pytest.mark.slow
def test_a_run_resumed_after_unfreeze_divides_its_batches_as_one_left_alone(monkeypatch, tmp_path):
    def fit(name, duration):
        trainer = trainer_for(freeze=["embed", "rnn"], unfreeze={"rnn": 4})
        trainer.fit(sequences(64), batch_size=32, duration=duration, out=tmp_path / name, verbose=0)
        return trainer

    # The forward pass alone has 32 * 16 * 2 * 12 * 32 FLOPs in its loop, which is just too few.
    monkeypatch.setattr(parts, "_LEAST_FLOPS", 400_000)
    monkeypatch.setattr(parts, "_FLOPS_PER_BYTE", 0)
    fit("resumed", 6)
    assert same_bits(fit("resumed", 12).model, fit("alone", 12).model)
    assert [start["batch_parts"] for start in record_of(tmp_path / "resumed")["starts"]] == [1, 2]


def unroll(weight, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ weight + x), None), xs[:, 0], xs.swapaxes(0, 1))[0]


def test_a_loop_over_the_examples_is_not_divided(small_models_too):
    def one_by_one(weight, xs):
        return lax.map(lambda x: jnp.tanh(x @ weight).sum(), xs)

    batch = np.ones((32, 16, 4), np.float32)
    assert parts_of(trainer_for(lambda w, xs: unroll(w, xs).sum(1), np.eye(4)), batch) == 2
    assert parts_of(trainer_for(one_by_one, np.eye(4)), batch) == 1


def test_what_differs_between_steps_is_looked_at_anew(small_models_too):
    def sometimes_printing(weight, batch):
        if "shown" in batch:
            jax.debug.print("{}", batch["shown"], ordered=True)
        [scale] = (batch[name] for name in batch.keys() - {"x"})
        assert (jnp.bfloat16(1) * scale).dtype == jnp.bfloat16  # A weak type stays weak.
        return unroll(weight, batch["x"]).sum(1)

    trainer = trainer_for(sometimes_printing, np.eye(4))
    x = jax.device_put(np.ones((32, 16, 4), np.float32), jax.devices()[0])
    quiet, loud = {"x": x, "quiet": jnp.asarray(2.0)}, {"x": x, "shown": jnp.asarray(2.0)}
    trainer.step(quiet)
    trainer.step(loud)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1])):
        trainer.step(quiet)
    assert (trainer.steps_done, parts_of(trainer, quiet), parts_of(trainer, loud)) == (3, 2, 1)


def test_a_context_random_keys_and_a_batch_of_jax_arrays_reach_the_parts(small_models_too):
    def distil(model, batch, context, state):
        key, noise = jax.random.split(state["key"])
        target = unroll(context["teacher"], batch) + jax.random.normal(noise, (len(batch), 4))
        return ((unroll(model, batch) - target) ** 2).sum(1), {}, {"key": key}

    batch = jax.random.normal(jax.random.key(0), (32, 16, 4))
    extras = {"context": {"teacher": np.eye(4) / 2}, "state": {"key": jax.random.key(1)}}
    divided, whole = (trainer_for(distil, np.eye(4), cpu_rewrites=is_on, **extras) for is_on in (True, False))
    for trainer in (divided, whole, divided, whole):
        trainer.step(batch)
    assert parts_of(divided, batch) == 2
    assert_close(divided.model, whole.model)


JOB = """
import numpy as np
from flax import nnx
from tests.cpu.test_parts import Recurrent, loss, sequences

def model():
    return Recurrent(nnx.Rngs(0), width=128)

def data():
    return sequences(256, 128)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_ends_with_the_same_bits(tmp_path):
    config = {
        "model": "job.py:model",
        "loss": "job.py:loss",
        "data": {"train": "job.py:data", "batch_size": 64},
        "optimizer": {"name": "adam"},
        "duration": 40,
        "checkpoint": {"every": "4 steps"},
    }
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    train = [*ONWARD, "train", "config.yaml", "--out"]
    finish(start(*train, "alone", cwd=tmp_path))
    killed = start(*train, "killed", cwd=tmp_path)
    wait_for(lambda: list(tmp_path.glob("killed/checkpoints/[0-9]*")), killed)
    killed.kill()
    killed.communicate()
    finish(start(*train, "killed", cwd=tmp_path))
    first, second = record_of(tmp_path / "killed")["starts"]
    assert first["batch_parts"] == second["batch_parts"] == 2
    assert 0 < second["from_step"] < 40
    assert fingerprint_of(tmp_path / "killed") == fingerprint_of(tmp_path / "alone")
    assert logged(tmp_path / "killed") == logged(tmp_path / "alone")
