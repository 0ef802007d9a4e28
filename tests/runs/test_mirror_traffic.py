"""What goes to a mirror and comes from it: in parallel, only once, and only when it is needed."""

import collections
import contextlib
import errno
import json
import os
import threading
import time

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import onward
from onward.runs.locate import status_at
from onward.runs.mirror import helpers, store, uploader
from onward.runs.mirror.transfers import Sender
from onward.utils.distributed import ProcessGroup
from onward.utils.mailbox import Mailbox
from tests.support import blobs, line_trainer, saved_steps, wait_for


@pytest.fixture(autouse=True)
def _quick_retries_and_no_thread_left(monkeypatch):
    monkeypatch.setattr(uploader, "_FIRST_PAUSE", 0.02)
    yield
    wait_for(lambda: not any(thread.name == "onward-mirror" for thread in threading.enumerate()))


def score(run):
    """The checkpoint of step 2 stays the best."""
    return {"loss": abs(run.step - 2)}


def note(run):
    if run.step == 2:
        (run.folder / "sample.txt").write_text("Written once.")


def fit(out, mirror, duration, trainer=None, wait="60 seconds"):
    checkpoint = {
        "every": 2,
        "keep": 3,
        "best": "loss",
        "mirror": mirror and str(mirror),
        "mirror_wait": mirror and wait,
    }
    callbacks = [onward.Callback(score, every=2), onward.Callback(note, every=2)]
    (trainer or line_trainer()).fit(
        blobs(),
        batch_size=8,
        duration=duration,
        out=out,
        checkpoint=checkpoint,
        callbacks=callbacks,
        verbose=0,
    )


def watch(monkeypatch, method, action):
    """Calls `action` with the mirror's path before each `put_file` or `get_file`."""
    original = getattr(LocalFileSystem, method)

    def wrapped(self, source, target, *arguments, **options):
        action(str(target if method == "put_file" else source).removesuffix(".partial"))
        return original(self, source, target, *arguments, **options)

    monkeypatch.setattr(LocalFileSystem, method, wrapped)


def test_a_checkpoint_s_files_are_uploaded_side_by_side(tmp_path, monkeypatch):
    second_has_begun = threading.Event()
    begun = []

    def meet(name):
        if "/checkpoints/" in name:
            begun.append(name)
            if len(begun) > 1:
                second_has_begun.set()
            assert second_has_begun.wait(20)

    watch(monkeypatch, "put_file", meet)
    fit(tmp_path / "run", tmp_path / "mirror", 2)
    assert len(begun) == len(set(begun)) > 2


def test_no_file_goes_twice_after_a_failure_a_restart_or_a_move(tmp_path, monkeypatch):
    sent = collections.Counter()
    is_down = threading.Event()

    def count(name):
        if is_down.is_set() and "/checkpoints/4-" in name and name.endswith("/manifest.json"):
            raise ConnectionError("no route")
        sent[name] += 1

    watch(monkeypatch, "put_file", count)
    mirror = tmp_path / "mirror"
    fit(tmp_path / "first", mirror, 2)
    is_down.set()
    with pytest.raises(onward.CheckpointError, match="is behind"):
        fit(tmp_path / "first", mirror, 4, wait="1 second")
    is_down.clear()
    assert any("/checkpoints/4-" in name for name in sent)
    fit(tmp_path / "first", mirror, 4)
    assert not [name for name in sent if "/checkpoints/" in name and sent[name] > 1]
    sent.clear()
    fit(tmp_path / "first", mirror, 6)
    fit(tmp_path / "second", mirror, 8)
    assert (mirror / "sample.txt").is_file() and f"{mirror}/sample.txt" not in sent
    assert not [name for name in sent if "/checkpoints/2-" in name or "/checkpoints/4-" in name]


def test_a_new_machine_fetches_one_checkpoint_and_the_others_stay_kept(tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    fit(tmp_path / "alone", None, 14)
    fit(tmp_path / "first", mirror, 10)
    fetched = []
    watch(monkeypatch, "get_file", fetched.append)
    fit(tmp_path / "second", mirror, 12)
    assert {name.split("/checkpoints/")[1][:3] for name in fetched if "/checkpoints/" in name} == {"10-"}
    status = status_at(tmp_path / "second")
    assert (status["checkpoints"], status["in_mirror"], status["best"]) == ([2, 8, 10, 12], [2, 8], 2)

    fit(tmp_path / "second", mirror, 14)
    assert saved_steps(tmp_path / "second") == [10, 12, 14]
    assert status_at(mirror)["checkpoints"] == saved_steps(tmp_path / "alone") == [2, 10, 12, 14]
    assert len(list((mirror / "checkpoints").iterdir())) == 4
    best = onward.load_weights(tmp_path / "second", "best")
    assert best["w"].tolist() == onward.load_weights(tmp_path / "alone", 2)["w"].tolist()
    assert status_at(tmp_path / "second")["in_mirror"] == []


def test_a_checkpoint_that_was_left_in_a_lost_mirror_is_named(tmp_path, capsys):
    fit(tmp_path / "first", tmp_path / "mirror", 6)
    fit(tmp_path / "second", tmp_path / "mirror", 6)
    (tmp_path / "mirror").rename(tmp_path / "gone")
    with pytest.raises(
        onward.CheckpointError, match=r"step 2 was left in the mirror .*mirror, which no longer"
    ):
        onward.load_weights(tmp_path / "second", "best")
    fit(tmp_path / "second", tmp_path / "new-mirror", 8)
    assert json.loads((tmp_path / "new-mirror/mirror.json").read_text())["status"]["best"] is None
    assert "present mirror won't have that checkpoint" in capsys.readouterr().err


def test_a_finished_run_waits_for_a_large_file_whose_upload_reports_nothing(tmp_path, monkeypatch):
    def crawl(self, source, target, original=LocalFileSystem.put_file, **options):
        time.sleep(os.path.getsize(source) / 1e6)  # The link carries 1 MB/s.
        return original(self, source, target)

    monkeypatch.setattr(LocalFileSystem, "put_file", crawl)
    model = {"w": np.random.default_rng(0).normal(size=600_000).astype(np.float32)}
    trainer = onward.Trainer(model, lambda model, batch: model["w"] ** 2, onward.optimizer("sgd"))
    fit(tmp_path / "run", tmp_path / "mirror", 2, trainer, wait="1 second")
    assert status_at(tmp_path / "mirror")["state"] == "finished"


def test_a_new_mirror_gets_the_checkpoints_that_were_left_in_the_old(tmp_path):
    fit(tmp_path / "first", tmp_path / "old", 6)
    fit(tmp_path / "second", tmp_path / "old", 6)
    fit(tmp_path / "second", tmp_path / "new", 8)
    status = status_at(tmp_path / "new")
    assert (status["checkpoints"], status["best"]) == ([2, 4, 6, 8], 2)
    assert onward.load_weights(tmp_path / "new", 2)["b"] == onward.load_weights(tmp_path / "first", 2)["b"]


def test_a_finished_run_keeps_waiting_while_files_arrive_after_an_error(tmp_path, monkeypatch):
    sent = []

    def crawl(name):
        if "/checkpoints/" in name:
            sent.append(name)
            if len(sent) == 1:
                raise ConnectionResetError
            time.sleep(0.5)

    monkeypatch.setattr(store, "_STREAMS", 1)
    watch(monkeypatch, "put_file", crawl)
    fit(tmp_path / "run", tmp_path / "mirror", 2, wait="2 seconds")
    assert len(sent) > 6 and status_at(tmp_path / "mirror")["state"] == "finished"


@pytest.mark.parametrize("failing", ["request", "reply"])
def test_helpers_go_on_after_a_message_could_not_be_written(failing, tmp_path, monkeypatch):
    failures = [OSError(errno.ESTALE, "Stale file handle")]

    def post(self, name, message, original=Mailbox.post):
        if name.startswith(failing) and failures:
            raise failures.pop()
        original(self, name, message)

    monkeypatch.setattr(Mailbox, "post", post)
    monkeypatch.setattr(helpers, "_SECONDS_AFTER_A_FAILURE", 0.01)
    name = "arrays-a/ocdbt.process_1/file"
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("A shard.")
    sender = Sender(store.Store(str(tmp_path / "mirror")))
    leader, helper = (
        helpers.Helpers(tmp_path, Mailbox(tmp_path), ProcessGroup(2, i), sender) for i in (0, 1)
    )
    helper.start_helping()
    giving_up = threading.Timer(30, sender.closed.set)
    giving_up.start()
    for attempt in ("first", "second"):
        with contextlib.suppress(OSError), leader.sending(tmp_path, [name], attempt):
            pass
    giving_up.cancel()
    sender.closed.set()
    assert not failures and (tmp_path / "mirror/second" / name).read_text() == "A shard."
