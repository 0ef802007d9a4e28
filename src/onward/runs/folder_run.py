"""A run in a folder. In a group, the leader alone reads and writes it, and tells the other processes."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.checkpoint.checkpointer import Checkpoint, Checkpointer
from onward.checkpoint.progress import Progress
from onward.checkpoint.retention import CheckpointSettings, expendable
from onward.engine.state import TrainState
from onward.errors import CheckpointError, UsageError
from onward.logs.backends.tracker import TrackedRun
from onward.logs.display import Display
from onward.logs.formatting import format_facts
from onward.logs.jsonl import Row
from onward.logs.logger import FolderLogger
from onward.logs.settings import LogSettings
from onward.runs.claim import Claim
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.record import RunState, timestamp
from onward.runs.repair import FrozenWeightsLost, Repairer
from onward.runs.run import Run
from onward.utils.distributed import ProcessGroup
from onward.utils.files import remove_atomically, reporting_disk_errors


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
            return None
        state, schema, progress = self._restore_newest_whole(current.state, **found)
        progress = progress or Progress(state.step)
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
        # The seed is a setting, and a change to it has been accepted by now.
        state = state.replace(counters=state.counters | {"seed": current.state.counters["seed"]})
        return Checkpoint(state, schema, progress)

    def start(self, progress: Progress) -> None:
        self._group.from_leader(lambda: self._start(progress))

    def save(self, checkpoint: Checkpoint) -> None:
        progress = checkpoint.progress
        assert progress is not None
        if self._saved == (progress.step, progress.tasks_done):
            self._group.from_leader(self.checkpointer.wait)  # That save may yet fail.
            return
        around = self._committing(progress.step, progress.protected_steps())
        self.checkpointer.save_async(self._folder.checkpoint(progress.step), checkpoint, around)
        self._saved = (progress.step, progress.tasks_done)

    def stop(self, state: RunState, reason: str | None, step: int, alone: bool = False) -> None:
        if not alone:
            self._group.from_leader(lambda: self._stop(state, reason, step))
        elif self._group.is_leader:
            self._stop(state, reason, step)

    def wait_for_mirror(self, hurry: bool) -> bool:
        mirror = self._claim.mirror
        return bool(self._group.from_leader(lambda: mirror is None or mirror.wait_a_moment(hurry)))

    def check_mirror(self) -> None:
        mirror = self._claim.mirror
        self._group.from_leader(mirror.check_uploaded if mirror else lambda: None)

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
            self._claim.release()

        self.checkpointer.close(then=release)
        if self._scratch:
            self._scratch.cleanup()

    def _restore_newest_whole(
        self, like: TrainState, source: str, steps: list[int], is_new_fork: bool, problems: list[str]
    ) -> Checkpoint:
        repair = self._claim.ways_out()
        if self._claim.destination.fork:
            repair = (
                "A fork must keep the shapes of the original run's arrays. Train a new run for this change."
            )
        repairer = Repairer(self.checkpointer, self._claim.mirror, self._group, self._display)
        restore = self.checkpointer.restore if is_new_fork else repairer.restore  # A parent is only read.
        for step in steps:
            folder = RunFolder(source).checkpoint(step)
            try:
                checkpoint = restore(folder, like, repair)
                held = checkpoint.state.step
                if held == step:
                    return checkpoint
                raise CheckpointError(f"The checkpoint {folder} is misnamed: it holds step {held:,}.")
            except CheckpointError as error:
                if is_new_fork:  # It was asked for by name, so no other will do.
                    raise
                self._damaged[step] = str(error)
        listed = "".join(f"\n  {problem}" for problem in self._with_damage(problems))
        problem = f"{source} has no intact checkpoint to resume from:{listed}"
        if repairer.lost:
            advice = "Restore that folder from a copy, or from another run that froze the same weights."
            raise FrozenWeightsLost(f"{problem}\n{advice} {self._claim.ways_out()}")
        raise CheckpointError(f"{problem}\nRestore one from a copy. {self._claim.ways_out()}")

    def _with_damage(self, problems: list[str]) -> list[str]:
        """Adds what is wrong with the checkpoints. Damage that several of them share is said once."""
        return list(dict.fromkeys([*problems, *self._damaged.values()]))

    # Only the leader runs the methods below.

    def _find_checkpoints(self) -> dict[str, Any] | None:
        claim = self._claim
        with reporting_disk_errors(self._folder.path, UsageError):
            steps = claim.find_checkpoints(self._saving, self._display)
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
        whole = [step for step in source.steps() if step not in self._damaged]
        return len(self.record.changes), whole, self.record.format_2_bases

    def _start(self, progress: Progress) -> None:
        mirror = self._claim.mirror
        if mirror:
            mirror.claim(self.record)
        is_resumed = self._saved is not None
        first_step = progress.first_step_to_log if is_resumed else 0
        first_update = progress.step + 1 if is_resumed else 0
        key = digest(str(self.record.id).encode())[:20]
        tracked = TrackedRun(key, self._folder.path.name, self.record.settings)
        with reporting_disk_errors(self._folder.path, UsageError):
            self._claim.prepare(progress, list(self._damaged))
            self._delete_old(progress.protected_steps())
            self.logger = FolderLogger(
                self._folder, self._logging, tracked, self._display, first_step, first_update
            )
        if mirror:
            mirror.start()

    @contextlib.contextmanager
    def _committing(self, step: int, protected: set[int]) -> Iterator[None]:
        """Surrounds the writing of a checkpoint, on the checkpointer's thread."""
        self._display.detail(f"saving step {step}")
        with reporting_disk_errors(self._folder.path):
            self.logger.sync()  # A checkpoint must never be ahead of the logs.
            yield
            self.record.latest_checkpoint = step
            self.record.write(self._folder.path)
            self._delete_old(protected)
        self._display.detail(f"saved step {step}")
        if self._claim.mirror:
            self._claim.mirror.changed()

    def _delete_old(self, protected: set[int]) -> None:
        for step in expendable(self._folder.steps(), self._saving.keep, protected):
            self._display.detail(f"deleting step {step}")
            remove_atomically(self._folder.checkpoint(step))
        for store in self._folder.unused_stores():
            remove_atomically(store)

    def _stop(self, state: RunState, reason: str | None, step: int) -> None:
        self.checkpointer.wait(check=state != "failed")
        self.record.starts[-1].update(stopped=timestamp(), to_step=step, state=state, reason=reason)
        self.record.state = state
        self.record.reason = reason
        with reporting_disk_errors(self._folder.path):
            self.record.write(self._folder.path)
        if self._claim.mirror:
            self._claim.mirror.changed()
        self.logger.stop(state)
