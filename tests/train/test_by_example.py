"""Values by example, and metrics from summed statistics, in steps, evaluations and logs."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from tests.support import Examples, logged, near

X = np.arange(1, 13, dtype=np.float32)
DATA = {"x": X, "id": np.array([f"file-{i}" for i in range(12)])}


def spread(sums):
    mean = sums["x"] / sums["count"]
    return {"mean": mean, "variance": sums["squares"] / sums["count"] - mean**2}


def loss(model, batch):
    x = batch["x"]
    sums = {"x": x.sum(), "squares": (x**2).sum(), "count": len(x)}
    tokens = onward.mean(jnp.stack([x, 3 * x], 1), where=jnp.stack([x > 1, x > 2], 1))
    return model["w"] * x + 100, {"tokens": tokens, "scalar": x.mean(), "x": onward.statistic(sums, spread)}


def make(**options):
    return onward.Trainer({"w": 2.0}, loss, optax.sgd(0), **options)


@pytest.mark.parametrize("source", [DATA, Examples(DATA)], ids=["arrays", "indexed"])
def test_evaluation_gives_each_examples_values_beside_its_id(source):
    table = make().evaluate_examples(source, batch_size=5)
    assert list(table) == ["index", "id", "loss", "tokens"]
    assert table["index"].tolist() == list(range(12)) and table["id"].tolist() == DATA["id"].tolist()
    np.testing.assert_array_equal(table["loss"], 2 * X + 100)
    np.testing.assert_array_equal(table["tokens"], [np.nan, 2, *(2 * X[2:])])


@pytest.mark.parametrize("microbatches", [1, 3])
def test_a_step_gives_them_too_and_finishes_statistics(microbatches):
    trainer = make(microbatches=microbatches)
    table = trainer.step(DATA, per_example=True)
    assert table["id"] is DATA["id"]
    np.testing.assert_array_equal(table["loss"], 2 * X + 100)
    metrics = trainer.step(DATA)
    assert (metrics["x/mean"], metrics["x/variance"]) == (X.mean(), near(X.var()))


@pytest.mark.parametrize("batch_size", [1, 5, 12])
def test_a_statistic_is_the_same_at_any_batch_size(batch_size):
    assert make().evaluate(DATA, batch_size)["x/variance"] == near(X.var())


@pytest.mark.slow
def test_a_run_logs_examples_and_statistics_once_however_it_is_cut(tmp_path):
    def fit(out, fail_at=None):
        def read(reads):
            if reads == fail_at:
                raise OSError("the disk went away")

        options = {"log": {"every": 3, "examples": True}, "checkpoint": {"every": 2, "best": "val/loss"}}
        data = Examples(DATA, read)
        make().fit(data, batch_size=4, duration=6, eval={"val": DATA}, out=out, verbose=0, **options)

    def lines(run, name):
        return [json.loads(line) for line in (run / f"examples/{name}.jsonl").read_text().splitlines()]

    fit(whole := tmp_path / "whole")
    for fail_at in (18, 6):  # In the middle of a log period.
        with pytest.raises(OSError, match="went away"):
            fit(tmp_path / "cut", fail_at)
    fit(cut := tmp_path / "cut")
    assert logged(cut) == logged(whole) and all(lines(cut, n) == lines(whole, n) for n in ("train", "val"))

    assert [row["train/x/variance"] for row in logged(whole) if "train/loss" in row] == near([X.var()] * 2)
    assert [[row["step"] for row in lines(whole, name)] for name in ("train", "val")] == [
        [*range(1, 7)],
        [3, 6],
    ]
    for row in lines(whole, "train") + lines(whole, "val"):
        assert row["id"] == DATA["id"][row["index"]].tolist()
        assert row["loss"] == (2 * X[row["index"]] + 100).tolist()


def unsummed(model, batch):
    return model["w"], {"x": onward.statistic(batch["x"], np.sum)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: onward.Trainer({"w": 1.0}, unsummed).evaluate(DATA, 5), "Sum over the examples"),
        (lambda: onward.Trainer({"w": 1.0}, unsummed).evaluate_examples(DATA), "only scalars"),
        (lambda: make().fit(DATA, batch_size=4, duration=1, log={"examples": True}), "needs a run folder"),
        (lambda: onward.statistic(1, "mean"), "needs a function"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
