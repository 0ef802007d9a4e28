import json

import numpy as np
import pytest
from PIL import Image

import onward
from tests.support import blobs, contents, logged

CODE = """
import jax.numpy as jnp, numpy as np

def model():
    return {"w": np.ones(4), "zero": np.zeros(()), "root": np.zeros(()), "unused": np.ones(2)}

def loss(model, batch):
    return batch["x"] @ model["w"] * model["zero"] + jnp.sqrt(model["root"])

def jitter(example, rng):
    return example | {"x": example["x"] + rng.normal(size=4)}

def summed(model, batch):
    return batch["x"].sum(1) + 0 * model["w"].sum()

def strokes():
    return [{"x": np.ones((2 if i % 4 else 6, 4))} for i in range(32)]

def masked(model, batch):
    return (batch["x"] @ model["w"] * batch["x_mask"]).sum(1)
"""


@pytest.fixture
def inspect(project, onward_cli):
    (project / "own.py").write_text(CODE)
    return lambda *arguments: json.loads(onward_cli("inspect", project, *arguments, "--json").out)


def own(*names):
    return ["model=project/own.py:model", *(f"{key}=project/own.py:{name}" for key, name in names)]


def test_it_shows_the_batches_and_rates_that_training_then_has_and_writes_nothing(
    inspect, project, onward_cli, tmp_path
):
    settings = [*own(("loss", "summed"), ("data.transform", "jitter")), "optimizer.schedule=cosine", "seed=3"]
    before = contents(tmp_path)
    found = inspect(*settings)
    assert {path for path in contents(tmp_path) if "__pycache__" not in path.parts} == before.keys()
    onward_cli("train", project, *settings, "log={every: 1, examples: true}", "--out", "run")
    trained = map(json.loads, (tmp_path / "run/examples/train.jsonl").read_text().splitlines())
    assert len(found["batches"]) == 3
    for batch, step in zip(found["batches"], trained, strict=False):
        x, y = batch["fields"]
        assert batch["index"] == step["index"] and y["values"] == blobs()["y"][step["index"]][:5].tolist()
        assert (x["shape"], x["dtype"], y["dtype"]) == ([8, 4], "float32", "int32")
        assert x["mean"] == pytest.approx(np.mean(step["loss"]) / 4, abs=1e-5)
    rates = {row["step"]: row["lr"] for row in logged("run") if "lr" in row}
    assert {each["step"]: each["lr"] for each in found["learning_rate"]} == pytest.approx(rates, rel=1e-4)


def test_it_tells_a_missing_gradient_from_a_zero_and_a_broken_one(inspect, project, onward_cli):
    found = inspect(*own(("loss", "loss")))
    verdicts = {each["name"]: each["gradient"] for each in found["parameters"]}
    assert verdicts == {"w": "zero", "zero": "ok", "root": "not finite", "unused": "none"}
    shown = onward_cli("inspect", project, *own(("loss", "loss"))).out
    assert "can't learn: unused." in shown and "NaN or infinite gradient: root." in shown
    assert "0.01 throughout" in shown


@pytest.mark.slow
def test_it_counts_bad_values_parameters_and_arithmetic(inspect, project):
    data = blobs(8)
    data["x"][:3, 0], data["x"][3, 1] = np.nan, np.inf
    np.savez(project / "train.npz", **data)
    found = inspect("freeze=head/bias", "sharding=fsdp", "microbatches=2", "--devices", 2)
    x = found["batches"][0]["fields"][0]
    assert (x["nan"], x["infinite"], x["min"]) == (3, 1, np.nanmin(data["x"]))
    rows = {each["name"]: (each["size"], each["kind"], each["sharding"]) for each in found["parameters"]}
    assert rows["hidden/kernel"] == (32, "trained", [None, "data"])
    assert (rows["head/bias"], rows["norm/mean"][1]) == ((3, "frozen", None), "buffer")
    # The first layer needs no gradient for its input.
    assert found["update"]["flops"] == 2 * 8 * (2 * 4 * 8 + 3 * 8 * 3)
    assert 0 < found["update"]["state_bytes"] < found["update"]["total_bytes"]


def test_it_shows_the_buckets(inspect):
    settings = own(("loss", "masked"), ("data.train", "strokes"))
    assert inspect(*settings, "data.buckets=[2, 8]")["buckets"] == {
        "widths": {"x": [2, 8]},
        "batches": 4,
        "padding": 16 / 112,
        "used": [
            {"widths": {"x": 2}, "batches": 3, "padding": 0},
            {"widths": {"x": 8}, "batches": 1, "padding": 0.25},
        ],
    }


@pytest.mark.slow
def test_it_draws_pictures_or_says_that_there_are_none(inspect, project, onward_cli):
    assert "x is [8, 4]" in onward_cli("inspect", project, "--pictures", "sheets", code=2).err
    photos = np.arange(40, dtype=np.uint8)[:, None, None, None] * np.ones((96, 96, 3), np.uint8)
    onward.save_data(project / "train.npz", blobs() | {"photo": photos})
    found = inspect("--pictures", "sheets")
    assert found["pictures"] == [f"sheets/batch-{step}-photo.png" for step in (1, 2, 3)]
    with Image.open(found["pictures"][1]) as sheet:
        assert np.asarray(sheet)[0, ::98, 0].tolist() == found["batches"][1]["index"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("duration=1", "takes one config, but got none"),
        ("project project", "takes one config, but got"),
        ("project --devices 3", "can't be split evenly across 3 devices"),
        ("project model.widht=3", "Did you mean 'width'?"),
    ],
)
def test_mistakes_are_explained(arguments, message, project, onward_cli):
    assert message in onward_cli("inspect", *arguments.split(), code=2).err
