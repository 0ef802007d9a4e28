import random

import pytest

from tests.crash.killing import AIMS, PHASES, kill, phase_after, run_to_the_end, train
from tests.support import steps_with

pytestmark = pytest.mark.real_compiler


def test_a_run_killed_while_saving_ends_like_one_left_alone(tmp_path):
    smaller = ("duration=8 epochs", "microbatches=1", "precision=float32", "targeted_dropout=null")
    smaller += ("unfreeze=null",)
    run, expected = tmp_path / "killed", run_to_the_end(tmp_path / "alone", *smaller)
    assert kill(train(run, *smaller), "saving", random.Random(0)) is not None
    assert run_to_the_end(run, *smaller) == expected
    assert expected["state"][0] == "finished" and not expected["litter"]


@pytest.mark.slow
def test_a_run_killed_in_every_phase_ends_like_one_left_alone(tmp_path):
    rng, run = random.Random(0), tmp_path / "killed"
    expected = run_to_the_end(tmp_path / "alone")
    phases = [kill(train(run, f"data.workers={number % 2}"), aim, rng) for number, aim in enumerate(AIMS)]
    assert None not in phases, phases
    assert run_to_the_end(run) == expected

    rows = expected["metrics.jsonl"]
    assert expected["state"][0] == "finished" and not expected["litter"]
    assert [step for step, _ in expected["tensorboard"]["val/loss"]] == steps_with(rows, "val/loss") != []
    assert max(row.get("skipped_steps", 0) for row in rows) > 0 and steps_with(rows, "probe")
    assert len({row.get("loss_scale") for row in rows}) > 2 and len(expected["examples"]) == 2
    assert expected["progress"]["memory"].keys() == {"plateau", "the callback probe"}
    assert expected["progress"]["lr_scale"] < 0.99 ** len(steps_with(rows, "probe")) * 0.8  # A plateau came.


@pytest.mark.slow
def test_a_killed_run_of_phases_on_mixed_and_augmented_data_ends_like_one_left_alone(tmp_path):
    rng, run = random.Random(0), tmp_path / "killed"
    expected = run_to_the_end(tmp_path / "alone", config=PHASES)
    for workers, aim in enumerate(["saving", "evaluating", "anywhere"]):
        assert kill(train(run, f"data.workers={workers % 2}", config=PHASES), aim, rng) is not None
    assert run_to_the_end(run, config=PHASES) == expected
    assert expected["state"][0] == "finished" and expected["progress"]["best"]["value"] > 0.9
    assert expected["progress"]["findings"].keys() == {"label_counts", "microbatches"}
    assert expected["progress"]["lr_scale"] < 1


@pytest.mark.parametrize(
    ("said", "phase"),
    [
        ("", "start-up"),
        ("compiling", "compiling"),
        ("compiling run evaluating", "evaluating"),
        ("run saving step", "saving"),
        ("run saving deleting evaluating", "deleting"),
        ("run evaluating step saving saved", "training"),
    ],
)
def test_a_kill_is_counted_by_where_it_landed(said, phase):
    assert phase_after(said.split()) == phase
