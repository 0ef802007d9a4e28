"""Every released run format opens and resumes.

Each fixture holds a run that SIGTERM stopped in the middle of a log period, and the log of the same run
left alone. Never regenerate one: add a folder when the format changes.
"""

import json
import shutil
from pathlib import Path

import pytest

import onward
from onward.checkpoint.manifest import FORMAT
from tests.support import ROOT, logged, steps_with, tensorboard_scalars


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_released_format_opens_and_resumes(version, onward_cli, tmp_path):
    fixture = ROOT / f"tests/fixtures/format-{version}"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    expected = [json.loads(line) for line in (fixture / "left-alone.jsonl").read_text().splitlines()]

    status = json.loads(onward_cli("status", run, "--json").out)
    assert (status["state"], status["checkpoints"], status["best"]) == ("interrupted", [5, 6], 5)
    assert onward.load_weights(run)["hidden/kernel"].shape == (2, 4)
    best = json.loads(onward_cli("eval", run, "--checkpoint", "best", "--json").out)
    assert best["val/loss"] == pytest.approx(expected[1]["val/loss"], rel=1e-5)

    assert "Changed from step" not in onward_cli("resume", run).err
    rows = logged(run)
    if version == 1:  # It had no gradient norm.
        assert rows[-2].keys() - expected[-2].keys() == {"grad_norm"}
        rows = [{name: value for name, value in row.items() if name != "grad_norm"} for row in rows]
    # Up to rounding: the machine and the versions may differ from those that wrote it.
    assert rows == [pytest.approx(row, rel=1e-3) for row in expected]
    assert [step for step, _ in tensorboard_scalars(run)["val/loss"]] == steps_with(expected, "val/loss")


def test_a_run_of_format_3_goes_on_to_store_its_frozen_weights_once(onward_cli, tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-3-frozen", tmp_path / "fixture")
    run = fixture / "run"
    expected = [json.loads(line) for line in (fixture / "left-alone.jsonl").read_text().splitlines()]
    frozen = onward.load_weights(run)["wide/kernel"].tobytes()
    onward_cli("resume", run, "checkpoint.keep=9")
    assert logged(run) == [pytest.approx(row, rel=1e-3) for row in expected]
    assert len(list((run / "frozen").iterdir())) == 1
    for step in (6, 20):
        assert onward.load_weights(run, step)["wide/kernel"].tobytes() == frozen


@pytest.mark.parametrize("kind", ["2-table", "2-stream", "2-ragged", "3-table"])
def test_a_released_run_goes_on_with_what_it_learnt_from_its_data(kind, onward_cli, tmp_path):
    """The table's run has used up some patience, and the stream's has a loss scale."""
    fixture = shutil.copytree(ROOT / f"tests/fixtures/format-{kind}", tmp_path / kind)
    expected = [json.loads(line) for line in (fixture / "left-alone.jsonl").read_text().splitlines()]
    err = onward_cli("resume", fixture / "run").err
    assert "resuming from step 7" in err and "Changed from step" not in err
    tolerance = 1e-2 if kind == "2-stream" else 1e-3  # It computes in float16.
    assert logged(fixture / "run") == [pytest.approx(row, rel=tolerance) for row in expected]


def test_a_run_of_format_2_still_notices_edited_data(onward_cli, tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-2-table", tmp_path / "table")
    table = fixture / "project/items.csv"
    table.write_text(table.read_text().replace("blue", "red", 1))
    assert "the dataset's content has changed" in onward_cli("resume", fixture / "run", code=2).err


def test_a_run_of_format_2_goes_on_with_a_row_that_is_skipped_today(onward_cli, tmp_path):
    """Its table ends in a row of totals, which that format took for an example."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-2-footer", tmp_path / "footer")
    expected = [json.loads(line) for line in (fixture / "left-alone.jsonl").read_text().splitlines()]
    assert "`footer: false`" in onward_cli("resume", fixture / "run", code=2).err
    onward_cli("resume", fixture / "run", "data.train.footer=false")
    assert logged(fixture / "run") == [pytest.approx(row, rel=1e-3) for row in expected]


def test_a_released_table_is_read_as_it_was_in_training(onward_cli, tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-2-table", tmp_path / "table")
    (tmp_path / "new.csv").write_text("colour,width,id\nblue,9,broad\nred,1,slim\n")
    onward_cli("predict", fixture / "run", tmp_path / "new.csv", "--out", tmp_path / "kinds.csv")
    rows = [line.split(",")[:2] for line in (tmp_path / "kinds.csv").read_text().splitlines()]
    assert rows == [["id", "kind"], ["broad", "wide"], ["slim", "narrow"]]


@pytest.mark.parametrize("version", [2, 4])
def test_a_released_mirror_is_read_and_gone_on_from(version, onward_cli, tmp_path):
    fixture = ROOT / f"tests/fixtures/format-{version}"
    mirror = shutil.copytree(fixture / "run", tmp_path / "mirror")
    index = json.loads(Path(shutil.copy(fixture / "mirror.json", mirror)).read_text())
    for step, name in index["checkpoints"].items():
        (mirror / "checkpoints" / step).rename(mirror / "checkpoints" / name)
    for name in set(index.get("frozen", {}).values()):
        (mirror / "frozen" / name.partition("-")[0]).rename(mirror / "frozen" / name)
    assert onward_cli("status", mirror, "--json").out == onward_cli("status", fixture / "run", "--json").out

    shutil.copy(fixture / "run/source/job.py", tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text((fixture / "run/config.yaml").read_text().replace("/example/project/", ""))
    err = onward_cli("train", config, f"checkpoint.mirror={mirror}", "--out", tmp_path / "run").err
    assert "at step 6" in err
    expected = [json.loads(line) for line in (fixture / "left-alone.jsonl").read_text().splitlines()]
    assert logged(tmp_path / "run") == [pytest.approx(row, rel=1e-3) for row in expected]


def test_a_score_of_format_2_on_replaced_data_stays_forgotten_after_a_kill(onward_cli, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-2/run", tmp_path / "run")
    shutil.copytree(run / "checkpoints", tmp_path / "before")
    resume = ["resume", run, "data.eval.val.phase=2", "--accept-changes"]
    assert "no longer counts" in onward_cli(*resume).err
    shutil.rmtree(run / "checkpoints")  # As if that start had been killed before it saved anything.
    (tmp_path / "before").rename(run / "checkpoints")
    assert "no longer counts" in onward_cli(*resume).err
