"""`microbatches: auto` takes the fewest that fit, by the compiler's figures, and keeps to its choice."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from onward.train import microbatches
from tests.support import lowered_update, record_of, same_bits

DATA = {"x": np.random.default_rng(0).normal(size=(24, 200)).astype(np.float32)}
MODEL = {"w": np.linspace(0, 1, 100, dtype=np.float32), "v": np.eye(100, dtype=np.float32)}


def wide_loss(model, batch, key):
    """Its activations far outweigh its weights, and its noise differs with the number of microbatches."""
    hidden = jnp.tanh((batch["x"] + jax.random.normal(key))[..., None] * model["w"])
    return (jnp.tanh(hidden @ model["v"]) ** 2).mean((1, 2))


def trainer_with(count, **options):
    return onward.Trainer(MODEL, wide_loss, optax.sgd(0.1), microbatches=count, **options)


def planned_bytes(count, batch=DATA, **options):
    plan = lowered_update(trainer_with(count, **options), batch).compile().memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


@pytest.fixture
def set_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(microbatches, "available_memory", lambda device: size)


def fit(count, out, duration, **options):
    trainer = trainer_with(count, **options)
    trainer.fit(DATA, batch_size=24, duration=duration, out=out, verbose=0)
    return trainer


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("fitting", "spare", "expected"), [(3, -1, 4), (3, 0, 3), (1, 0, 1), (1, -1, 2)])
def test_the_fewest_that_fit_are_taken(fitting, spare, expected, set_memory):
    set_memory(planned_bytes(fitting) + spare)
    chosen, given = trainer_with("auto"), trainer_with(expected)
    chosen.step(DATA)
    given.step(DATA)
    assert chosen._core.train_step.microbatches == expected
    assert same_bits(chosen.model, given.model)


def test_a_resume_on_a_larger_machine_keeps_the_recorded_choice(set_memory, tmp_path):
    set_memory(planned_bytes(4))
    fit("auto", tmp_path, 2)
    set_memory(2**40)
    assert same_bits(fit("auto", tmp_path, 4).model, fit(4, None, 4).model)
    assert [start["microbatches"] for start in record_of(tmp_path)["starts"]] == [4, 4]


@pytest.mark.slow
def test_each_microbatch_divides_among_the_devices(set_memory, tmp_path):
    set_memory(4 * (planned_bytes(3, devices=4) - 1))  # Four simulated devices share it.
    fit("auto", tmp_path, 1, devices=4)
    assert record_of(tmp_path)["starts"][0]["microbatches"] == 6


@pytest.mark.slow
def test_the_longest_padding_decides_although_the_first_batch_is_short(set_memory, tmp_path):
    lengths = [10] * 96 + [200] * 4
    data = {"x": [np.ones(length, np.float32) for length in lengths]}
    set_memory(planned_bytes(2, {"x": DATA["x"][:4]}) + 1000)
    trainer_with("auto").fit(data, batch_size=4, duration=1, out=tmp_path, log={"examples": True}, verbose=0)
    assert record_of(tmp_path)["starts"][0]["microbatches"] == 2


def test_when_nothing_fits_the_least_hungry_is_tried_with_a_warning(set_memory, capsys):
    set_memory(1000)
    trainer_with("auto").step({"x": DATA["x"][:4]})
    assert "No number of microbatches fits in memory. The best is 4, which needs" in capsys.readouterr().err


def test_an_accelerator_states_its_memory_and_a_container_limits_the_host(monkeypatch, tmp_path):
    gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 1000, "bytes_in_use": 800})
    assert microbatches.available_memory(gpu) == 900
    monkeypatch.setattr(microbatches, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    unlimited = microbatches.available_memory(jax.devices()[0])
    (tmp_path / "memory.max").write_text("2000\n")
    assert microbatches.available_memory(jax.devices()[0]) == 1000
    (tmp_path / "memory.max").write_text("max\n")
    assert microbatches.available_memory(jax.devices()[0]) == unlimited > 2**28


def test_another_word_is_refused():
    with pytest.raises(onward.UsageError, match="microbatches: expected a whole number from 1 up, or `auto`"):
        trainer_with("automatic")
