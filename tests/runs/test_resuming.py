import functools
import json
import shutil
import signal

import optax
import pytest

import onward
from tests.support import (
    Examples,
    Net,
    blobs,
    classify,
    contents,
    fingerprint_of,
    flip_a_byte,
    line_trainer,
    logged,
    net_trainer,
    record_of,
    regress,
    same_bits,
    saved_steps,
    tensorboard_scalars,
    without_perf,
)

USUAL = {"batch_size": 8, "duration": 12, "log": {"every": 3}, "checkpoint": {"every": 4}, "verbose": 0}


def fit(out, trainer=None, data=None, **options):
    trainer = trainer or line_trainer()
    trainer.fit(blobs() if data is None else data, out=out, **USUAL | options)
    return trainer


def assert_same_run(one, other):
    assert fingerprint_of(one) == fingerprint_of(other)
    assert logged(one) == logged(other)
    assert tensorboard_scalars(one) == tensorboard_scalars(other)


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture
def run(finished_once, tmp_path):
    return shutil.copytree(finished_once, tmp_path / "run")


def test_stopping_and_resuming_gives_the_same_bits_and_compiles_once_each_time(tmp_path, compilations):
    def attempt(out, stop_at_read=None):
        data = Examples(blobs(), lambda reads: reads == stop_at_read and signal.raise_signal(signal.SIGTERM))
        trainer = net_trainer(ema=0.9, microbatches=2)
        compilations.clear()
        try:
            return trainer, trainer.fit(data, out=out, eval={"val": blobs(8)}, **USUAL), data.reads
        except SystemExit:
            return trainer, None, data.reads[:-1]
        finally:
            assert compilations.count("jit(_update)") == 1

    straight, history, reads = attempt(tmp_path / "straight")
    attempts = [attempt(tmp_path / "stopped", stop) for stop in (8 * 2 + 1, 8 * 3 + 1, None)]
    assert [trainer.steps_done for trainer, _, _ in attempts] == [2, 5, 12]
    assert same_bits(attempts[-1][0].model, straight.model)
    assert without_perf(attempts[-1][1]) == without_perf(history)
    assert [index for _, _, part in attempts for index in part] == reads
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
    assert [start["state"] for start in record_of(tmp_path / "stopped")["starts"]] == [
        "interrupted",
        "interrupted",
        "finished",
    ]


def test_steps_made_outside_the_run_are_dropped_aloud(run, capsys):
    trainer = fit(run)
    trainer.step(blobs(8))
    assert fit(run, trainer).steps_done == 12
    assert "was at step 13, and is reset to the run's checkpoint at step 12" in capsys.readouterr().err


def test_a_finished_run_makes_no_update(run, compilations):
    data, before = Examples(blobs()), (contents(run / "checkpoints"), logged(run))
    trainer = fit(run, data=data)
    assert (trainer.steps_done, data.reads) == (12, [])
    assert "jit(_update)" not in compilations
    assert (contents(run / "checkpoints"), logged(run)) == before


def test_resuming_at_step_ten_million_reads_only_the_next_batches(tmp_path):
    far = line_trainer()
    state = far._core.state
    far._core.state = state.replace(counters=state.counters | {"step": state.counters["step"] + 10**7})
    fit(tmp_path, far, duration=10**7 + 1)
    data = Examples(blobs())
    assert fit(tmp_path, data=data, duration=10**7 + 3).steps_done == 10**7 + 3
    assert len(data.reads) == 16


def test_a_longer_duration_extends_the_run(run, tmp_path, capsys):
    fit(run, duration="6 epochs"), fit(tmp_path / "straight", duration=30)
    assert_same_run(run, tmp_path / "straight")
    assert "duration: '12 steps' -> '6 epochs'" in capsys.readouterr().err


def test_a_schedule_may_change_only_with_the_duration_and_then_gets_a_notice(tmp_path, capsys):
    def cosine(steps):
        return line_trainer(optimizer=onward.optimizer("sgd", optax.cosine_decay_schedule(0.1, steps)))

    fit(tmp_path, cosine(12))
    with pytest.raises(onward.UsageError, match=r"optimizer\.lr"):
        fit(tmp_path, cosine(20))
    assert fit(tmp_path, cosine(20), duration=20).steps_done == 20
    assert "its learning rate follows a schedule" in capsys.readouterr().err


def test_a_moved_boundary_another_peak_or_another_argument_of_the_loss_is_refused(tmp_path):
    def trainer(rate=0.1, boundary=8, power=2):
        loss = functools.partial(lambda model, batch, power: (model["b"] - 1) ** power, power=power)
        return line_trainer(
            loss, onward.optimizer("sgd", optax.piecewise_constant_schedule(rate, {boundary: 0.1}))
        )

    fit(tmp_path, trainer())
    for changed, duration, message in [
        (trainer(boundary=10), 12, "optimizer.lr at step 8: 0.01 -> 0.1"),
        (trainer(rate=0.3), 13, "optimizer.lr at step 0: 0.1 -> 0.3"),
        (trainer(power=4), 12, "loss.power: 2 -> 4"),
    ]:
        with pytest.raises(onward.UsageError, match=message):
            fit(tmp_path, changed, duration=duration)


def test_harmless_changes_are_accepted_aloud(run, tmp_path, capsys):
    changes = {"log": {"every": 7}, "checkpoint": {"every": "1 hour", "keep": 1}, "eval": {"val": blobs(8)}}
    assert same_bits(fit(run, duration=20, **changes).model, fit(tmp_path / "other", duration=20).model)
    assert "log.every: '3 steps' -> '7 steps'" in capsys.readouterr().err
    assert (saved_steps(run), record_of(run)["changes"]) == ([20], [])


@pytest.mark.parametrize(
    ("trainer", "options", "message"),
    [
        ({"optimizer": onward.optimizer("adam", lr=0.1)}, {}, "optimizer.lr: 0.05 -> 0.1"),
        ({"optimizer": onward.optimizer("adam", lr=0.05, b1=0.5)}, {}, "optimizer.b1: not set -> 0.5"),
        ({"seed": 1}, {}, "seed: 0 -> 1"),
        ({"microbatches": 2}, {}, "microbatches: 1 -> 2"),
        ({}, {"batch_size": 4}, "batch_size: 8 -> 4"),
        ({}, {"duration": 10}, "duration: '12 steps' -> '10 steps'"),
        ({}, {"data": blobs(41)}, "40 -> 41"),
        ({}, {"early_stopping": "train/loss"}, "early_stopping.metric: not set -> 'train/loss'"),
    ],
)
def test_other_changes_are_refused_with_the_ways_out(run, trainer, options, message):
    before = contents(run)
    with pytest.raises(onward.UsageError, match=f"(?s){message}.*fresh=True.*out=.*accept_changes=True"):
        fit(run, line_trainer(**trainer), **options)
    assert contents(run) == before


def test_an_accepted_change_applies_and_is_recorded(run):
    faster = functools.partial(line_trainer, optimizer=onward.optimizer("adam", lr=0.1))
    fit(run, faster(), duration=15, accept_changes=True)
    assert [row["lr"] for row in logged(run)] == [0.05] * 4 + [0.1]
    [change] = record_of(run)["changes"]
    assert (change["step"], change["key"], change["old"], change["new"]) == (12, "optimizer.lr", 0.05, 0.1)
    assert fit(run, faster(), duration=16).steps_done == 16


def test_another_structure_is_refused_even_when_changes_are_accepted(tmp_path):
    fit(tmp_path, onward.Trainer(Net, classify, optax.adam(0.1)), duration=1)
    for model, optimizer, message in [
        (functools.partial(Net, width=9), optax.adam(0.1), "model/head/kernel"),
        (Net, optax.sgd(0.1), "optimizer/0/count"),
    ]:
        with pytest.raises(onward.UsageError, match=f"{message}.*fresh=True"):
            fit(tmp_path, onward.Trainer(model, classify, optimizer), accept_changes=True)


def test_changed_code_versions_and_hardware_get_a_notice(run, capsys):
    fit(run)
    assert capsys.readouterr().err == ""
    record = record_of(run)
    record["environment"]["versions"]["jax"] = "0.1"
    record["environment"]["hardware"]["cores"] = 999
    (run / "run.json").write_text(json.dumps(record))
    fit(run, line_trainer(lambda model, batch: 2 * regress(model, batch)))
    notices = capsys.readouterr().err
    assert all(part in notices for part in ("jax '0.1' ->", "cores 999 ->", "Your code has changed"))


def test_fresh_starts_over_but_not_with_a_trained_trainer(run, tmp_path):
    trainer = fit(run, line_trainer(seed=1), duration=5, fresh=True)
    fit(tmp_path / "new", line_trainer(seed=1), duration=5)
    assert_same_run(run, tmp_path / "new")
    assert (saved_steps(run), len(record_of(run)["starts"])) == ([4, 5], 1)
    with pytest.raises(onward.UsageError, match="Build a new Trainer"):
        fit(run, trainer, fresh=True)


DAMAGE = {
    "a flipped byte": flip_a_byte,
    "a truncated file": lambda folder: next(folder.glob("*/d/*")).write_bytes(b"x"),
    "a missing file": lambda folder: next(folder.glob("*/_METADATA")).unlink(),
    "a missing manifest": lambda folder: (folder / "manifest.json").unlink(),
    "an empty manifest": lambda folder: (folder / "manifest.json").write_bytes(b""),
    "an edited manifest": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"stale": 0', '"stale": 1')
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_even_when_the_run_had_finished(damage, run, finished_once, capsys):
    DAMAGE[damage](run / "checkpoints/12")
    with pytest.raises(onward.CheckpointError, match="12 is damaged"):
        onward.load_weights(run, 12)
    fit(run)
    assert "Resuming from step 8 instead" in capsys.readouterr().err
    assert_same_run(run, finished_once)
    assert (run / "damaged/12-1").is_dir()
    assert onward.load_weights(run).keys() == {"w", "b"}


def test_a_deleted_checkpoint_gets_a_warning(run, finished_once, capsys):
    shutil.rmtree(run / "checkpoints/12")
    fit(run)
    assert "12 is missing" in capsys.readouterr().err
    assert_same_run(run, finished_once)


@pytest.mark.parametrize("lose", [flip_a_byte, shutil.rmtree])
def test_with_no_whole_checkpoint_it_stops_every_time(run, lose):
    for step in saved_steps(run):
        lose(run / "checkpoints" / str(step))
    before = contents(run)
    for _ in range(2):
        with pytest.raises(onward.CheckpointError, match="no intact checkpoint"):
            fit(run)
    assert contents(run) == before


def test_torn_logs_do_no_harm(run, tmp_path):
    for log, torn in (
        (run / "metrics.jsonl", b'\0\0\n{"step": 15, "ep'),
        (*(run / "tensorboard").iterdir(), b"\x30\0"),
    ):
        log.write_bytes(log.read_bytes() + torn)
    fit(run, duration=18), fit(tmp_path / "straight", duration=18)
    assert_same_run(run, tmp_path / "straight")


def test_a_newer_format_is_refused_by_name(run):
    (run / "run.json").write_text(json.dumps(record_of(run) | {"format": 99, "onward": "9.0"}))
    before = contents(run)
    for attempt in (lambda: fit(run), lambda: fit(run, fresh=True), lambda: onward.load_weights(run)):
        with pytest.raises(onward.UsageError, match=r"run format 99, from Onward 9\.0.*Upgrade"):
            attempt()
    assert contents(run) == before


def test_a_checkpoint_that_the_disk_refuses_to_read_is_not_taken_for_damaged(run):
    manifest = run / "checkpoints/12/manifest.json"
    manifest.unlink()
    manifest.mkdir()
    before = contents(run)
    with pytest.raises(onward.UsageError, match=r"Could not read .*manifest.json: Is a directory"):
        fit(run, duration=20)
    assert contents(run) == before
