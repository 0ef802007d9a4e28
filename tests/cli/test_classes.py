"""Classes and probabilities from `onward predict`, `load_run(...).classify` and an exported predictor."""

import contextlib
import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import expit, softmax

import onward
from docs.scripts.samples import samples_of
from onward.losses import Regression, Sequence
from tests.losses.test_ready_losses import passed_on
from tests.support import ROOT

MODEL = """
import jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx

class Net(nnx.Module):
    def __init__(self, spec, rngs, outputs, last=None):
        self.layer = nnx.Linear(spec["x"].shape[0], outputs, rngs=rngs)
        self.last = last

    def __call__(self, x):
        return getattr(jax.nn, self.last)(self.layer(x)) if self.last else self.layer(x)

def on_pixels(spec, rngs):
    layer = nnx.Linear(int(np.prod(spec["x"].shape)), 3, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(x.shape[0], -1) / 255, layer)

def by_index(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])

def by_sigmoid(model, batch):
    return optax.sigmoid_binary_cross_entropy(model(batch["x"]).reshape(batch["y"].shape), batch["y"])

def by_probability(model, batch):
    return -jnp.log(jnp.take_along_axis(model(batch["x"]), batch["y"][:, None], 1))

def by_action(model, batch):
    return (jnp.take_along_axis(model(batch["x"]), batch["y"][:, None], 1) - 1) ** 2
"""
CLASSIFICATION = "onward.losses:Classification"
KINDS = ["crow", "jay", "owl"]


@pytest.fixture
def train(onward_cli, tmp_path):
    """Returns a function that trains `run` on the table `t.csv`, and returns the model's outputs for it."""

    def train(target, loss, outputs, last=None):
        rng = np.random.default_rng(0)
        numbers = np.arange(12) % 3
        targets = {
            "kind": np.array(KINDS)[numbers],
            "grade": numbers,
            "left": numbers % 2,
            "Class": numbers // 2,
        }
        features = {
            "id": [f"r{row}" for row in range(12)],
            "a": rng.normal(size=12),
            "b": rng.normal(size=12),
        }
        pd.DataFrame(features | {name: targets[name] for name in target}).to_csv("t.csv", index=False)
        Path("model.py").write_text(MODEL)
        config = {
            "duration": 1,
            "model": {"use": "model.py:Net", "outputs": outputs, "last": last},
            "loss": loss,
            "data": {"train": {"path": "t.csv", "target": target}, "batch_size": 4},
        }
        Path("config.yaml").write_text(json.dumps(config))
        onward_cli("train", "config.yaml", "--out", "run")
        for suffix in ("npy", "csv"):
            onward_cli("predict", "run", "t.csv", "--out", f"p.{suffix}")
        return np.load("p.npy")

    with contextlib.chdir(tmp_path):
        yield train


def metadata_of(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("metadata.json"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss", [CLASSIFICATION, "model.py:by_sigmoid"])
@pytest.mark.parametrize(("target", "column"), [("left", "class"), ("Class", "predicted_class")])
def test_one_logit_keeps_its_column_beside_the_class_and_both_probabilities(train, loss, target, column):
    logit = train([target], loss, 1)[:, 0]
    table = pd.read_csv("p.csv")
    assert list(table) == ["id", target, column, "probability_0", "probability_1"]
    assert table[column].tolist() == (logit > 0).tolist() and len(set(table[column])) == 2
    expected = np.stack([logit, expit(-logit), expit(logit)], 1)
    np.testing.assert_allclose(table[[target, "probability_0", "probability_1"]], expected, rtol=1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "last"),
    [(CLASSIFICATION, None), ("model.py:by_index", None), ("model.py:by_probability", "softmax")],
)
def test_named_classes_are_the_same_in_a_csv_an_npz_python_and_an_export(train, loss, last, onward_cli):
    outputs = train(["kind"], loss, 3, last)
    probabilities = outputs if last else softmax(outputs, -1)
    classes = np.array(KINDS)[outputs.argmax(-1)].tolist()
    names = [f"probability_{kind}" for kind in KINDS]

    table = pd.read_csv("p.csv")
    assert list(table) == ["id", "kind", *(f"score_{kind}" for kind in KINDS), *names]
    np.testing.assert_allclose(table.iloc[:, 2:], np.hstack([outputs, probabilities]), rtol=1e-5)
    onward_cli("predict", "run", "t.csv", "--out", "p.npz")
    with np.load("p.npz") as archive:
        assert archive["class"].tolist() == table["kind"].tolist() == classes
        np.testing.assert_allclose(archive["probabilities"], probabilities, rtol=1e-5)
    frame = pd.DataFrame(onward.load_run("run").classify(pd.read_csv("t.csv").drop(columns="kind")))
    assert list(frame) == ["id", "class", *names] and frame["class"].tolist() == classes
    np.testing.assert_allclose(frame[names], probabilities, rtol=1e-5)

    onward_cli("export", "run", "--what", "predict", "--out", "p.jaxexport")
    metadata = metadata_of("p.jaxexport")
    assert (metadata["classes"], metadata["outputs"]) == (KINDS, "probabilities" if last else "logits")
    raw = pd.read_csv("t.csv")
    x = [(raw[each["name"]] - each["mean"]) / each["std"] for each in metadata["table"]["columns"]]
    exported = jax.export.deserialize(bytearray(Path("p.jaxexport").read_bytes()))
    np.testing.assert_allclose(exported.call({"x": np.stack(x, 1, dtype="f4")}), outputs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"channels": 1}, {"resize": "crop"}, {"resize": "pad"}], ids=str)
def test_the_manuals_recipe_for_images_gives_the_commands_answers(options, onward_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for kind in KINDS:
        Path("birds", kind).mkdir(parents=True)
        for number, shape in enumerate([(9, 20, 3), (17, 8, 3)]):
            Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(f"birds/{kind}/{number}.png")
    Path("model.py").write_text(MODEL)
    data = {"train": {"path": "birds", "size": [6, 5], **options}, "batch_size": 2}
    config = {"duration": 1, "model": "model.py:on_pixels", "loss": CLASSIFICATION, "data": data}
    Path("config.yaml").write_text(json.dumps(config))
    onward_cli("train", "config.yaml", "--out", "run")
    onward_cli("predict", "run", "birds", "--out", "p.csv")
    export = ("export", "run", "--what", "predict", "--out", "p.jaxexport")
    Path("p.jaxexport").write_text("an older file")
    assert "add --overwrite" in onward_cli(*export, code=2).err
    onward_cli(*export, "--overwrite")

    [recipe] = [
        each for each in samples_of(ROOT / "docs/guides/exporting.md") if "def pixels_of" in each.code
    ]
    names = {"np": np}
    exec(recipe.code, names)
    metadata = metadata_of("p.jaxexport")
    table = pd.read_csv("p.csv")
    x = np.stack([names["pixels_of"](f"birds/{name}", metadata["images"]) for name in table["id"]])
    logits = jax.export.deserialize(bytearray(Path("p.jaxexport").read_bytes())).call({"x": x})
    assert np.array(metadata["classes"])[logits.argmax(-1)].tolist() == table["class"].tolist()
    np.testing.assert_allclose(softmax(logits, -1), table.filter(like="probability_"), atol=1e-5)


@pytest.mark.slow
def test_whole_numbers_are_classes_only_if_the_loss_says_so(train):
    logits = train(["grade"], CLASSIFICATION, 3)
    table = pd.read_csv("p.csv")
    old_columns = ["id", "predictions_0", "predictions_1", "predictions_2"]
    assert list(table) == [*old_columns, "class", "probability_0", "probability_1", "probability_2"]
    assert table["class"].tolist() == logits.argmax(-1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "outputs", "columns"),
    [
        ("onward.losses:Regression", 1, ["left"]),
        ("model.py:by_action", 2, ["predictions_0", "predictions_1"]),
    ],
)
def test_other_losses_get_no_classes(train, loss, outputs, columns, onward_cli):
    train(["left"], loss, outputs)
    assert list(pd.read_csv("p.csv")) == ["id", *columns]
    onward_cli("export", "run", "--what", "predict", "--out", "p.jaxexport")
    assert metadata_of("p.jaxexport")["classes"] is None


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss", ["onward.losses:MultiLabel", "model.py:by_sigmoid"])
def test_each_of_several_labels_has_its_columns(train, loss):
    logits = train(["left", "Class"], loss, 2)
    table = pd.read_csv("p.csv", index_col="id")
    assert list(table) == [
        "left",
        "Class",
        "class_left",
        "class_Class",
        "probability_left",
        "probability_Class",
    ]
    np.testing.assert_allclose(table, np.hstack([logits, logits > 0, expit(logits)]), rtol=1e-5)


@pytest.mark.parametrize("loss", [Regression(forward=passed_on), Sequence(forward=passed_on), passed_on])
def test_classify_refuses_a_loss_that_says_nothing_of_classes(loss):
    with pytest.raises(onward.UsageError, match="Call `predict` for the model's outputs"):
        onward.Trainer({"w": 1.0}, loss).classify({"x": np.ones((2, 3))})
