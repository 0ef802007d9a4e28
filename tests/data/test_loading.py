"""`preprocess`, `transform` and workers."""

import json
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import optax
import psutil
import pytest

import onward
from onward.data.workers import pack
from tests.support import Examples, blobs, finish, line_trainer, regress, same_bits, start, wait_for

THREADS = {"count": 2, "kind": "thread"}
LOCK = threading.Lock()


def jitter(example, rng):
    example["x"] += rng.normal(size=4).astype(np.float32)  # In place.
    return example


def jitter_all(batch, rng):
    return batch | {"x": batch["x"] + rng.normal(size=batch["x"].shape)}


def inputs_by_epoch(data, tmp_path, **options):
    """What the loss saw of each example in two epochs."""
    trainer = onward.Trainer(
        {"w": 0.0}, lambda m, b: m["w"] + b["x"][:, 0], optax.sgd(0), **options.pop("trainer", {})
    )
    trainer.fit(
        data, duration="2 epochs", out=tmp_path, fresh=True, log={"examples": True}, verbose=0, **options
    )
    rows = [json.loads(line) for line in (tmp_path / "examples/train.jsonl").read_text().splitlines()]
    seen = np.zeros((2, 8))
    for row in rows:
        seen[2 * (row["step"] - 1) // len(rows), row["index"]] = row["loss"]
    return seen, trainer


@pytest.mark.parametrize("as_list", [False, True])
def test_the_rng_derives_from_seed_epoch_and_index_and_only_preprocess_reaches_predictions(as_list, tmp_path):
    x = blobs(8)["x"]
    data = [{"x": row} for row in x.copy()] if as_list else {"x": x.copy()}
    options = {"seed": 5, "preprocess": lambda example: {"x": 2 * example["x"]}}
    noise = [[np.random.default_rng([5, epoch, index]).normal() for index in range(8)] for epoch in range(2)]
    for batch_size in (2, 8):
        seen, trainer = inputs_by_epoch(
            data, tmp_path, batch_size=batch_size, transform=jitter, trainer=options
        )
        np.testing.assert_allclose(seen, 2 * x[:, 0] + noise, atol=1e-6)
    seen, _ = inputs_by_epoch(data, tmp_path, batch_size=2, transform=jitter, trainer={"seed": 5})
    np.testing.assert_allclose(seen, x[:, 0] + noise, atol=1e-6)
    np.testing.assert_array_equal(trainer.predict(data, lambda model, batch: batch["x"]), 2 * x)


def test_whole_batch_forms(tmp_path):
    options = {"preprocess": lambda batch: batch | {"x": batch["x"] + 100}}
    seen, _ = inputs_by_epoch(
        {"x": np.zeros((8, 4))}, tmp_path, batch_size=4, transform=jitter_all, trainer=options
    )
    assert len(np.unique(seen)) == 16 and abs(seen - 100).max() < 5


@pytest.mark.slow
def test_any_workers_and_a_resume_give_the_same_bits_and_leave_nothing_behind(tmp_path, compilations):
    class Local(Examples):  # Pickle alone couldn't send it.
        def __getitem__(self, index):
            return super().__getitem__(index) | {"y": np.random.rand() if self.draws else 0.0}

    def fit(draws, workers, stops):
        (data := Local(blobs())).draws = draws
        for stop in stops:
            trainer, out = line_trainer(), tmp_path / f"{draws}{len(stops)}{len(str(workers))}"
            history = trainer.fit(
                data, batch_size=4, duration=stop, transform=jitter, workers=workers, out=out, verbose=0
            )
        assert ("perf/queue_fill" in history[-1]) == bool(workers) and 0 <= history[-1]["perf/data_wait"] <= 1
        return trainer.model

    before = psutil.Process().children()
    assert same_bits(fit(True, 2, [25]), fit(True, 0, [7, 25]))
    assert sum("_update" in name for name in compilations) == 3
    assert same_bits(fit(False, THREADS, [7, 25]), fit(False, 0, [25]))
    with pytest.raises(onward.UsageError, match="global random generator, which all threads share"):
        fit(True, THREADS, [25])
    assert psutil.Process().children() == before
    wait_for(lambda: not any(thread.name == "onward-data" for thread in threading.enumerate()))


SCALE = 1


def scaled(batch, rng):
    return batch | {"x": SCALE * batch["x"]}


@pytest.mark.slow
def test_a_module_variable_that_workers_would_miss_is_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    with pytest.raises(onward.UsageError, match="different values for 'x' in the first batch"):
        fit(transform=scaled, workers=1)


@pytest.mark.slow
def test_worker_processes_read_while_the_update_is_traced(tmp_path):
    trainer_pid = os.getpid()

    def transform(batch, rng):
        if os.getpid() != trainer_pid:
            (tmp_path / "reading").touch()
            wait_for((tmp_path / "tracing").exists)
        return batch

    def loss(model, batch):
        (tmp_path / "tracing").touch()
        wait_for((tmp_path / "reading").exists)
        return regress(model, batch)

    overlapped, plain = line_trainer(loss), line_trainer()
    overlapped.fit(blobs(), batch_size=8, duration=5, transform=transform, workers=1, verbose=0)
    plain.fit(blobs(), batch_size=8, duration=5, verbose=0)
    assert same_bits(overlapped.model, plain.model)


def test_workers_read_as_far_ahead_as_they_are_told():
    data, reads = Examples(blobs(400)), []

    def look(run):
        wait_for(lambda: len(data.reads) >= 4 * min(run.step + 5, 20))
        time.sleep(0.05)
        reads.append(len(data.reads))

    callbacks = [onward.Callback(look, every=10)]
    line_trainer().fit(
        data, batch_size=4, duration=20, workers=THREADS | {"ahead": 5}, callbacks=callbacks, verbose=0
    )
    assert reads == [60, 80]


def test_one_hint_appears_when_data_is_the_bottleneck(capsys):
    data = Examples(blobs(), lambda reads: time.sleep(0.02))
    history = line_trainer().fit(data, batch_size=8, duration=20, verbose=0)
    assert capsys.readouterr().err.count("Training waits for data") == 1
    assert history[-1]["perf/data_wait"] > 0


class Faulty(Examples):
    def __init__(self, fault):
        super().__init__(blobs(), None)
        self.fault = fault

    def __getitem__(self, index):
        if index == 17:
            self.fault()
        return {name: rows[index] for name, rows in self.arrays.items()}


class UnusualError(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


def unusual():
    raise UnusualError(1, 2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("fault", "workers", "kind", "message"),
    [
        (lambda: 1 / 0, THREADS, ZeroDivisionError, "reading example 17 of train"),
        (
            lambda: 1 / 0,
            1,
            ZeroDivisionError,
            r"(?s)reading example 17 of train.*in a data loader worker.*test_loading",
        ),
        (unusual, 1, onward.OnwardError, r"(?s)UnusualError: 1 and 2.*example 17"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            1,
            onward.OnwardError,
            r"(?s)killed by SIGKILL.*\b17\b",
        ),
        (
            lambda: time.sleep(5),
            THREADS | {"timeout": "1 second"},
            onward.OnwardError,
            r"stuck for 1 second.*\b17\b",
        ),
        (lambda: time.sleep(999), {"count": 1, "timeout": "20 seconds"}, onward.OnwardError, "stuck"),
    ],
)
def test_a_worker_that_fails_ends_the_run_with_a_reason_at_the_step_that_needs_it(
    fault, workers, kind, message
):
    order, trainer, before = Examples(blobs()), line_trainer(), psutil.Process().children()
    line_trainer().fit(order, batch_size=4, duration=10, verbose=0)
    with pytest.raises(kind, match=message):
        trainer.fit(Faulty(fault), batch_size=4, duration=10, workers=workers, verbose=0)
    assert trainer.steps_done == order.reads.index(17) // 4 > 0
    assert psutil.Process().children() == before


SCRIPT = """
import numpy as np, onward, optax, os
trainer = os.getpid()
def slow(example, rng):
    while os.getpid() != trainer:
        print("working", flush=True)
        9**9**9  # It never lets another thread run.
    return example
onward.Trainer({"w": 0.0}, lambda m, b: m["w"] * b, optax.sgd(0)).fit(
    np.ones(8), batch_size=2, duration=9, transform=slow, workers=1, verbose=0)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_no_worker_outlives_a_killed_trainer():
    process = start(sys.executable, "-c", SCRIPT)
    assert process.stdout.readline() == "working\n"
    (worker,) = psutil.Process(process.pid).children()
    process.kill()
    finish(process, code=-signal.SIGKILL)  # The worker holds the pipes open for as long as it lives.
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_memory_map_reaches_a_worker_without_being_read(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100_000).reshape(-1, 4))
    part = np.asarray(np.load(tmp_path / "x.npy", mmap_mode="r"))[5::2, 1:]
    assert len(pack(part)) < 1000
    np.testing.assert_array_equal(pickle.loads(pack(part)), part)


def fit(trainer=None, data=None, **options):
    line_trainer(**trainer or {}).fit(data or blobs(), batch_size=4, duration=2, verbose=0, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fit(transform=lambda example: example), r"transform: .*must take \(example, rng\)"),
        (lambda: fit(transform=lambda example, rng: None), "returned None. Return the example"),
        (lambda: fit(transform=lambda batch, rng: {"x": batch["x"][:2]}), "must return 4 rows"),
        (
            lambda: fit({"preprocess": lambda batch: batch}, transform=jitter),
            "runs before it and takes a whole batch",
        ),
        (
            lambda: fit(workers={"kind": "thread"}),
            "workers.kind: this setting has no effect without data loader workers",
        ),
        (lambda: fit(data=Examples(blobs(), lambda reads: LOCK), workers=1), "can't be pickled"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()


def test_an_error_in_a_transform_names_the_example():
    with pytest.raises(KeyError, match=r"applying `transform` to example \d+ of train"):
        fit(transform=lambda example, rng: example["image"])
