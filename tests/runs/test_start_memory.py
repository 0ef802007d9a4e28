"""A device that can hold the training state can also start, warm-start and resume the run."""

import gc
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from benchmarks.state_memory import peak_on_device
from onward.checkpoint.restoring import OpenCheckpoint
from tests.support import state_of

WIDTH = 256
DATA = {"x": np.ones((4, WIDTH), np.float32)}


def build(rngs):
    return nnx.Sequential(*(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(8)))


def make_trainer(optimizer, **settings):
    return onward.Trainer(build, lambda model, batch: model(batch["x"]) ** 2, optimizer, **settings)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("start", ["fresh", "warm", "resumed"])
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": optax.adam(1e-3)},
        {"optimizer": optax.sgd(1e-3)},
        {"optimizer": optax.adam(1e-3), "ema": 0.9, "sharding": "fsdp", "devices": 2},
    ],
)
def test_a_start_needs_at_most_a_quarter_more_than_the_state(settings, start, tmp_path):
    first = make_trainer(**settings)
    first.fit(DATA, batch_size=4, duration=1, out=tmp_path, verbose=0)
    saved = state_of(first)
    del first
    gc.collect()
    earlier = sum(array.nbytes for array in jax.live_arrays())
    with peak_on_device() as peak:
        trainer = make_trainer(**settings)
        if start == "warm":
            trainer.warm_start(tmp_path, verbose=0)
        if start == "resumed":
            trainer.fit(DATA, batch_size=4, duration=1, out=tmp_path, verbose=0)
    assert 0.99 < (peak[0] - earlier) / sum(array.nbytes for array in saved.values()) <= 1.25
    if start == "resumed":
        np.testing.assert_equal(state_of(trainer), saved)


def test_a_restore_that_is_refused_leaves_the_trainer_whole(tmp_path):
    make_trainer(optax.adam(1e-3)).save(tmp_path)
    trainer = make_trainer(optax.sgd(1e-3))
    before = state_of(trainer)
    with pytest.raises(onward.UsageError, match="doesn't match this trainer"):
        trainer.restore(tmp_path)
    np.testing.assert_equal(state_of(trainer), before)


@pytest.mark.parametrize(("steps", "said"), [(1, "The trainer is unchanged"), (0, "has lost its weights")])
def test_a_checkpoint_that_vanishes_while_it_is_read_costs_no_training(steps, said, tmp_path, monkeypatch):
    def load(saved, original=OpenCheckpoint.load):
        shutil.rmtree(tmp_path / "gone")
        return original(saved)

    trainer = make_trainer(optax.adam(1e-3))
    for _ in range(steps):
        trainer.step(DATA)
    before = state_of(trainer)
    for name in ("gone", "kept"):
        trainer.save(tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(onward.CheckpointError, match=said):
        patch.setattr(OpenCheckpoint, "load", load)
        trainer.restore(tmp_path / "gone")
    if not steps:
        trainer.restore(tmp_path / "kept")
    np.testing.assert_equal(state_of(trainer), before)
