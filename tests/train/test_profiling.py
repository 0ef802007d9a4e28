import gzip
import json
import time
from pathlib import Path

import jax
import pytest

import onward
from onward.logs.logger import FolderLogger
from onward.runs.folder_run import FolderRun
from onward.train import profiler
from tests.support import Examples, blobs, fingerprint_of, line_trainer, logged, net_trainer, tensorboard_of


def events_of(trace):
    with gzip.open(trace) as file:
        return json.load(file)["traceEvents"]


def summary_in(run):
    (file,) = Path(run).glob("tensorboard/plugins/profile/*/summary.json")
    return json.loads(file.read_text())


def fit(trainer, out, train=None, **log):
    trainer.fit(
        train or blobs(),
        batch_size=8,
        duration=12,
        out=out,
        log={"every": 4} | log,
        checkpoint={"every": 6},
        verbose=0,
    )
    return out


def test_a_live_run_traces_its_range_and_ends_with_the_same_bits(tmp_path):
    plain, traced = (
        fit(net_trainer(), tmp_path / "plain"),
        fit(net_trainer(), tmp_path / "traced", profile="3-7"),
    )
    assert (fingerprint_of(traced), logged(traced)) == (fingerprint_of(plain), logged(plain))
    summary = summary_in(traced)
    events = events_of(summary["trace"])
    # One call may make several updates, but each update takes each product once.
    operations = [each["name"] for each in events if each.get("args", {}).get("hlo_module") == "jit__update"]
    products = {operations.count(name) for name in operations if name.startswith(("dot", "ynn"))}
    assert summary["steps"] == [3, 7] and products == {5}
    assert {"onward training", "onward logging", "onward saving"} <= {each.get("name") for each in events}
    assert summary["flops_per_update"] == 2 * 8 * (2 * 4 * 8 + 3 * 8 * 3)
    costliest = summary["operations"][0]
    spent = sum(
        each["dur"] for each in events if each.get("args", {}).get("hlo_op") == costliest["operation"]
    )
    assert costliest["seconds_per_update"] == pytest.approx(spent / 5e6)
    assert (
        tensorboard_of(traced).Tensors("profile")[0].step == 7
        and not (plain / "tensorboard/plugins").exists()
    )


@pytest.mark.uncached
def test_time_goes_to_the_part_that_spent_it(tmp_path, monkeypatch):
    """Each part moves the clock on by hours, beside which real time is nothing."""
    spent = [0.0]

    def spend(hours):
        spent[0] += 3600 * hours

    def slowed(kind, method, hours):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *arguments: spend(hours) or original(*arguments))

    clock = type("Clock", (), dict.fromkeys(["time", "monotonic"], lambda: time.time() + spent[0]))
    monkeypatch.setattr(profiler, "time", clock)
    monkeypatch.setattr("onward.train.data_monitor.time", clock)
    monkeypatch.setattr("onward.train.queue.StepQueue.is_idle", True)
    slowed(FolderLogger, "log", 20)
    slowed(FolderRun, "save", 42)
    trainer = line_trainer()
    update = trainer._core.update
    monkeypatch.setattr(trainer._core, "update", lambda *arguments: spend(3) or update(*arguments))
    fit(trainer, tmp_path, Examples(blobs(), lambda reads: spend(1)), profile=[2, 7])
    hours = {name: seconds / 3600 for name, seconds in summary_in(tmp_path)["seconds_per_update"].items()}
    assert hours == pytest.approx({"data": 8, "compute": 3, "logging": 20 / 4, "saving": 42 / 6}, rel=0.01)


@pytest.mark.slow
def test_a_trace_that_cannot_start_or_is_cut_short_harms_nothing(tmp_path, capsys):
    with jax.profiler.trace(str(tmp_path / "users")):
        fit(line_trainer(), tmp_path / "busy", profile="2-3")
    assert capsys.readouterr().err.count("Profiling failed, but training continues") == 1
    with pytest.raises(ZeroDivisionError):
        fit(
            line_trainer(), tmp_path / "cut", Examples(blobs(), lambda reads: 1 / (40 - reads)), profile="2-9"
        )
    line_trainer().fit(
        blobs(), batch_size=8, duration=12, out=tmp_path / "cut", log={"profile": "2-9"}, accept_changes=True
    )
    assert summary_in(tmp_path / "cut")["steps"] == [5, 9]


@pytest.mark.parametrize("steps", ["5-2", "0-3", "1 epoch", "1-20000"])
def test_a_bad_range_is_refused(steps, tmp_path):
    with pytest.raises(onward.UsageError, match=r"log\.profile: "):
        fit(line_trainer(), tmp_path, profile=steps)


@pytest.mark.slow
def test_the_command_keeps_a_trace_and_no_run(project, onward_cli, tmp_path):
    found = json.loads(onward_cli("profile", project, "checkpoint.mirror=bucket", "--steps", 4, "--json").out)
    assert found["steps"] == [6, 9] and found["compile_seconds"] > 0 and found["flops_per_second"] > 0
    assert all(
        found["seconds_per_update"][name] is not None for name in ("data", "compute", "logging", "saving")
    )
    assert events_of(found["trace"]) and found["operations"]
    assert {path.name for path in tmp_path.iterdir()} == {"project", "profiles"}
    assert [path.name for path in (tmp_path / "profiles/project").iterdir()] == ["plugins"]
    assert "steps 1 to 2, on 1 x cpu" in onward_cli("profile", project, "duration=2").out
