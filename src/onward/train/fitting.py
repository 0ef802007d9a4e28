"""What surrounds the loop: finding where to go on from, and leaving the run in order however it ends."""

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from onward.checkpoint.format import check_structure
from onward.checkpoint.progress import Progress
from onward.data.intake import Intake, Reader
from onward.data.loader import Feed
from onward.engine.learner import Learner
from onward.errors import CheckpointError, Interrupted, NonFiniteError, UsageError
from onward.logs.display import Display, in_notebook
from onward.logs.formatting import format_facts
from onward.logs.jsonl import Row
from onward.runs.destination import Destination
from onward.runs.folder import RunFolder
from onward.runs.following import Keeper, SharedSession
from onward.runs.memory import MemorySession
from onward.runs.record import Record, RunState
from onward.runs.resume import ways_out
from onward.runs.session import Session
from onward.train.checks import Rehearsal, rehearse
from onward.train.description import describe_run
from onward.train.loop import Loop
from onward.train.monitor import Reporter, say_notes, warn_of_unreached
from onward.train.plan import Plan
from onward.train.profiler import Profiler
from onward.train.queue import Chunking
from onward.train.signals import CtrlC, GroupInterrupts, Interrupts
from onward.utils.distributed import LOST_PEER, is_lost_peer


@dataclass(frozen=True)
class Fitting:
    learner: Learner
    intake: Intake
    plan: Plan
    destination: Destination | None
    memory: MemorySession
    display: Display

    def run(self, fresh: bool, accept_changes: bool) -> list[Row]:
        learner, plan, display = self.learner, self.plan, self.display
        learner.plan_for(plan.horizon)
        group, limit = learner.placement.group, plan.settings.time_limit
        interrupts = Interrupts(limit) if group.size == 1 else GroupInterrupts(limit, group)
        self._check_batch_size()
        chunking = Chunking(learner, plan.settings.updates_per_dispatch)
        for tracker in plan.settings.log.trackers:
            tracker.check_installed()
        session = self._session()
        feed = Feed(self.intake, plan.train, plan.loading, plan.transform, learner.seed)
        with contextlib.closing(session), contextlib.closing(display), contextlib.closing(feed):
            if isinstance(session, MemorySession):
                resumed = session.claim(learner.step)
            else:
                resumed = self._resume(session, fresh, accept_changes)
            progress = resumed or Progress(learner.step)
            progress.adopt(plan.best, plan.settings.early_stopping, session.revision)
            if done := plan.has_ended(progress) and progress.settled:
                self._explain_idleness(progress)
            if not plan.has_ended(progress):
                feed.settle(progress.step, progress.stream, display.working)
                feed.start(
                    plan.total_steps, learner.placement, plan.settings.log.examples, on_host=chunking.is_on
                )
            readers = (
                {} if done else {each.name: each.reader(self.intake, learner) for each in plan.evaluations}
            )
            rehearsal = None if plan.has_ended(progress) else self._rehearse(chunking, feed, readers)
            traces = RunFolder(session.path).tensorboard if session.path and group.is_leader else None
            profiler = Profiler(
                learner, plan, chunking, traces, rehearsal.compile_seconds if rehearsal else 0, display
            )

            with interrupts.listening(), group.in_step(), contextlib.closing(profiler):
                if rehearsal and not isinstance(session, MemorySession):
                    session.record.environment["updates_per_dispatch"] = rehearsal.updates_per_dispatch
                session.begin(progress, plan.settings.log, self.intake.saved())
                if rehearsal and not isinstance(session, MemorySession) and plan.settings.log.tensorboard:
                    session.annotate(progress.step, self._about(session.record, rehearsal, resumed is None))
                reporter = Reporter(display, plan, progress)
                if not done:
                    folder = (
                        str(self.destination.path) if self.destination else "no folder, so nothing is saved"
                    )
                    reporter.opening(learner, self.intake, folder, resumed is not None)
                loop = Loop(
                    learner,
                    self.intake,
                    plan,
                    chunking,
                    feed,
                    readers,
                    progress,
                    session,
                    reporter,
                    interrupts,
                    profiler,
                )
                self._run_to_a_stop(loop, session, interrupts)
                if not done:
                    reporter.closing(loop.progress)
                interrupts.check_signals()  # One that came during the last save still ends the program.
            return session.history()

    def _rehearse(self, chunking: Chunking, feed: Feed, readers: Mapping[str, Reader]) -> Rehearsal:
        say_notes(self.display, [feed.pipeline.source, *(reader.source for reader in readers.values())])
        self.display.detail("compiling")
        rehearsal = rehearse(self.learner, self.plan, chunking, feed, readers)
        warn_of_unreached(self.display, rehearsal.report["unreached"])
        if rehearsal.report["images"] and self.destination:
            self.plan.expect_images()
        return rehearsal

    def _about(self, record: Record, rehearsal: Rehearsal, is_new: bool) -> dict[str, str]:
        project = self.destination.project if self.destination else None
        config = project.config if project else format_facts({k: str(v) for k, v in record.settings.items()})
        return {"config": config} | ({"program": rehearsal.program_text()} if is_new else {})

    def _check_batch_size(self) -> None:
        placement = self.learner.placement
        if problem := placement.misfit(self.plan.batch_size):
            if placement.is_chosen:
                raise UsageError(problem, "batch_size")
            # Nobody asked for these devices, so a program that ran on one of them must still run.
            self.display.warn(f"{problem} As it is, each device works through the whole batch.")

    def _session(self) -> Keeper:
        group, project = self.learner.placement.group, self.destination.project if self.destination else None
        if self.destination is None and group.size == 1:
            return self.memory
        record = describe_run(self.learner, self.intake, self.plan, project)
        # A machine may keep its data and its mirror in a place of its own.
        settings = {name: value for name, value in record.settings.items() if "/" not in str(value)}
        group.check_same(
            settings, "Give all the same settings and data. For separate runs, add --processes 1."
        )
        if self.destination is None:
            return self.memory
        session = Session(self.destination, record, self.plan.settings.checkpoint, self.display)
        return session if group.size == 1 else SharedSession(session, group)

    def _resume(self, session: Session | SharedSession, fresh: bool, accept_changes: bool) -> Progress | None:
        if fresh and self.learner.step:
            problem = (
                f"this trainer has made {self.learner.step} steps, and deleting the run won't undo them."
            )
            raise UsageError(f"{problem} Build a new Trainer to start over.", "fresh")
        resumption = session.claim(fresh, accept_changes)
        if resumption is None:
            return None
        arrays, resumption.arrays = (
            self.learner.conformed(resumption.arrays),
            {},
        )  # The session outlives its need for them.
        repair = ways_out(session.record, can_accept=False)
        if self.destination and self.destination.fork:
            repair = "A fork keeps its parent's arrays. Train a new run for this change."
        check_structure(resumption.checkpoint, arrays, self.learner.arrays(), repair)
        if (own := self.learner.step) > (saved := resumption.progress.step):
            self.display.warn(f"The trainer was at step {own:,}, and goes back to the run's step {saved:,}.")
        self.learner.load(arrays, seed=self.learner.seed)
        self.intake.load(resumption.data)
        for warning in resumption.warnings:
            self.display.warn(warning)
        return resumption.progress

    def _run_to_a_stop(self, loop: Loop, session: Keeper, interrupts: Interrupts) -> None:
        try:
            loop.run()
            session.stop("finished", loop.progress.stop_reason, loop.progress.step)
        except Interrupted as interruption:
            self.display.close()
            self._rescue(loop, session, "interrupted", interruption.reason)
            self.display.warn(
                f"Stopped by {interruption.reason} at step {loop.progress.step:,}. {self._how_to_go_on()}"
            )
            if isinstance(interruption, CtrlC) and in_notebook():
                raise KeyboardInterrupt from None  # A notebook would take SystemExit for a wish to quit.
            raise
        except (Exception, SystemExit) as error:
            self.display.close()
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            if self.learner.placement.group.size > 1 and not isinstance(error, NonFiniteError):
                # Saving takes every process, and only divergence is sure to have stopped them all here.
                if isinstance(session, SharedSession):
                    with contextlib.suppress(CheckpointError):
                        session.abandon(LOST_PEER if is_lost_peer(error) else reason, loop.progress.step)
                raise
            try:
                self._rescue(loop, session, "failed", reason)
                if self.destination:
                    self.display.warn(
                        f"The run failed. Its last good state, step {loop.progress.step:,}, is saved."
                    )
            except Exception as failure:  # The first error is the one to raise.
                if type(failure) is not type(error):
                    self.display.warn(f"The run failed, and its state could not be saved. {failure}")
            raise
        while not session.wait_for_mirror(hurry=interrupts.is_signalled()):
            pass

    def _rescue(self, loop: Loop, session: Keeper, state: RunState, reason: str) -> None:
        try:
            loop.save()
            session.stop(state, reason, loop.progress.step)
            while not session.wait_for_mirror(hurry=True):
                pass
        except Exception as failure:
            with contextlib.suppress(CheckpointError):
                session.stop("failed", reason if state == "failed" else str(failure), loop.progress.step)
            raise

    def _how_to_go_on(self) -> str:
        if self.destination is None:
            return "Without `out`, nothing was saved. Call fit on the same trainer to go on."
        if self.destination.project is None:
            return f"It is saved in {self.destination.path}. Call fit with the same arguments to go on."
        command = shlex.join(["onward", "resume", str(self.destination.path), *self.destination.flags])
        return f"It is saved. To go on: {command}"

    def _explain_idleness(self, progress: Progress) -> None:
        subject = self.destination.path if self.destination else "The trainer"
        if progress.stop_reason:
            flag = "--accept-changes" if self.destination and self.destination.project else "accept_changes"
            repair = f"To train on, raise the duration and use {flag}."
            self.display.say(
                f"{subject} finished early, at step {progress.step:,}: {progress.stop_reason}. {repair}"
            )
        else:
            repair = "The duration is the run's total: raise it to train on."
            self.display.say(f"{subject} has finished, at step {progress.step:,}. {repair}")
