"""One process's hold on a run folder, from taking its lock to recording how it stopped."""

import contextlib
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.format import write_checkpoint
from onward.checkpoint.progress import Progress
from onward.checkpoint.retention import CheckpointSettings, expendable
from onward.errors import CheckpointError, UsageError
from onward.logs.details import Details
from onward.logs.display import Display
from onward.logs.jsonl import Row, merge_by_step, read_rows
from onward.logs.logger import Writers
from onward.logs.settings import LogSettings
from onward.runs import resume
from onward.runs.background import BackgroundWork
from onward.runs.changes import compare
from onward.runs.destination import Destination
from onward.runs.folder import RunFolder
from onward.runs.lock import LOCK_NAME, Lock, in_use
from onward.runs.mirror.sync import MirrorSync
from onward.runs.record import RECORD_NAME, Record, RunState, timestamp
from onward.runs.resume import Resumption
from onward.utils.files import (
    DISK_REPAIR,
    appearing,
    discard,
    is_scratch,
    remove_atomically,
    scratch_path,
    sync_tree,
    write_atomically,
)


class Session:
    """`claim` at most fetches the run from its mirror, so that a run which is refused stays as it was."""

    def __init__(
        self, destination: Destination, record: Record, settings: CheckpointSettings, display: Display
    ) -> None:
        # Absolute, since the user's code may change the working folder.
        self.folder = RunFolder(destination.path.absolute())
        self.path = self.folder.path
        self.record = record
        self._destination = destination
        self._settings = settings
        self._display = display
        self._lock: Lock | None = None
        self._resumption: Resumption | None = None
        self._fresh = False
        self._saved: tuple[int, bool] | None = None
        self._writers = Writers(self.folder)
        self._saving = BackgroundWork()
        self._mirroring: MirrorSync | None = None

    @property
    def revision(self) -> int:
        return len(self.record.changes)

    def claim(self, fresh: bool, accept_changes: bool) -> Resumption | None:
        """Locks the folder if it holds a run, and finds the checkpoint to go on from."""
        named, fork = RunFolder(self._destination.path), self._destination.fork
        self.record.id = f"{self._destination.launch or uuid.uuid4().hex}/{self.path.name}"

        def is_retired(run_id: str | None) -> bool:
            """A restart repeats `--fresh`, which must spare what the first start began."""
            return fresh and run_id != self.record.id

        with self._writing(UsageError):
            named.check_available()
            if Record.read(named.path):
                self._lock = Lock(named.path)
            old = Record.read(named.path)
            if old and is_retired(old.id):
                resume.check_deletable(self._destination)
                self._fresh, old = True, None
            if self._is_behind_mirror(old, is_retired):
                old = self._fetch(accept_changes)
            if old and fork and not resume.is_fork_of(old, fork):
                raise UsageError(f"{named.path} already holds another run. Fork into a new folder.")
            if old:
                self._resumption = resume.resume_own(named, old, self.record, accept_changes)
                self.record.starts, self.record.id = old.starts, old.id or self.record.id
            elif fork:
                self._resumption = resume.resume_fork(fork, self.record)
        if self._resumption:
            self._inherit(self._resumption, deliberate=accept_changes or fork is not None)
        return self._resumption

    def _is_behind_mirror(self, own: Record | None, is_retired: Callable[[str | None], bool]) -> bool:
        if url := self._settings.mirror:
            self._mirroring = MirrorSync(url, self._settings.mirror_wait, self.folder, self._display)
        return self._mirroring is not None and self._mirroring.look(own, self.record, is_retired)

    def _fetch(self, accept_changes: bool) -> Record:
        assert self._mirroring is not None
        if not accept_changes:  # Before anything in the folder is replaced.
            changes = compare(self._mirroring.held_record(), self.record)
            repair = resume.ways_out(self.record, can_accept=True, is_mirrored=True)
            resume.refuse_harmful(changes, f"The run at {self._mirroring.mirror.url}", repair)
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or Lock(self.path)
        if self._fresh:
            self._empty()
        self._fresh = False
        self._mirroring.fetch()
        return self.folder.record()

    def _inherit(self, resumption: Resumption, deliberate: bool) -> None:
        old, step = resumption.record, resumption.progress.step
        self._saved = (step, resumption.progress.settled)
        self.record.latest_checkpoint = step
        self.record.forked_from = old.forked_from
        self.record.changes = old.changes + [
            {"step": step, "time": timestamp(), "key": change.key, "old": change.old, "new": change.new}
            for change in resumption.changes
            # Recording a change reopens a run that stopped early.
            if not change.harmless or (deliberate and resumption.progress.stop_reason)
        ]
        best = resumption.progress.best
        if best and best.step not in set(resumption.run.steps()) - set(resumption.damaged):
            resumption.progress.best = None  # A score is only worth defending with its weights.

    def begin(self, progress: Progress, log: LogSettings, data: dict[str, Any] | None) -> None:
        """Makes the folder what it was when `progress` was saved, and records this start."""
        self._data = data
        path, environment = self.folder.path, self.record.environment
        if self._mirroring:
            self._mirroring.claim(self.record)
        with self._writing(UsageError):
            if self._lock is None:
                self._create()
            assert self._lock is not None
            self._lock.sign()
            if self._fresh:
                self._empty()
            for step in self._resumption.damaged if self._resumption else ():
                self._set_aside(step)
            for litter in filter(is_scratch, [*path.iterdir(), *self.folder.checkpoints.glob("*")]):
                discard(litter)
            self.record.starts.append({"started": timestamp(), "from_step": progress.step, **environment})
            self.record.write(path)
            self._write_project()
            self.folder.checkpoints.mkdir(exist_ok=True)
            probe = scratch_path(self.folder.checkpoints / "probe")  # Fails now, not at the first save.
            probe.mkdir()
            probe.rmdir()
            self._retire(progress)
            first_step = progress.step + progress.settled if self._resumption else 0
            self._writers.open(log, first_step, self.record, self._display)
            self._writers.open_examples(first_step, progress.step + 1 if self._resumption else 0)
        if self._mirroring:
            self._mirroring.start()

    def _create(self) -> None:
        path = self.folder.path
        if self._resumption:
            path.parent.mkdir(parents=True, exist_ok=True)
            with appearing(path) as scratch:
                self._copy_parent(self._resumption, RunFolder(scratch))
        path.mkdir(parents=True, exist_ok=True)
        self._lock = Lock(path)
        if not self._resumption and not self.folder.is_vacant():  # Someone was quicker.
            raise in_use(path)

    def _copy_parent(self, resumption: Resumption, fork: RunFolder) -> None:
        assert self._destination.fork is not None
        parent, progress = resumption.run, resumption.progress
        for step in {progress.step, (progress.best or progress).step}:
            shutil.copytree(parent.checkpoint(step), fork.checkpoint(step))
        for log in filter(Path.exists, (parent.metrics, parent.texts)):
            shutil.copyfile(log, fork.path / log.name)
        for logs in filter(Path.exists, (parent.tensorboard, parent.examples)):
            shutil.copytree(logs, fork.path / logs.name)
        self.record.forked_from = {**resume.describe_fork(self._destination.fork), "step": progress.step}
        self.record.write(fork.path)
        sync_tree(fork.path)

    def _empty(self) -> None:
        # Checkpoints first, and the record never: a kill in between must leave a folder known as a run.
        if self.folder.checkpoints.exists():
            remove_atomically(self.folder.checkpoints)
        for entry in list(self.folder.path.iterdir()):
            if entry.name not in (RECORD_NAME, LOCK_NAME):
                discard(entry)

    def _set_aside(self, step: int) -> None:
        self.folder.damaged.mkdir(exist_ok=True)
        earlier = len(list(self.folder.damaged.glob(f"{step}-*")))
        self.folder.checkpoint(step).rename(self.folder.damaged / f"{step}-{earlier + 1}")

    def _write_project(self) -> None:
        if project := self._destination.project:
            for name, content in project.sources.items():
                (self.folder.source / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.folder.source / name, content)
            write_atomically(self.folder.config, project.config.encode())

    def log(self, row: Row) -> None:
        self._saving.check()
        with self._writing(CheckpointError):
            self._writers.write(row)

    def end_step(self, step: int, details: Details) -> None:
        with self._writing(CheckpointError):
            self._writers.end_step(step, details)

    def annotate(self, step: int, texts: Mapping[str, str]) -> None:
        with self._writing(CheckpointError):
            self._writers.annotate(step, texts)

    def log_examples(self, name: str, step: int, columns: Mapping[str, np.ndarray]) -> None:
        with self._writing(CheckpointError):
            self._writers.write_examples(name, {"step": step} | dict(columns))

    def save(self, snapshot: Callable[[], Mapping[str, np.ndarray]], progress: Progress) -> None:
        """Starts a save, unless this very moment is saved already. The one before must end first."""
        self.wait_for_save()
        if self._saved == (progress.step, progress.settled):
            return
        arrays, saved = snapshot(), progress.saved()

        def write() -> None:
            self._display.detail(f"saving step {saved['step']}")
            with self._writing(CheckpointError):
                self._writers.sync()  # A checkpoint must never be ahead of the logs.
                write_checkpoint(self.folder.checkpoint(saved["step"]), arrays, saved, self._data)
                self._saved = (saved["step"], saved["settled"])
                self.record.latest_checkpoint = saved["step"]
                self.record.write(self.folder.path)
                self._retire(Progress.from_saved(saved))
            self._display.detail(f"saved step {saved['step']}")
            if self._mirroring:
                self._mirroring.changed()

        self._saving.start(write)

    def wait_for_save(self) -> None:
        self._saving.wait()

    def _retire(self, progress: Progress) -> None:
        for step in expendable(self.folder.steps(), self._settings.keep, progress):
            self._display.detail(f"deleting step {step}")
            remove_atomically(self.folder.checkpoint(step))

    def history(self) -> list[Row]:
        return merge_by_step(read_rows(self.folder.metrics))

    def stop(self, state: RunState, reason: str | None, step: int) -> None:
        self._saving.wait(check=state != "failed")
        stop = {"stopped": timestamp(), "to_step": step, "state": state, "reason": reason}
        self.record.starts[-1].update(stop)
        self.record.state, self.record.reason = state, reason
        with self._writing(CheckpointError):
            self.record.write(self.folder.path)
        if self._mirroring:
            self._mirroring.changed()
        self._writers.stop(state)

    def wait_for_mirror(self, hurry: bool) -> bool:
        """Waits a moment for the last upload. True once there is no more to wait for."""
        return self._mirroring is None or self._mirroring.wait_a_moment(hurry)

    def close(self) -> None:
        def release() -> None:
            if self._mirroring:
                self._mirroring.close()
            self._writers.close()
            if self._lock:
                self._lock.release()

        self._saving.afterwards(release)

    @contextlib.contextmanager
    def _writing(self, kind: type[UsageError | CheckpointError]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = Path(error.filename) if isinstance(error.filename, str) else self.folder.path
            raise kind(f"Could not write to {where}: {error.strerror or error}. {DISK_REPAIR}") from error
