"""The managed loop. Updates run until something is due; then come log, evaluate, callbacks and save."""

import copy
import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from onward.checkpoint.progress import Progress
from onward.data.intake import Intake, Reader
from onward.data.loader import Feed
from onward.engine.learner import Learner
from onward.logs.details import Detail
from onward.logs.jsonl import Row
from onward.metrics import Totals, only_numbers
from onward.runs.following import Keeper
from onward.train import callbacks, summaries
from onward.train.checks import WeightCheck, explain_divergence
from onward.train.data_monitor import Supply
from onward.train.inference import beside, evaluate_source
from onward.train.monitor import Reporter
from onward.train.plan import Call, Evaluation, Plan
from onward.train.profiler import Profiler
from onward.train.queue import Chunking, Dispatcher
from onward.train.signals import Interrupts
from onward.utils.images import Images
from onward.utils.seeding import borrowed_globals


class Task(NamedTuple):
    """Logging, an evaluation or a callback: each returns a row of metrics, and may add to the details."""

    phase: str
    every: int
    perform: Callable[[Progress], Row]


class Loop:
    """However `run` ends, `progress` and the learner's state belong together, and can be saved."""

    def __init__(
        self,
        learner: Learner,
        intake: Intake,
        plan: Plan,
        chunking: Chunking,
        feed: Feed,
        readers: Mapping[str, Reader],
        progress: Progress,
        session: Keeper,
        reporter: Reporter,
        interrupts: Interrupts,
        profiler: Profiler,
    ) -> None:
        self.progress = progress
        self._learner = learner
        self._plan = plan
        self._intake, self._feed, self._readers = intake, feed, readers
        self._session = session
        self._reporter = reporter
        self._interrupts = interrupts
        self._profiler = profiler
        self._dispatcher = Dispatcher(learner, chunking, plan.skips_allowed, plan.settings.log.examples)
        self._check_weights = WeightCheck(learner)
        self._supply = Supply(feed, plan.loading.workers.count, reporter.display)
        # The session takes one only when the last is written, so all can share their memory.
        self._snapshot = functools.partial(learner.snapshot, room={})
        self._clock_zero = interrupts.seconds() - progress.seconds
        self._tasks = [
            Task("logging", plan.log_every, self._training_metrics),
            *(
                Task("evaluation", each.every, functools.partial(self._evaluate, each))
                for each in plan.evaluations
            ),
            *(Task("evaluation", each.every, functools.partial(self._call, each)) for each in plan.calls),
        ]

    def run(self) -> None:
        if not self.progress.settled:
            self._settle()
        while not self._plan.has_ended(self.progress):
            self._session.annotate(self.progress.step, self._profiler.reached(self.progress.step))
            with self._profiler.phase("training"):
                self._train(until=self._plan.next_stop(self.progress.step))
            self._settle()
        self.save()
        self._session.annotate(self.progress.step, self._profiler.finish(self.progress.step))

    def save(self) -> None:
        with self._profiler.phase("saving"):
            self._check_weights()
            self._session.save(self._snapshot, self.progress)

    def _train(self, until: int) -> None:
        """Makes updates up to step `until`, or until the clock calls for a checkpoint."""
        progress, dispatcher, first, began = (
            self.progress,
            self._dispatcher,
            self.progress.step,
            time.monotonic(),
        )
        dispatcher.begin(progress)
        layers: dict[str, Detail] = {}
        step, looks_inside = first, self._plan.is_due(self._plan.histograms_every, until)
        try:
            while step < until:
                most = until - step - looks_inside  # Histograms need the last batch by itself.
                batch = self._interrupts.abandonable(self._supply.batch, step, most, dispatcher)
                self._profiler.saw(batch, self._supply.last_wait)
                if (step := step + batch.steps) == until and looks_inside:
                    dispatcher.flush()
                    with self._profiler.phase("evaluation"):
                        layers = summaries.of_layers(self._learner, batch.fields)
                dispatcher.submit(batch)
                self._feed.consumed(progress.step)
                self._interrupts.enforce_time_limit()
                self._reporter.refresh(progress, dispatcher)
                if dispatcher.halted or self._plan.clock_rings(progress.seconds, self._now()):
                    break
            else:
                self._look_ahead(until)
        finally:
            dispatcher.finish()
            progress.stream = self._feed.consumed(progress.step)
            if progress.step == until:
                are_due = self._plan.is_due(self._plan.images_every, until)
                progress.details = layers | summaries.of_images(
                    dispatcher.images if are_due else {}, "train/"
                )
            seconds = time.monotonic() - began
            self._supply.trained(seconds)
            for step, identity, values in dispatcher.examples:
                self._session.log_examples("train", step, beside(identity, values))
            self._reporter.trained(progress.step - first, seconds, dispatcher.skipped)
        if dispatcher.halted:
            self._check_weights()
            raise explain_divergence(self._learner, self._feed, self._plan.skips_allowed)

    def _look_ahead(self, step: int) -> None:
        """While the device is still busy. Not past a callback, which might change the data."""
        plan = self._plan
        if not any(plan.is_due(call.every, step) for call in plan.calls):
            self._dispatcher.flush()
            self._feed.look_ahead(step, min(plan.next_stop(step) - step, self._dispatcher.room))

    def _settle(self) -> None:
        """Does what is due at this step. It works on a copy, so that all of it counts or none does."""
        plan, progress = self._plan, copy.deepcopy(self.progress)
        step, since = progress.step, progress.seconds
        progress.seconds = self._now()

        due = [task for task in self._tasks if plan.is_due(task.every, step)]
        logged = self._perform(due, progress)
        if progress.stop_reason:  # This turns out to be the end, where everything is due.
            logged |= self._perform([task for task in self._tasks if task not in due], progress)
        progress.watch_best(plan.best, logged)
        details, progress.details = progress.details, {}
        self._session.end_step(step, details)

        for_good = plan.keep_for_good.due(step, since, progress.seconds)
        progress.kept += [step] * for_good
        progress.settled = True
        self.progress = progress
        self._reporter.settled(progress, logged, details)
        is_best = progress.best is not None and progress.best.step == step
        if for_good or is_best or plan.save.due(step, since, progress.seconds):
            self.save()

    def _perform(self, tasks: list[Task], progress: Progress) -> Row:
        logged: Row = {}
        for task in tasks:
            with self._profiler.phase(task.phase):
                if metrics := task.perform(progress):
                    epoch = progress.step / self._plan.steps_per_epoch
                    self._session.log({"step": progress.step, "epoch": epoch, **metrics})
            progress.latest |= metrics
            logged |= metrics
            # Only values on the period use up patience, so that ending and extending a run uses none.
            if progress.step % task.every == 0:
                progress.watch_plateau(self._plan.settings.early_stopping, metrics)
        return logged

    def _training_metrics(self, progress: Progress) -> Row:
        row = Totals(progress.window).numbers("train/")
        if progress.padding[1]:
            row["padding"] = progress.padding[0] / progress.padding[1]
        progress.window, progress.padding = {}, (0, 0)
        if row and progress.lr is not None:
            row["lr"] = progress.lr
        if row and progress.grad_norm is not None:
            row["grad_norm"] = progress.grad_norm
        if scale := self._learner.loss_scale:
            row["loss_scale"] = scale
        if self._plan.skips_allowed or scale:
            row["skipped_steps"] = self._learner.skipped_steps
        return row | self._reporter.performance(progress) | self._supply.performance()

    def _evaluate(self, evaluation: Evaluation, progress: Progress) -> Row:
        reader = self._readers[evaluation.name]

        def before_batch(index: int) -> None:
            self._interrupts.check()
            self._reporter.refresh(progress, activity=f"{evaluation.name} {index}/{reader.count or '?'}")

        self._reporter.display.detail(f"evaluating {evaluation.name} at step {progress.step}")
        work = functools.partial(
            evaluate_source,
            self._learner,
            reader,
            ema=evaluation.ema,
            by_example=self._plan.settings.log.examples,
            before_batch=before_batch,
        )
        metrics, examples, images = self._interrupts.abandonable(work)
        progress.details |= summaries.of_images(images, f"{evaluation.name}/")
        if examples:
            self._session.log_examples(evaluation.name, progress.step, examples)
        return {f"{evaluation.name}/{name}": value for name, value in only_numbers(metrics).items()}

    def _call(self, call: Call, progress: Progress) -> Row:
        view = callbacks.RunView(
            self._learner, self._intake, progress, self._plan.steps_per_epoch, self._session.path
        )
        with borrowed_globals(self._learner.seed, "callback", progress.step):
            returned = self._interrupts.abandonable(callbacks.call, call.function, view)
        metrics = {name: value for name, value in returned.items() if isinstance(value, float)}
        progress.details |= {
            name: Detail("text", value) for name, value in returned.items() if isinstance(value, str)
        }
        progress.details |= summaries.of_images(
            {n: value for n, value in returned.items() if isinstance(value, Images)}
        )
        # Every process of a group calls it, and one that looks at a clock or a file must not split them.
        verdict = self._learner.placement.group.from_leader(lambda: (metrics, progress.stop_reason))
        progress.stop_reason = verdict[1]
        return dict(verdict[0])

    def _now(self) -> float:
        return self._interrupts.seconds() - self._clock_zero
