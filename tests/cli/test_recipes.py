"""Training recipes from a config file, and the commands that go with them."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import confusion_matrix

import onward
from onward.config.loader import read_config
from tests.support import Net, blobs, contents, fingerprint_of, logged, near

RECIPE = """\
extends: config.yaml
duration: 2 epochs
model: {use: "tests.support:Net"}
loss:
  use: onward.losses:Classification
  label_smoothing: 0.1
  metrics: [accuracy, f1, confusion]
optimizer:
  name: {use: "optax:sgd"}
  momentum: 0.5
  lr: {1: 0.2, 2: 0.02}
  weight_decay: 0.1
  schedule: {warmup: 3 steps, reference_batch_size: 16}
  clip: {tensor_norm: 0.5}
  groups: {head: {lr_factor: 2}}
freeze: norm
l2: 0.01
ema: 0.8
microbatches: 2
recompute: hidden
targeted_dropout: {gamma: 0.5, gamma_ramp: 1 epoch, by: unit, exclude: head}
eval: {ema: true}
"""


@pytest.fixture
def run(project, onward_cli):
    np.savez(project / "val.npz", id=["=1+1", "é,\n", *map(str, range(14))], **blobs(16, seed=1))
    (project / "recipe.yaml").write_text(RECIPE)
    onward_cli("train", project / "recipe.yaml")
    return Path("runs/recipe")


@pytest.mark.slow
def test_a_config_builds_what_python_does_and_its_run_evaluates_and_resumes(run, onward_cli):
    sgd = onward.optimizer(
        "sgd",
        {1: 0.2, 2: 0.02},
        momentum=0.5,
        weight_decay=0.1,
        schedule={"warmup": 3, "reference_batch_size": 16},
        clip={"tensor_norm": 0.5},
        groups={"head": {"lr_factor": 2}},
    )
    loss = onward.losses.Classification(label_smoothing=0.1, metrics=["accuracy", "f1", "confusion"])
    sparse = {"gamma": 0.5, "gamma_ramp": "1 epoch", "by": "unit", "exclude": "head"}
    options = {"freeze": "norm", "l2": 0.01, "ema": 0.8, "microbatches": 2, "recompute": "hidden"}
    trainer, val = onward.Trainer(Net, loss, sgd, targeted_dropout=sparse, **options), blobs(16, seed=1)
    sets = {"val": onward.EvalSet(val, ema=True)}
    trainer.fit(blobs(40), batch_size=8, duration="2 epochs", eval=sets, out="python", verbose=0)
    assert fingerprint_of("python") == fingerprint_of(run) and logged("python") == logged(run)

    results = json.loads(onward_cli("eval", run, "--json", "--per-example", "examples.csv").out)
    predicted = trainer.predict(val, ema=True)
    assert results.pop("val/confusion") == confusion_matrix(val["y"], predicted.argmax(-1)).tolist()
    assert results == {name: value for name, value in logged(run)[-1].items() if name.startswith("val/")}
    assert (
        json.loads(onward_cli("eval", run, "eval.ema=false", "--json").out)["val/loss"] != results["val/loss"]
    )
    onward_cli("predict", run, "project/val.npz", "--out", "logits.npy")
    assert np.load("logits.npy") == near(predicted, abs=1e-6)

    with Path("examples.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [(row["set"], row["id"]) for row in rows[:3]] == [("val", "'=1+1"), ("val", "é,\n"), ("val", "0")]
    assert np.mean([float(row["loss"]) for row in rows]) == near(results["val/loss"])

    assert onward_cli("resume", run, "duration=11").err.count("Changed from step") == 1
    refusal = onward_cli("resume", run, "duration=12", "optimizer.lr.2=0.5", "freeze=null", code=2).err
    assert "optimizer.lr.2: 0.02 -> 0.5" in refusal and "freeze: ['norm'] -> not set" in refusal


@pytest.mark.slow
def test_prune_starts_each_fraction_from_the_original_weights(run, onward_cli):
    before, averaged = contents(run), onward.load_weights(run, ema=True)
    rows = json.loads(onward_cli("prune", run, "--fractions", "0.75,0,0.5", "--json", "--out", "pruned").out)
    assert [(row["fraction"], row["sparsity"]) for row in rows] == [(0.75, 0.75), (0, 0), (0.5, 0.5)]
    assert rows[1]["val/loss"] == logged(run)[-1]["val/loss"]

    kernel, saved = averaged["hidden/kernel"], load_file("pruned/unit-0.5.safetensors")
    expected = averaged | {
        "hidden/kernel": kernel * (np.linalg.norm(kernel, axis=0).argsort().argsort() >= 4)
    }
    assert saved.keys() == expected.keys() and all((saved[name] == expected[name]).all() for name in saved)
    check = onward.Trainer(Net, onward.losses.Classification(label_smoothing=0.1))
    check.warm_start("pruned/unit-0.5.safetensors")
    assert rows[2]["val/loss_without_penalties"] == near(check.evaluate(blobs(16, seed=1))["loss"])

    result = onward_cli("prune", run, "--fractions", "0.3", "--by", "weight", "--match", "*")
    header, line = map(str.split, result.out.splitlines())
    assert "head/kernel, hidden/kernel" in result.err
    assert (header[:3], line[:2]) == (["fraction", "sparsity", "val/loss"], ["0.3", "0.25"])

    for arguments, message in {
        ("--fractions", "50,90"): "expected numbers from 0 to 1",
        ("--by", "row"): "--by: expected 'weight' or 'unit'",
        ("--exclude", "haed"): "--exclude: 'haed' matches no dense or conv kernel",
        ("--out", "pruned"): "already exists",
    }.items():
        assert message in onward_cli("prune", run, *arguments, code=2).err
    assert contents(run) == before


@pytest.mark.slow
def test_a_warm_start_applies_once_and_a_resume_does_without_its_source(project, onward_cli):
    onward_cli("train", project, "duration=2")
    source = onward.load_weights("runs/project")
    (project / "tune.yaml").write_text("extends: config.yaml\nwarm_start: ../runs/project\nfreeze: hidden\n")
    arguments = ["train", project / "tune.yaml", "warm_start.skip=head"]
    assert "loaded 6 of the model's 8 arrays" in onward_cli(*arguments, "duration=2").err
    assert "also delete" in onward_cli(*arguments, "--out", "runs/project", "--fresh", code=2).err
    shutil.rmtree("runs/project")
    assert "Warm start" not in onward_cli(*arguments, "duration=4").err
    np.testing.assert_array_equal(onward.load_weights("runs/tune")["hidden/kernel"], source["hidden/kernel"])
    assert "val/loss" in onward_cli("eval", "runs/tune").out
    assert (
        "only applies at the start of training" in onward_cli("eval", "runs/tune", "warm_start=x", code=2).err
    )

    before = contents("runs/tune")
    assert "tune.yaml, line 2: warm_start.source" in onward_cli(*arguments, "--fresh", code=2).err
    assert contents("runs/tune") == before


def test_short_forms_take_more_keys_tables_replace_and_patterns_are_no_paths(project):
    (project / "hidden").mkdir()
    (project / "base.yaml").write_text(
        "extends: config.yaml\noptimizer: {lr: {1: 0.1, 9: 0.01}, schedule: cosine, clip: 1}\n"
        "precision: float16\ntargeted_dropout: true\nl2: 0.1\nfreeze: [hidden/]\n"
    )
    (project / "child.yaml").write_text(
        "extends: base.yaml\noptimizer: {lr: {1: 0.2, 5: 0.02}, schedule: {warmup: 5}}\nl2: {exclude: []}\n"
    )
    draft = read_config(project / "child.yaml")
    draft.override(["optimizer.clip.value=2", "precision.keep=t", "targeted_dropout.gamma=0.9"])
    values = draft.check().resolved()
    assert values["optimizer"]["lr"] == {1: 0.2, 5: 0.02}
    assert values["optimizer"]["schedule"] == {"name": "cosine", "warmup": 5}
    assert values["optimizer"]["clip"] == {"global_norm": 1, "value": 2}
    assert (values["l2"], values["freeze"]) == ({"strength": 0.1, "exclude": []}, ["hidden/"])
    assert (values["precision"]["compute"], values["targeted_dropout"]["gamma"]) == ("float16", 0.9)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer={use: optax:adam, learning_rate: 0.1, groups: {}}", "optimizer.groups: a prebuilt"),
        ("optimizer.schedule={name: step, at: [5, 2]}", "command line: optimizer.schedule.at: 2 steps"),
        ("loss={use: onward.losses:Regression, metrics: [maee]}", "command line: loss.metrics: .*mae"),
        ("freeze=encoder*", "command line: freeze: .*hidden/kernel"),
        ("eval.ema=true", "keeps no EMA"),
    ],
)
def test_mistakes_name_their_key_and_leave_no_run(override, message, project, onward_cli):
    assert re.search(message, onward_cli("train", project, override, code=2).err)
    assert not Path("runs").exists()


@pytest.mark.parametrize("callback", ["weigh", "Weigh"])
def test_a_callback_that_names_the_data_dir_gets_it(callback, project, onward_cli):
    (project / "scales.py").write_text(
        "def weigh(run, data_dir):\n    return {'bytes': (data_dir / 'val.npz').stat().st_size}\n"
        "class Weigh:\n    def __init__(self, data_dir): self.folder = data_dir\n"
        "    def __call__(self, run): return weigh(run, self.folder)\n"
    )
    callbacks = f"callbacks=[project/scales.py:{callback}]"
    onward_cli("train", project, "duration=1", callbacks, "--data-dir", project)
    assert logged(Path("runs/project"))[-1]["bytes"] == (project / "val.npz").stat().st_size


def test_removing_an_evaluation_set_removes_its_own_settings(project, onward_cli):
    (project / "own.yaml").write_text("extends: config.yaml\neval: {sets: {val: {every: 2 epochs}}}\n")
    onward_cli("train", project / "own.yaml", "duration=1", "data.eval.val=null")
    assert "val/loss" not in logged(Path("runs/own"))[-1]
