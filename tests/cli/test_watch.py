import contextlib
import json
import shutil
from pathlib import Path

import pytest

from onward.checkpoint.orbax_store import ArrayReader
from onward.config import trained
from onward.tools import watch
from tests.support import ONWARD, contents, finish, flip_a_byte, logged, start

CALLBACK = """
import time
from pathlib import Path

def wait_for_the_watcher(run):
    log = run.folder / "evaluations.jsonl"
    while run.step > 5 and not (log.exists() and f'"step": {run.step - 5},' in log.read_text()):
        time.sleep(0.01)
"""


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.slow
def test_it_waits_for_a_run_evaluates_each_checkpoint_and_ends_with_it(project, tmp_path):
    (project / "pace.py").write_text(CALLBACK)
    watcher = start(*ONWARD, "eval", "run", "--watch", "--json")
    assert "Waiting for a run to begin at run" in watcher.stderr.readline()
    finish(
        start(
            *ONWARD,
            "train",
            project,
            "callbacks=[project/pace.py:wait_for_the_watcher]",
            "checkpoint.keep=1",
            "--out",
            "run",
        )
    )
    expected = [{k: v for k, v in row.items() if k != "epoch"} for row in logged("run") if "val/loss" in row]
    assert rows(finish(watcher)[0]) == expected
    written = rows((tmp_path / "run/evaluations.jsonl").read_text())
    assert written == [row | {"of": written[0]["of"]} for row in expected]
    assert [row["step"] for row in expected] == [5, 10, 15, 20]


@pytest.mark.slow
def test_it_passes_over_what_is_deleted_or_damaged_and_repeats_nothing(
    project, onward_cli, tmp_path, monkeypatch
):
    onward_cli("train", project, "checkpoint.keep=9", "duration=25", "--out", "run")
    run, metrics = tmp_path / "run", trained.Evaluator.metrics
    before = contents(run)

    def with_retention(evaluator):
        shutil.rmtree(run / "checkpoints/5", ignore_errors=True)
        return metrics(evaluator)

    def read(reader, key, index, read=ArrayReader.read):
        if reader._folder.parent.name == "10" and key == "6":  # It goes in the middle of being read.
            shutil.rmtree(reader._folder.parent)
            reader = ArrayReader(reader._folder)
        return read(reader, key, index)

    monkeypatch.setattr(ArrayReader, "read", read)
    monkeypatch.setattr(trained.Evaluator, "metrics", with_retention)
    flip_a_byte(run / "checkpoints/15")
    result = onward_cli("eval", run, "--watch", "--json")
    assert [row["step"] for row in rows(result.out)] == [5, 20, 25]
    assert "at step 10 was deleted" in result.err and "doesn't match its checksum" in result.err
    assert {path.name for path in contents(run).keys() - before.keys()} == {"evaluations.jsonl"}
    assert all(contents(run)[name] == before[name] for name in before if name.parts[0] != "checkpoints")
    assert not onward_cli("eval", run, "--watch").out

    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"state": "running"}))  # As a kill leaves it.
    pauses = []
    monkeypatch.setattr(
        watch, "time", type("Clock", (), {"monotonic": lambda: sum(pauses), "sleep": pauses.append})
    )
    assert "The run is interrupted" in onward_cli("eval", run, "--watch").err
    assert sum(pauses) == pytest.approx(30, abs=0.5)


@pytest.mark.slow
def test_a_run_that_is_replaced_is_built_anew_and_no_other_row_counts_as_its_own(project, onward_cli):
    def evaluated():
        return {"step": 5} | json.loads(onward_cli("eval", "run", "--json").out)

    onward_cli("train", project, "duration=5", "--out", "run")
    first = evaluated()
    with contextlib.closing(watch.Watcher("run", [], None, Path("own.jsonl")).rows(0)) as watching:
        assert next(watching) == first
        (project / "helpers.py").write_text("from jax.nn import sigmoid as activate\n")
        finish(start(*ONWARD, "train", project, "duration=5", "--out", "run", "--fresh"))
        (second,) = watching
    assert second == evaluated() != first
    other = onward_cli("eval", "run", "data.eval.val=project/train.npz", "--watch", "--log", "own.jsonl")
    assert other.out.startswith("step 5")


@pytest.mark.slow
def test_a_watcher_that_retention_outruns_takes_the_newest_and_keeps_its_patience(
    project, onward_cli, monkeypatch
):
    onward_cli("train", project, "checkpoint.keep=9", "duration=25", "--out", "run")
    now, status_at, build = [0], watch.status_at, trained.Experiment.trainer

    def slowly(*arguments):
        shutil.rmtree(min(Path("run/checkpoints").iterdir(), key=lambda path: int(path.name)))
        now[0] += 100
        return build(*arguments)

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(trained.Experiment, "trainer", slowly)
    monkeypatch.setattr(watch, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": sleep}))
    monkeypatch.setattr(watch, "status_at", lambda place: status_at(place) | {"state": state})
    state, steps = "running", []
    for row in watch.Watcher("run", [], None, None).rows(patience=30):
        steps.append(row["step"])
        state = "interrupted" if len(steps) == 3 else state
    assert steps == [25, 20, 15] and now[0] == pytest.approx(230, abs=0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--watch --checkpoint best", "--watch evaluates every checkpoint"),
        ("--log x.jsonl", "only apply with --watch"),
        ("--watch --patience 5", "--patience: '5' is in steps"),
        ("--watch --log run/metrics.jsonl", "a new .jsonl file, or one that --watch wrote"),
        ("--watch", "isn't an Onward run"),
    ],
)
def test_mistakes_are_explained(flags, message, project, onward_cli):
    assert message in onward_cli("eval", project, *flags.split(), code=2).err
