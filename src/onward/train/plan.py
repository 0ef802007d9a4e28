"""`fit`'s arguments, checked against the data and with every period counted in steps."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onward.checkpoint.progress import Progress
from onward.data.batches import holds_batches_of, with_batch_size
from onward.data.load import open_source
from onward.data.loader import TrainingData
from onward.data.streams import Stream
from onward.duration import Horizon, Span
from onward.engine.state import MAX_STEPS
from onward.errors import UsageError, brief
from onward.train.callbacks import Callback
from onward.train.inference import eval_batch_size
from onward.train.settings import EACH_EPOCH, CallbackSettings, EvalSettings, FitSettings
from onward.train.tasks import CALLBACK, CallbackTask, EvalTask, GenerateTask, make_tasks
from onward.utils.signatures import function_name, requested

STREAM_EPOCH = 1000  # In a period, so many steps stand for an epoch where the data has no length.


@dataclass(frozen=True)
class EvalSet:
    """An evaluation dataset with its own settings, for `fit(eval={...})`.

    If a setting is invalid, `fit` raises a `UsageError`.

    >>> import onward
    >>> test = {"x": [[0.0, 1.0]], "y": [1]}
    >>> sets = {"test": onward.EvalSet(test, every="5 epochs", batch_size=512)}

    Args:
        data: The dataset, in any form that `fit` accepts.
        every: How often to evaluate, such as `"500 steps"`. The dataset is always evaluated at the end of the
            run.
        batch_size: The number of examples in each batch. The default is the training batch size. If that is
            `None`, a list or an iterable is taken to hold batches too. A `DataLoader` needs no batch size.
        max_batches: Limits evaluation to this many batches from the start of the dataset.
        ema: Whether to evaluate with the EMA (exponential moving average) of the weights.
    """

    data: Any
    every: str | int = "1 epoch"
    batch_size: int | None = None
    max_batches: int | None = None
    ema: bool = False


@dataclass(frozen=True)
class Cadence:
    """A period in steps or on the clock. With neither, it is never due."""

    steps: int | None = None
    seconds: float | None = None

    def is_due(self, step: int, since: float, now: float) -> bool:
        return step % self.steps == 0 if self.steps else self.rings(since, now)

    def rings(self, since: float, now: float) -> bool:
        """Whether a period has ended between two readings of the run's clock."""
        return self.seconds is not None and now // self.seconds > since // self.seconds


class Plan:
    """What a run will do, and at which steps. Nothing changes it once it is made.

    Raises:
        UsageError: An argument doesn't suit the data, or names no usable set or callback.
    """

    def __init__(
        self, data: TrainingData, settings: FitSettings, eval_sets: object, callbacks: object
    ) -> None:
        self.data = data
        self.settings = settings
        self.batch_size = data.settings.batch_size
        self.largest_batch = max(data.batch_sizes, default=1)  # As far as is known without reading any.
        epoch = data.steps_per_epoch
        if epoch is None and settings.duration.word == "epoch":
            problem = f"{data.source.label} is a stream, which has no length and so no epochs."
            raise UsageError(f"{problem} Give the duration in steps, for example '10000 steps'.", "duration")
        self.steps_per_epoch = epoch or STREAM_EPOCH
        self.total_steps = self._steps(settings.duration)
        if self.total_steps > MAX_STEPS:
            raise UsageError(
                f"{settings.duration} is too long. The limit is {MAX_STEPS:,} steps.", "duration"
            )
        self.horizon = Horizon(epoch, self.total_steps)

        log = settings.log
        usual_log = max(1, min(50, self.steps_per_epoch, self.total_steps // 10))
        self.log_every = self._steps(log.every) if log.every else usual_log
        self.histograms_every = self._steps(log.histograms) if log.histograms else None
        self.images_every = self._steps(log.images or EACH_EPOCH)
        self.evaluations = self._evaluations(eval_sets)
        self.callbacks = self._callbacks(callbacks)
        periodic = [*self.evaluations, *self._generations(), *self.callbacks]
        self.tasks = make_tasks(settings, self.log_every, periodic, self.largest_batch)
        self.save = self._cadence(settings.checkpoint.every)
        self.keep_for_good = self._cadence(settings.checkpoint.keep_every)

    def is_due(self, every: int | None, step: int) -> bool:
        """Whether something of this period happens at `step`. At the end, everything does."""
        return every is not None and (step % every == 0 or step == self.total_steps)

    def next_stop(self, step: int, logs_images: bool, also: Iterable[int]) -> int:
        """The first step after `step` at which anything is due, or that is one of `also`."""
        periods = [self.histograms_every, self.save.steps, self.keep_for_good.steps]
        periods += [task.every for task in self.tasks]
        if logs_images:
            periods.append(self.images_every)
        stops = [(step // every + 1) * every for every in periods if every]
        first, last = self.settings.log.profile or (0, 0)
        stops += [edge for edge in (first - 1, last, *also) if edge > step]
        return min(self.total_steps, *stops)

    def clock_rings(self, since: float, now: float) -> bool:
        """Whether a checkpoint has come due between two readings of the run's clock."""
        return self.save.rings(since, now) or self.keep_for_good.rings(since, now)

    def has_ended(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps or progress.stop_reason is not None

    def _steps(self, span: Span) -> int:
        return span.steps(self.steps_per_epoch)

    def _cadence(self, span: Span | None) -> Cadence:
        if span is None:
            return Cadence()
        return Cadence(seconds=span.seconds) if span.seconds else Cadence(steps=self._steps(span))

    def _evaluations(self, eval_sets: object) -> list[EvalTask]:
        repair = "Give each evaluation dataset a name, as in eval={'val': data}."
        if not isinstance(eval_sets, Mapping):
            raise UsageError(f"expected a dict, but got {brief(eval_sets)}. {repair}", "eval")
        tasks = []
        for name, given in eval_sets.items():
            if not isinstance(name, str) or name in ("train", "perf", "") or "/" in name:
                problem = (
                    f"{name!r} isn't a valid name for an evaluation dataset. Use a string without '/', "
                    "other than 'train' and 'perf'."
                )
                raise UsageError(problem, f"eval.{name}")
            if hasattr(given, "__array__") and set(eval_sets) >= {"x", "y"}:
                raise UsageError(f"{name!r} looks like a field of a dataset, not a dataset. {repair}", "eval")
            options = dict(vars(given if isinstance(given, EvalSet) else EvalSet(given)))
            given_data = options.pop("data")
            source = open_source(given_data, f"eval.{name}")
            settings = EvalSettings.parse(options, key=f"eval.{name}")
            if isinstance(source, Stream) and source.is_one_shot:
                problem = "is an iterator, which could be evaluated only once."
                raise source.error(f"{problem} Give a list, or a function that makes the iterator.")
            every = self._steps(settings.every)
            batch_size = eval_batch_size(source, settings.batch_size, self.batch_size)
            # A config's data comes as a `Source`, and is evaluated later without the training data at hand.
            is_list = isinstance(given_data, list)
            if is_list and settings.batch_size is None and holds_batches_of(source, self.data.source):
                batch_size = None
            source = with_batch_size(source, batch_size, f"eval.{name}.batch_size")
            tasks.append(EvalTask(name, every, source, batch_size, settings, self.settings.log.examples))
        return tasks

    def _generations(self) -> list[GenerateTask]:
        settings = self.settings.generate
        if settings is None:
            return []
        every = self._steps(settings.every) if settings.every else None
        return [GenerateTask(each, every or each.every, settings) for each in self.evaluations]

    def _callbacks(self, callbacks: Any) -> list[CallbackTask]:
        tasks = []
        names: Counter[str] = Counter()
        for index, given in enumerate(callbacks if isinstance(callbacks, list | tuple) else [callbacks]):
            callback = given if isinstance(given, Callback) else Callback(given)
            key = f"callbacks.{index}"
            requested(callback.function, key, ("run",), offered=())
            settings = CallbackSettings.parse({"every": callback.every}, key)
            # Its memory goes by its name, so that adding another callback before it mixes nothing up.
            name = f"{CALLBACK}{function_name(callback.function)}"
            names[name] += 1
            if names[name] > 1:
                name += f" (number {names[name]})"
            tasks.append(CallbackTask(name, self._steps(settings.every), callback.function))
        return tasks
