import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from onward.checkpoint.retention import Watched
from onward.tools.sweep import plan_trials, rank
from tests.support import ONWARD, fingerprint_of, finish, logged, record_of, start, wait_for

LINE = """
import numpy as np

def model():
    return {"w": np.zeros(4)}

def loss(model, batch):
    return (batch["x"] @ model["w"] - batch["y"]) ** 2
"""


@pytest.fixture
def line(project):
    (project / "line.py").write_text(LINE)
    (project / "line.yaml").write_text(
        "extends: config.yaml\nmodel: line.py:model\nloss: line.py:loss\noptimizer: {name: sgd}\nduration: 10"
    )
    return project / "line.yaml"


@pytest.mark.slow
def test_trials_are_ordinary_runs_and_are_ranked_over_their_seeds(line, onward_cli):
    command = ["sweep", line, "optimizer.lr=1e30,0.001,0.05", "seed=0,1", "checkpoint.mirror=bucket"]
    result = onward_cli(*command, "--json")
    found = json.loads(result.out)
    assert (found["metric"], found["mode"]) == ("val/loss", "min")
    assert [row["settings"] for row in found["ranking"]] == [
        {"optimizer.lr": lr} for lr in ("0.05", "0.001", "1e30")
    ]
    best, _, worst = found["ranking"]
    losses = [logged(f"runs/line-sweep/optimizer.lr=0.05,seed={seed}")[-1]["val/loss"] for seed in (0, 1)]
    assert (best["mean"], best["std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    assert [trial["state"] for trial in worst["trials"]] == ["diverged"] * 2 and worst["mean"] is None
    assert "In runs/line-sweep/optimizer.lr=1e30,seed=0: Error: Training diverged" in result.err
    onward_cli("train", line, "optimizer.lr=0.05", "seed=1", "--out", "alone")
    assert fingerprint_of(best["trials"][1]["run"]) == fingerprint_of("alone")
    assert len(json.loads(onward_cli("status", "bucket", "--json").out)) == 6

    one = ["sweep", line, "optimizer.lr=0.05,", "seed=1,"]
    table = onward_cli(*one, "--metric", "train/loss").out.splitlines()
    assert table[0] == "Ranked by lowest train/loss, using each trial's final value"
    assert table[2].split()[:2] == ["1", "0.05"]
    assert (
        "Did you mean 'val/loss'?" in onward_cli(*one, "--metric", "val/losss", "--mode", "min", code=2).err
    )
    onward_cli("sweep", line, "optimizer.lr=1e30,", "seed=1,", code=1)
    highest = json.loads(onward_cli(*one, "checkpoint.best=val/loss", "--mode", "max", "--json").out)
    assert highest["ranking"][0]["mean"] == max(row.get("val/loss", 0) for row in logged("alone"))
    line.with_suffix(".py").write_text(LINE.replace("np.zeros(4)", "1 / 0"))
    assert onward_cli(*one, "--fresh", code=1).out.splitlines()[2].split() == ["1", "0.05", "1", "failed"]


@pytest.mark.slow
def test_a_killed_sweep_goes_on_where_it_was(line, onward_cli):
    command = [
        "sweep",
        line,
        "seed=0,1,2",
        "duration=1500",
        "checkpoint.every=300",
        "eval.every=300",
        "log.every=100",
        "--json",
    ]
    sweep = start(*ONWARD, *command, "-q")
    wait_for(Path("runs/line-sweep/seed=1/checkpoints/300").exists, sweep)
    sweep.kill()
    finish(sweep, -signal.SIGKILL)
    resumed, alone = (finish(start(*ONWARD, *command, "-q", *out))[0] for out in ([], ["--out", "alone"]))
    assert resumed.replace("runs/line-sweep", "alone") == alone
    starts = [
        [each["from_step"] for each in record_of(f"runs/line-sweep/seed={n}")["starts"]] for n in range(3)
    ]
    assert starts[0] == [0, 1500] and starts[1][1] >= 300


def test_a_value_may_hold_commas_and_every_trial_has_a_safe_folder_of_its_own():
    trials = plan_trials(["a=[1, 2],[3]", "fixed={x: 1, y: 2}", "b='p,q',it's", "duration=1 epoch"])
    assert [trial.overrides for trial in trials[:2]] == [
        ["fixed={x: 1, y: 2}", "duration=1 epoch", "a=[1, 2]", value] for value in ("b='p,q'", "b=it's")
    ]
    rng = random.Random(0)
    values = {"".join(rng.choices("a/.\\é_ $", k=rng.choice([1, 2, 3, 200]))).strip() for _ in range(600)} - {
        ""
    }
    names = [trial.name for trial in plan_trials([f"key={','.join(values)}"])]
    assert len(set(names)) == len(values)
    assert all(name.isascii() and len(name) < 200 and not set(name) & set("/\\ $") for name in names)


def test_a_setting_that_lost_a_seed_ranks_below_a_worse_one_that_lost_none():
    trials, scores = plan_trials(["seed=0,1", "k=a,b,c"]), [0.9, 0.5, 0.7, None, 0.6, 0.7]
    ranking = rank(trials, [{"score": score} for score in scores], Watched.parse("val/accuracy"))
    assert [row["settings"]["k"] for row in ranking] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=1", "There is nothing to sweep"),
        ("seed=1,1", "each of its values once"),
        ("seed=1,,2", "each of its values once"),
        ("seed=0,x", "seed: expected a whole number"),
        ("optimizer.lr=1,2 data.batch_size=8,800", "800 is more than the 40 examples"),
        ("seed=0,1 --metric test/loss", "no trial would log 'test/loss'"),
        ("seed=0,1 --metric val/score", "Give --mode min or --mode max"),
        (" ".join(f"model.{key}=1,2,3,4" for key in "abcde"), "1,024 trials, and the limit is 1,000"),
    ],
)
def test_mistakes_are_found_before_any_trial_trains(arguments, message, project, onward_cli):
    assert message in onward_cli("sweep", project, *arguments.split(), code=2).err
    assert not Path("runs").exists()
