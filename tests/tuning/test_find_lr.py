"""The range test, against gradient descent on a quadratic, which diverges beyond 2 / curvature."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from onward.tools.find_lr import analyze
from tests.support import contents, logged, near

BOWL = """
import numpy as np
import optax

def model(start=1.0):
    return {"w": np.float32(start), "other": np.float32(1)}

def loss(model, batch, curvature=1.0, offset=0.0, steep=0.0):
    bowl = 0.5 * curvature * model["w"] ** 2 + 0.5 * steep * model["other"] ** 2
    return bowl + offset + 0 * batch["x"][:, 0]

def prebuilt():
    return optax.sgd(0.1)
"""


@pytest.fixture
def bowl(project):
    (project / "bowl.py").write_text(BOWL)
    config = "extends: config.yaml\nmodel: bowl.py:model\nloss: bowl.py:loss\noptimizer: {name: sgd}"
    (project / "bowl.yaml").write_text(config)
    return project / "bowl.yaml"


@pytest.fixture
def find_lr(bowl, onward_cli):
    return lambda *arguments, code=0: json.loads(
        onward_cli("find-lr", bowl, *arguments, "--json", code=code).out
    )


def descend(rates, w=1.0, curvature=1.0, clip=np.inf):
    losses = []
    for rate in rates:
        w -= rate * np.clip(curvature * w, -clip, clip)
        losses.append(0.5 * curvature * w**2)
    return losses


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("curvature", "offset"), [(50, 0), (1, 0), (3000, -5000)])
def test_the_suggestion_is_below_the_stability_limit_and_the_test_stops_beyond_it(curvature, offset, find_lr):
    found = find_lr(f"loss.curvature={curvature}", f"loss.offset={offset}", "--max-lr", 1000)
    limit = 2 / curvature
    assert limit / 30 < found["suggestion"] < limit / 2
    assert limit < found["diverged_at"] < 20 * limit and found["lr"][-1] <= found["diverged_at"]


@pytest.mark.slow
def test_it_uses_the_warm_start_freeze_and_clipping_and_ignores_the_schedule(bowl, find_lr, onward_cli):
    onward_cli("train", bowl, "model.start=4", "optimizer.lr=0", "duration=1", "--out", "earlier")
    before = contents(".")
    settings = [
        "warm_start=earlier",
        "freeze=other",
        "unfreeze={other: 5}",
        "loss.steep=1000",
        "optimizer.clip.value=0.5",
    ]
    schedule = ["optimizer.schedule={name: cosine, warmup: 1 epoch}", "optimizer.lr=7"]
    found = find_lr(*settings, *schedule, "--min-lr", 0.01, "--max-lr", 1, "--steps", 30, "--devices", 2)
    rates = np.geomspace(0.01, 1, 30)
    assert found["lr"] == near(rates) and found["diverged_at"] is None
    assert found["loss"] == near(500 + np.array(descend(rates, w=4, clip=0.5)))
    assert {path for path in contents(".").keys() - before if "__pycache__" not in path.parts} == set()


@pytest.mark.slow
def test_with_linear_scaling_the_rates_are_those_to_write_in_the_config(find_lr):
    found = find_lr("optimizer.schedule.reference_batch_size=32", "--max-lr", 1, "--steps", 30)
    assert found["loss"] == near(descend(np.array(found["lr"]) * 8 / 32))


@pytest.mark.slow
def test_batches_that_a_run_would_skip_do_not_end_the_test(bowl, find_lr):
    x = np.zeros((400, 1), np.float32)
    x[:3] = np.nan
    np.savez(bowl.parent / "train.npz", x=x)
    assert find_lr("nonfinite=skip", "--max-lr", 1000)["diverged_at"] > 2


@pytest.mark.slow
def test_the_plot_marks_the_suggestion_and_the_printed_command_trains_well(project, onward_cli):
    lines = onward_cli("find-lr", project, "optimizer.lr=1e-9").out.splitlines()
    suggestion = float(lines[-2].removeprefix("Suggested learning rate: "))
    axis, ticks = lines[13:15]
    marked = next(line.index(":") for line in lines[1:13] if ":" in line)
    columns = [column for column, mark in enumerate(axis) if mark == "+"]
    decade = np.interp(marked, columns, np.log10([float(tick) for tick in ticks.split()]))
    assert decade == pytest.approx(np.log10(suggestion), abs=0.15)
    assert not Path("runs").exists()
    onward_cli(*shlex.split(lines[-1].partition(": onward ")[2]), "duration=200", "-q")
    assert logged("runs/project")[-1]["val/accuracy"] > 0.8


@pytest.mark.slow
def test_a_loss_that_never_falls_gets_no_suggestion(bowl, find_lr, onward_cli):
    assert find_lr("loss.curvature=0", "loss.offset=0.3", code=1)["suggestion"] is None
    assert "there is no suggestion" in onward_cli("find-lr", bowl, "loss.curvature=0", code=1).out
    assert "Lower --min-lr" in onward_cli("find-lr", bowl, "loss.offset=.nan", code=1).err


def test_noise_alone_seldom_suggests_anything_and_hardly_moves_a_suggestion():
    rng = np.random.default_rng(0)
    rates = np.geomspace(1e-6, 1, 200)
    valley = np.interp(np.log10(rates), [-5, -4, -2, -1], [2, 1, 1, 2])  # Its middle is at 0.001.
    noises = rng.normal(0, 1, (300, len(rates)))
    assert np.mean([analyze(rates, 2 + 0.05 * noise, None).suggestion is not None for noise in noises]) < 0.05
    for noise in noises[:30]:
        assert analyze(rates, valley + 0.05 * noise, None).suggestion == pytest.approx(0.001 / 3, rel=0.2)
        assert 3e-5 < analyze(rates, valley + 0.4 * noise, None).suggestion < 3e-3


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--min-lr 1 --max-lr 0.1", "of which --min-lr is the smaller"),
        ("--max-lr nan", "of which --min-lr is the smaller"),
        ("'optimizer={use: project/bowl.py:prebuilt}'", "Give the optimizer by its name"),
        ("loss=null phases.a.loss=project/bowl.py:loss", "this config has phases"),
        ("optimizer.name=rprop", "adapts its own step size"),
    ],
)
def test_mistakes_are_explained(arguments, message, bowl, onward_cli):
    assert message in onward_cli("find-lr", bowl, *shlex.split(arguments), code=2).err
