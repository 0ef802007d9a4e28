"""Takes hold of a run folder, decides how its run starts, and then makes the folder ready for that."""

import contextlib
import functools
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from onward.checkpoint.progress import Progress
from onward.errors import UsageError, listing
from onward.runs import sources
from onward.runs.changes import CHECKSUM, Change, compare, evaluation_bases, with_current_checksums
from onward.runs.environment import edited_code, environment_notices
from onward.runs.folder import RunFolder
from onward.runs.locate import download_if_left, find_checkpoint
from onward.runs.lock import LOCK_NAME, Lock, in_use
from onward.runs.mirror.sync import MirrorSync
from onward.runs.project import Destination, Fork, Project
from onward.runs.record import RECORD_NAME, Record, timestamp
from onward.settings import Settings
from onward.utils.files import (
    appearing,
    discard,
    is_scratch,
    remove_atomically,
    scratch_path,
    sync_tree,
    write_atomically,
)

_OTHER_ROWS = (
    "If the data is unchanged, an earlier Onward read other rows from it. To read those rows again, set "
    "`split: all`, `footer: false`, `quotes: true` or `missing` next to its path."
)


class Claim:
    """One start's hold on a run folder. In a group, only the leader acts on it.

    `find_checkpoints` at most fetches the run from its mirror, so that a run which is refused stays as it
    was. `prepare` does the writing.

    Args:
        destination: The folder, and any fork to make in it.
        record: The record of the run that is about to start.
        project: The config that it was built from, if any.
        declared: The declarations of the record's settings.
        fresh: Whether to delete the run that is there.
        accept_changes: Whether to go on with settings that affect the weights.
        format_2_checksums: Returns the datasets' checksums as format 2 recorded them.
    """

    def __init__(
        self,
        destination: Destination,
        record: Record,
        project: Project | None,
        declared: type[Settings],
        fresh: bool,
        accept_changes: bool,
        format_2_checksums: Callable[[], Mapping[str, str | None]],
    ) -> None:
        self.destination = destination
        self.record = record
        self.project = project
        self.fresh = fresh
        # It is absolute, since the user's code may change the working folder.
        self.folder = RunFolder(destination.path.absolute())
        self.source = RunFolder(destination.path)  # Whose checkpoints to go on from: a new fork's parent's.
        self.is_new_fork = False
        self._declared = declared
        self._accept_changes = accept_changes
        self._format_2_checksums = functools.cache(format_2_checksums)
        self._is_finished = False
        self._lock: Lock | None = None
        self._must_empty = False
        self._old: Record | None = None
        self._changes: list[Change] = []

    def find_checkpoints(self, mirror: MirrorSync | None) -> list[int] | None:
        """Locks the folder if it holds a run, and returns the steps to go on from, the best choice first.

        Returns:
            Steps of `source`, or None if the run is new.

        Raises:
            UsageError: The folder is in use, holds something else, or was trained with other settings.
        """
        self.record.id = f"{self.destination.launch or uuid.uuid4().hex}/{self.folder.path.name}"
        self.source.check_available()
        if Record.read(self.source.path):
            self._lock = Lock(self.source.path)
        old = Record.read(self.source.path)
        if old and self._is_retired(old.id):
            self._check_deletable()
            self._must_empty = True
            old = None
        if mirror and mirror.look(old, self.record, self._is_retired):
            old = self._fetch(mirror)

        fork = self.destination.fork
        if old is None:
            return [self._find_fork(fork)] if fork else None
        # The same command may repeat a fork, which then goes on even after the parent's checkpoint is gone.
        if fork and not fork.to_json().items() <= (old.forked_from or {}).items():
            raise UsageError(f"{self.source.path} already holds another run. Fork into a new folder.")
        self.record.starts = old.starts
        self.record.id = old.id or self.record.id
        self.record.in_mirror = list(old.in_mirror)
        self.record.fetched_from = old.fetched_from
        steps = self.source.kept_steps()
        if not steps and old.latest_checkpoint is None:
            return None
        self._old = old
        self._changes = self._compare(old, str(self.source.path), is_mirrored=mirror is not None)
        return steps[::-1]

    def inherit(self, progress: Progress) -> list[str]:
        """Carries the earlier record's history into the new one. Returns what the user should be told."""
        old = self._old
        assert old is not None
        step = progress.step
        self.record.latest_checkpoint = step
        self.record.forked_from = old.forked_from
        self.record.changes = list(old.changes)
        self.record.format_2_bases = evaluation_bases(old.settings) if old.format < 3 else old.format_2_bases
        # Recording a change reopens a run that stopped early.
        reopens = progress.stop_reason and (self._accept_changes or self.destination.fork)
        for change in self._changes:
            if reopens or not change.harmless:
                entry = {"key": change.key, "old": change.old, "new": change.new}
                self.record.changes.append({"step": step, "time": timestamp(), **entry})
        # The notice on an extended run explains a stretched schedule better than one sample of it does.
        shown = [change for change in self._changes if not (change.harmless and change.is_of_schedule)]
        notices = [f"Changed from step {step:,} on: {change}" for change in shown]
        if self.record.total_steps > old.total_steps and self.record.schedule:
            notices.append(
                f"The run was extended ({old.total_steps:,} -> {self.record.total_steps:,} steps), and its "
                "learning rate follows a schedule. If the schedule depends on the duration, the result will "
                "differ from a run that had this duration from the start."
            )
        stays_stopped = progress.stop_reason is not None and len(self.record.changes) <= progress.revision
        self._is_finished = not self.is_new_fork and (step >= self.record.total_steps or stays_stopped)
        notices += environment_notices(old.environment, self.record.environment)
        return notices + self._notice_edited_code(old)

    def _notice_edited_code(self, old: Record) -> list[str]:
        names = edited_code(old.environment, self.record.environment)
        if old.format < 3 and not self.project:  # It recorded only the loss and the model's class.
            names = [name for name in names if name in old.environment["code"] and name != "<lambda>"]
        outside = (old.project or {}).get("outside", {})
        outside_now = (self.record.project or {}).get("outside", {})
        names += [path for path, known in outside.items() if outside_now.get(path, known) != known]
        if not names:
            return []
        changed = f"Your code has changed since this run was last trained ({listing(names)})."
        if not self._is_finished:
            return [f"{changed} The new code is used from here on."]
        if old.format >= 3 or self.project:
            self.record.environment["code"] = old.environment["code"]
        if self.record.project:
            self.record.project["outside"] = outside
        return [f"{changed} The run has finished, so nothing is trained with the new code. {self.ways_out()}"]

    def prepare(self, progress: Progress, damaged: list[int]) -> None:
        """Creates or tidies the folder, and records this start in it."""
        folder = self.folder
        if self._lock is None:
            self._lock = self._create(progress)
        self._lock.sign()
        if self._must_empty:
            self._empty()
        for step in damaged:
            folder.damaged.mkdir(exist_ok=True)
            earlier = len(list(folder.damaged.glob(f"{step}-*")))
            with contextlib.suppress(FileNotFoundError):  # It was left in a mirror, which has lost it.
                folder.checkpoint(step).rename(folder.damaged / f"{step}-{earlier + 1}")
        self.record.in_mirror = [step for step in self.record.in_mirror if step not in damaged]
        entries = [*folder.path.iterdir(), *folder.checkpoints.glob("*"), *folder.frozen.glob("*")]
        for litter in filter(is_scratch, entries):
            discard(litter)
        if self.project and self._old:
            self._keep_earlier_code(self.project, progress.step)
        self.record.starts.append(
            {"started": timestamp(), "from_step": progress.step, **self.record.environment}
        )
        self.record.write(folder.path)
        if self.project:
            if not (self._is_finished and sources.is_edited(folder, self.project.sources)):
                sources.write_sources(folder, self.project.sources)
            write_atomically(folder.config, self.project.config.encode())
        folder.checkpoints.mkdir(exist_ok=True)
        probe = scratch_path(folder.checkpoints / "probe")  # It fails now, and not at the first save.
        probe.mkdir()
        probe.rmdir()

    def _keep_earlier_code(self, project: Project, step: int) -> None:
        sources.rewind(self.folder, step)
        has_other_settings = not all(change.harmless for change in self._changes)
        if has_other_settings or sources.is_edited(self.folder, project.sources):
            sources.set_aside(self.folder, step, self.folder)

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def ways_out(self, can_accept: bool = False, is_mirrored: bool = False) -> str:
        """What a user can do about a run that can't go on as it is."""
        fresh = "onward train --fresh" if self.project else "fresh=True"
        out = "--out" if self.project else "out="
        accept = "--accept-changes" if self.project else "accept_changes=True"
        if is_mirrored:
            out += " and checkpoint.mirror"
        accepting = f" To resume with the change, and record it, use {accept}." if can_accept else ""
        return (
            f"To delete the run and start over, use {fresh}. To keep it and start a new run, give another "
            f"{out}.{accepting}"
        )

    def _is_retired(self, run_id: str | None) -> bool:
        """A restart repeats `--fresh`, which must spare what the first start began."""
        return self.fresh and run_id != self.record.id

    def _check_deletable(self) -> None:
        """Starting afresh deletes a run, and nothing else that the user would miss."""
        folder = self.folder.path.resolve()
        inputs = self.project.inputs if self.project else []
        precious = [path for path in [Path.cwd(), *inputs] if path.resolve().is_relative_to(folder)]
        precious += [record.parent for record in folder.glob("*/**/run.json") if Record.read(record.parent)]
        if precious:
            problem = f"Deleting {self.destination.path} to start over would also delete {precious[0]}."
            raise UsageError(f"{problem} Move that out of the run folder, or choose another folder.")

    def _compare(self, old: Record, subject: str, is_mirrored: bool) -> list[Change]:
        """The changed settings. Those that affect the weights are refused, unless the user accepts them."""
        changes = self._changes_since(old)
        harmful = "".join(f"\n  {change}" for change in changes if not change.harmless)
        if harmful and not self._accept_changes:
            problem = (
                f"{subject} was trained with different settings, and the change would affect its weights:"
            )
            if old.format < 3 and CHECKSUM in harmful:
                harmful += f"\n{_OTHER_ROWS}"
            raise UsageError(f"{problem}{harmful}\n{self.ways_out(True, is_mirrored)}")
        return changes

    def _changes_since(self, old: Record) -> list[Change]:
        if old.format < 3:
            old.settings = with_current_checksums(old, self.record, self._format_2_checksums())
        if old.format < 4:  # Its default was the opposite, and a default isn't recorded.
            was_deterministic = old.settings.pop("deterministic", False)
            if not was_deterministic and "deterministic" in self.record.settings:
                old.settings["deterministic"] = False
        return compare(old, self.record, self._declared)

    def _fetch(self, mirror: MirrorSync) -> Record:
        if not self._accept_changes:  # The refusal comes before anything in the folder is replaced.
            self._compare(mirror.held_record(), f"The run at {mirror.mirror.url}", is_mirrored=True)
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self._lock = self._lock or Lock(self.folder.path)
        if self._must_empty:
            self._empty()
        mirror.fetch()
        return self.folder.record()

    def _find_fork(self, fork: Fork) -> int:
        self.is_new_fork = True
        self.source = RunFolder(fork.run)
        self._old = self.source.record()
        step = int(find_checkpoint(self.source.path, fork.checkpoint).name)
        if step > self.record.total_steps:
            problem = (
                f"the fork starts at step {step}, which is after the end of this duration. The duration is "
                "the total length of the run, so increase it."
            )
            raise UsageError(problem, "duration")
        # A fork is made to try something else, so it takes any change.
        self._changes = self._changes_since(self._old)
        return step

    def _create(self, progress: Progress) -> Lock:
        path = self.folder.path
        if self.is_new_fork:
            path.parent.mkdir(parents=True, exist_ok=True)
            with appearing(path) as scratch:
                self._copy_parent(progress, RunFolder(scratch))
        path.mkdir(parents=True, exist_ok=True)
        lock = Lock(path)
        if not self.is_new_fork and not self.folder.is_vacant():  # Someone was quicker.
            lock.release()
            raise in_use(path)
        return lock

    def _copy_parent(self, progress: Progress, fork: RunFolder) -> None:
        assert self.destination.fork is not None
        parent = self.source
        steps = {progress.step, (progress.best or progress).step}
        for step in steps:
            download_if_left(parent, step)
        for store in filter(Path.exists, parent.stores_of(steps)):
            shutil.copytree(store, fork.frozen / store.name)
        for step in steps:
            shutil.copytree(parent.checkpoint(step), fork.checkpoint(step))
            sources.set_aside(parent, step, fork)
        for log in filter(Path.exists, (parent.metrics, parent.texts)):
            shutil.copyfile(log, fork.path / log.name)
        for logs in filter(Path.exists, (parent.tensorboard, parent.examples)):
            shutil.copytree(logs, fork.path / logs.name)
        self.record.forked_from = {**self.destination.fork.to_json(), "step": progress.step}
        self.record.write(fork.path)
        sync_tree(fork.path)

    def _empty(self) -> None:
        # Checkpoints go first, and the record never: a kill in between must leave a folder known as a run.
        if self.folder.checkpoints.exists():
            remove_atomically(self.folder.checkpoints)
        for entry in list(self.folder.path.iterdir()):
            if entry.name not in (RECORD_NAME, LOCK_NAME):
                discard(entry)
        self._must_empty = False
