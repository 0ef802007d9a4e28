"""A stand-in shows how failures are met. MLflow and Weights & Biases are real, in processes of their own."""

import json
import os
import shutil
import sys
import threading

import pytest

import onward
from onward.logs.backends import relay
from onward.logs.backends import tracker as settings
from tests.support import ROOT, blobs, fingerprint_of, finish, line_trainer, logged, start, wait_for


class Tracker:
    def __init__(self):
        self.sent, self.ends, self.on_send = {}, [], lambda step: None

    def connect(self, run):
        self.address = run.key
        return self

    def send(self, step, numbers, details):
        self.on_send(step)
        self.sent.setdefault(self.address, []).append((step, numbers["train/loss"]))

    def end(self, state):
        self.ends.append(state)


@pytest.fixture
def tracker(monkeypatch):
    monkeypatch.setattr(settings.MlflowSettings, "connect", (tracker := Tracker()).connect)
    monkeypatch.setattr(settings.MlflowSettings, "check_installed", lambda self: None)
    yield tracker
    wait_for(lambda: not any(thread.name == "onward-mlflow" for thread in threading.enumerate()))


def fit(out, duration, mlflow=True, **options):
    log = {"every": 2, "mlflow": mlflow}
    line_trainer().fit(
        blobs(),
        batch_size=8,
        duration=duration,
        out=out,
        log=log,
        checkpoint={"every": 4},
        verbose=0,
        **options,
    )
    return [(row["step"], row["train/loss"]) for row in logged(out)]


def test_each_step_is_sent_once_whenever_tracking_began_and_however_far_a_resume_goes_back(tracker, tmp_path):
    fit(tmp_path, 4, mlflow=False)
    fit(tmp_path, 8)
    shutil.rmtree(tmp_path / "checkpoints/8")
    assert [fit(tmp_path, 12)] == list(tracker.sent.values()) and tracker.ends == ["finished"] * 2
    assert fit(tmp_path, 2, fresh=True) == list(tracker.sent.values())[1]


def test_a_failing_tracker_ends_no_training_and_is_made_up_for(tracker, tmp_path, capsys):
    tracker.on_send = lambda step: step < 4 or 1 / 0
    fit(tmp_path / "run", 8)
    err = capsys.readouterr().err
    assert err.count("mlflow failed (ZeroDivisionError") == err.count("mlflow hasn't received all") == 1
    fit(tmp_path / "untracked", 8, mlflow=False)
    assert fingerprint_of(tmp_path / "run") == fingerprint_of(tmp_path / "untracked")
    tracker.on_send = lambda step: None
    assert [fit(tmp_path / "run", 8)] == list(tracker.sent.values())


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(tracker, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "_SECONDS_FOR_A_CALL", 0.05)
    tracker.on_send = lambda step: released.wait()
    released = threading.Event()
    try:
        assert len(fit(tmp_path, 8)) == 4 and not tracker.sent
    finally:
        released.set()
    assert "hasn't received all of the run's logs" in capsys.readouterr().err


def test_a_missing_package_or_folder_is_found_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(onward.UsageError, match=r"log\.mlflow: this tracker needs mlflow.*\[mlflow\]"):
        fit(tmp_path / "run", 2)
    with pytest.raises(onward.UsageError, match=r"log\.wandb: this option needs a run folder"):
        line_trainer().fit(blobs(), batch_size=8, duration=1, log={"wandb": True})
    assert not (tmp_path / "run").exists()


TRAIN = """
import json, sys
import numpy as np, onward
from tests.support import blobs, line_trainer

def look(run):
    return {"sample": "<b>text</b>", "drawn": onward.images(np.eye(8)), "odd: name?": float("nan")}

for duration in (5, 10):
    log = json.loads(sys.argv[1]) | {"every": 1, "histograms": 5}
    options = {"log": log, "callbacks": [look], "verbose": 0}
    line_trainer().fit(blobs(), batch_size=8, duration=duration, out="run", **options)
"""

READ_MLFLOW = """
from mlflow import MlflowClient
client = MlflowClient("sqlite:///store.db")
(run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
history = lambda key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
files = [f.path for name in ("sample", "drawn") for f in client.list_artifacts(run.info.run_id, name)]
seen = [run.info.run_name, run.info.status, run.data.params["data.batch_size"], files]
json.dump([*seen, history("train/loss"), history("weights_norm/w")], open("seen.json", "w"))
"""

READ_WANDB = """
import glob, struct
from wandb.proto.wandb_internal_pb2 import Record

def records(file):  # LevelDB's log: blocks of 32 KiB, in which each piece has 7 bytes before it.
    content, place, pieces = open(file, "rb").read(), 7, b""
    while place < len(content):
        place += (left := -place % 32768) * (left < 7)
        length, kind = struct.unpack_from("<HB", content, place + 4)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""

found = [record for file in sorted(glob.glob("wandb/offline-*/*.wandb")) for record in records(file)]
runs = {(r.run.run_id, r.run.project, r.run.display_name) for r in found if r.HasField("run")}
items = [r.history.item for r in found if r.HasField("history")]
rows = [{".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in row} for row in items]
json.dump([list(runs), rows], open("seen.json", "w"))
"""


def tracked(folder, log, reading):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
    variables = (
        own | quiet | {"WANDB_BASE_URL": "http://127.0.0.1:9", "HOME": str(folder), "PYTHONPATH": str(ROOT)}
    )
    err = finish(start(sys.executable, "-c", TRAIN + reading, json.dumps(log), cwd=folder, env=variables))[1]
    assert "failed" not in err and "hasn't received" not in err, err
    losses = [[row["step"], row["train/loss"]] for row in logged(folder / "run") if "train/loss" in row]
    return json.loads((folder / "seen.json").read_text()), losses


@pytest.mark.slow
def test_a_resumed_run_is_one_run_in_a_real_mlflow_store(tmp_path):
    seen, losses = tracked(
        tmp_path, {"mlflow": {"uri": "sqlite:///store.db", "experiment": "mine"}}, READ_MLFLOW
    )
    files = [
        f"{name}/{step:09d}.{kind}"
        for name, kind in (("sample", "txt"), ("drawn", "png"))
        for step in (5, 10)
    ]
    assert seen[:4] == ["run", "FINISHED", "8", files] and sorted(seen[4]) == losses
    assert sorted(step for step, _ in seen[5]) == [5, 10]


@pytest.mark.slow
def test_a_resumed_run_is_one_run_in_weights_and_biases_offline(tmp_path):
    (runs, rows), losses = tracked(tmp_path, {"wandb": {"project": "mine", "mode": "offline"}}, READ_WANDB)
    assert [run[1:] for run in runs] == [["mine", "run"]]
    assert [[row["_step"], row["train/loss"]] for row in rows] == losses
    kinds = {name: value for name, value in rows[-1].items() if name.endswith("._type")}
    assert (
        kinds.items()
        >= {"drawn._type": "image-file", "sample._type": "html-file", "weights/w._type": "histogram"}.items()
    )
