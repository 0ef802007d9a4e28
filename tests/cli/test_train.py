import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

import onward
from tests.support import (
    CONFIG,
    blobs,
    contents,
    fingerprint_of,
    logged,
    record_of,
    saved_steps,
    steps_with,
)

TRAIN = ("train", "project/config.yaml")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_the_starter_trains_as_it_is_and_is_never_overwritten(onward_cli, project):
    onward_cli("init", "new")
    assert onward_cli("train", "new/config.yaml").out == ""
    assert json.loads(onward_cli("eval", "runs/new", "--json").out)["val/accuracy"] > 0.9
    onward_cli("predict", "runs/new", "new/points.npy", "--out", "arms.npy")
    assert np.load("arms.npy").shape == (4,)
    before = contents(project)
    assert "already has config.yaml" in onward_cli("init", project, code=2).err
    assert contents(project) == before


def test_a_config_trains_like_the_same_call_from_python(onward_cli, project):
    onward_cli(*TRAIN, "--seed", 5)
    with pytest.MonkeyPatch.context() as patch:
        edit(project / "model.py", "from helpers import activate", "activate = nnx.relu")
        patch.chdir(project)
        code = runpy.run_path("model.py")
    spec, optimizer = {"x": np.zeros(4)}, onward.optimizer("adamw", lr=0.01)
    trainer = onward.Trainer(lambda rngs: code["Net"](8, spec, rngs), code["loss"], optimizer, seed=5)
    trainer.fit(blobs(40), batch_size=8, duration="4 epochs", eval={"val": blobs(16, seed=1)}, out="python")
    assert (fingerprint_of("runs/project"), logged("runs/project")) == (
        fingerprint_of("python"),
        logged("python"),
    )
    assert "started from Python" in onward_cli("eval", "python", code=2).err
    assert "started from Python" in onward_cli("resume", "python", code=2).err
    assert json.loads(onward_cli("status", "python", "--json").out)["step"] == 20


def test_the_same_command_goes_on_and_a_changed_one_is_never_ignored(onward_cli, project, compilations):
    run = Path("runs/project")
    onward_cli(*TRAIN, "duration=7", "optimizer.lr=3e-3")
    stored = YAML().load(run / "config.yaml")
    assert (stored["optimizer"]["lr"], stored["nonfinite"]) == (0.003, "stop")
    compilations.clear()
    assert "has already finished" in onward_cli(*TRAIN, "duration=7", "optimizer.lr=3e-3").err
    assert not [name for name in compilations if "update" in name]

    before = contents(run)
    problem = onward_cli(*TRAIN, "model.dropout=0.5", code=2).err
    for part in (
        "optimizer.lr: 0.003 -> 0.01",
        "model.dropout: not set -> 0.5",
        "--fresh",
        "--accept-changes",
    ):
        assert part in problem
    np.savez(project / "train.npz", **blobs(48))
    assert "data.train.(examples): 40 -> 48" in onward_cli("resume", run, code=2).err
    np.savez(project / "train.npz", **blobs(40, seed=3))
    assert "data.train.(checksum)" in onward_cli("resume", run, code=2).err
    assert contents(run) == before

    np.savez(project / "train.npz", **blobs(40))
    edit(project / "helpers.py", "relu", "gelu")
    assert "Your code has changed since this run was last trained (helpers.py)" in (
        onward_cli("resume", run, "duration=9", "optimizer.lr=0.5", "--accept-changes").err
    )
    assert [(change["step"], change["key"]) for change in record_of(run)["changes"]] == [(7, "optimizer.lr")]
    assert [row["lr"] for row in logged(run) if "lr" in row][-3:] == [0.003, 0.5, 0.5]


@pytest.mark.slow
def test_several_configs_run_in_turn_each_with_its_own_code_and_folder(onward_cli, project):
    other = shutil.copytree(project, "other")
    edit(Path(other, "helpers.py"), "relu", "tanh")
    (project / "same.json").write_text('{"extends": "config.yaml"}')
    onward_cli(*TRAIN, "other/config.yaml", "project/same.json", "duration=2", "--out", "all")
    assert fingerprint_of("all/project") == fingerprint_of("all/same") != fingerprint_of("all/other")
    assert "would both train in" in onward_cli(*TRAIN, "project/config.yaml", code=2).err


def test_a_mistake_in_a_later_config_shows_before_the_first_trains(onward_cli, project):
    (project / "late.yaml").write_text("extends: config.yaml\ndata: {batch_size: 41}")
    assert "late.yaml, line 2: data.batch_size: 41" in onward_cli(*TRAIN, "project/late.yaml", code=2).err
    assert not Path("runs").exists()


def test_a_duration_without_its_quotes_is_explained(onward_cli, project):
    assert "in quotes if it has a space" in onward_cli(*TRAIN, "duration=3", "epochs", code=2).err


def test_fresh_deletes_a_run_and_nothing_else(onward_cli, project):
    onward_cli(*TRAIN, "duration=5", "--out", "run")
    before = contents(project.parent)
    onward_cli(*TRAIN, "--out", "run", "--fresh", "model.widht=3", code=2)
    for folder in ("project", ".", "project/model.py"):
        assert "isn't an Onward run" in onward_cli(*TRAIN, "--out", folder, "--fresh", code=2).err
    assert (
        "would also delete" in onward_cli("train", "run/config.yaml", "--out", "run", "--fresh", code=2).err
    )
    assert contents(project.parent) == before
    onward_cli(*TRAIN, "duration=2", "model.width=1e1", "--out", "run", "--fresh")
    assert (saved_steps("run"), steps_with(logged("run"), "lr")) == ([2], [1, 2])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=3", "command line: model.widht: Net has no such argument. Did you mean 'width'?"),
        ("model.width=wide", "model.width: Net expects a whole number, but got the text 'wide'."),
        ("model=project/modle.py:Net", "modle.py doesn't exist. Did you mean 'model.py'?"),
        ("loss=project/model.py:los", "has nothing named 'los'. Did you mean 'loss'?"),
        ("loss=no_such_module:loss", "there is no module 'no_such_module'"),
        ("optimizer.name=adamww", "optimizer.name: Optax has no optimizer named 'adamww'. Did you mean"),
        ("optimizer.weight_decy=1", "optimizer.weight_decy: adamw has no such argument. Did you mean"),
        ("optimizer.lr=fast", "optimizer.lr: expected a number, 0 or more, but got the text 'fast'."),
        ("data.train=project/trian.npz", "trian.npz doesn't exist. Did you mean 'train.npz'?"),
        ("data.train=empty.npz", "data.train: empty.npz has no examples."),
        ("data.eval.val=uneven.npz", "data.eval.val: uneven.npz has fields of unequal length: 'x' has 5"),
        ("data.eval.val=unlabelled.npz", "data.eval.val: unlabelled.npz has no field 'y'"),
        (
            "data.batch_size=41",
            "data.batch_size: 41 is more than the 40 examples in train.npz. Use a batch size of 40",
        ),
        ("optimizer.lr={use: optax:cosine_decay_schedule}", "needs the argument 'decay_steps'"),
        ("microbatches=3", "microbatches: a batch of 8 can't be split into 3 equal microbatches."),
        ("checkpoint.best=val/acuracy", "Did you mean 'val/accuracy'?"),
        ("eval=3", "command line: eval: expected a mapping"),
        ("data.eval.train=project/val.npz", "command line: data.eval"),
    ],
)
def test_bad_input_gets_one_short_message_and_changes_nothing(override, message, onward_cli, project):
    np.savez("empty.npz", **blobs(0))
    np.savez("uneven.npz", x=np.ones((5, 4)), y=np.ones(4, int))
    np.savez("unlabelled.npz", x=np.ones((5, 4)))
    before = contents(project.parent)
    result = onward_cli(*TRAIN, override, code=2)
    assert message in result.err and result.err.count("\n") == 1 and result.out == ""
    assert contents(project.parent) == before


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ('model(batch["x"])', 'model(batch["x"].T)', ["in loss", "in __call__", "TypeError"]),
        ("import optax", "import optax, no_such_module", ["line 1, in <module>", "no_such_module"]),
        ("def loss(model, batch):", "def loss(model, batch)", ["SyntaxError"]),
    ],
)
def test_an_error_in_the_users_code_shows_their_frames_alone(old, new, shown, onward_cli, project):
    edit(project / "model.py", old, new)
    problem = onward_cli(*TRAIN, code=1).err
    files = [line for line in problem.splitlines() if line.startswith("  File ")]
    assert files and all(str(project / "model.py") in line for line in files)
    assert all(part in problem for part in shown)


def test_divergence_exits_with_1_and_the_next_config_still_trains(onward_cli, project):
    spoilt = blobs(40)
    spoilt["x"][7, 0] = np.nan
    np.savez(project / "nan.npz", **spoilt)
    (project / "nan.yaml").write_text("extends: config.yaml\ndata: {train: nan.npz}")
    problem = onward_cli("train", "project/nan.yaml", "project/config.yaml", "duration=5", code=1).err
    assert "NaN or infinite in these examples: 7." in problem and "Traceback" not in problem
    assert [record_of(run)["state"] for run in ("runs/nan", "runs/project")] == ["failed", "finished"]


@pytest.mark.slow
def test_the_users_own_random_draws_follow_the_seed(onward_cli, project):
    (project / "drawn.py").write_text(
        "import random, numpy as np\n"
        "SHIFT = np.random.normal() + random.random()\n"
        "def model(): return {'w': np.random.normal(size=4) + random.random()}\n"
        "def data(): return {'x': np.random.normal(size=(8, 4)) + random.random()}\n"
        "def loss(model, batch): return (batch['x'] @ model['w'] + SHIFT) ** 2\n"
    )
    (project / "drawn.yaml").write_text(
        "duration: 1\nmodel: drawn.py:model\nloss: drawn.py:loss\ndata: {train: drawn.py:data, batch_size: 8}"
    )
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        onward_cli(
            "train", "project/drawn.yaml", "data.eval.val=project/drawn.py:data", "--seed", seed, "--out", out
        )
    assert logged("a") == logged("b") != logged("c")
    assert json.loads(onward_cli("eval", "a", "--json").out)["val/loss"] == logged("a")[-1]["val/loss"]


@pytest.mark.slow
def test_a_cache_that_appears_or_data_that_moves_is_no_change_but_a_null_is(onward_cli, project, monkeypatch):
    monkeypatch.chdir(project)
    Path("cached.py").write_text(
        "import shutil, model\n"
        "def loss(net, batch, cache, weight=2):\n"
        "    shutil.copy('val.npz', cache)\n"
        "    return model.loss(net, batch)[0] * (weight or 1)\n"
    )
    command = ("train", "config.yaml", "duration=1", "loss={use: cached.py:loss, cache: cache.npz}")
    onward_cli(*command)
    assert "Changed" not in onward_cli(*command).err
    onward_cli(*command, f"data.train={shutil.copy('train.npz', 'scratch.npz')}")
    assert "loss.weight: not set -> 'null'" in onward_cli(*command, "loss.weight=null", code=2).err


@pytest.mark.slow
def test_one_configs_jax_options_never_reach_another(onward_cli, project):
    (project / "wide.py").write_text(
        "import jax\nfrom model import loss\njax.config.update('jax_enable_x64', True)"
    )
    (project / "wide.yaml").write_text("extends: config.yaml\nloss: wide.py:loss")
    onward_cli(*TRAIN, "project/wide.yaml", "duration=1")
    kinds = [record_of(run)["project"]["spec"]["y"][1] for run in ("runs/project", "runs/wide")]
    assert kinds == ["int32", "int64"]


def test_callbacks_evaluation_sets_and_optimizers_can_be_named_in_a_config(onward_cli, project):
    (project / "extra.py").write_text("def score(run, bonus): return {'score': run.step + bonus}")
    (project / "config.yaml").write_text(
        CONFIG.replace("{name: adamw, lr: 1e-2}", "{use: optax:sgd, learning_rate: 0.1}")
        + "callbacks: [{use: extra.py:score, every: 8 steps, bonus: 100}]\n"
        + "eval: {every: 2 epochs, sets: {test: {every: 3 epochs}}}\n"
    )
    onward_cli(*TRAIN, "data.eval.test=project/val.npz", "log.tensorboard=false")
    rows = logged("runs/project")
    assert [row["score"] for row in rows if "score" in row] == [108, 116, 120]
    assert (steps_with(rows, "val/loss"), steps_with(rows, "test/loss")) == ([10, 20], [15, 20])
    assert not Path("runs/project/tensorboard").exists()


@pytest.mark.slow
def test_a_pipe_gets_plain_lines_and_quiet_gets_none(onward_cli, project):
    said = onward_cli(*TRAIN).err
    for part in (
        "runs/project",
        "1 x cpu",
        "parameters  83",
        "5 steps per epoch",
        "val/accuracy",
        "finished",
    ):
        assert part in said
    assert not {"\x1b", "\r"} & set(said) and "saving" not in said
    assert "saving step 5" in onward_cli(*TRAIN, "--fresh", "--verbose").err
    assert onward_cli(*TRAIN, "--fresh", "--quiet").err == ""
