import random

import numpy as np
import pytest

import onward
from tests.support import blobs, line_trainer, logged, near, same_bits

ROWS = [{"x": x, "y": y} for x, y in zip(*blobs(30).values(), strict=True)]


def shuffled():
    """It has no state methods, and draws from the global generator."""
    yield from random.sample(ROWS, len(ROWS))


def endless():
    rng = np.random.default_rng(0)
    while True:
        yield ROWS[rng.integers(30)]


class Stateful:
    def __init__(self):
        self.place, self.reads = np.zeros(1, int), 0

    def __iter__(self):
        while self.place[0] < 30:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield ROWS[self.place[0] - 1]

    def state_dict(self):
        return {"place": self.place, 7: (b"\xff", None)}

    def load_state_dict(self, state):
        assert state[7] == (b"\xff", None)
        self.place = state["place"]


def noisy(example, rng):
    return example | {"x": example["x"] + rng.normal(size=4)}


def fit(data, duration, out=None, trainer=None, **options):
    trainer = trainer or line_trainer()
    options = {"batch_size": 4, "log": {"every": 1}, "transform": noisy, "verbose": 0} | options
    trainer.fit(data, duration=duration, out=out, **options)
    return trainer


def interrupted_at(step):
    def stop(run):
        if run.step == step:
            raise KeyError

    return {"callbacks": [onward.Callback(stop, every=1)]}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("make", [lambda: shuffled, endless, Stateful], ids=["function", "iterator", "state"])
def test_a_stream_resumes_exactly_though_it_was_read_ahead(make, tmp_path, capsys):
    whole, ahead = fit(make(), 20, tmp_path / "whole"), {"count": 2, "kind": "thread", "ahead": 5}
    with pytest.raises(KeyError):
        fit(make(), 20, tmp_path / "parts", workers=ahead, **interrupted_at(11))
    resumed = fit(stream := make(), 20, tmp_path / "parts", verbose=1)
    assert same_bits(resumed.model, whole.model) and logged(tmp_path / "parts") == logged(tmp_path / "whole")
    assert ("Replaying the data: 0 of 44 examples" in capsys.readouterr().err) == (make is not Stateful)
    assert getattr(stream, "reads", 36) == 36

    continued = fit(stream := make(), 7, workers=ahead)
    assert same_bits(fit(stream, 20, trainer=continued).model, whole.model)


def test_it_trains_on_the_examples_in_order_and_evaluates_all_of_them():
    managed, own = line_trainer(), line_trainer()
    history = managed.fit(
        Stateful(), batch_size=20, duration=3, eval={"val": Stateful()}, updates_per_dispatch=1, verbose=0
    )
    for rows in np.arange(60).reshape(3, 20) % 30:
        own.step({name: column[rows] for name, column in blobs(30).items()})
    assert same_bits(managed.model, own.model)
    assert history[-1]["val/loss"] == near(own.evaluate(blobs(30))["loss"])
    assert own.predict(iter(ROWS), lambda model, batch: batch["y"], 7).tolist() == blobs(30)["y"].tolist()


def test_a_new_stream_begins_at_its_start_and_a_known_one_goes_on_at_any_batch_size():
    trainer, seen = line_trainer(), []

    def note(example, rng):
        seen.append(next(index for index, row in enumerate(ROWS) if (row["x"] == example["x"]).all()))
        return example

    fit(blobs(), 50, trainer=trainer)
    fit(stream := Stateful(), 52, trainer=trainer, transform=note)
    fit(stream, 53, trainer=trainer, transform=note, batch_size=5)
    assert seen == list(range(13))


def test_a_ragged_stream_takes_new_buckets_on_resume(tmp_path):
    def lines():
        return ({"x": np.ones((1 + index % 5, 4)), "y": 1.0} for index in range(99))

    for duration, width in [(2, 5), (4, 10)]:
        trainer = line_trainer(lambda model, batch: batch["x_mask"])
        fit(lines, duration, tmp_path, trainer, batch_size=5, buckets=[width], accept_changes=True)
    assert [row["padding"] for row in logged(tmp_path)] == [0.4, 0.4, 0.7, 0.7]


def broken():
    yield from ROWS[:13]
    raise OSError("the line went dead")


@pytest.mark.parametrize("workers", [0, {"count": 1, "kind": "thread"}], ids=str)
@pytest.mark.parametrize(
    ("make", "message"),
    [(broken, "reading example 13 of train"), (lambda: iter(ROWS[:13]), "ended after 13")],
)
def test_a_stream_that_fails_or_ends_does_so_at_its_own_step(make, message, workers):
    trainer = line_trainer()
    with pytest.raises((OSError, onward.UsageError), match=message):
        fit(make(), 10, trainer=trainer, workers=workers)
    assert trainer.steps_done == 3


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fit(shuffled, "2 epochs"), "duration: .*no epochs"),
        (lambda: fit(shuffled, 2, eval={"val": shuffled()}), "eval.val: .*only once"),
        (lambda: onward.split_data(shuffled, 0.2), "can't be split"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
