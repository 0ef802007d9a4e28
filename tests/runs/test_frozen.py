"""Frozen weights are stored once per run, and every guarantee holds for them."""

import contextlib
import errno
import hashlib
import json
import shutil
import tracemalloc

import numpy as np
import optax
import pytest

import onward
from onward.checkpoint import checkpointer
from onward.runs.locate import status_at
from onward.runs.repair import FrozenWeightsLost
from tests.runs.test_faults import at_each_operation
from tests.support import blobs, contents, fingerprint_of, flip_a_byte, saved_steps, weights_of

WIDTH = 256


def make_model(base=0, rows=WIDTH):
    rng = np.random.default_rng(base)
    shapes = {"first": (4, rows), "second": (rows, WIDTH)}
    body = {name: rng.normal(size=shape).astype(np.float32) / 16 for name, shape in shapes.items()}
    return {"body": body, "head": np.full(WIDTH, 0.01, np.float32)}


def loss(model, batch):
    return (batch["x"] @ model["body"]["first"] @ model["body"]["second"] @ model["head"] - batch["y"]) ** 2


def make_trainer(base=0, freeze="body", rows=WIDTH, **options):
    optimizer = optax.sgd(0.01)  # It has no state, so a resume may freeze other weights.
    return onward.Trainer(make_model(base, rows), loss, optimizer, freeze=freeze, **options)


def fit(out, duration=4, trainer=None, mirror=None, keep=2, **options):
    trainer = trainer or make_trainer()
    checkpoint = {"every": 1, "keep": keep, "mirror": mirror and str(mirror)}
    trainer.fit(
        blobs(), batch_size=8, duration=duration, out=out, checkpoint=checkpoint, verbose=0, **options
    )
    return trainer


def stores(run):
    return sorted((run / "frozen").iterdir())


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def assert_same(one, other):
    assert {name: a.tobytes() for name, a in one.items()} == {name: a.tobytes() for name, a in other.items()}


def truncate(store):
    largest = max(store.rglob("d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])


def alter_manifest(store):
    manifest = store / "manifest.json"
    manifest.write_text(manifest.read_text().replace("body/first", "body/third"))


DAMAGE = {
    flip_a_byte: "doesn't match its checksum",
    shutil.rmtree: "is missing",
    truncate: "bytes instead of",
    alter_manifest: "manifest.json was altered",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has a run of 2 steps called `half`, and its twin of 4 steps called `whole`."""
    home = tmp_path_factory.mktemp("frozen")
    fit(home / "half", 2)
    fit(home / "whole", 4)
    return home


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "half", tmp_path / "run")


def assert_is_twin(run, home):
    assert fingerprint_of(run) == fingerprint_of(home / "whole")
    assert_same(onward.load_weights(run), onward.load_weights(home / "whole"))
    assert [store.name for store in stores(run)] == [store.name for store in stores(home / "whole")]
    assert not list(run.rglob("*.partial")) and not (run / "damaged").exists()


def test_a_checkpoint_is_about_the_size_of_what_trains(home):
    body = sum(array.nbytes for array in make_model()["body"].values())
    [store] = stores(home / "whole")
    assert body < size_of(store) < body * 1.05
    assert size_of(home / "whole/checkpoints/4") < body / 15


def test_a_few_small_frozen_arrays_stay_in_the_checkpoint(tmp_path):
    trainer = fit(tmp_path / "run", 1, make_trainer(freeze="body/first", rows=8))
    assert not (tmp_path / "run/frozen").exists()
    alone = shutil.copytree(tmp_path / "run/checkpoints/1", tmp_path / "alone")
    assert_same(onward.load_weights(alone), weights_of(trainer))


def test_the_fingerprint_covers_all_arrays_as_documented(home):
    weights = onward.load_weights(home / "whole")

    def digest(start, *names):
        parts = [f"{n} float32 {list(weights[n].shape)}\n".encode() + weights[n].tobytes() for n in names]
        return hashlib.sha256(start.encode() + b"".join(parts)).hexdigest()

    name = digest("", "body/first", "body/second")[:32]
    assert [store.name for store in stores(home / "whole")] == [name]
    assert fingerprint_of(home / "whole") == digest(f"frozen {name}\n", "head")


def test_later_saves_and_resumed_runs_neither_copy_nor_write_the_frozen_weights(tmp_path, monkeypatch):
    body = 4096 * WIDTH * 4
    growth = []
    save = checkpointer.Checkpointer.save_async

    def measured(self, *arguments):
        tracemalloc.start()
        save(self, *arguments)
        self.wait()
        growth.append(tracemalloc.get_traced_memory())
        tracemalloc.stop()

    fit(tmp_path / "warm-up", 1)  # Orbax's imports would count too.
    monkeypatch.setattr(checkpointer.Checkpointer, "save_async", measured)
    fit(tmp_path / "run", 2, make_trainer(rows=4096))
    written = {file: file.stat().st_mtime_ns for file in (tmp_path / "run/frozen").rglob("*")}
    fit(tmp_path / "run", 3, make_trainer(rows=4096))
    (kept, first_peak), *later = growth
    assert first_peak > body > kept * 2
    assert len(later) == 2 and all(peak < body / 2 for _, peak in later)
    assert written == {file: file.stat().st_mtime_ns for file in (tmp_path / "run/frozen").rglob("*")}


def test_a_resume_takes_the_frozen_weights_from_the_run(run, home):
    fit(run, trainer=make_trainer(base=1))
    assert_is_twin(run, home)


@pytest.mark.parametrize("sharding", [{"fsdp": True}, {"mesh": {"data": -1}}], ids=["split", "whole"])
def test_on_several_devices(sharding, tmp_path):
    fit(tmp_path / "run", 1, make_trainer(sharding=sharding, devices=4))
    shutil.rmtree(tmp_path / "run/frozen")
    trainer = fit(tmp_path / "run", 2, make_trainer(sharding=sharding, devices=4))
    assert_same(onward.load_weights(tmp_path / "run"), weights_of(trainer))
    assert weights_of(trainer)["body/second"].tobytes() == make_model()["body"]["second"].tobytes()


@pytest.mark.parametrize("stride", [17, pytest.param(3, marks=pytest.mark.slow)])
def test_a_kill_during_the_first_save_leaves_a_run_that_recovers(stride, home, tmp_path):
    run = tmp_path / "run"

    def photograph(number, event, path):
        if number % stride == 0 and (run / "checkpoints").exists():
            with contextlib.suppress(shutil.Error):  # Orbax's native threads may rename a file meanwhile.
                shutil.copytree(run, tmp_path / f"image-{number:03}")

    with at_each_operation(run, photograph):
        fit(run, 1)
    images = sorted(tmp_path.glob("image-*"))
    assert any(list(image.glob("frozen/.*.partial")) for image in images)
    assert any(list(image.glob("checkpoints/.1.partial")) for image in images)
    for image in images:
        fit(image)
        assert_is_twin(image, home)


def test_a_store_that_no_checkpoint_came_to_use_is_deleted(run):
    [unused] = stores(run)
    shutil.rmtree(run / "checkpoints")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"latest_checkpoint": None}))
    (run / "frozen/notes.txt").write_text("A callback wrote this.")
    fit(run, 1, make_trainer(base=1))
    assert not unused.exists() and len(stores(run)) == 2 and (run / "frozen/notes.txt").exists()


def test_a_full_disk_is_reported_and_harms_nothing(run, home, tmp_path):
    def fail(number, event, path):
        if event == "os.rename" and path.endswith("frozen/.unnamed.partial"):
            raise OSError(errno.ENOSPC, "No space left on device", path)

    shutil.rmtree(run / "frozen")
    for folder, kind in [(tmp_path / "new", onward.CheckpointError), (run, onward.UsageError)]:
        with at_each_operation(folder, fail), pytest.raises(kind, match=r"frozen weights .* No space left"):
            fit(folder)
        assert not stores(folder)
        fit(folder)
        assert_is_twin(folder, home)


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_explained_and_repaired_from_a_model_with_the_same_values(damage, run, home, capsys):
    damage(stores(run)[0])
    assert status_at(run)["damaged"] == ([] if damage is flip_a_byte else [1, 2])
    with pytest.raises(onward.CheckpointError, match=f"frozen weights.*{DAMAGE[damage]}"):
        onward.load_weights(run)

    before = contents(run)
    with pytest.raises(FrozenWeightsLost, match="model starts with other values") as error:
        fit(run, trainer=make_trainer(base=1))
    assert str(error.value).count(DAMAGE[damage]) == 1 and contents(run) == before

    fit(run)
    assert "written again from the model" in capsys.readouterr().err
    assert_is_twin(run, home)


def test_the_store_of_another_run_serves_only_if_it_has_the_same_weights(run, home, tmp_path):
    [store] = stores(run)
    fit(tmp_path / "other", 1, make_trainer(base=1))
    shutil.rmtree(store)
    shutil.copytree(stores(tmp_path / "other")[0], store)
    with pytest.raises(onward.CheckpointError, match="holds other weights"):
        onward.load_weights(run)
    shutil.rmtree(store)
    shutil.copytree(stores(home / "whole")[0], store)
    assert_same(onward.load_weights(run), onward.load_weights(home / "half"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, home):
    flip_a_byte(run / "checkpoints/2")
    flip_a_byte(stores(run)[0])
    fit(run)
    shutil.rmtree(run / "damaged/2-1")
    (run / "damaged").rmdir()
    assert_is_twin(run, home)


def test_a_store_that_is_deleted_during_training_is_written_again(run, home):
    def delete(context):
        if context.step == 3:
            shutil.rmtree(run / "frozen")

    fit(run, callbacks=[onward.Callback(delete, every=1)])
    assert_is_twin(run, home)


def test_a_store_is_kept_exactly_as_long_as_a_checkpoint_uses_it(run, home):
    [first] = stores(run)
    options = {"accept_changes": True}
    trainer = fit(run, 3, make_trainer(freeze="body/second"), **options)
    assert saved_steps(run) == [2, 3] and len(stores(run)) == 2
    assert_same(onward.load_weights(run, 2), onward.load_weights(home / "half"))
    assert_same(onward.load_weights(run, 3), weights_of(trainer))
    fit(run, 4, trainer)
    assert len(stores(run)) == 1 and not first.exists()
    trainer = fit(run, 6, make_trainer(freeze=[]), **options)
    assert not stores(run)
    assert_same(onward.load_weights(run), weights_of(trainer))


def test_starting_afresh_drops_the_old_store(run):
    [old] = stores(run)
    trainer = fit(run, 1, make_trainer(base=1), fresh=True)
    assert len(stores(run)) == 1 and not old.exists()
    assert_same(onward.load_weights(run), weights_of(trainer))


def test_a_run_or_one_of_its_checkpoints_loads_in_every_way(run, tmp_path):
    expected = onward.load_weights(run)
    assert expected["body/second"].tobytes() == make_model()["body"]["second"].tobytes()
    (tmp_path / "link").symlink_to(run / "checkpoints/2")
    with contextlib.chdir(run / "checkpoints"):
        for path in (run, run / "checkpoints/2", tmp_path / "link", "2", "../checkpoints/2"):
            assert_same(onward.load_weights(path), expected)
            for load in (onward.Trainer.restore, onward.Trainer.warm_start):
                trainer = make_trainer(base=1, freeze=[])
                load(trainer, path)
                assert_same(weights_of(trainer), expected)


def test_a_checkpoint_copied_by_itself_says_what_it_needs_and_a_saved_one_stands_alone(run, tmp_path):
    copy = shutil.copytree(run / "checkpoints/2", tmp_path / "shared/copy")
    trainer = make_trainer(base=1)
    message = f"needs its run's frozen weights, frozen/{stores(run)[0].name}.*whole run folder.*Trainer.save"
    for load in (onward.load_weights, trainer.restore, trainer.warm_start):
        with pytest.raises(onward.CheckpointError, match=message):
            load(copy)
    expected = onward.load_weights(run)
    trainer.restore(run)
    trainer.save(copy)
    shutil.rmtree(run)
    assert_same(onward.load_weights(copy), expected)
