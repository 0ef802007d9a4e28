"""Tells the user how a run is going: its opening, its pace and its closing summary."""

import time
from collections.abc import Collection, Iterable, Mapping

from onward.checkpoint.progress import Progress
from onward.data.sources import Source
from onward.engine.sharding import share_per_device
from onward.engine.step import TrainStep
from onward.errors import listing, suggest
from onward.logs.details import Details
from onward.logs.display import Display, Reading
from onward.logs.formatting import format_metrics, format_seconds, format_value
from onward.logs.jsonl import Row
from onward.runs.run import Run
from onward.train.core import TrainerCore
from onward.train.data_monitor import DataMonitor
from onward.train.plan import Plan
from onward.train.queue import StepQueue
from onward.train.throughput import Throughput

_SECONDS_BETWEEN_REFRESHES = 0.2
_ROUTINE = ("train/", "perf/", "lr", "grad_norm", "loss_scale", "skipped_steps", "padding")


def say_notes(display: Display, sources: Iterable[Source]) -> None:
    """Says what reading left out or filled in. The parts of a split share a note, which is said once."""
    notes = [f"{source.label.partition(' (')[0]}: {note}." for source in sources for note in source.notes]
    for note in dict.fromkeys(notes):
        display.warn(note)


def _describe_numerics(train_step: TrainStep) -> str:
    """Says whether a resume gives the same bits, and what an accelerator makes of float32."""
    is_gpu = train_step.placement.platform == "gpu"
    resume = "deterministic, so a resumed run ends with the same bits"
    if is_gpu and not train_step.objective.settings.deterministic:
        resume = "not deterministic, so a resumed run agrees only up to rounding (deterministic: false)"
    precision = train_step.matmul_precision
    rounding = {"default": "rounded to bfloat16", "high": "computed in three passes of bfloat16"}
    if is_gpu:
        rounding = dict.fromkeys(rounding, "rounded to TF32 if the GPU has it")
    how = rounding.get(precision, f"computed with the precision {precision}")
    return f"{resume}\nfloat32 matrix products are {how} (precision.matmul)"


def _count_parameters(core: TrainerCore) -> str:
    state = core.state.with_frozen(core.train_step.current_model.frozen)
    trained = sum(array.size for array in state.params.values())
    frozen = sum(array.size for array in state.frozen.values())
    return f"{trained:,} trainable, {frozen:,} frozen" if frozen else f"{trained:,}"


class Monitor:
    """Feeds the display, and measures the `perf/` values of the log. It changes nothing about the run."""

    def __init__(self, display: Display, plan: Plan, progress: Progress, throughput: Throughput) -> None:
        self.display = display
        self.throughput = throughput
        self.data = DataMonitor(plan.data, display)
        self._plan = plan
        self._first = progress
        self._first_step = progress.step
        self._is_idle = plan.has_ended(progress) and progress.tasks_done
        self._began = self._refreshed = time.monotonic()
        self._unchecked = plan.settings.watched

    def opening(self, core: TrainerCore, run: Run, is_resumed: bool) -> None:
        if self._is_idle:
            self._explain_idleness(run)
            return
        plan = self._plan
        facts = {
            "run": run.name or "no run folder, so nothing is saved",
            "devices": core.placement.describe(),
        }
        if is_resumed:
            facts["run"] += f", resuming from step {self._first_step:,}"
        if core.placement.splits_state:
            facts["devices"] += (
                f", each holding {share_per_device(core.state.flatten()):.0%} of the training state"
            )
        if core.placement.platform != "cpu":
            facts["numerics"] = _describe_numerics(core.train_step)
        facts["parameters"] = _count_parameters(core)
        if core.train_step.chosen_microbatches:
            facts["microbatches"] = f"{core.train_step.microbatches}, the fewest that fit in memory"
        size = plan.data.source.size
        if plan.batch_size is None:
            facts["data"] = "already batched"
        elif plan.data.packing:
            packing = plan.data.packing
            facts["data"] = (
                f"{size:,} examples packed into {len(packing):,} rows of {packing.width:,} tokens "
                f"({packing.fill_rate:.1%} full), in batches of {plan.batch_size:,}"
            )
        elif size:
            facts["data"] = f"{size:,} examples in batches of {plan.batch_size:,}"
        else:
            facts["data"] = f"a stream, in batches of {plan.batch_size:,}"
        facts["duration"] = f"{plan.total_steps:,} steps"
        if plan.data.steps_per_epoch:
            facts["data"] += f": {plan.steps_per_epoch:,} steps per epoch"
            facts["duration"] += f", {format_value(plan.total_steps / plan.steps_per_epoch)} epochs"
        if core.schema and core.schema.padding and not core.schema.pack:
            widths = core.schema.padding.widths
            facts["padded"] = "; ".join(f"{name} to length {listing(each)}" for name, each in widths.items())
        if plan.settings.best:
            facts["best"] = str(plan.settings.best)
        factors = {"the learning rate": self._first.lr_scale, "the gradient": self._first.loss_weight}
        steered = [f"{name} is multiplied by {value:.4g}" for name, value in factors.items() if value != 1]
        if steered:
            facts["steering"] = ", and ".join(steered)
        self.display.facts(facts)
        self._began = time.monotonic()

    def thawed(self, core: TrainerCore, patterns: Collection[str]) -> None:
        names = listing(map(repr, sorted(patterns)))
        self.display.say(
            f"Unfreezing {names} after step {core.step:,}. Parameters: {_count_parameters(core)}."
        )

    def refresh(self, progress: Progress, queue: StepQueue | None = None, activity: str = "") -> None:
        """Updates the progress bar. It is cheap enough to call after every update."""
        if time.monotonic() - self._refreshed < _SECONDS_BETWEEN_REFRESHES:
            return
        self._refreshed = time.monotonic()
        metrics = dict(progress.latest)
        if queue:
            metrics |= queue.window.numbers("train/")
            if progress.lr is not None:
                metrics["lr"] = progress.lr
        self.display.update(self._reading(progress, metrics, activity))

    def trained(self, seconds: float, skipped: list[int]) -> None:
        self.data.trained(seconds)
        self.throughput.trained(seconds)
        if skipped:
            self.display.warn(
                f"Skipped step {listing(skipped)}, because the loss or gradient was NaN or infinite."
            )

    def performance(self, progress: Progress) -> Row:
        """The `perf/` part of a log row, for the training since the last one."""
        row = {"perf/seconds": round(progress.seconds, 3)}
        return row | self.throughput.row() | self.data.performance()

    def logged(self, progress: Progress, metrics: Row, details: Details) -> None:
        """Shows what a step's tasks have logged."""
        if metrics:
            is_notable = any(not name.startswith(_ROUTINE) for name in metrics)
            self.display.logged(self._reading(progress, metrics), metrics, is_notable)
        for name, detail in details.items():
            if detail.kind == "text":
                self.display.facts({f"{name}, at step {progress.step:,}": detail.value})
        longest = max(task.every or 1 for task in self._plan.tasks)
        if progress.step >= min(self._first_step + longest, self._plan.total_steps):
            for key, watched in self._unchecked.items():  # By now every task has had its turn.
                if watched.metric not in progress.latest:
                    problem = f"{key} monitors {watched.metric!r}, but no such metric has been logged so far."
                    self.display.warn(f"{problem} {suggest(watched.metric, progress.latest)}")
            self._unchecked = {}

    def closing(self, progress: Progress) -> None:
        if self._is_idle:
            return
        seconds = time.monotonic() - self._began
        work = f"{progress.step - self._first_step:,} steps took {format_seconds(seconds)}"
        self.display.update(self._reading(progress, progress.latest))
        self.display.close()
        early = f", stopped early: {progress.stop_reason}" if progress.stop_reason else ""
        facts = {"finished": f"at step {progress.step:,}{early} ({work})"}
        last = {name: value for name, value in progress.latest.items() if name not in ("lr", "grad_norm")}
        if format_metrics(last):
            facts["last"] = format_metrics(last)
        best = progress.best
        if best:
            facts["best"] = f"{best.metric} {format_value(best.value)} at step {best.step:,}"
        self.display.facts(facts)

    def _explain_idleness(self, run: Run) -> None:
        subject = run.name or "The trainer"
        step = self._first_step
        if self._first.stop_reason:
            flag = "--accept-changes" if run.record.project else "accept_changes"
            repair = f"To continue training, use {flag} in the same call that increases the duration."
            self.display.say(
                f"{subject} finished early, at step {step:,}: {self._first.stop_reason}. {repair}"
            )
        else:
            repair = "The duration is the total length of the run, so increase it to continue training."
            self.display.say(f"{subject} has already finished, at step {step:,}. {repair}")

    def _reading(self, progress: Progress, metrics: Mapping[str, float], activity: str = "") -> Reading:
        plan = self._plan
        speed = self.throughput.examples_per_second
        seconds_left = None
        if progress.step > self._first_step:
            seconds_per_step = (time.monotonic() - self._began) / (progress.step - self._first_step)
            speed = speed or self.data.examples_per_step / seconds_per_step
            if not progress.stop_reason:
                seconds_left = seconds_per_step * (plan.total_steps - progress.step)
        return Reading(
            progress.step, plan.total_steps, plan.steps_per_epoch, metrics, speed, seconds_left, activity
        )
