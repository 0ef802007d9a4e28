"""A run in a folder. In a group, the leader keeps it, and the other processes touch only their own shards."""

import contextlib
import functools
import math
import shlex
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.checkpoint.checkpointer import Checkpoint, Checkpointer
from onward.checkpoint.progress import Progress
from onward.checkpoint.restoring import OpenCheckpoint
from onward.checkpoint.retention import CheckpointSettings, expendable
from onward.engine.state import TrainState
from onward.errors import CheckpointError, OnwardError, UsageError
from onward.logs.backends.tracker import TrackedRun
from onward.logs.display import Display
from onward.logs.formatting import format_facts
from onward.logs.jsonl import Row
from onward.logs.logger import FolderLogger
from onward.logs.settings import LogSettings
from onward.runs.claim import Claim
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.locate import download_if_left
from onward.runs.mirror.store import Unreachable
from onward.runs.mirror.sync import MirrorSync
from onward.runs.record import RunState, timestamp
from onward.runs.repair import FrozenWeightsLost, Repairer
from onward.runs.run import Run
from onward.utils.distributed import ProcessGroup
from onward.utils.files import remove_atomically, reporting_disk_errors
from onward.utils.mailbox import Mailbox


class FolderRun(Run):
    """A run that outlives its process. A single process is a group of one, which sends nothing."""

    def __init__(
        self,
        claim: Claim,
        checkpointer: Checkpointer,
        saving: CheckpointSettings,
        logging: LogSettings,
        group: ProcessGroup,
        display: Display,
    ) -> None:
        super().__init__(claim.record, checkpointer)
        self._claim = claim
        self._folder = claim.folder
        self._saving = saving
        self._logging = logging
        self._group = group
        self._display = display
        self._mirror: MirrorSync | None = None
        self._saved: tuple[int, bool] | None = None  # The step, and whether its tasks were done.
        self._damaged: dict[int, str] = {}
        # Callbacks run in every process. What they write is kept once.
        self._scratch = None if group.is_leader else tempfile.TemporaryDirectory(prefix="onward-")
        facts = {key: str(value) for key, value in self.record.settings.items()}
        self.config = claim.project.config if claim.project else format_facts(facts)
        self.name = str(claim.destination.path)
        self.path = Path(self._scratch.name) if self._scratch else claim.folder.path

    def resume(self, current: Checkpoint) -> Checkpoint | None:
        own_step = current.state.step
        if self._claim.fresh and own_step:
            problem = (
                f"this trainer has already trained for {own_step} steps, and deleting the run won't undo "
                "them."
            )
            raise UsageError(f"{problem} Build a new Trainer to start over.", "fresh")
        found = self._group.from_leader(self._find_checkpoints)
        if found is None:
            self._check_no_other_has_the_run()
            return None
        saved = self._open_newest_whole(current.state, **found)
        progress = saved.progress or Progress(saved.step)
        if own_step > progress.step:
            warning = (
                f"The trainer was at step {own_step:,}, and is reset to the run's checkpoint at step "
                f"{progress.step:,}."
            )
            self._display.warn(warning)
        taken_over = self._group.from_leader(lambda: self._take_over(progress, found["problems"]))
        self.revision, whole, earlier_bases = taken_over
        progress.bases = progress.bases or earlier_bases  # Checkpoints of format 2 have none.
        if progress.best and progress.best.step not in whole:
            progress.best = None  # A score is only worth defending with its weights.
        self._saved = (progress.step, progress.tasks_done)
        state = saved.load()
        # The seed is a setting, and a change to it has been accepted by now.
        state = state.replace(counters=state.counters | {"seed": current.state.counters["seed"]})
        return Checkpoint(state, saved.schema, progress)

    def start(self, progress: Progress) -> None:
        self._group.from_leader(lambda: self._start(progress))
        if not self._group.is_leader:
            with contextlib.suppress(UsageError):  # The leader then uploads everything.
                self._open_mirror()
        all_can_upload = all(self._group.gather(self._mirror is not None))
        mailbox = Mailbox.open(self._folder.path, self._group) if all_can_upload else None
        if self._mirror:
            self._mirror.start(self._group, mailbox)

    def save(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.progress
        assert progress is not None
        # If the save before has failed, this one would delete the checkpoints that it was to replace.
        self.checkpointer.wait()
        if self._saved == (progress.step, progress.tasks_done):
            return
        self._display.detail(f"saving step {progress.step}")
        around = self._committing(progress.step, progress.protected_steps())
        self.checkpointer.save_async(self._folder.checkpoint(progress.step), checkpoint, around)
        self._saved = (progress.step, progress.tasks_done)

    def stop(self, state: RunState, reason: str | None, step: int, alone: bool = False) -> None:
        if alone:
            self.checkpointer.abandon()
            if self._group.is_leader:
                self._stop(state, reason, step)
            return
        try:
            self.checkpointer.wait()
        except OnwardError:
            if state != "failed":
                raise
        self._group.from_leader(lambda: self._stop(state, reason, step))

    def wait_for_mirror(self, hurry: bool) -> bool:
        mirror = self._mirror
        seconds_stalled = min(self._group.gather(mirror.sender.seconds_stalled() if mirror else math.inf))

        def wait() -> bool:
            return mirror is None or mirror.wait_a_moment(hurry, seconds_stalled)

        return bool(self._group.from_leader(wait))

    def check_mirror(self) -> None:
        self._group.from_leader(self._mirror.check_uploaded if self._mirror else lambda: None)

    def history(self) -> list[Row]:
        return list(self._group.from_leader(self.logger.history))

    def how_to_go_on(self) -> str:
        destination = self._claim.destination
        if self._claim.project is None:
            return f"The run is saved in {destination.path}. To resume, call fit with the same arguments."
        command = shlex.join(["onward", "resume", str(destination.path), *destination.flags])
        return f"The run is saved. To resume: {command}"

    def close(self) -> None:
        def release() -> None:
            self.logger.close()
            if self._mirror:
                self._mirror.close()
            self._claim.release()

        self.checkpointer.close(then=release)
        if self._scratch:
            self._scratch.cleanup()

    def _open_mirror(self) -> None:
        if self._saving.mirror:
            self._mirror = MirrorSync(
                self._saving.mirror, self._saving.mirror_wait, self._folder, self._display
            )

    def _check_no_other_has_the_run(self) -> None:
        """Without a shared disk, process 0 may be on another machine after a restart, as on a TPU pod."""
        if self._group.size == 1 or self._claim.fresh:
            return
        machines = self._group.gather(socket.gethostname() if self._folder.steps() else None)
        for index, machine in enumerate(machines):
            if index and machine and not machines[0]:
                raise UsageError(
                    f"{self.name} has checkpoints on {machine}, the machine of process {index}, but not on "
                    "that of process 0. Move the folder there, or keep it on a shared disk. With "
                    "checkpoint.mirror, any machine can resume the run."
                )

    def _open_newest_whole(
        self, like: TrainState, source: str, steps: list[int], is_new_fork: bool, problems: list[str]
    ) -> OpenCheckpoint:
        repair = self._claim.ways_out()
        if self._claim.destination.fork:
            repair = (
                "A fork must keep the shapes of the original run's arrays. Train a new run for this change."
            )
        repairer = Repairer(self.checkpointer, self._mirror, self._group, self._display)
        open_checkpoint = self.checkpointer.open if is_new_fork else repairer.open  # A parent is only read.
        run = RunFolder(source)
        for step in steps:
            folder = run.checkpoint(step)
            try:
                self._group.from_leader(functools.partial(_download_if_left, run, step))
                saved = open_checkpoint(folder, like, repair)
                if saved.step == step:
                    return saved
                raise CheckpointError(f"The checkpoint {folder} is misnamed: it holds step {saved.step:,}.")
            except CheckpointError as error:
                if is_new_fork:  # It was asked for by name, so no other will do.
                    raise
                self._damaged[step] = str(error)
        listed = "".join(f"\n  {problem}" for problem in self._with_damage(problems))
        problem = f"{source} has no intact checkpoint to resume from:{listed}"
        if repairer.lost:
            advice = (
                "Restore that folder from a copy, or from another run that froze the same weights. If you "
                "have changed the number of processes, resume once with the earlier number."
            )
            raise FrozenWeightsLost(f"{problem}\n{advice} {self._claim.ways_out()}")
        raise CheckpointError(f"{problem}\nRestore one from a copy. {self._claim.ways_out()}")

    def _with_damage(self, problems: list[str]) -> list[str]:
        """Adds what is wrong with the checkpoints. Damage that several of them share is said once."""
        return list(dict.fromkeys([*problems, *self._damaged.values()]))

    # Only the leader runs the methods below.

    def _find_checkpoints(self) -> dict[str, Any] | None:
        claim = self._claim
        self._open_mirror()
        with reporting_disk_errors(self._folder.path, UsageError):
            steps = claim.find_checkpoints(self._mirror)
            if steps is None:
                return None
            lost = None if claim.is_new_fork else claim.source.lost_step()
        problems = [] if lost is None else [f"The checkpoint {claim.source.checkpoint(lost)} is missing."]
        source = str(claim.source.path)
        return {"source": source, "steps": steps, "is_new_fork": claim.is_new_fork, "problems": problems}

    def _take_over(self, progress: Progress, problems: list[str]) -> tuple[int, list[int], dict[str, str]]:
        """Returns the run's revision, the steps whose checkpoints seem intact, and its oldest bases."""
        source = self._claim.source
        if problems or self._damaged:
            said = " ".join(self._with_damage(problems))
            aside = f" Damaged checkpoints are moved to {source.damaged}." if self._damaged else ""
            self._display.warn(f"{said} Resuming from step {progress.step:,} instead.{aside}")
        for notice in self._claim.inherit(progress):
            self._display.warn(notice)
        whole = [step for step in source.kept_steps() if step not in self._damaged]
        return len(self.record.changes), whole, self.record.format_2_bases

    def _start(self, progress: Progress) -> None:
        if self._mirror:
            self._mirror.claim(self.record)
        is_resumed = self._saved is not None
        first_step = progress.first_step_to_log if is_resumed else 0
        first_update = progress.step + 1 if is_resumed else 0
        key = digest(str(self.record.id).encode())[:20]
        tracked = TrackedRun(key, self._folder.path.name, self.record.settings)
        with reporting_disk_errors(self._folder.path, UsageError):
            self._claim.prepare(progress, list(self._damaged))
            self._delete_old(progress.protected_steps())
            self._bring_along()
            self.logger = FolderLogger(
                self._folder, self._logging, tracked, self._display, first_step, first_update
            )

    def _bring_along(self) -> None:
        """Downloads the checkpoints that were left in an earlier mirror, so that a new one gets them too."""
        for step in self.record.in_mirror:
            if self._mirror and self._mirror.lacks(step):
                try:
                    download_if_left(self._folder, step)
                except CheckpointError as error:
                    self._display.warn(f"{error} The run's present mirror won't have that checkpoint.")

    @contextlib.contextmanager
    def _committing(self, step: int, protected: set[int]) -> Iterator[None]:
        """Surrounds the commit of a checkpoint, on the checkpointer's thread."""
        with reporting_disk_errors(self._folder.path):
            self.logger.sync()  # A checkpoint must never be ahead of the logs.
            yield
            self.record.latest_checkpoint = step
            self.record.write(self._folder.path)
            self._delete_old(protected)
        self._display.detail(f"saved step {step}")
        if self._mirror:
            self._mirror.changed()

    def _delete_old(self, protected: set[int]) -> None:
        steps = sorted({*self._folder.steps(), *self.record.in_mirror})
        for step in expendable(steps, self._saving.keep, protected):
            self._display.detail(f"deleting step {step}")
            if step in self.record.in_mirror:  # The next upload then deletes it there.
                self.record.in_mirror.remove(step)
                self.record.write(self._folder.path)
            if self._folder.checkpoint(step).exists():
                remove_atomically(self._folder.checkpoint(step))
        for store in self._folder.unused_stores():
            remove_atomically(store)

    def _stop(self, state: RunState, reason: str | None, step: int) -> None:
        self.record.starts[-1].update(stopped=timestamp(), to_step=step, state=state, reason=reason)
        self.record.state = state
        self.record.reason = reason
        with reporting_disk_errors(self._folder.path):
            self.record.write(self._folder.path)
        if self._mirror:
            self._mirror.changed()
        self.logger.stop(state)


def _download_if_left(run: RunFolder, step: int) -> None:
    try:
        download_if_left(run, step)
    except Unreachable as error:  # The checkpoint may well be whole, so it must not count as damaged.
        raise OnwardError(f"{error} It has the checkpoint to resume from, so try again later.") from None
