"""What a run does between updates: log, evaluate, generate, call back, lower the learning rate, stop early.

To add a task, subclass `Task` and put an instance in the list that `make_tasks` returns.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onward.checkpoint.progress import EARLY_STOPPING, Progress
from onward.checkpoint.retention import Score
from onward.data.schema import Spec
from onward.data.sources import Source
from onward.data.workers import Prefetcher
from onward.engine.state import Report
from onward.logs.display import Display
from onward.logs.jsonl import Row
from onward.metrics import Statistic, Totals, only_numbers
from onward.optim.schedules import check_rate
from onward.runs.run import Run
from onward.train import generation
from onward.train.callbacks import RunView, call, check_memory
from onward.train.core import TrainerCore
from onward.train.inference import copy_model, evaluate, make_eval_loader, measure, state_to_evaluate
from onward.train.settings import EarlyStopping, EvalSettings, FitSettings, GenerateSettings, Plateau
from onward.train.signals import Signals
from onward.utils.images import Images
from onward.utils.seeding import borrowed_globals

if TYPE_CHECKING:
    from onward.train.monitor import Monitor

CALLBACK = "the callback "  # The name of a callback's task begins with this.

Logged = Mapping[str, float | str | Images]


@dataclass(frozen=True)
class TaskContext:
    """What a task can see and change.

    Attributes:
        core: The trainer's parts, such as `core.state.params`. A task only reads them.
        progress: The run's `step`, its `latest` metrics, and its current `lr_scale` and `loss_weight`.
        epoch: The step, in epochs.
        memory: The task's own dict. It is saved with the checkpoint, so it must hold what JSON can.
        new_metrics: For a watcher, the numbers that the task before it has just logged.
    """

    core: TrainerCore
    progress: Progress
    epoch: float
    memory: dict[str, Any]
    new_metrics: Row
    run: Run
    monitor: "Monitor"
    signals: Signals

    def stop(self, reason: str) -> None:
        """Finishes the run at this step. The first reason counts."""
        self.progress.stop_reason = self.progress.stop_reason or reason

    def set(self, *, lr_scale: float | None = None, loss_weight: float | None = None) -> None:
        """Replaces the factor on the scheduled learning rate, or on the gradient, from the next update on.

        Raises:
            UsageError: A value is negative or not finite, or the optimizer hides its learning rate.
        """
        if lr_scale is not None:
            self.core.train_step.check_rate_can_change("lr_scale")
            self.progress.lr_scale = check_rate(lr_scale, "lr_scale")
        if loss_weight is not None:
            self.progress.loss_weight = check_rate(loss_weight, "loss_weight")


class Task(ABC):
    """Something that runs every so many steps, and at the end. A subclass needs only `__call__`.

    If a step's tasks are interrupted, all of them run again on resume, with their memory as it was before.

    Args:
        name: The key of its memory in a checkpoint.
        every: Its period in steps. With None it is a watcher, which runs after each task that has logged
            numbers. It doesn't see those that are logged only because the run is ending, so that ending and
            extending a run changes no decision.
    """

    phase = "evaluation"  # Where a profile counts its time.
    # Such a task may change the data, and may come to another result in each process of a group.
    runs_user_code = False

    def __init__(self, name: str, every: int | None) -> None:
        self.name = name
        self.every = every

    @abstractmethod
    def __call__(self, context: TaskContext) -> Logged:
        """Does the work, and returns numbers, texts or images to log."""

    def recall(self, memory: dict[str, Any], is_reopened: bool) -> dict[str, Any]:
        """What still holds of its saved memory. A run is reopened if it goes on after it stopped early."""
        return memory

    def prepare(self, core: TrainerCore) -> list[Source]:
        """Opens what it needs, once the trainer's schema is known. Returns the datasets that it will read."""
        return []

    def use_workers(self, workers: Prefetcher, display: Display) -> None:  # noqa: B027
        """Has the training data's workers read its datasets too, once they have started."""

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str] | None:
        """Tries the work out before training, given the outline of an update's report and the data's spec.

        Returns:
            The names that it will log, or None if they can't be known. One that ends in `/` is a prefix.
        """
        return None


class LogTask(Task):
    """Logs the means of the training metrics since it last ran, and the run's speed."""

    phase = "logging"

    def __init__(self, every: int, skips_steps: bool) -> None:
        super().__init__("log", every)
        self._skips_steps = skips_steps

    def __call__(self, context: TaskContext) -> Logged:
        progress = context.progress
        row = Totals(progress.window).numbers("train/")
        padded, positions = progress.padding
        if positions:
            row["padding"] = padded / positions
        progress.window = {}
        progress.padding = (0, 0)
        if row and progress.lr is not None:
            row["lr"] = progress.lr
        if row and progress.grad_norm is not None:
            row["grad_norm"] = progress.grad_norm
        counters = context.core.state.counters
        if "loss_scale" in counters:
            row["loss_scale"] = float(counters["loss_scale"])
        if "loss_scale" in counters or self._skips_steps:
            row["skipped_steps"] = int(counters["skipped"])
        return row | context.monitor.performance(progress)

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str]:
        tallies = report["tallies"]
        # What a statistic finishes as is known only once there are sums.
        statistics = [f"train/{name}/" for name, tally in tallies.items() if isinstance(tally, Statistic)]
        return ["lr", "grad_norm", *(f"train/{name}" for name in tallies), *statistics]


class EvalTask(Task):
    """Evaluates one dataset, and logs its metrics under the set's name."""

    def __init__(
        self,
        set_name: str,
        every: int,
        source: Source,
        batch_size: int | None,
        settings: EvalSettings,
        by_example: bool,
    ) -> None:
        super().__init__(f"eval.{set_name}", every)
        self.set_name = set_name
        self.source = source
        self.batch_size = batch_size
        self.settings = settings
        self._by_example = by_example

    def prepare(self, core: TrainerCore) -> list[Source]:
        self._loader = make_eval_loader(core, self.source, self.batch_size, limit=self.settings.max_batches)
        if not self._by_example:
            self._loader = self._loader.packed()
        return [self._loader.source]

    def use_workers(self, workers: Prefetcher, display: Display) -> None:
        problem = self._loader.use_workers(workers)
        if problem:
            display.warn(f"{self._loader.source.label}: it is read without workers, because {problem}.")

    def __call__(self, context: TaskContext) -> Logged:
        progress = context.progress

        def before_batch(index: int) -> None:
            context.signals.check()
            context.monitor.refresh(progress, activity=f"{self.set_name} {index}/{self._loader.count or '?'}")

        context.monitor.display.detail(f"evaluating {self.set_name} at step {progress.step}")
        work = functools.partial(
            evaluate, ema=self.settings.ema, by_example=self._by_example, before_batch=before_batch
        )
        metrics, examples, images = context.signals.abandonable(work, context.core, self._loader)
        if examples:
            context.run.logger.log_examples(self.set_name, progress.step, examples)
        logged: Logged = {**only_numbers(metrics), **images}
        return {f"{self.set_name}/{name}": value for name, value in logged.items()}

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str]:
        state = state_to_evaluate(core, self.settings.ema)
        totals = Totals()
        try:
            with self._loader.compared_with(spec):
                for measured in measure(core, state, self._loader.ends(), core.context, self.source.key):
                    totals.add(measured.tallies)
            return list(totals.numbers(f"{self.set_name}/"))
        except Exception as error:
            error.add_note(f"Onward was checking the evaluation dataset {self.set_name!r} before training.")
            raise


class GenerateTask(Task):
    """Answers the first prompts of an evaluation dataset, and logs some answers and the metrics on all."""

    runs_user_code = True

    def __init__(self, evaluation: EvalTask, every: int | None, settings: GenerateSettings) -> None:
        super().__init__(f"generate.{evaluation.set_name}", every)
        self._evaluation = evaluation
        self._settings = settings

    def prepare(self, core: TrainerCore) -> list[Source]:
        self._prompts = generation.prompts_to_log(core, self._evaluation.source, self._settings)
        return []

    def __call__(self, context: TaskContext) -> Logged:
        name = self._evaluation.set_name
        prompts = self._prompts
        settings = self._settings

        def before_batch(done: int) -> None:
            context.signals.check()
            context.monitor.refresh(context.progress, activity=f"generating {done}/{len(prompts.tokens)}")

        def work() -> Logged:
            module = copy_model(context.core, self._evaluation.settings.ema)
            texts = generation.generate(module, prompts, settings, context.core.state.seed, before_batch)
            logged: dict[str, float | str] = dict(generation.score(settings, texts, prompts))
            if settings.samples:
                logged["samples"] = generation.show(texts, prompts, settings.samples)
            return logged

        if not prompts.tokens:
            return {}
        return {f"{name}/{key}": value for key, value in context.signals.abandonable(work).items()}

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str]:
        scores = generation.score(self._settings, self._prompts.references, self._prompts)
        return [f"{self._evaluation.set_name}/{name}" for name in scores]


class CallbackTask(Task):
    """Calls a function of the user's with a `RunView`."""

    runs_user_code = True

    def __init__(self, name: str, every: int, function: Callable[[RunView], object]) -> None:
        super().__init__(name, every)
        self.function = function

    def __call__(self, context: TaskContext) -> Logged:
        with borrowed_globals(context.core.state.seed, "callback", context.progress.step):
            logged = context.signals.abandonable(call, self.function, RunView(context))
        check_memory(context.memory, self.function)
        return logged


class StallWatcher(Task):
    """A watcher that counts how many values of a metric in a row have brought no gain."""

    def __init__(self, name: str, rule: EarlyStopping | Plateau) -> None:
        super().__init__(name, every=None)
        self._rule = rule

    def __call__(self, context: TaskContext) -> Logged:
        rule = self._rule
        if rule.metric not in context.new_metrics:
            return {}
        value = context.new_metrics[rule.metric]
        memory = context.memory
        if rule.improves(value, self._last_gain(memory), rule.min_gain):
            memory.update(plateau=dataclasses.asdict(rule.score(value, context.progress.step)), stale=0)
        else:
            memory.update(plateau=memory.get("plateau"), stale=memory.get("stale", 0) + 1)
        self.react(context)
        return {}

    @abstractmethod
    def react(self, context: TaskContext) -> None:
        """Is called after each value of the metric, with the count in `context.memory["stale"]`."""

    def recall(self, memory: dict[str, Any], is_reopened: bool) -> dict[str, Any]:
        last_gain = self._last_gain(memory)
        watches_another = last_gain is not None and not self._rule.owns(last_gain)
        return {} if watches_another else memory

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str]:
        return []

    def _describe_stall(self, memory: Mapping[str, Any]) -> str:
        last_gain = self._last_gain(memory)
        since = f"since step {last_gain.step:,}" if last_gain else "at all"
        return f"{self._rule.metric} has not improved {since}"

    def _last_gain(self, memory: Mapping[str, Any]) -> Score | None:
        return Score(**memory["plateau"]) if memory.get("plateau") else None


class EarlyStoppingTask(StallWatcher):
    """Stops the run when a metric has had `patience` values in a row without a gain."""

    def react(self, context: TaskContext) -> None:
        if context.memory["stale"] >= self._rule.patience:
            context.stop(self._describe_stall(context.memory))

    def recall(self, memory: dict[str, Any], is_reopened: bool) -> dict[str, Any]:
        return {} if is_reopened else super().recall(memory, is_reopened)


class PlateauTask(StallWatcher):
    """Reduces the learning rate when a metric has stalled, by the rule of PyTorch's `ReduceLROnPlateau`."""

    _rule: Plateau

    def __init__(self, rule: Plateau, batch_size: int) -> None:
        super().__init__("plateau", rule)
        self._batch_size = batch_size  # A schedule may scale the learning rate by it.

    def react(self, context: TaskContext) -> None:
        memory = context.memory
        if memory.get("cooldown"):
            memory.update(cooldown=memory["cooldown"] - 1, stale=0)
        if memory["stale"] > self._rule.patience:
            memory.update(cooldown=self._rule.cooldown, stale=0)
            self._reduce(context)

    def dry_run(self, core: TrainerCore, report: Report, spec: Spec) -> list[str]:
        core.train_step.check_rate_can_change(self.name)
        return []

    def _reduce(self, context: TaskContext) -> None:
        progress = context.progress
        step = progress.step
        scheduled = context.core.train_step.learning_rates([step], self._batch_size)[step]
        least_scale = self._rule.min_lr / scheduled if scheduled else 0.0
        scale = max(progress.lr_scale * self._rule.factor, least_scale)
        if scale < progress.lr_scale:
            context.set(lr_scale=scale)
            context.monitor.display.say(
                f"{self._describe_stall(context.memory)}, so the learning rate is reduced to "
                f"{scheduled * scale:.4g} after step {step:,}."
            )


def make_tasks(
    settings: FitSettings, log_every: int, periodic: Sequence[Task], batch_size: int
) -> list[Task]:
    """All of a run's tasks. Those with a period run in this order."""
    tasks = [LogTask(log_every, bool(settings.skips_allowed)), *periodic]
    if settings.plateau:
        tasks.append(PlateauTask(settings.plateau, batch_size))
    if settings.early_stopping:
        tasks.append(EarlyStoppingTask(EARLY_STOPPING, settings.early_stopping))
    return tasks
