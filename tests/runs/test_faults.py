"""A fault, and a kill, at each file operation of a save."""

import contextlib
import errno
import gc
import itertools
import os
import shutil
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest

import onward
from tests.support import (
    blobs,
    fingerprint_of,
    finish,
    line_trainer,
    logged,
    read_checkpoint,
    record_of,
    saved_steps,
    start,
    write_checkpoint,
)

EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.fsync"}
_watchers = []
sys.addaudithook(lambda event, arguments: _watchers and event in EVENTS and _watchers[0](event, arguments))


@contextlib.contextmanager
def at_each_operation(folder, act):
    """Calls `act(number, event, path)` before each operation under `folder`, Orbax's own included."""
    count, inside, lock, fsync = itertools.count(), threading.local(), threading.Lock(), os.fsync

    def watch(event, arguments):
        path = str(arguments[0])
        by_descriptor = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (
            (path.startswith(str(folder)) or by_descriptor)
            and not reads
            and not getattr(inside, "act", False)
        ):
            inside.act = True
            try:
                with lock:
                    act(next(count), event, path)
            finally:
                inside.act = False

    def audited_fsync(descriptor):
        sys.audit("os.fsync", names[descriptor])
        fsync(descriptor)

    names, open_file = {}, os.open

    def named_open(path, *arguments, **options):
        names[descriptor := open_file(path, *arguments, **options)] = path
        return descriptor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", audited_fsync)
        patch.setattr(os, "open", named_open)
        _watchers.append(watch)
        try:
            yield
        finally:
            _watchers.clear()


class Job:
    """Steps 1 to 3 are saved already. Step 4 makes one more save, which retires step 2."""

    def __init__(self, home):
        self.trainer = line_trainer()  # One for every attempt, as each restores it, so that it compiles once.
        self.start, self.whole = home / "start", home / "whole"
        self.fit(self.start, 3)
        self.fit(shutil.copytree(self.start, self.whole), 4)

    def fit(self, out, duration=4, **options):
        settings = {"log": {"every": 1}, "checkpoint": {"every": 1, "keep": 2}, "verbose": 0}
        self.trainer.fit(blobs(), batch_size=8, duration=duration, out=out, **settings, **options)

    def assert_recovers(self, run):
        steps = [int(path.name) for path in (run / "checkpoints").glob("[0-9]*")]
        assert 3 in steps and (2 in steps or 4 in steps)
        for step in steps:
            assert read_checkpoint(run / "checkpoints" / str(step))["counters/step"] == step
        self.fit(run)
        assert (fingerprint_of(run), logged(run)) == (fingerprint_of(self.whole), logged(self.whole))
        assert (saved_steps(run), record_of(run)["state"]) == ([3, 4], "finished")
        assert not list(run.rglob("*.partial")) and not (run / "damaged").exists()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"))


at_some_and_at_all = pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.slow)])


@at_some_and_at_all
def test_a_kill_before_any_operation_leaves_a_run_that_recovers(stride, job, tmp_path):
    run = shutil.copytree(job.start, tmp_path / "run")

    def photograph(number, event, path):
        with contextlib.suppress(shutil.Error):  # Orbax's native threads may rename a file meanwhile.
            shutil.copytree(run, tmp_path / f"image-{number:03}")

    with at_each_operation(run, photograph):
        job.fit(run)
    images = sorted(tmp_path.glob("image-*"))
    assert len(images) > 50
    for image in images[::stride]:
        job.assert_recovers(image)


@at_some_and_at_all
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # Orbax drops its own on a failure.
def test_a_fault_at_any_operation_is_reported_and_harms_nothing(stride, job, tmp_path):
    reported = 0
    for target in itertools.count(step=stride):
        run, hits = shutil.copytree(job.start, tmp_path / str(target)), []

        def fail(number, event, path, target=target, hits=hits):
            if number == target:
                hits.append((event, Path(path).exists()))
                raise OSError(errno.ENOSPC, "No space left on device", path)

        try:
            with at_each_operation(run, fail):
                job.fit(run)
        except onward.OnwardError as error:
            assert "No space left" in str(error)
            reported += 1
        else:
            assert hits in ([], [("os.mkdir", True)], [("os.remove", False)])  # It had nothing to do.
        was_deleting = any(event in ("os.remove", "os.rmdir") for event, _ in hits)
        assert was_deleting or not list(run.rglob("*.partial")), hits
        job.assert_recovers(run)
        if not hits:
            break
    assert reported > 50 // stride
    with (
        warnings.catch_warnings()
    ):  # A failed save leaves coroutines of Orbax's, which would fail a later test.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        gc.collect()


def test_everything_is_synced_before_the_checkpoint_appears_and_before_an_old_one_goes(job, tmp_path):
    run, events = shutil.copytree(job.start, tmp_path / "run"), []
    with at_each_operation(run, lambda number, event, path: events.append((event, Path(path)))):
        job.fit(run)
    scratch = run / "checkpoints/.4.partial"
    appears, goes = events.index(("os.rename", scratch)), events.index(("os.rename", run / "checkpoints/2"))
    synced = {path for event, path in events[:appears] if event == "os.fsync"}
    store = {
        scratch / path.relative_to(run / "checkpoints/4") for path in run.glob("checkpoints/4/arrays-a/**/*")
    }
    assert store and store | {scratch, scratch / ".manifest.json.partial", run / "metrics.jsonl"} <= synced
    assert ("os.fsync", run / "checkpoints") in events[appears:goes]


@pytest.mark.slow
def test_replacing_a_checkpoint_leaves_the_old_or_the_new_at_every_moment(tmp_path):
    folder, found = tmp_path / "saved", []
    write_checkpoint(folder, {"counters/step": np.array(1)})

    def photograph(number, event, path):
        with contextlib.suppress(shutil.Error):
            shutil.copytree(folder, tmp_path / f"image-{number:03}")

    with at_each_operation(folder, photograph):
        write_checkpoint(folder, {"counters/step": np.array(2)})
    for image in sorted(tmp_path.glob("image-*")):
        found.append(int(read_checkpoint(image)["counters/step"]))
        write_checkpoint(image, {"counters/step": np.array(3)})
        assert len(list(image.iterdir())) == 2
    assert found == sorted(found) and set(found) == {1, 2}


LIMITED = """
import resource, signal, sys, numpy as np, optax, onward

def limit(run):
    if run.step == 2:  # From here on, the kernel refuses large files as a full disk would.
        while not (run.folder / "checkpoints/1").exists():
            pass
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

model = {"w": np.random.default_rng(0).normal(size=100_000)}
trainer = onward.Trainer(model, lambda model, batch: model["w"] ** 2, optax.sgd(1.0))
try:
    trainer.fit({"x": np.ones(4)}, batch_size=1, duration=int(sys.argv[2]), out=sys.argv[1], verbose=0,
                checkpoint={"every": 1}, callbacks=[onward.Callback(limit, every=1)])
except onward.CheckpointError as error:
    sys.exit(f"{trainer.steps_done} {error}")
"""


@pytest.mark.slow
@pytest.mark.parametrize("duration", [2, 50])
def test_a_write_that_the_kernel_refuses_is_reported_by_the_next_save_or_the_exit(duration, tmp_path):
    _, err = finish(start(sys.executable, "-c", LIMITED, tmp_path, duration), code=1)
    assert (
        f"checkpoints/2: {os.strerror(errno.EFBIG)}. Free some disk space" in err and "Traceback" not in err
    )
    assert err.splitlines()[-1].split()[0] == str(min(duration, 3))
    assert (saved_steps(tmp_path), record_of(tmp_path)["state"]) == ([1], "failed")
    assert onward.load_weights(tmp_path)["w"].shape == (100_000,)


def test_a_backslash_in_the_path_is_refused_before_anything_is_written(job, tmp_path):
    folder, before = tmp_path / "runs\\first", set(tmp_path.iterdir())
    for write in (job.fit, line_trainer().save):
        with pytest.raises(onward.UsageError, match="contains a backslash"):
            write(folder)
    assert set(tmp_path.iterdir()) == before
    with pytest.raises(onward.UsageError, match="contains a backslash"):
        onward.load_weights(shutil.copytree(job.start, folder))


def test_an_unwritable_folder_is_found_before_the_first_update(job, tmp_path):
    (tmp_path / "file").touch()
    trainer = line_trainer()
    with pytest.raises(onward.UsageError, match="Could not write to"):
        trainer.fit(blobs(), batch_size=8, duration=9, out=tmp_path / "file/run")
    assert trainer.steps_done == 0

    def deny(number, event, path):  # Permissions don't bind root, who may be running this.
        raise PermissionError(errno.EACCES, "Permission denied", path)

    run = shutil.copytree(job.start, tmp_path / "run")
    with (
        at_each_operation(run / "checkpoints", deny),
        pytest.raises(onward.UsageError, match="Permission denied"),
    ):
        job.fit(run)
    assert job.trainer.steps_done == 3


@pytest.mark.slow
def test_open_files_threads_and_arrays_stay_flat_over_200_saves(tmp_path):
    import jax

    process, samples = psutil.Process(), []

    def sample(run):
        gc.collect()
        samples.append(
            (process.num_fds(), threading.active_count(), len(jax.live_arrays()), len(gc.get_objects()))
        )

    options = {"checkpoint": {"every": 1}, "callbacks": [onward.Callback(sample, every=5)], "verbose": 0}
    line_trainer().fit(blobs(), batch_size=8, duration=200, out=tmp_path, **options)
    early, late = np.min(samples[4:14], axis=0), np.min(samples[-10:], axis=0)
    assert (late - early <= [4, 4, 0, 1000]).all(), (early, late)
