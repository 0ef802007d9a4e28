"""The mirror's logic, on a folder and with faults put into each of its requests."""

import json
import shutil
import threading
import time

import pytest
from fsspec.implementations.local import LocalFileSystem

import onward
from onward.runs.locate import status_at
from onward.runs.mirror import index as mirror_module
from onward.runs.mirror import mounts, uploader
from tests.support import (
    blobs,
    contents,
    fingerprint_of,
    line_trainer,
    logged,
    saved_steps,
    tensorboard_scalars,
    wait_for,
)


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/mirror"


@pytest.fixture(autouse=True)
def _quick_retries_and_no_thread_left(monkeypatch):
    monkeypatch.setattr(uploader, "_FIRST_PAUSE", 0.02)
    yield
    wait_for(lambda: not any(thread.name == "onward-mirror" for thread in threading.enumerate()))


def fit(out, url, duration=12, wait="60 seconds", seed=0, **options):
    checkpoint = {"every": 3, "keep": 2, "best": "val/loss", "mirror": url, "mirror_wait": url and wait}
    settings = {
        "batch_size": 8,
        "eval": {"val": blobs(8, 1)},
        "log": {"every": 2, "examples": True},
        "verbose": 0,
    }
    trainer = line_trainer(seed=seed)
    trainer.fit(blobs(24), duration=duration, out=out, checkpoint=checkpoint, **settings | options)
    return trainer


def outcome(run):
    examples = (run / "examples/train.jsonl").read_text()
    return fingerprint_of(run), status_at(run)["checkpoints"], logged(run), tensorboard_scalars(run), examples


def around_writes(monkeypatch, action):
    """`action(name)` comes before each change that is made to the mirror."""
    for method in ("put_file", "mv", "rm"):
        original = getattr(LocalFileSystem, method)

        def wrapped(self, *arguments, original=original, method=method, **options):
            action(str(arguments[method != "rm"]))
            return original(self, *arguments, **options)

        monkeypatch.setattr(LocalFileSystem, method, wrapped)


def outage(monkeypatch, is_on=lambda: True):
    for method in ("put_file", "cat_file", "ls"):
        original = getattr(LocalFileSystem, method)

        def wrapped(*arguments, original=original, **options):
            if is_on():
                raise ConnectionError("no route")
            return original(*arguments, **options)

        monkeypatch.setattr(LocalFileSystem, method, wrapped)


def test_an_empty_disk_goes_on_from_the_mirror_and_so_does_one_that_has_fallen_behind(tmp_path, url):
    fit(tmp_path / "alone", None, 18)
    fit(tmp_path / "first", url, 6)
    fit(tmp_path / "second", url, 12)
    fit(tmp_path / "first", url, 18)
    assert outcome(tmp_path / "first") == outcome(tmp_path / "alone")
    starts = json.loads((tmp_path / "first/run.json").read_text())["starts"]
    assert [start["from_step"] for start in starts] == [0, 6, 12]
    assert status_at(url) == status_at(tmp_path / "mirror") == status_at(tmp_path / "first")
    held = sorted(int(path.name.partition("-")[0]) for path in (tmp_path / "mirror/checkpoints").iterdir())
    assert held == saved_steps(tmp_path / "first")
    assert (tmp_path / "mirror/metrics.jsonl").read_bytes() == (tmp_path / "first/metrics.jsonl").read_bytes()
    for which in ("best", "latest", 15):
        ours, theirs = (onward.load_weights(place, which)["w"] for place in (tmp_path / "first", url))
        assert ours.tolist() == theirs.tolist()


@pytest.mark.slow
def test_wherever_an_upload_is_cut_short_the_mirror_holds_a_run_that_ends_with_the_same_bits(
    tmp_path, url, monkeypatch
):
    fit(tmp_path / "alone", None, 15)
    fit(tmp_path / "run", url, 6)
    moments = []

    def keep(name):
        if not name.endswith(".partial") or not moments:
            moments.append(shutil.copytree(tmp_path / "mirror", tmp_path / f"moment-{len(moments)}"))

    with monkeypatch.context() as patch:
        around_writes(patch, keep)
        fit(tmp_path / "run", url, 12)
    assert len(moments) > 20
    steps = set()
    for moment in moments:
        status = status_at(moment)
        steps.add(status["step"])
        for step in status["checkpoints"]:
            onward.load_weights(moment, step)
    assert {6, 12} <= steps
    for moment in moments[:: len(moments) // 8]:
        fit(disk := tmp_path / f"disk-{moment.name}", str(moment), 15)
        assert outcome(disk) == outcome(tmp_path / "alone")
        assert len(list((moment / "checkpoints").iterdir())) == len(status_at(disk)["checkpoints"])


def test_a_slow_upload_holds_no_step_up_and_survives_retention(tmp_path, url, monkeypatch):
    began, finished = threading.Event(), threading.Event()

    def hold(name):
        if "/checkpoints/" in name:
            began.set()
            finished.wait()

    def pace(run):
        if run.step == 6:
            assert began.wait(60)
        if run.step == 24:
            assert status_at(url)["checkpoints"] == [] and 3 not in saved_steps_so_far()
            finished.set()

    def saved_steps_so_far():
        return [int(path.name) for path in (tmp_path / "run/checkpoints").glob("[0-9]*")]

    around_writes(monkeypatch, hold)
    try:
        fit(tmp_path / "run", url, 24, callbacks=[pace])
    finally:
        finished.set()
    assert status_at(url) == status_at(tmp_path / "run")


def test_an_outage_stops_no_training_and_is_made_up_for(tmp_path, url, monkeypatch, capsys):
    down, failures = threading.Event(), []

    def weather(run):
        if run.step == 3:
            down.set()
        if run.step == 12:
            wait_for(lambda: len(failures) > 2)
            down.clear()

    outage(monkeypatch, lambda: down.is_set() and not failures.append(1))
    fit(tmp_path / "run", url, callbacks=[weather])
    err = capsys.readouterr().err
    assert err.count("Training continues") == err.count("up to date again") == 1
    assert status_at(url) == status_at(tmp_path / "run")


def test_an_unreachable_mirror_stops_an_empty_disk_and_not_one_with_a_checkpoint(
    tmp_path, url, monkeypatch, capsys
):
    fit(tmp_path / "run", url, 6)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        outage(patch)
        for out, fresh in (("empty", False), ("run", True)):
            with pytest.raises(
                onward.CheckpointError, match=r"can't be reached .*no route.* won't start from scratch"
            ):
                fit(tmp_path / out, url, fresh=fresh)
        assert contents(tmp_path) == before
        with pytest.raises(onward.CheckpointError, match="is behind"):
            fit(tmp_path / "run", url, wait="0.2 seconds")
    assert status_at(tmp_path / "run")["state"] == "finished"
    assert (status_at(tmp_path / "run")["step"], status_at(url)["step"]) == (12, 6)
    fit(tmp_path / "run", url)  # As the error says.
    assert status_at(url) == status_at(tmp_path / "run")


def test_a_stopped_run_gives_up_on_an_upload_that_hangs(tmp_path, url, monkeypatch, capsys):
    released = threading.Event()
    around_writes(monkeypatch, lambda name: "/checkpoints/" in name and released.wait())
    try:
        with pytest.raises(SystemExit):
            fit(tmp_path / "run", url, 10**6, wait="0.3 seconds", time_limit="0.1 seconds")
    finally:
        released.set()
    assert "The upload didn't finish within 0.3 seconds" in capsys.readouterr().err


def test_fresh_retires_the_mirrored_run_from_any_disk(tmp_path, url):
    fit(tmp_path / "old", url, 12)
    fit(tmp_path / "new", url, 3, seed=1, fresh=True)
    assert status_at(url) == status_at(tmp_path / "new")
    assert [len(list((tmp_path / "mirror" / name).iterdir())) for name in ("checkpoints", "tensorboard")] == [
        1,
        1,
    ]
    before = contents(tmp_path)
    with pytest.raises(onward.UsageError, match="holds a different run from"):
        fit(tmp_path / "old", url, 15)
    assert contents(tmp_path) == before


def test_a_mirror_with_other_settings_or_of_another_project_is_refused_before_anything_changes(
    project, onward_cli, tmp_path, url
):
    fit(tmp_path / "here", url, 3)
    fit(tmp_path / "there", url, 9, seed=1, accept_changes=True)
    before = contents(tmp_path)
    for folder in ("here", "empty"):
        with pytest.raises(
            onward.UsageError, match=r"(?s)The run at file:.* different settings.*and checkpoint.mirror"
        ):
            fit(tmp_path / folder, url, 12)
    assert contents(tmp_path) == before
    err = onward_cli("train", project, f"checkpoint.mirror={url}", "--fresh", code=2).err
    assert "holds the run 'here' of another project" in err and status_at(url)["step"] == 9


def test_the_mirror_mends_the_disk_and_keeps_what_the_disk_has_damaged(tmp_path, url, capsys):
    fit(run := tmp_path / "run", url, 12)
    expected = outcome(run)
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    shutil.rmtree(tmp_path / "mirror/tensorboard")
    assert fit(run, url, 12).steps_done == 12 and outcome(run) == expected
    assert saved_steps(run) == [12] and onward.load_weights(run, 9)  # This downloads it.
    (run / "checkpoints/9/manifest.json").unlink()
    fit(run, url, 12)
    assert onward.load_weights(url, 9)
    shutil.rmtree(*tmp_path.glob("mirror/checkpoints/9-*"))
    with pytest.raises(onward.CheckpointError, match="step 9 is missing from the mirror"):
        onward.load_weights(url, 9)


def test_a_machine_that_was_replaced_stops_writing(tmp_path, url, capsys):
    def replace(run):
        if run.step == 6:
            index = tmp_path / "mirror/mirror.json"
            wait_for(lambda: "3" in json.loads(index.read_text())["checkpoints"])
            fit(tmp_path / "new", url, 12, callbacks=[replace_nothing])

    def replace_nothing(run):
        pass

    with pytest.raises(onward.CheckpointError, match="is behind"):
        fit(tmp_path / "old", url, 12, callbacks=[replace])
    assert "Another machine has resumed the run" in capsys.readouterr().err
    assert status_at(url) == status_at(tmp_path / "new")


def test_a_damaged_checkpoint_in_the_mirror_is_passed_over(tmp_path, url, capsys):
    fit(tmp_path / "first", url)
    next((tmp_path / "mirror").glob("checkpoints/12-*/arrays-*/**/d/*")).unlink()
    fit(tmp_path / "second", url)
    assert "Resuming from step 9 instead" in capsys.readouterr().err
    assert outcome(tmp_path / "second") == outcome(tmp_path / "first")
    assert onward.load_weights(url)["w"].tolist() == onward.load_weights(tmp_path / "first")["w"].tolist()


def test_a_silent_mirror_shows_its_run_as_killed(tmp_path, url, monkeypatch):
    monkeypatch.setattr(uploader, "SECONDS_BETWEEN_SIGNS_OF_LIFE", 0.05)

    def look(run):
        def written():
            return json.loads((tmp_path / "mirror/mirror.json").read_text())["written"]

        for _ in range(8):  # More often than anything is saved.
            now = time.time()
            wait_for(lambda now=now: written() > now)
        assert status_at(url)["state"] == "running"
        with monkeypatch.context() as patch:
            patch.setattr(mirror_module, "SECONDS_BETWEEN_SIGNS_OF_LIFE", 0)
            assert status_at(url)["state"] == "interrupted"

    fit(tmp_path / "run", url, 3, callbacks=[look])
    assert status_at(url)["state"] == "finished"


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("{tmp}/photos", "isn't an Onward mirror, and isn't empty: it holds cat.png"),
        ("{tmp}/run/copy", "overlaps the run's own folder"),
        ("s4://bucket/run", "can't be opened. Protocol not known: s4. Write it like s3://"),
        ("{tmp}/newer", "has run format 99"),
        ("{tmp}/hostile", r"mirror.json is damaged \(../x points outside the run"),
    ],
)
def test_a_place_that_is_no_mirror_is_refused_and_left_alone(place, message, tmp_path):
    index = {"run": "a", "writer": "b", "onward": "9", "format": 2}
    for name, text in {
        "photos/cat.png": "",
        "newer/mirror.json": json.dumps(index | {"format": 99}),
        "hostile/mirror.json": json.dumps(index | {"files": ["../x"]}),
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(onward.OnwardError, match=message):
        fit(tmp_path / "run", place.format(tmp=tmp_path), fresh=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_the_commands_take_a_mirror_and_a_fork_leaves_it_alone(project, onward_cli, tmp_path, url):
    onward_cli("train", project, f"checkpoint.mirror={url}", "duration=10", "--out", "run")
    before = contents(tmp_path / "mirror")
    onward_cli("resume", "run", "duration=11", "--out", "fork")
    assert contents(tmp_path / "mirror") == before
    for command in (["status"], ["eval", "--checkpoint", "5"]):
        assert onward_cli(*command, url, "--json").out == onward_cli(*command, "run", "--json").out
    assert (
        "is a mirror, and `onward resume` needs a local run folder. Repeat"
        in onward_cli("resume", url, code=2).err
    )
    assert "holds no mirrored run" in onward_cli("status", f"{url}-typo", code=2).err
    assert (
        "s3://bucket/run is a URL or a mirror"
        in onward_cli("train", project, "--out", "s3://bucket/run", code=2).err
    )
    shutil.copy(project / "config.yaml", project / "other.yaml")
    both = onward_cli("train", project, project / "other.yaml", f"checkpoint.mirror={url}", code=2)
    assert "would both be mirrored" in both.err


def test_a_mirror_on_a_drive_that_is_not_mounted_is_not_taken_for_a_new_one(tmp_path, monkeypatch):
    drive = tmp_path / "shared drive"
    drive.mkdir()
    table = tmp_path / "fstab"
    table.write_text(f"# Drives\nUUID=1 / ext4 defaults\nhost:/runs {tmp_path}/shared\\040drive nfs nofail\n")
    monkeypatch.setattr(mounts, "FSTAB", table)
    with pytest.raises(onward.CheckpointError, match=r"shared drive isn't mounted.*won't start from scratch"):
        fit(tmp_path / "run", str(drive / "runs/first"))
    assert not contents(drive)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("place", ["empty/first", "empty/runs/first"])
def test_a_new_mirror_in_a_place_that_may_be_unmounted_is_pointed_out(place, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    fit(tmp_path / "run", str(tmp_path / place), duration=1)
    assert "isn't mounted" in capsys.readouterr().err
    fit(tmp_path / "next", str(tmp_path / place) + "-2", duration=1)
    assert "mounted" not in capsys.readouterr().err


def test_a_mirror_that_has_disappeared_is_not_made_again_unasked(tmp_path, url):
    fit(tmp_path / "run", url, duration=3)
    (tmp_path / "mirror").rename(tmp_path / "elsewhere")
    with pytest.raises(onward.CheckpointError, match=r"has disappeared\. Mount its drive"):
        fit(tmp_path / "run", url, duration=6, wait="0.1 seconds")
    assert saved_steps(tmp_path / "run")[-1] == 6
    assert not (tmp_path / "mirror").exists()
    (tmp_path / "mirror").mkdir()
    fit(tmp_path / "run", url, duration=6)
    assert status_at(url)["step"] == 6
