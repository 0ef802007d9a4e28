import json

import numpy as np
import optax
import pytest

import onward
from tests.support import (
    Examples,
    blobs,
    contents,
    line_trainer,
    logged,
    net_trainer,
    record_of,
    regress,
    same_bits,
    saved_steps,
    steps_with,
    tensorboard_scalars,
    without_perf,
)

QUIET = {"batch_size": 8, "verbose": 0}


@pytest.mark.parametrize(("duration", "steps"), [(1, 1), ("7 steps", 7), (51, 51), ("3 epochs", 15)])
def test_n_steps_asked_are_n_made(duration, steps):
    data = Examples(blobs(43))
    counter = onward.Trainer({"count": 0.0}, lambda model, batch: -model["count"], optax.sgd(1.0))
    history = counter.fit(data, duration=duration, **QUIET)
    assert counter.model["count"] == counter.steps_done == history[-1]["step"] == steps
    assert len(data.reads) == 8 * steps
    assert all(len(set(data.reads[start : start + 40])) == 40 for start in range(0, 8 * steps - 39, 40))


def test_fit_equals_stepping_through_the_same_batches():
    data, managed, own = Examples(blobs()), net_trainer(), net_trainer()
    history = managed.fit(data, duration=10, log={"every": 4}, updates_per_dispatch=1, **QUIET)
    batches = [
        {name: rows[indices] for name, rows in blobs().items()} for indices in np.reshape(data.reads, (10, 8))
    ]
    losses = [float(own.step(batch)["loss"]) for batch in batches]
    assert same_bits(managed.model, own.model)
    assert [(row["step"], row["epoch"], row["lr"]) for row in history] == [
        (4, 0.8, 0.01),
        (8, 1.6, 0.01),
        (10, 2, 0.01),
    ]
    windows = [np.mean(losses[:4]), np.mean(losses[4:8]), np.mean(losses[8:])]
    assert [row["train/loss"] for row in history] == pytest.approx(windows)


def test_the_duration_is_a_total_and_nothing_is_written_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, straight = line_trainer(), line_trainer()
    trainer.fit(blobs(), duration=7, **QUIET)
    assert trainer.fit(blobs(), duration=7, **QUIET) == []
    trainer.fit(blobs(), duration=12, **QUIET), straight.fit(blobs(), duration=12, **QUIET)
    assert same_bits(trainer.model, straight.model)
    assert not contents(tmp_path)


def test_periods_never_change_the_weights(tmp_path):
    plain, busy = net_trainer(), net_trainer()
    plain.fit(blobs(), duration=13, log={"every": 100}, **QUIET)
    busy.fit(
        blobs(),
        duration=13,
        log={"every": 1},
        eval={"val": onward.EvalSet(blobs(9), every=2)},
        callbacks=[onward.Callback(lambda run: run.evaluate(blobs(8)), every=3)],
        checkpoint={"every": 4},
        out=tmp_path,
        **QUIET,
    )
    assert same_bits(plain.model, busy.model)


def test_each_evaluation_set_has_its_period_batch_size_and_cap():
    def loss(model, batch):
        return regress(model, batch), {"rows": len(batch["x"])}

    trainer, val, test = line_trainer(loss), blobs(11, 1), blobs(20, 2)
    sets = {"val": val, "test": onward.EvalSet(test, every="7 steps", batch_size=3, max_batches=2)}
    history = trainer.fit(blobs(), duration=16, eval=sets, **QUIET)
    assert steps_with(history, "val/loss") == [5, 10, 15, 16]
    assert steps_with(history, "test/loss") == [7, 14, 16]
    last = history[-1]
    assert (last["val/rows"], last["test/rows"]) == pytest.approx(((8 * 8 + 3 * 3) / 11, 3))
    assert last["val/loss"] == pytest.approx(float(regress(trainer.model, val).mean()), rel=1e-5)
    assert last["test/loss"] == pytest.approx(float(regress(trainer.model, test)[:6].mean()), rel=1e-5)


def fails_in_evaluation(model, batch, training):
    return regress(model, batch) if training else 1 / 0


@pytest.mark.parametrize(
    ("loss", "val", "error", "message"),
    [
        (fails_in_evaluation, blobs(8), ZeroDivisionError, "evaluation dataset 'val' before training"),
        (lambda model, batch: batch["x"].reshape(8, 4) @ model["w"], blobs(20), TypeError, "reshape"),
        (regress, {"x": blobs()["x"]}, onward.UsageError, "eval.val: the data has no field 'y'"),
        (
            regress,
            blobs() | {"x": np.ones((40, 5))},
            onward.UsageError,
            r"float32\[5\] per example.*float32\[4\]",
        ),
    ],
)
def test_a_mistake_in_evaluation_shows_before_training(loss, val, error, message, tmp_path):
    trainer = line_trainer(loss)
    with pytest.raises(error, match=message):
        trainer.fit(blobs(), duration=100, eval={"val": val}, out=tmp_path / "run", **QUIET)
    assert trainer.steps_done == 0
    assert not contents(tmp_path)


def test_a_callback_comes_after_log_and_evaluation_and_before_the_save(tmp_path):
    trainer, seen = line_trainer(), []

    def look(run):
        rows = logged(run.folder)
        assert ("train/loss" in rows[-2], rows[-1]["val/loss"]) == (True, run.metrics["val/loss"])
        assert not (tmp_path / "checkpoints" / str(run.step)).exists()
        assert run.evaluate(blobs(8))["loss"] == run.metrics["val/loss"]
        seen.append((run.step, run.epoch, rows[-1]["step"]))
        run.model["w"] = None
        for forbidden in (lambda: setattr(run, "step", 0), lambda: run.metrics.clear()):
            with pytest.raises(AttributeError):
                forbidden()
        with pytest.raises(onward.UsageError, match="while its fit is running"):
            trainer.step(blobs(8))
        return {"bleu": np.float32(run.step / 4)}

    options = {"eval": {"val": blobs(8)}, "checkpoint": {"every": 5}, "out": tmp_path}
    history = trainer.fit(blobs(), duration=12, callbacks=[look], **options, **QUIET)
    assert seen == [(5, 1, 5), (10, 2, 10), (12, 2.4, 12)]
    assert tensorboard_scalars(tmp_path)["bleu"] == [(5, 1.25), (10, 2.5), (12, 3)]
    assert history[-1]["bleu"] == 3


def test_a_callback_can_stop_the_run_which_then_stays_finished(tmp_path):
    def fit(duration):
        trainer, stop = line_trainer(), onward.Callback(lambda run: run.stop("enough"), every=7)
        options = {"eval": {"val": blobs(8)}, "log": {"every": 4}, "callbacks": [stop], "out": tmp_path}
        return trainer.fit(blobs(), duration=duration, **options, **QUIET), trainer.steps_done

    history, steps = fit(100)
    assert (steps, steps_with(history, "train/loss"), steps_with(history, "val/loss")) == (7, [4, 7], [5, 7])
    assert fit(200) == (history, 7)
    assert (record_of(tmp_path)["state"], record_of(tmp_path)["reason"]) == ("finished", "enough")


def test_the_run_folder_with_no_periods_given(tmp_path):
    history = net_trainer(seed=5).fit(
        blobs(400), duration="3 epochs", eval={"val": blobs(8)}, out=tmp_path, **QUIET
    )
    rows = logged(tmp_path)
    assert steps_with(rows, "train/loss") == list(range(15, 151, 15))
    assert steps_with(rows, "val/loss") == [50, 100, 150]
    assert list(rows[0]) == ["step", "epoch", "train/loss", "train/accuracy", "lr", "grad_norm"]
    assert without_perf(history)[-1] == rows[-2] | rows[-1]
    assert history[-1]["perf/examples_per_second"] > 0
    for tag, points in tensorboard_scalars(tmp_path).items():
        assert points == [(row["step"], np.float32(row[tag])) for row in rows if tag in row]
    assert len(tensorboard_scalars(tmp_path)) == 6
    assert saved_steps(tmp_path) == [150]
    record = record_of(tmp_path)
    assert (record["format"], record["state"], record["seed"]) == (4, "finished", 5)
    assert record["settings"]["checkpoint.every"] == "3 minutes"
    assert record["environment"]["versions"]["optax"] == optax.__version__
    assert [(start["from_step"], start["to_step"]) for start in record["starts"]] == [(0, 150)]


def test_tensorboard_can_be_switched_off_and_nan_is_logged_as_null(tmp_path):
    options = {"log": {"tensorboard": False}, "callbacks": [lambda run: {"score": float("nan")}]}
    history = line_trainer().fit(blobs(), duration=1, out=tmp_path, **options, **QUIET)
    assert not (tmp_path / "tensorboard").exists()
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["score"] is None
    assert np.isnan(history[-1]["score"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 41}, "batch_size: 41 is more than the 40 examples"),
        ({"duration": "1e12 steps"}, "duration: .* too long"),
        ({"log": {"evry": 5}}, "log.evry: unknown key. Did you mean 'every'"),
        ({"log": "5 steps"}, "log: expected a mapping with keys such as every"),
        ({"checkpoint": {"keep": 0}}, "checkpoint.keep: expected greater"),
        ({"checkpoint": {"keep": 1}, "out": None}, "checkpoint: this option needs a run folder"),
        ({"checkpoint": {"best": "val/mystery"}}, "lower or higher is better"),
        ({"checkpoint": {"best": "loss"}}, "no metric named 'loss'. Did you mean 'val/loss'"),
        ({"early_stopping": "test/loss"}, "early_stopping: the run logs no metric named 'test/loss'"),
        ({"nonfinite": "ignore"}, "expected 'stop' or 'skip'"),
        ({"time_limit": 60}, "time_limit: 60 is in steps"),
        ({"eval": blobs()}, "looks like a field of a dataset, not a dataset"),
        ({"eval": [blobs()]}, "Give each evaluation dataset a name"),
        ({"eval": {"train": blobs()}}, "'train' isn't a valid name"),
        ({"eval": {"val": onward.EvalSet(blobs(), every="often")}}, "eval.val.every: expected a number"),
        ({"callbacks": [lambda: None]}, r"callbacks.0: .* must take \(run\) first"),
        ({"verbose": 3}, "verbose: expected 0, 1 or 2"),
    ],
)
def test_mistakes_are_explained_before_anything_is_written(options, message, tmp_path):
    usual = QUIET | {"duration": 5, "eval": {"val": blobs(8)}, "out": tmp_path / "run"}
    with pytest.raises(onward.UsageError, match=message):
        line_trainer().fit(blobs(), **usual | options)
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (True, "call run.stop"),
        ({"step": 1}, "another name"),
        ({"texts": ["a"]}, "a single number"),
        ({"v": [1, 2]}, "a single number"),
    ],
)
def test_a_bad_result_from_a_callback_is_explained(result, message):
    with pytest.raises(onward.UsageError, match=message):
        line_trainer().fit(blobs(), duration=1, callbacks=[lambda run: result], **QUIET)
