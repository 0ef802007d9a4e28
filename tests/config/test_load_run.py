"""`load_run`: a run's trainer, in a process that belongs to the user."""

import gc
import json
import os
import shutil
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

import onward
from onward.config.imports import resolve
from onward.config.private_modules import PrivateModules
from tests.cli.test_using_a_run import logits_by_formula
from tests.support import blobs, contents, finish, line_trainer, logged, start

LAZY = """
def predict(model, batch):
    from late import FACTOR

    return FACTOR * model(batch["x"])

def preprocess(batch):
    return batch | {"x": batch["x"] + 1}
"""

GUEST = """
import json, os, random, sys
import jax, numpy as np, onward

load_run = onward.load_run
import flax.nnx, orbax.checkpoint
sys.path.insert(0, "elsewhere")
import helpers, model

def process():
    generators = random.getstate(), np.random.get_state()[1].tolist()
    modules = sys.modules["model"], sys.modules["helpers"], "late" in sys.modules
    settings = dict(os.environ), dict(jax.config.values), list(sys.path), sys.dont_write_bytecode
    return generators, modules, settings

jax.devices()
before = process()
predictions = load_run("runs/project").predict({"x": np.ones((2, 4), np.float32)})
assert process() == before
print(json.dumps(predictions.tolist()))
"""


@pytest.fixture
def train(project, onward_cli):
    def train(*overrides, factor=2, out="runs/project"):
        (project / "lazy.py").write_text(LAZY)
        (project / "late.py").write_text(f"FACTOR = {factor}\n")
        onward_cli(
            "train", project, "predict=project/lazy.py:predict", "duration=10", *overrides, "--out", out
        )
        return Path(out)

    return train


def test_it_has_the_runs_weights_loss_preprocessing_and_predict_function(train, project):
    best = "checkpoint.best={metric: val/loss, mode: max}"
    run = train(best, "data.preprocess=project/lazy.py:preprocess")
    (project / "train.npz").unlink()
    before = contents(run)
    data = blobs(16, seed=1)
    losses = {row["step"]: row["val/loss"] for row in logged(run) if "val/loss" in row}
    for checkpoint, step in [("latest", 10), ("best", max(losses, key=losses.get)), (5, 5)]:
        trainer = onward.load_run(run, checkpoint)
        assert (trainer.steps_done, trainer.evaluate(data, 8)["loss"]) == (step, losses[step])
    logits = logits_by_formula(run, data["x"] + 1, 5)
    np.testing.assert_allclose(trainer.predict({"x": data["x"]}), 2 * logits, atol=1e-5)
    np.testing.assert_allclose(trainer.model(data["x"] + 1), logits, atol=1e-5)
    np.testing.assert_array_equal(trainer.predict(data, lambda model, batch: batch["y"]), data["y"])
    assert trainer.classify({"x": data["x"]})["class"].tolist() == logits.argmax(-1).tolist()
    assert contents(run) == before

    core = weakref.ref(trainer._core)
    del trainer
    gc.collect()
    assert core() is None


@pytest.mark.slow
def test_runs_with_modules_of_the_same_names_work_side_by_side_also_from_a_mirror(train, project):
    first = train(f"checkpoint.mirror={project.parent}/mirror", out="first")
    second = train(factor=-3, out="second")
    shutil.rmtree(project)
    trainers = [onward.load_run("mirror"), onward.load_run(second)]
    gc.collect()
    x = blobs(3)["x"]
    for trainer, run, factor in zip(trainers, (first, second), (2, -3), strict=True):
        np.testing.assert_allclose(trainer.predict({"x": x}), factor * logits_by_formula(run, x), atol=1e-5)


@pytest.mark.slow
def test_the_users_process_and_its_own_modules_are_left_as_they_were(train):
    run = train()
    Path("elsewhere").mkdir()
    for name in ("helpers", "model"):
        Path(f"elsewhere/{name}.py").write_text("activate = Net = None\n")
    out, _ = finish(start(sys.executable, "-c", GUEST))
    np.testing.assert_allclose(json.loads(out), 2 * logits_by_formula(run, np.ones((2, 4))), atol=1e-5)


@pytest.mark.slow
def test_a_jax_setting_of_the_runs_code_is_put_back_with_a_warning(train, project, capsys):
    with (project / "helpers.py").open("a") as file:
        file.write("import jax\njax.config.update('jax_default_matmul_precision', 'highest')\n")
    run = train()
    onward.load_run(run)
    assert jax.config.jax_default_matmul_precision is None
    assert "jax.config.update('jax_default_matmul_precision', 'highest')" in capsys.readouterr().err


def test_late_imports_find_packages_and_folders_that_the_code_added(tmp_path):
    files = {
        "entry.py": "import sys\nsys.path.append(__file__[:-8] + 'lib')\n"
        "def late():\n    import pack.first, tool\n    return pack.first.later(), tool.VALUE, tool",
        "pack/__init__.py": "",
        "pack/first.py": "def later():\n    from . import second\n    return second.VALUE",
        "pack/second.py": "VALUE = 1",
        "lib/tool.py": "VALUE = 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = list(sys.path), list(sys.meta_path), contents(tmp_path)
    with PrivateModules([tmp_path]).importable():
        late = resolve(f"{tmp_path}/entry.py:late", "predict")
    assert late()[:2] == (1, 2) and late()[2] is late()[2]
    assert not {"entry", "pack", "pack.second", "tool"} & sys.modules.keys()
    assert (sys.path, sys.meta_path, contents(tmp_path)) == before


def test_what_has_no_config_is_explained(tmp_path):
    line_trainer().fit(blobs(8), batch_size=8, duration=1, out=tmp_path / "run", verbose=0)
    with pytest.raises(onward.UsageError, match=r"started from Python.*Trainer.restore"):
        onward.load_run(tmp_path / "run")
    with pytest.raises(onward.UsageError, match="Runs found nearby"):
        onward.load_run(os.fspath(tmp_path / "rnu"))
