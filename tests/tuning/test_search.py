"""Searches and cross-validations of real runs."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from onward.checkpoint.retention import Watched
from onward.tools.search.pruning import MedianRule
from tests.support import ONWARD, fingerprint_of, finish, logged, record_of, saved_steps, start, wait_for
from tests.tuning.line import MODEL, SEARCH, essence, runs_of

slow = pytest.mark.slow


def sweep(line, *arguments, **options):
    return start(*ONWARD, "sweep", line, *arguments, **options)


def hold(process, run):
    """Waits until this trial of the running sweep is at step 10."""
    Path("hold").write_text(Path(run).name)
    wait_for(Path("held").exists, process)


def release():
    Path("hold").unlink()
    Path("held").unlink()


@slow
def test_a_search_prunes_by_the_median_and_leaves_ordinary_runs(line, onward_cli):
    result = onward_cli("sweep", line, *SEARCH)
    assert result.err == ""
    runs = runs_of(result.out)
    pruned = [run["run"] for run in runs if run["state"] == "pruned"]
    assert len(runs) == 6 and pruned and saved_steps(pruned[0])[-1] in (10, 20, 30)
    assert [run["score"] for run in runs[: -len(pruned)]] == sorted(
        logged(run["run"])[-1]["val/loss"] for run in runs[: -len(pruned)]
    )
    assert "pruned, because its lowest val/loss" in onward_cli("status", pruned[0]).out
    assert "val/loss" in onward_cli("eval", pruned[0]).out
    onward_cli("resume", pruned[0])
    assert saved_steps(pruned[0])[-1] < 40

    # Trained to its end by hand, it has the same config and the same start, and the search is unmoved.
    config, rows = Path(pruned[0], "config.yaml").read_text(), logged(pruned[0])
    onward_cli("train", line, Path(pruned[0]).name, "--out", pruned[0], "--fresh")
    assert Path(pruned[0], "config.yaml").read_text() == config and saved_steps(pruned[0])[-1] == 40
    assert logged(pruned[0])[:4] == rows[:4]
    assert onward_cli("sweep", line, *SEARCH).out == result.out

    text = onward_cli("sweep", line, *SEARCH[:-2]).out.splitlines()
    assert text[-3].startswith(f"Best: {Path(runs[0]['run']).name}, with val/loss")
    evaluate, train = (shlex.split(each.partition(": onward ")[2]) for each in text[-2:])
    assert json.loads(onward_cli(*evaluate, "--json").out)["val/loss"] == pytest.approx(runs[0]["score"])
    onward_cli(*train)
    assert fingerprint_of("runs/line") == fingerprint_of(runs[0]["run"])


@slow
def test_more_trials_extend_a_search_and_pruning_can_be_turned_off(line, onward_cli):
    whole = essence(onward_cli("sweep", line, *SEARCH, "--out", "whole").out)
    shorter = runs_of(onward_cli("sweep", line, *SEARCH, "--trials", 4).out)
    assert essence(onward_cli("sweep", line, *SEARCH).out) == whole
    assert all(record_of(run["run"])["starts"][1]["from_step"] > 0 for run in shorter)
    unpruned = runs_of(onward_cli("sweep", line, *SEARCH, "--no-pruning", "--fresh").out)
    assert [saved_steps(run["run"])[-1] for run in unpruned] == [40] * 6


@slow
def test_killed_again_and_again_and_with_any_number_of_jobs_a_search_ends_the_same(line):
    output, errors = finish(sweep(line, *SEARCH, "--out", "alone"))
    assert errors == ""
    in_order = sorted(runs_of(output), key=lambda run: Path(run["run"], "config.yaml").stat().st_mtime_ns)
    about_to_be_pruned = next(run for run in in_order if saved_steps(run["run"])[-1] == 10)

    for run, jobs in [(in_order[1], 2), (about_to_be_pruned, 1)]:
        process = sweep(line, *SEARCH, "--jobs", jobs)
        hold(process, run["run"])
        trials = psutil.Process(process.pid).children()
        assert bool(trials) == (jobs > 1)
        process.kill()
        finish(process, -signal.SIGKILL)
        for trial in trials:
            wait_for(lambda trial=trial: has_ended(trial))
        release()
    assert essence(finish(sweep(line, *SEARCH, "--jobs", 3))[0]) == essence(output)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@slow
def test_trials_train_side_by_side_and_a_signal_saves_them(line):
    command = ["seed=0,1,2", "--jobs", 2, "--devices", "0,1", "--out", ".", "--json"]
    process = sweep(line, *command)
    hold(process, "seed=0")
    wait_for(lambda: Path("seed=2/checkpoints/40").exists(), process)
    process.send_signal(signal.SIGTERM)
    assert "To resume the whole sweep" in finish(process, 143)[1]
    assert (record_of("seed=0")["state"], saved_steps("seed=0")[-1]) == ("interrupted", 10)
    release()
    side_by_side = finish(sweep(line, "seed=0..2", *command[1:]))[0]
    assert essence(side_by_side) == essence(finish(sweep(line, "seed=0,1,2", "--json"))[0])


@slow
def test_a_killed_trial_halts_a_search_since_later_ones_depend_on_it(line, onward_cli):
    first = shlex.split(onward_cli("sweep", line, *SEARCH, "--dry-run").out.splitlines()[0])
    process = sweep(line, *SEARCH, "--jobs", 3)
    hold(process, first[3])
    (trial,) = [each for each in psutil.Process(process.pid).children() if first[3] in each.cmdline()]
    trial.kill()
    errors = finish(process, 1)[1]
    assert "killed by SIGKILL" in errors and "To resume the search, repeat its command" in errors
    assert len(os.listdir("runs/line-sweep")) == 3


@slow
def test_side_by_side_a_divergence_is_named_and_a_mistake_ends_the_sweep(line):
    output, errors = finish(sweep(line, "optimizer.lr=1e30,0.1", "--jobs", 2, "--json"))
    assert [run["state"] for run in runs_of(output)] == ["finished", "diverged"]
    assert "In runs/line-sweep/optimizer.lr=1e30: " in errors and "Training diverged" in errors
    errors = finish(sweep(line, "data.batch_size=800,900,8", "--jobs", 2), 2)[1]
    assert "is more than the 40 examples" in errors and not Path("runs/line-sweep/data.batch_size=8").exists()


@slow
def test_folds_are_ranked_as_a_cross_validation_in_a_grid_and_in_a_search(line, onward_cli):
    folds = ["data.eval.val=null", "data.split.folds=3", "data.split.fold=0,1,2"]
    grid = json.loads(onward_cli("sweep", line, *folds, "optimizer.lr=0.001,0.05", "--json").out)
    search = json.loads(onward_cli("sweep", line, *folds, *SEARCH, "--trials", 2).out)
    for row in [*grid["ranking"], *search["ranking"]]:
        (lr,) = row["settings"].values()
        runs = [f"runs/line-sweep/data.split.fold={fold},optimizer.lr={lr}" for fold in range(3)]
        losses = [logged(run)[-1]["val/loss"] for run in runs]
        assert len(set(losses)) == 3
        assert (row["mean"], row["std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    assert len(grid["ranking"]) == len(search["ranking"]) == 2
    assert "over 3 runs" in onward_cli("sweep", line, *folds).err


@slow
def test_the_processes_of_one_trial_are_pruned_together(line):
    rule = MedianRule(watched=Watched.parse("val/loss"), medians=[None, 0.0, 0.0])
    finish(start(*ONWARD, "train", line, "--processes", 2, rule.as_argument()))
    assert saved_steps("runs/line") == [20] and record_of("runs/line")["reason"].startswith("pruned")


@slow
def test_a_search_whose_code_always_fails_stops_after_one_wave(line, onward_cli):
    line.with_suffix(".py").write_text(MODEL.replace("np.zeros(4)", "1 / 0"))
    errors = onward_cli("sweep", line, *SEARCH, code=1).err
    assert errors.count("ZeroDivisionError") == 3 and "Every trial so far has failed" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lr=1e-4..1e-1:log", "To search a range, add --trials"),
        ("ema=0.1..0.9 seed=0,1", "ema=0.1..0.9 is taken as text"),
        ("ema=0.5..1.5 --trials 1", "ema: expected"),
        ("data.batch_size=2.0..8.5 --trials 1", "expected a whole number"),
        ("optimizer.lr=0.1..0.2 seed=0,x --trials 1", "seed: expected a whole number"),
        ("ema=0.1..0.9 --trials 1001", "the limit is 1,000"),
        ("seed=0,1 --no-pruning", "applies only to a search"),
        ("seed=0,1 --wave-size 2", "applies only to a search"),
        ("seed=0,1 --jobs 2 --devices 0,1,2", "can't be divided equally"),
        ("seed=0,1 --env far", "there is no envs.yaml"),
    ],
)
def test_mistakes_are_found_before_any_trial_trains(arguments, message, project, onward_cli):
    assert message in onward_cli("sweep", project, *arguments.split(), code=2).err
    assert not Path("runs").exists()


def test_a_search_without_optuna_names_the_extra(project, onward_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "`search` extra" in onward_cli("sweep", project, *SEARCH, code=2).err
