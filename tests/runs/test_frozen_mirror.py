"""A run's frozen weights in its mirror, in its forks, and in the commands that read it."""

import json
import shutil
import threading

import pytest
from fsspec.implementations.local import LocalFileSystem

import onward
from onward.runs.locate import status_at
from tests.runs.test_frozen import assert_same, fit, make_trainer, size_of, stores
from tests.runs.test_mirror import around_writes, outage
from tests.support import contents, fingerprint_of, flip_a_byte, logged, saved_steps, wait_for, weights_of

FROZEN = ["model.width=256", "freeze=[hidden]", "duration=10"]


@pytest.fixture(autouse=True)
def _no_thread_left():
    yield
    wait_for(lambda: not any(thread.name == "onward-mirror" for thread in threading.enumerate()))


@pytest.fixture
def transfers(monkeypatch):
    """The manifest of each frozen store that goes to the mirror or comes from it."""
    seen = {"put_file": [], "get_file": []}
    for method, paths in seen.items():
        original = getattr(LocalFileSystem, method)

        def wrapped(self, source, *arguments, original=original, paths=paths, **options):
            if "/frozen/" in source and source.endswith("manifest.json"):
                paths.append(source)
            return original(self, source, *arguments, **options)

        monkeypatch.setattr(LocalFileSystem, method, wrapped)
    return seen


def test_they_are_uploaded_once_and_a_new_machine_fetches_them_once(tmp_path, transfers):
    mirror = tmp_path / "mirror"
    alone = fit(tmp_path / "alone", 6)
    fit(tmp_path / "first", 2, mirror=mirror)
    fit(tmp_path / "second", 4, make_trainer(base=1), mirror=mirror)
    fit(tmp_path / "first", 6, mirror=mirror)
    assert (len(transfers["put_file"]), len(transfers["get_file"])) == (1, 1)
    assert size_of(mirror) < size_of(stores(tmp_path / "alone")[0]) * 1.5
    assert status_at(mirror) == status_at(tmp_path / "first")
    assert fingerprint_of(tmp_path / "first") == fingerprint_of(tmp_path / "alone")
    assert_same(onward.load_weights(mirror), weights_of(alone))


def test_the_mirror_keeps_the_stores_in_use_and_a_callbacks_files_beside_them(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    before = weights_of(fit(run, 2, mirror=mirror))
    trainer = fit(run, 3, make_trainer(freeze="body/second"), mirror=mirror, accept_changes=True)
    assert len(stores(mirror)) == 2
    assert_same(onward.load_weights(mirror, 2), before)
    fit(run, 4, trainer, mirror=mirror)
    [second] = stores(mirror)
    trainer = fit(run, 1, make_trainer(base=1), mirror=mirror, fresh=True)
    assert len(stores(mirror)) == 1 and not second.exists()
    (run / "frozen/notes.txt").write_text("A callback wrote this.")
    fit(run, 2, trainer, mirror=mirror)
    assert (mirror / "frozen/notes.txt").exists()
    assert_same(onward.load_weights(mirror), weights_of(trainer))


@pytest.mark.parametrize("damage", [flip_a_byte, shutil.rmtree])
def test_the_mirror_repairs_a_folder_that_is_ahead_of_it(damage, tmp_path, capsys, monkeypatch):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    fit(tmp_path / "alone", 4, log={"every": 1})
    fit(run, 1, mirror=mirror, log={"every": 1})
    fit(run, 3, log={"every": 1})
    damage(stores(run)[0])
    with monkeypatch.context() as patch, pytest.raises(onward.CheckpointError, match="can't be reached"):
        outage(patch)
        fit(run, 4, make_trainer(base=1), mirror=mirror)
    fit(run, 4, make_trainer(base=1), mirror=mirror, log={"every": 1})
    assert "downloaded again from the mirror" in capsys.readouterr().err
    assert (fingerprint_of(run), logged(run)) == (
        fingerprint_of(tmp_path / "alone"),
        logged(tmp_path / "alone"),
    )


@pytest.mark.parametrize("damage", [flip_a_byte, shutil.rmtree])
def test_a_model_with_the_same_values_repairs_the_mirror(damage, tmp_path):
    mirror = tmp_path / "mirror"
    fit(tmp_path / "first", 2, mirror=mirror)
    damage(stores(mirror)[0])
    with pytest.raises(onward.CheckpointError, match=r"frozen weights.*are damaged"):
        onward.load_weights(mirror)
    with pytest.raises(onward.CheckpointError, match="mirror has no intact copy"):
        fit(tmp_path / "second", 3, make_trainer(base=1), mirror=mirror)
    trainer = fit(tmp_path / "second", 3, mirror=mirror)
    assert len(stores(mirror)) == 1
    assert_same(onward.load_weights(mirror), weights_of(trainer))
    assert onward.load_weights(mirror, 2)


def test_an_index_that_names_another_folder_is_refused(tmp_path):
    index = {"run": "a", "writer": "b", "onward": "9", "format": 4, "frozen": {"1": "..-0123456789abcdef"}}
    (tmp_path / "mirror.json").write_text(json.dumps(index))
    with pytest.raises(onward.CheckpointError, match="isn't the name of a folder of frozen weights"):
        onward.load_weights(tmp_path)


@pytest.mark.slow
def test_wherever_the_first_upload_is_cut_short_the_run_ends_with_the_same_bits(tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    fit(tmp_path / "alone", 2)
    moments = []

    def keep(name):
        if mirror.exists() and not name.endswith(".partial"):
            moments.append(shutil.copytree(mirror, tmp_path / f"moment-{len(moments)}"))

    with monkeypatch.context() as patch:
        around_writes(patch, keep)
        fit(tmp_path / "run", 1, mirror=mirror)
    assert any(list(moment.glob("frozen/**/*.partial")) for moment in moments)
    for moment in moments[::3]:
        trainer = fit(tmp_path / f"disk-{moment.name}", 2, mirror=moment)
        assert status_at(moment)["fingerprint"] == fingerprint_of(tmp_path / "alone")
        assert_same(onward.load_weights(moment), weights_of(trainer))
        assert len(stores(moment)) == 1


@pytest.mark.slow
def test_the_commands_read_a_mirror_and_a_watcher_fetches_the_frozen_weights_once(
    project, onward_cli, tmp_path, transfers
):
    onward_cli("train", project, *FROZEN, "checkpoint.every=2", "checkpoint.mirror=mirror", "--out", "run")
    watched = onward_cli("eval", "mirror", "--watch", "--json").out
    assert len(transfers["get_file"]) == 1
    assert watched == onward_cli("eval", "run", "--watch", "--json").out
    rows = [json.loads(line) for line in watched.splitlines()]
    assert [row["step"] for row in rows] == [6, 8, 10]
    assert rows[-1]["val/loss"] == logged("run")[-1]["val/loss"] != rows[0]["val/loss"]

    assert onward_cli("eval", "mirror", "--json").out == onward_cli("eval", "run", "--json").out
    for place in ("mirror", "run"):
        onward_cli("predict", place, project / "val.npz", "--out", f"{place}.csv")
    assert (tmp_path / "mirror.csv").read_text() == (tmp_path / "run.csv").read_text()
    kernel = onward.load_run("mirror").model.hidden.kernel[...]
    assert kernel.tobytes() == onward.load_weights("run")["hidden/kernel"].tobytes()


@pytest.mark.slow
def test_a_fork_has_frozen_weights_of_its_own_and_never_writes_to_its_parent(project, onward_cli, tmp_path):
    run, fork = tmp_path / "run", tmp_path / "fork"
    onward_cli("train", project, *FROZEN, "--out", run)
    onward_cli("resume", run, "--from", 5, "--out", fork)
    assert fingerprint_of(fork) == fingerprint_of(run) and saved_steps(fork) == [5, 10]
    expected = onward.load_weights(run)

    flip_a_byte(stores(run)[0])
    before = contents(run)
    assert "frozen weights" in onward_cli("resume", run, "--from", 5, "--out", "other", code=1).err
    assert contents(run) == before
    assert_same(onward.load_weights(fork), expected)

    onward_cli("resume", run)  # It has finished, and is repaired all the same.
    assert_same(onward.load_weights(run), expected)
