"""`eval`, `predict`, `status` and `resume`, on one trained run."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onward
from tests.support import (
    blobs,
    contents,
    fingerprint_of,
    flip_a_byte,
    logged,
    record_of,
    tensorboard_scalars,
)


@pytest.fixture
def run(onward_cli, project):
    onward_cli("train", project, "checkpoint.best={metric: val/loss, mode: max}")
    return Path("runs/project")


def logits_by_formula(run, x, checkpoint="latest"):
    w = {name: array.astype(float) for name, array in onward.load_weights(run, checkpoint).items()}
    hidden = (x @ w["hidden/kernel"] + w["hidden/bias"] - w["norm/mean"]) / np.sqrt(w["norm/var"] + 1e-5)
    return np.maximum(hidden * w["norm/scale"] + w["norm/bias"], 0) @ w["head/kernel"] + w["head/bias"]


def test_eval_and_status_agree_with_the_log_and_change_nothing(run, onward_cli):
    before, evaluations = contents(run), {row["step"]: row for row in logged(run) if "val/loss" in row}
    worst = max(evaluations, key=lambda step: evaluations[step]["val/loss"])
    for which, step in [("latest", 20), ("best", worst), ("15", 15)]:
        metrics = json.loads(onward_cli("eval", run, "--checkpoint", which, "--json").out)
        assert metrics == {name: evaluations[step][name] for name in ("val/loss", "val/accuracy")}
    assert "Choose latest, best, or one of" in onward_cli("eval", run, "--checkpoint", 11, code=2).err
    assert "test/loss" in onward_cli("eval", run, "data.eval.test=project/train.npz").out

    digest = hashlib.sha256()
    for name, array in sorted(onward.load_weights(run).items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode() + array.tobytes())
    expected = {"state": "finished", "step": 20, "checkpoints": sorted({worst, 10, 15, 20}), "best": worst}
    status = json.loads(onward_cli("status", run, "--json").out)
    assert (expected | {"fingerprint": digest.hexdigest()}).items() <= status.items()
    assert "20 of 20" in onward_cli("status", run).out
    assert "Runs found nearby: runs/project" in onward_cli("status", "runs/projetc", code=2).err
    assert contents(run) == before


def test_predict_writes_one_row_per_example_in_order(run, onward_cli):
    x = blobs(19, seed=4)["x"]
    np.save("inputs.npy", x)
    for suffix in ("npy", "npz", "csv"):
        onward_cli("predict", run, "inputs.npy", "--out", f"out/logits.{suffix}", "--checkpoint", 15)
    header, *rows = csv.reader(Path("out/logits.csv").read_text().splitlines())
    with np.load("out/logits.npz") as archive:
        for written in (np.load("out/logits.npy"), archive["predictions"], np.array(rows, float)[:, :3]):
            np.testing.assert_allclose(written, logits_by_formula(run, x, 15), atol=1e-5)
    assert header[:3] == ["predictions_0", "predictions_1", "predictions_2"]
    assert header[3:] == ["class", "probability_0", "probability_1", "probability_2"]

    np.save("narrow.npy", x[:, :3])
    assert "float32[3] per example" in onward_cli("predict", run, "narrow.npy", "--out", "a.npy", code=2).err
    assert "would overwrite" in onward_cli("predict", run, "inputs.npy", "--out", "inputs.npy", code=2).err
    assert "ends in one of" in onward_cli("predict", run, "inputs.npy", "--out", "a.txt", code=2).err


def test_an_output_name_stays_text_in_a_spreadsheet(run, onward_cli):
    Path("named.py").write_text("def predict(model, batch): return {'=1+1': batch['y']}")
    onward_cli("predict", run, "project/val.npz", "predict=named.py:predict", "--out", "y.csv")
    assert Path("y.csv").read_text().split() == ["'=1+1", *map(str, blobs(16, seed=1)["y"])]


@pytest.mark.slow
def test_a_run_copied_away_from_its_project_still_evaluates_and_predicts(run, project, onward_cli):
    expected = onward_cli("eval", run, "--json").out
    (project / "helpers.py").write_text("from jax.nn import tanh as activate\n")
    edited = onward_cli("eval", run, "--json")
    assert edited.out == expected and "helpers.py has changed" in edited.err

    moved = shutil.move(run, "elsewhere")
    shutil.move(project / "val.npz", "held-out.npz")
    shutil.rmtree(project)
    onward_cli("predict", moved, "held-out.npz", "--out", "logits.npy")
    np.testing.assert_allclose(np.load("logits.npy"), logits_by_formula(moved, blobs(16, 1)["x"]), atol=1e-5)
    assert "data.eval.val=" in onward_cli("eval", moved, code=2).err
    assert onward_cli("eval", moved, "data.eval.val=held-out.npz", "--json").out == expected


def test_code_on_a_path_that_the_user_added_is_kept_too(project, onward_cli):
    (project / "lib").mkdir()
    shutil.move(project / "helpers.py", project / "lib")
    prelude = "import os, sys\nprint('noise')\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\n"
    (project / "model.py").write_text(prelude + (project / "model.py").read_text())
    onward_cli("train", project, "duration=1")
    shutil.rmtree(project / "lib")
    assert "val/loss" in json.loads(onward_cli("eval", "runs/project", "--json").out)


@pytest.mark.slow
def test_a_run_in_a_copied_project_says_which_one_it_uses(run, project, onward_cli):
    shutil.copytree(project, "copy/project"), shutil.copytree(run, "copy" / run)
    assert f"Using the project in {project}, where" in onward_cli("resume", "copy" / run).err


def test_a_vanished_latest_checkpoint_is_not_replaced_in_silence(run, onward_cli):
    shutil.rmtree(run / "checkpoints/20")
    assert "checkpoints/20, is missing" in onward_cli("eval", run, code=1).err
    assert json.loads(onward_cli("status", run, "--json").out)["damaged"] == [20]


@pytest.mark.slow
def test_a_run_that_moved_with_its_project_goes_on(run, onward_cli, monkeypatch):
    onward_cli("train", "project", "duration=30", "--out", "straight")
    Path("moved").mkdir()
    shutil.move("project", "moved"), shutil.move("runs", "moved")
    assert "code has changed" not in onward_cli("resume", "moved" / run, "duration=25").err
    monkeypatch.chdir("moved")
    onward_cli("train", "project", "duration=30")
    assert fingerprint_of(run) == fingerprint_of("../straight")


@pytest.mark.slow
def test_a_fork_goes_on_from_its_checkpoint_and_leaves_the_first_run_alone(run, onward_cli):
    before = contents(run)
    onward_cli("resume", run, "--from", 10, "--out", "same")
    for read in (fingerprint_of, logged, tensorboard_scalars):
        assert read("same") == read(run)
    fork = ("resume", run, "optimizer.lr=1e-4", "--from", 10, "--out", "slower")
    onward_cli(*fork)
    assert "has already finished" in onward_cli(*fork).err
    rates = {row["step"]: row["lr"] for row in logged("slower") if "lr" in row}
    assert (rates[10], rates[12], record_of("slower")["forked_from"]["step"]) == (0.01, 1e-4, 10)

    assert "already holds another run" in onward_cli("resume", run, "--from", 15, "--out", "same", code=2).err
    assert "Give the new run's folder with --out" in onward_cli("resume", run, "--from", 15, code=2).err
    assert "has no checkpoint '11'" in onward_cli("resume", run, "--from", 11, "--out", "new", code=2).err
    for override, message in [("duration=8", "the fork starts at step 15"), ("ema=0.9", "A fork must keep")]:
        assert message in onward_cli("resume", run, override, "--from", 15, "--out", "new", code=2).err
    assert contents(run) == before and not Path("new").exists()


@pytest.mark.slow
def test_a_damaged_checkpoint_that_is_asked_for_by_name_fails_clearly(run, onward_cli):
    flip_a_byte(run / "checkpoints/15")
    for command in (("eval", run, "--checkpoint", 15), ("resume", run, "--from", 15, "--out", "new")):
        problem = onward_cli(*command, code=1).err
        assert "checkpoints/15 is damaged" in problem and problem.count("\n") == 1
    assert not Path("new").exists()
