"""Tells the user how a run is going: its opening, its pace and its closing summary."""

import time
from collections.abc import Collection, Iterable, Mapping

from onward.checkpoint.progress import Progress
from onward.data.intake import Intake
from onward.data.sources import Source
from onward.engine.learner import Learner
from onward.engine.sharding import share_per_device
from onward.errors import listing, suggest
from onward.logs.details import Details
from onward.logs.display import Display, Reading
from onward.logs.formatting import format_metrics, format_seconds, format_value
from onward.logs.jsonl import Row
from onward.train.plan import Plan
from onward.train.queue import Dispatcher

_SECONDS_BETWEEN_REFRESHES = 0.2
_ROUTINE = ("train/", "perf/", "lr", "grad_norm", "loss_scale", "skipped_steps", "padding")


def say_notes(display: Display, sources: Iterable[Source]) -> None:
    """What was left out or filled in. The parts of a split share their notes, which are said once."""
    for note in dict.fromkeys(
        f"{source.label.partition(' (')[0]}: {note}." for source in sources for note in source.notes
    ):
        display.warn(note)


def warn_of_unreached(display: Display, names: Collection[str]) -> None:
    if names:
        repair = "Use them in the loss, or name them in `freeze`."
        display.warn(f"These weights get no gradient, so they can't learn: {listing(names)}. {repair}")


class Reporter:
    def __init__(self, display: Display, plan: Plan, progress: Progress) -> None:
        self.display = display
        self._plan = plan
        self._first_step = progress.step
        self._began = self._refreshed = time.monotonic()
        self._examples_per_second: float | None = None
        self._training = (0, 0.0)  # Steps and seconds since the last log row.
        self._unchecked = plan.watched()

    def opening(self, learner: Learner, intake: Intake, folder: str, resumed: bool) -> None:
        plan = self._plan
        trained, frozen = (
            sum(a.size for a in arrays.values())
            for arrays in (learner.state["params"], learner.state["frozen"])
        )
        epochs = format_value(plan.total_steps / plan.steps_per_epoch)
        held = share_per_device(learner.arrays())
        facts = {
            "run": folder + (f", going on from step {self._first_step:,}" if resumed else ""),
            "devices": learner.placement.describe()
            + (f", each with {held:.0%} of the state" if learner.placement.splits_state else ""),
            "parameters": f"{trained:,}" + (f" to train, and {frozen:,} frozen values" if frozen else ""),
            "data": f"{plan.train.size:,} examples in batches of {plan.batch_size:,}: "
            f"{plan.steps_per_epoch:,} steps per epoch"
            if plan.train.size
            else f"a stream, in batches of {plan.batch_size:,}",
            "duration": f"{plan.total_steps:,} steps" + (f", {epochs} epochs" if plan.train.size else ""),
        }
        if intake.padding:
            facts["padded"] = "; ".join(
                f"{name} to {listing(widths)}" for name, widths in intake.padding.widths.items()
            )
        self.display.facts(facts | ({"best": str(plan.best)} if plan.best else {}))

    def refresh(self, progress: Progress, dispatcher: Dispatcher | None = None, activity: str = "") -> None:
        """Cheap enough to call after every update."""
        if time.monotonic() - self._refreshed < _SECONDS_BETWEEN_REFRESHES:
            return
        self._refreshed = time.monotonic()
        metrics = dict(progress.latest)
        if dispatcher:
            metrics |= dispatcher.window.numbers("train/") | (
                {} if progress.lr is None else {"lr": progress.lr}
            )
        self.display.update(self._reading(progress, metrics, activity))

    def trained(self, steps: int, seconds: float, skipped: list[int]) -> None:
        self._training = (self._training[0] + steps, self._training[1] + seconds)
        if skipped:
            self.display.warn(f"Not finite, and skipped: step {listing(skipped)}.")

    def performance(self, progress: Progress) -> Row:
        """The `perf/` part of a log row."""
        (steps, seconds), self._training = self._training, (0, 0.0)
        row = {"perf/seconds": round(progress.seconds, 3)}
        if steps and seconds:
            self._examples_per_second = round(steps * self._plan.batch_size / seconds, 1)
            row["perf/examples_per_second"] = self._examples_per_second
        return row

    def settled(self, progress: Progress, logged: Mapping[str, float], details: Details) -> None:
        if logged:
            notable = any(not name.startswith(_ROUTINE) for name in logged)
            self.display.logged(self._reading(progress, logged), dict(logged), notable)
        for name in (name for name, each in details.items() if each.kind == "text"):
            self.display.facts({f"{name}, at step {progress.step:,}": details[name].value})
        periods = [self._plan.log_every, *(task.every for task in self._plan.tasks)]
        if self._unchecked and progress.step >= min(self._first_step + max(periods), self._plan.total_steps):
            for key, watched in self._unchecked.items():  # By now every callback has had its turn.
                if watched.metric not in progress.latest:
                    problem = f"{key} watches {watched.metric!r}, which nothing has logged so far."
                    self.display.warn(f"{problem} {suggest(watched.metric, progress.latest)}")
            self._unchecked = {}

    def closing(self, progress: Progress) -> None:
        steps, seconds = progress.step - self._first_step, time.monotonic() - self._began
        self.display.update(self._reading(progress, progress.latest, ""))
        self.display.close()
        early = f", early: {progress.stop_reason}" if progress.stop_reason else ""
        work = f"{steps:,} steps took {format_seconds(seconds)}"
        facts = {"finished": f"at step {progress.step:,}{early} ({work})"}
        if metrics := format_metrics(
            {name: v for name, v in progress.latest.items() if name not in ("lr", "grad_norm")}
        ):
            facts["last"] = metrics
        if best := progress.best:
            facts["best"] = f"{best.metric} {format_value(best.value)} at step {best.step:,}"
        self.display.facts(facts)

    def _reading(self, progress: Progress, metrics: Mapping[str, float], activity: str = "") -> Reading:
        plan, done = self._plan, progress.step - self._first_step
        pace = (time.monotonic() - self._began) / done if done else None
        remaining = 0 if progress.stop_reason else plan.total_steps - progress.step
        speed = self._examples_per_second or (pace and plan.batch_size / pace)
        left = pace and pace * remaining
        return Reading(progress.step, plan.total_steps, plan.steps_per_epoch, metrics, speed, left, activity)
