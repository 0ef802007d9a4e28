"""How many updates go to the device together depends on the clock, so it must change nothing."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from onward.cpu.chunks import Chunk
from onward.data.loader import Loader
from onward.logs.logger import MemoryLogger
from onward.train import queue
from onward.train.core import TrainerCore
from tests.support import (
    Examples,
    Net,
    assert_close,
    blobs,
    classify,
    line_trainer,
    logged,
    record_of,
    regress,
    same_bits,
)


@pytest.fixture
def lengths(monkeypatch):
    """Those of the dispatches, from a device that never runs dry and a clock that stands still."""
    found, update = [], TrainerCore.update

    def counted(self, batch, *arguments):
        found.append(int(batch.count) if isinstance(batch, Chunk) else 1)
        return update(self, batch, *arguments)

    monkeypatch.setattr(TrainerCore, "update", counted)
    monkeypatch.setattr(queue.StepQueue, "is_idle", False)
    monkeypatch.setattr(queue, "_SECONDS_TO_GATHER", float("inf"))
    monkeypatch.setattr(queue, "_SECONDS_AHEAD", 1e6)
    monkeypatch.setattr(queue._Dispatch, "is_done", True)
    return found


def with_everything(model, batch):
    errors, metrics = classify(model, batch)
    spread = onward.statistic((errors**2).sum(), lambda total: total**0.5)
    return errors, metrics | {"spread": spread, "inputs": onward.images(batch["x"])}


def test_chunks_of_any_length_give_the_same_bits_and_logs(tmp_path, monkeypatch, lengths, compilations):
    data, read = blobs(80) | {"id": np.arange(80) * 3}, Loader.batch
    data["x"][17] = np.nan

    def train(name, chance, **options):
        rng = np.random.default_rng(0)

        def some(most):
            return min(most, int(rng.geometric(chance))) if chance else most

        monkeypatch.setattr(queue.StepQueue, "is_idle", property(lambda _: rng.random() < chance))
        monkeypatch.setattr(Loader, "batch", lambda loader, step, most=1: read(loader, step, some(most)))
        trainer = onward.Trainer(Net, with_everything, onward.optimizer("adam", 0.01, schedule="cosine"))
        log = {"every": 20, "examples": True, "histograms": 40, "images": 40}
        out = tmp_path / name
        trainer.fit(data, batch_size=8, duration=40, out=out, log=log, nonfinite="skip", verbose=0, **options)
        return trainer, logged(out), (out / "examples/train.jsonl").read_text()

    single, rows, examples = train("single", 1)
    assert set(lengths) == {1} and rows[-1]["skipped_steps"] == 4
    for name, chance in {"mixed": 0.5, "longer": 0.3, "long": 0}.items():
        trainer, *written = train(name, chance)
        assert same_bits(trainer.model, single.model) and written == [rows, examples]
    assert max(lengths) == 19 and len(set(lengths)) > 5
    assert compilations.count("jit(_update)") == 4
    _, plain, _ = train("plain", 0, updates_per_dispatch=1)
    assert plain == [pytest.approx(row, rel=1e-3) for row in rows]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("devices", [1, 4])
def test_a_chunk_makes_the_updates_of_a_hand_written_loop(lengths, devices):
    data, order = Examples(blobs()), optax.sgd(0.05, momentum=0.9)
    trainer = line_trainer(optimizer=order, devices=devices)
    weights = trainer.model
    trainer.fit(data, batch_size=8, duration=12, log={"every": 12}, updates_per_dispatch=5, verbose=0)
    assert lengths == [1, 5, 5, 1]
    moments = order.init(weights)
    for rows in np.reshape(data.reads, (12, 8)):
        batch = {name: field[rows] for name, field in data.arrays.items()}
        updates, moments = order.update(jax.grad(lambda w, b: regress(w, b).mean())(weights, batch), moments)
        weights = optax.apply_updates(weights, updates)
    assert_close(trainer.model, weights)


def test_what_goes_wrong_within_a_chunk_keeps_the_updates_before_it(lengths):
    def diverging(model, batch, step):
        return regress(model, batch) * jnp.where(step == 7, jnp.nan, 1)

    options = {"batch_size": 8, "log": {"every": 20}, "verbose": 0}
    expected, diverged, starved = line_trainer(diverging), line_trainer(diverging), line_trainer(diverging)
    expected.fit(blobs(), duration=7, **options)
    with pytest.raises(onward.NonFiniteError, match="diverged at step 8"):
        diverged.fit(blobs(), duration=20, **options)
    with pytest.raises(ZeroDivisionError):
        starved.fit(Examples(blobs(), lambda reads: 1 / (60 - reads)), duration=20, **options)
    assert lengths == [1, 6, 1, 19, 1, 6]
    for trainer in (diverged, starved):
        assert trainer.steps_done == 7 and same_bits(trainer.model, expected.model)


def test_each_bucket_has_chunks_of_its_own(lengths):
    rng = np.random.default_rng(0)
    data = {"x": [rng.normal(size=length) for length in rng.choice([3, 9], 160)]}

    def train(**options):
        trainer = line_trainer(lambda m, b: onward.mean((m["b"] - b["x"]) ** 2, where=b["x_mask"]))
        rows = trainer.fit(data, batch_size=4, duration=40, log={"every": 40}, verbose=0, **options)
        return rows[0]["train/loss"], rows[0]["padding"], float(trainer.model["b"])

    assert train() == pytest.approx(train(updates_per_dispatch=1), rel=1e-4)
    assert max(lengths) > 2 and sum(lengths) == 80


def test_slow_updates_go_in_chunks_that_a_signal_can_wait_for(monkeypatch, lengths):
    monkeypatch.setattr(queue, "_SECONDS_AHEAD", 3.5 * 3600)
    clock = type("Clock", (), {"monotonic": lambda: time.monotonic() + 3600 * sum(lengths)})
    monkeypatch.setattr(queue, "time", clock)
    line_trainer().fit(blobs(), batch_size=8, duration=10, log={"every": 10}, verbose=0)
    assert lengths == [1, 3, 3, 3]


@pytest.mark.slow
def test_the_choice_follows_the_sizes_and_is_recorded(tmp_path):
    def chosen(name, trainer, data, **options):
        trainer.fit(data, batch_size=8, duration=1, out=tmp_path / name, verbose=0, **options)
        return record_of(tmp_path / name)["starts"][0]["updates_per_dispatch"]

    def with_a_table(model, batch):
        return regress(model, batch), {"table": onward.statistic(jnp.ones((500, 1000)), np.sum)}

    large = blobs(8) | {"unused": np.zeros((8, 100_000), np.uint8)}
    assert chosen("small", line_trainer(), blobs()) == 64
    assert chosen("large batch", line_trainer(), large) == 10
    assert chosen("huge batch", line_trainer(), blobs(8) | {"unused": np.zeros((8, 2**19), np.uint8)}) == 1
    assert chosen("large report", line_trainer(with_a_table), blobs()) == 4
    assert chosen("devices", line_trainer(devices=2), blobs()) == 1
    assert chosen("set", line_trainer(), blobs(), updates_per_dispatch=200) == 200
    with pytest.raises(onward.UsageError, match=r"updates_per_dispatch: .* over 4 GiB .* Use 5,36\d or less"):
        chosen("too many", line_trainer(), large, updates_per_dispatch=10**6)


def test_the_loss_is_traced_once():
    traces = []
    trainer = onward.Trainer(Net, lambda m, b: traces.append(1) or classify(m, b), optax.sgd(0.1))
    trainer.fit(blobs(), batch_size=8, duration=9, verbose=0)
    assert len(traces) == 1


def test_plain_arrays_give_the_batches_that_come_one_by_one_even_if_a_callback_changes_them(lengths):
    def train(kind):
        data, trainer = blobs(), line_trainer()

        def halve(_):
            data["x"] /= 2

        rows = trainer.fit(
            kind(data),
            batch_size=8,
            duration=27,
            log={"every": 6},
            callbacks=[onward.Callback(halve, every=9)],
            verbose=0,
        )
        return [row["train/loss"] for row in rows]

    assert train(dict) == train(Examples)


def test_a_batch_is_safe_from_a_transform_that_reuses_its_arrays(monkeypatch):
    room, handed, update = np.empty((8, 4)), [], TrainerCore.update
    monkeypatch.setattr(TrainerCore, "update", lambda *call: handed.append(call[1]["x"]) or update(*call))

    def reusing(batch, rng):
        room[:] = batch["x"]
        return batch | {"x": room}

    line_trainer().fit(
        blobs(), batch_size=8, duration=3, transform=reusing, updates_per_dispatch=1, verbose=0
    )
    assert len({each.tobytes() for each in handed}) == 3


def test_a_transform_may_reuse_its_arrays(lengths):
    room = np.empty((8, 4))

    def reusing(batch, rng):
        room[:] = batch["x"]
        return batch | {"x": room}

    fresh, reused = line_trainer(), line_trainer()
    for trainer, transform in [(fresh, lambda batch, rng: batch), (reused, reusing)]:
        trainer.fit(blobs(), batch_size=8, duration=9, log={"every": 9}, transform=transform, verbose=0)
    assert max(lengths) == 8 and same_bits(reused.model, fresh.model)


def test_the_chunk_after_a_pause_is_filled_before_the_pause(monkeypatch, lengths):
    events, plus = [], Chunk.plus

    def noted(chunk, batch, steps=1):
        events.append(f"{steps} batches")
        return plus(chunk, batch, steps)

    stepped = line_trainer()
    stepped.fit(blobs(), batch_size=8, duration=15, log={"every": 1}, verbose=0)
    monkeypatch.setattr(Chunk, "plus", noted)
    monkeypatch.setattr(MemoryLogger, "log", lambda _, row: events.append(f"log {row['step']}"))
    trainer = line_trainer()
    trainer.fit(blobs(), batch_size=8, duration=15, log={"every": 5}, verbose=0)
    assert events[-5:] == ["5 batches", "log 5", "5 batches", "log 10", "log 15"]
    assert same_bits(trainer.model, stepped.model)
