"""Evaluation borrows the data workers, and gets the same numbers as without them."""

import os
import threading

import numpy as np
import pytest

import onward
from tests.support import Examples, blobs, line_trainer, regress, without_perf

THREADS = {"count": 2, "kind": "thread"}
KINDS = [THREADS, pytest.param(2, marks=pytest.mark.slow)]
OFFSET = 0


class Traced(Examples):
    """Each example says whether the trainer's own thread read it."""

    def __init__(self, size, noise=0.0):
        super().__init__(blobs(size, seed=1))
        self.home = os.getpid(), threading.get_ident()
        self.noise = noise

    def __getitem__(self, index):
        example = super().__getitem__(index)
        if self.noise:
            example["x"] = example["x"] + np.random.normal(0, self.noise)
        # The first batch is compared between the trainer and a worker, so it must not differ.
        is_away = index >= 4 and (os.getpid(), threading.get_ident()) != self.home
        return example | {"away": is_away, "y": example["y"] + OFFSET}


def loss(model, batch):
    return regress(model, batch), {"away": batch.get("away", 0)}


def fit(val, workers):
    options = {"eval": {"val": onward.EvalSet(val, every=2)}, "workers": workers, "verbose": 0}
    history = without_perf(line_trainer(loss).fit(blobs(), batch_size=4, duration=4, **options))
    away = [row.pop("val/away") for row in history if "val/away" in row]
    return history, away


@pytest.mark.parametrize("workers", KINDS)
def test_the_workers_read_the_evaluation_data_and_change_no_number(workers):
    expected, away = fit(Traced(30), 0)
    assert away == [0, 0]
    assert fit(Traced(30), workers) == (expected, [26 / 30] * 2)


@pytest.mark.slow
def test_worker_processes_draw_what_the_trainer_would():
    assert fit(Traced(30, noise=1), 2) == (fit(Traced(30, noise=1), 0)[0], [26 / 30] * 2)


def test_a_stream_is_preprocessed_by_the_workers():
    threads = set()

    def note(example):
        threads.add(threading.current_thread().name)
        return example

    def evaluate(workers):
        trainer = line_trainer(preprocess=lambda example: note(example) if "val" in example else example)
        val = lambda: (example | {"val": 1} for example in Examples(blobs(10)))  # noqa: E731
        return trainer.fit(blobs(), batch_size=4, duration=1, eval={"val": val}, workers=workers, verbose=0)

    assert without_perf(evaluate(0)) == without_perf(evaluate(THREADS))
    assert threads == {"MainThread", "onward-data"}


def locked():
    data = Traced(30)
    data.lock = threading.Lock()
    return data


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make", "workers", "offset", "reason"),
    [
        (lambda: Traced(30, noise=1), THREADS, 0, "it draws from a global random generator"),
        (locked, 1, 0, "can't be pickled"),
        (lambda: Traced(30), 1, 5, "a worker process gets other values for 'y'"),
    ],
)
def test_data_that_workers_cannot_read_alike_is_read_without_them(
    make, workers, offset, reason, capsys, monkeypatch
):
    monkeypatch.setitem(globals(), "OFFSET", offset)
    assert fit(make(), workers) == fit(make(), 0)
    said = capsys.readouterr().err
    assert "it is read without workers, because " in said and reason in said


class Dying(Traced):
    def __getitem__(self, index):
        if index == 9:
            os._exit(3)
        return super().__getitem__(index)


@pytest.mark.slow
def test_a_worker_that_dies_in_evaluation_is_blamed_on_that_dataset():
    with pytest.raises(onward.OnwardError, match=r"exited with code 3, at batch 3 of eval.val.\n.* 8, 9, 10"):
        fit(Dying(30), 1)
