"""The training loop, from top to bottom: restore, dry run, advance, tasks, save, finish."""

import contextlib
import copy
import functools
import time

from onward.checkpoint.checkpointer import Checkpoint
from onward.checkpoint.progress import Progress, as_saved
from onward.data.loader import Delivery, Loader
from onward.data.shards import whole_position
from onward.errors import CheckpointError, Interrupted, NonFiniteError
from onward.logs.details import Detail
from onward.logs.display import Display, in_notebook
from onward.logs.jsonl import Row
from onward.runs.changes import evaluation_bases
from onward.runs.record import RunState
from onward.runs.run import Run
from onward.train import summaries
from onward.train.checks import DryRun, WeightCheck, adapt_to_data, dry_run, explain_divergence
from onward.train.chunking import Chunking
from onward.train.core import TrainerCore
from onward.train.inference import example_table
from onward.train.monitor import Monitor, say_notes
from onward.train.plan import Plan
from onward.train.profiler import Profiler
from onward.train.queue import StepQueue
from onward.train.signals import CtrlC, Signals
from onward.train.tasks import CALLBACK, Task, TaskContext
from onward.train.throughput import Throughput
from onward.utils.distributed import describe_lost_peer, is_lost_peer
from onward.utils.images import Images


def fit(core: TrainerCore, plan: Plan, run: Run, signals: Signals, display: Display) -> list[Row]:
    """Trains until the plan has ended, and returns the run's history."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(run.close)
        cleanup.callback(display.close)
        chunking = Chunking(core, plan.settings.updates_per_dispatch)

        # Nothing is written before `run.start`, so a start that is refused changes nothing.
        progress, is_resumed = restore(core, plan, run, display)
        loader = tried = None  # A run that has made all its updates reads no training data.
        if not plan.has_ended(progress):
            delivery = Delivery(core.placement, plan.total_steps, plan.settings.log.examples, chunking.place)
            loader = Loader(plan.data, core.schema, progress.step, progress.stream, delivery, display.working)
            cleanup.callback(loader.close)
            core.schema = loader.schema
        if loader or not progress.tasks_done:
            sources = [source for task in plan.tasks for source in task.prepare(core)]
        if loader:
            say_notes(display, [loader.pipeline.source, *sources])
            progress.findings = adapt_to_data(core, loader, progress.findings, display.working)
            with core.placement.group.in_step():  # A compilation can wait for another process.
                tried = dry_run(core, plan, chunking, loader, display)
        if loader and loader.workers:  # They have been starting during the dry run.
            loader.check_workers()
            for task in plan.tasks:
                task.use_workers(loader.workers, display)

        loop = Loop(core, plan, run, signals, display, chunking, progress, tried)
        with signals.listening(), core.placement.group.in_step(), contextlib.closing(loop.profiler):
            loop.start(is_resumed)
            try:
                if not progress.tasks_done:
                    loop.run_tasks()
                while loader and not plan.has_ended(loop.progress):
                    loop.advance(loader)
                    loop.run_tasks()
                loop.finish()
            except Interrupted as interruption:
                loop.stop_for(interruption)
                raise
            except (Exception, SystemExit) as error:
                loop.fail(error)
                raise
            while not run.wait_for_mirror(hurry=signals.is_signalled()):
                pass
            loop.monitor.closing(loop.progress)
            if signals.is_signalled():  # One that came during the last save still ends the program.
                loop.warn_of_mirror()
                signals.check_signals()
            run.check_mirror()
        return run.history()


def restore(core: TrainerCore, plan: Plan, run: Run, display: Display) -> tuple[Progress, bool]:
    """Puts the run's latest checkpoint in the trainer. Returns its progress, and whether there was one."""
    saved = run.resume(Checkpoint(core.state, core.schema))
    if saved is None or saved.progress is None:
        return Progress(core.step, bases=evaluation_bases(run.record.settings)), False
    core.state = saved.state
    core.schema = saved.schema
    progress = saved.progress

    # A resumed run forgets whatever its settings no longer support.
    if plan.settings.best is None or not plan.settings.best.owns(progress.best):
        progress.best = None
    _forget_incomparable_scores(progress, plan, evaluation_bases(run.record.settings), display)
    # Accepting a change raises the run's revision, which lets a run that stopped early go on.
    is_reopened = progress.stop_reason is not None and run.revision > progress.revision
    if is_reopened:
        progress.stop_reason = None
    if run.revision > progress.revision:  # The data, the batch size or the model may have changed.
        progress.findings = {}
    progress.revision = run.revision
    for name in progress.memory.keys() - {task.name for task in plan.tasks}:
        if name.startswith(CALLBACK):
            display.warn(f"The run no longer has {name}, so its run.memory is dropped.")
    remembering = [task for task in plan.tasks if task.name in progress.memory]
    memories = {task.name: task.recall(progress.memory[task.name], is_reopened) for task in remembering}
    progress.memory = {name: memory for name, memory in memories.items() if memory}
    return progress, True


def _forget_incomparable_scores(
    progress: Progress, plan: Plan, bases: dict[str, str], display: Display
) -> None:
    """A score can't be compared with those on a dataset that has changed since."""
    changed = tuple(f"{name}/" for name, basis in bases.items() if progress.bases.get(name, basis) != basis)
    progress.bases = progress.bases | bases
    best = progress.best
    if best and best.metric.startswith(changed):
        progress.best = None
        progress.kept = sorted({*progress.kept, best.step})
        display.warn(
            f"The data or the settings that {best.metric} is measured with have changed, so its best value "
            f"of {best.value:.4g} no longer counts. That checkpoint, at step {best.step:,}, is kept. The "
            "best checkpoint is chosen again from the next evaluation on."
        )
    for name, rule in plan.settings.watched.items():  # A watcher is named after its setting.
        if rule.metric.startswith(changed):
            progress.memory.pop(name, None)


class Loop:
    """The steps of `fit`. However one ends, `progress` and the trainer's state can be saved together."""

    def __init__(
        self,
        core: TrainerCore,
        plan: Plan,
        run: Run,
        signals: Signals,
        display: Display,
        chunking: Chunking,
        progress: Progress,
        tried: DryRun | None,
    ) -> None:
        self.core = core
        self.plan = plan
        self.run = run
        self.signals = signals
        self.chunking = chunking
        self.progress = progress
        self.monitor = Monitor(display, plan, progress, Throughput(core, plan, chunking))
        traces = run.path if core.placement.group.is_leader else None
        self.profiler = Profiler(core, plan, chunking, traces, tried.compile_seconds if tried else 0, display)
        self._dry_run = tried
        # Training pauses for images only if the loss returns some, and there is a place to keep them.
        self._logs_images = bool(tried and tried.report["images"] and run.path)
        self._check_weights = WeightCheck(core)
        self._controls = functools.lru_cache(maxsize=1)(core.controls)  # They seldom change.

    def start(self, is_resumed: bool) -> None:
        """Records this start, opens the logs, and tells the user what is about to be trained."""
        run = self.run
        if self._dry_run:
            run.record.environment["updates_per_dispatch"] = self._dry_run.updates_per_dispatch
            run.record.environment["batch_parts"] = self._dry_run.batch_parts
        if self.core.train_step.chosen_microbatches:
            run.record.environment["microbatches"] = self.core.train_step.chosen_microbatches
        run.start(self.progress)
        if self._dry_run and run.path and self.plan.settings.log.tensorboard:
            program = {} if is_resumed else {"program": self._dry_run.program_text()}
            run.logger.annotate(self.progress.step, {"config": run.config} | program)
        self.monitor.opening(self.core, run, is_resumed)
        self._clock_zero = self.signals.seconds() - self.progress.seconds

    def advance(self, loader: Loader) -> None:
        """Makes updates until something is due, or until the clock calls for a checkpoint."""
        progress = self.progress
        first = progress.step
        stop = self._next_stop(first)
        self._thaw()
        self.run.logger.annotate(first, self.profiler.reached(first))
        skips_allowed = self.plan.settings.skips_allowed
        controls = self._controls(
            lr_scale=progress.lr_scale, loss_weight=progress.loss_weight, skips_allowed=skips_allowed
        )
        queue = StepQueue(self.core, self.chunking, progress, controls, self.plan.settings.log.examples)
        began = time.monotonic()
        with self.profiler.phase("training"):
            try:
                self._submit_batches(loader, queue, stop)
            finally:
                # The state and the progress must agree, however we leave.
                queue.drain()
                progress.stream = loader.consumed(progress.step)
                if progress.step < stop:
                    progress.details = {}  # They are of an update that wasn't made.
                elif self._logs_images and self.plan.is_due(self.plan.images_every, stop):
                    progress.details |= summaries.of_images(queue.images, "train/")
                self.monitor.trained(time.monotonic() - began, queue.skipped)
                for step, identity, values in queue.examples:
                    self.run.logger.log_examples("train", step, example_table(identity, values))
        if queue.halted:
            self._check_weights()
            raise explain_divergence(self.core, loader, controls)

    def _submit_batches(self, loader: Loader, queue: StepQueue, stop: int) -> None:
        """Runs ahead of `progress`, which the queue moves on as the updates are done."""
        plan = self.plan
        progress = self.progress
        takes_histograms = plan.is_due(plan.histograms_every, stop)
        submitted = progress.step
        while submitted < stop:
            most = stop - submitted
            if takes_histograms:  # They need the last batch by itself.
                most -= 1
            batch = self.signals.abandonable(self.monitor.data.read, loader, submitted, most, queue)
            self.profiler.saw(batch, self.monitor.data.last_wait)
            submitted += batch.steps
            if takes_histograms and submitted == stop:
                queue.flush()
                with self.profiler.phase("evaluation"):
                    progress.details = summaries.of_layers(self.core, batch.fields)
            queue.submit(batch)
            self.monitor.throughput.saw(batch)
            loader.consumed(progress.step)
            self.signals.enforce_time_limit()
            self.monitor.refresh(progress, queue)
            if queue.halted or plan.clock_rings(progress.seconds, self._now()):
                return
        # The next batches are gathered while the device is busy, unless a task might change the data first.
        if not any(task.runs_user_code and plan.is_due(task.every, stop) for task in plan.tasks):
            queue.flush()
            ahead = loader.look_ahead(stop, min(self._next_stop(stop) - stop, queue.room))
            if ahead:
                self.chunking.prepare(ahead)

    def _next_stop(self, step: int) -> int:
        return self.plan.next_stop(step, self._logs_images, also=self.core.train_step.thaw_steps.values())

    def _thaw(self) -> None:
        before = self.core.train_step
        self.core.thaw()
        if self.core.train_step is not before:
            self.monitor.thawed(self.core, self.core.train_step.thawed - before.thawed)

    def run_tasks(self) -> None:
        """Runs the tasks that are due. It works on a copy, so that either all of them count or none does."""
        plan = self.plan
        progress = copy.deepcopy(self.progress)
        step = progress.step
        progress.seconds = self._now()
        logged: Row = {}
        periodic = {task: task.every for task in plan.tasks if task.every}
        watchers = [task for task in plan.tasks if task not in periodic]
        for task, every in periodic.items():
            if plan.is_due(every, step):
                row = self._run_task(task, progress, {})
                logged |= row
                is_on_period = step % every == 0  # Otherwise it has run only because this is the end.
                if row and is_on_period:
                    for watcher in watchers:
                        logged |= self._run_task(watcher, progress, row)
        if progress.stop_reason:  # This turns out to be the end, where everything is due.
            for task, every in periodic.items():
                if not plan.is_due(every, step):
                    logged |= self._run_task(task, progress, {})

        best = plan.settings.best
        if best and best.metric in logged and best.improves(logged[best.metric], progress.best):
            progress.best = best.score(logged[best.metric], step)
        since = self.progress.seconds
        if plan.keep_for_good.is_due(step, since, progress.seconds):
            progress.kept.append(step)
        details = progress.details
        self.run.logger.end_step(step, details)
        progress.details = {}
        progress.tasks_done = True
        self.progress = progress

        self.monitor.logged(progress, logged, details)
        is_best = progress.best is not None and progress.best.step == step
        if is_best or step in progress.kept or plan.save.is_due(step, since, progress.seconds):
            self.save()

    def _run_task(self, task: Task, progress: Progress, new_metrics: Row) -> Row:
        """Runs one task, keeps its memory and details in `progress`, and logs and returns its numbers."""
        epoch = progress.step / self.plan.steps_per_epoch
        memory = progress.memory.pop(task.name, {})
        context = TaskContext(
            self.core, progress, epoch, memory, new_metrics, self.run, self.monitor, self.signals
        )
        row: Row = {}
        with self.profiler.phase(task.phase):
            for name, value in task(context).items():
                if isinstance(value, str):
                    progress.details[name] = Detail("text", value)
                elif isinstance(value, Images):
                    progress.details |= summaries.of_images({name: value})
                else:
                    row[name] = value if isinstance(value, int) else float(value)
            if memory:  # It goes through JSON now, so that a resumed run finds the very same.
                progress.memory[task.name] = as_saved(memory)
            if task.runs_user_code:
                # Every process of a group runs it, and a look at a clock or a file must not split them.
                row, decisions = self.core.placement.group.from_leader(lambda: (row, progress.decisions()))
                vars(progress).update(decisions)
            if row:
                self.run.checkpointer.check()
                self.run.logger.log({"step": progress.step, "epoch": epoch, **row})
        progress.latest |= row
        return row

    def save(self) -> None:
        with self.profiler.phase("saving"):
            self._check_weights()
            self.progress.stream = whole_position(self.progress.stream, self.core.placement.group)
            self.run.save(Checkpoint(self.core.state, self.core.schema, self.progress))

    def finish(self) -> None:
        step = self.progress.step
        self.save()
        self.run.logger.annotate(step, self.profiler.finish(step))
        self.run.stop("finished", self.progress.stop_reason, step)

    def stop_for(self, interruption: Interrupted) -> None:
        """Saves after a signal or the time limit, and says how to go on."""
        display = self.monitor.display
        display.close()
        self._rescue("interrupted", interruption.reason)
        display.warn(
            f"Stopped by {interruption.reason} at step {self.progress.step:,}. {self.run.how_to_go_on()}"
        )
        if isinstance(interruption, CtrlC) and in_notebook():
            raise KeyboardInterrupt from None  # A notebook would take SystemExit for a wish to quit.

    def fail(self, error: BaseException) -> None:
        """Saves the last good state after an error, if that can be done."""
        display = self.monitor.display
        display.close()
        step = self.progress.step
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if self.core.placement.group.size > 1 and not isinstance(error, NonFiniteError):
            # Saving takes every process, and only divergence is sure to have stopped them all here.
            if is_lost_peer(error):
                reason = describe_lost_peer(error)
            with contextlib.suppress(CheckpointError):
                self.run.stop("failed", reason, step, alone=True)
            return
        try:
            self._rescue("failed", reason)
            if self.run.path:
                display.warn(f"The run failed. Its last good state, at step {step:,}, was saved.")
        except Exception as failure:  # The first error is the one to raise.
            if type(failure) is not type(error):
                display.warn(f"The run failed, and its state could not be saved. {failure}")

    def warn_of_mirror(self) -> None:
        """Mentions a failed last upload, where the run already ends with another exit code."""
        try:
            self.run.check_mirror()
        except CheckpointError as error:
            self.monitor.display.warn(str(error))

    def _rescue(self, state: RunState, reason: str) -> None:
        try:
            self.save()
            self.run.stop(state, reason, self.progress.step)
            while not self.run.wait_for_mirror(hurry=True):
                pass
            self.warn_of_mirror()
        except Exception as failure:
            with contextlib.suppress(CheckpointError):
                self.run.stop("failed", reason if state == "failed" else str(failure), self.progress.step)
            raise

    def _now(self) -> float:
        """The run's time in the loop, over all its starts."""
        return self.signals.seconds() - self._clock_zero
