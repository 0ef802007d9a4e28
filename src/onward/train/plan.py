"""`fit`'s arguments, checked against the data and with every period counted in steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.checkpoint.progress import Progress
from onward.checkpoint.scores import Watched
from onward.data.intake import Intake, Reader
from onward.data.load import open_source
from onward.data.pipeline import Stage
from onward.data.settings import Loading
from onward.data.sources import Source
from onward.data.streams import Stream
from onward.duration import Horizon, Span
from onward.engine.learner import MAX_STEPS, Learner
from onward.errors import UsageError, brief
from onward.train.callbacks import Callback
from onward.train.settings import EACH_EPOCH, CallbackSettings, EvalSettings, FitSettings
from onward.utils.signatures import function_name, requested

STREAM_EPOCH = 1000  # In a period, the steps that stand for an epoch where the data has no length.


@dataclass(frozen=True)
class EvalSet:
    """An evaluation set with settings of its own, for `fit(eval={"test": EvalSet(test, every="5 epochs")})`.

    Args:
        data: The examples.
        every: How often to evaluate. The end is always evaluated.
        batch_size: Defaults to the training batch size.
        max_batches: Evaluates only this many batches, from the start.
        ema: Evaluates the moving average of the weights.
    """

    data: Any
    every: str | int = "1 epoch"
    batch_size: int | None = None
    max_batches: int | None = None
    ema: bool = False


@dataclass(frozen=True)
class Evaluation:
    name: str
    every: int
    source: Source
    batch_size: int
    max_batches: int | None
    ema: bool

    def reader(self, intake: Intake, learner: Learner) -> Reader:
        return intake.reader(
            self.source, self.batch_size, learner.seed, learner.placement, limit=self.max_batches
        )


@dataclass(frozen=True)
class Call:
    every: int
    function: Callable[..., Any]


@dataclass(frozen=True)
class Cadence:
    """A period in steps or on the clock."""

    steps: int | None = None
    seconds: float | None = None

    def due(self, step: int, since: float, now: float) -> bool:
        return step % self.steps == 0 if self.steps else self.rings(since, now)

    def rings(self, since: float, now: float) -> bool:
        return self.seconds is not None and now // self.seconds > since // self.seconds


class Plan:
    def __init__(
        self,
        train: Source,
        loading: Loading,
        transform: Callable[..., Any] | None,
        eval_sets: Mapping[str, Any],
        callbacks: Sequence[Any],
        settings: FitSettings,
    ) -> None:
        self.settings = settings
        self.train, self.loading, self.batch_size = train, loading, loading.batch_size
        self.transform = None if transform is None else Stage(transform, "transform")
        if train.size is None and settings.duration.word == "epoch":
            problem = f"{train.label} is a stream, which has no length and so no epochs."
            raise UsageError(f"{problem} Count steps: '10000 steps'.", "duration")
        if train.size and self.batch_size > train.size:
            size, label = train.size, train.label
            problem = f"{self.batch_size} is more than the {size} examples in {label}. Use {size} or less."
            raise UsageError(problem, "batch_size")
        self.steps_per_epoch = train.size // self.batch_size if train.size else STREAM_EPOCH
        self.total_steps = self._steps(settings.duration)
        if self.total_steps > MAX_STEPS:
            raise UsageError(
                f"{settings.duration} is too long. The limit is {MAX_STEPS:,} steps.", "duration"
            )

        self.horizon = Horizon(self.steps_per_epoch if train.size else None, self.total_steps)

        usual_log = max(1, min(50, self.steps_per_epoch, self.total_steps // 10))
        self.log_every = self._steps(settings.log.every) if settings.log.every else usual_log
        self.histograms_every = self._steps(settings.log.histograms) if settings.log.histograms else None
        self.images_every: int | None = None
        self.evaluations = self._evaluations(eval_sets)
        self.calls = self._calls(callbacks)
        self.tasks: list[Evaluation | Call] = [*self.evaluations, *self.calls]
        self.save = self._cadence(settings.checkpoint.every)
        self.keep_for_good = self._cadence(settings.checkpoint.keep_every)
        self.best: Watched | None = settings.checkpoint.best or settings.early_stopping
        self.skips_allowed = settings.nonfinite_limit if settings.nonfinite == "skip" else 0

    def expect_images(self) -> None:
        """Only a loss that returns pictures has training stop for them."""
        self.images_every = self._steps(self.settings.log.images or EACH_EPOCH)

    def is_due(self, every: int | None, step: int) -> bool:
        return every is not None and (step % every == 0 or step == self.total_steps)

    def next_stop(self, step: int) -> int:
        """The first step after `step` at which anything is due."""
        first, last = self.settings.log.profile or (0, 0)
        edges = [edge for edge in (first - 1, last) if edge > step]
        periods = [
            self.log_every,
            self.histograms_every,
            self.images_every,
            self.save.steps,
            self.keep_for_good.steps,
            *(task.every for task in self.tasks),
        ]
        return min(self.total_steps, *edges, *((step // every + 1) * every for every in periods if every))

    def clock_rings(self, since: float, now: float) -> bool:
        """Whether a checkpoint has come due between two readings of the run's clock."""
        return self.save.rings(since, now) or self.keep_for_good.rings(since, now)

    def has_ended(self, progress: Progress) -> bool:
        return progress.step >= self.total_steps or progress.stop_reason is not None

    def watched(self) -> dict[str, Watched]:
        rules = {
            "checkpoint.best": self.settings.checkpoint.best,
            "early_stopping": self.settings.early_stopping,
        }
        return {key: rule for key, rule in rules.items() if rule}

    def describe(self) -> dict[str, Any]:
        """The settings that a resumed run is compared by, under the config file's names.

        Switches that are off count as not set, as in a run from before they existed.
        """

        def identity(source: Source) -> dict[str, Any]:
            return {"(examples)": source.size, "(checksum)": source.checksum}

        def batches(each: Evaluation) -> int | None:
            size = each.source.size
            return min(-(-size // each.batch_size), each.max_batches or size) if size else each.max_batches

        return self.settings.model_dump() | {
            "log": self.settings.log.model_dump() | {"examples": self.settings.log.examples or None},
            "data": {
                "batch_size": self.batch_size,
                "buckets": self.loading.buckets,
                "ragged": self.loading.ragged or None,
                "train": identity(self.train),
                "eval": {each.name: identity(each.source) for each in self.evaluations},
            },
            "eval": {
                each.name: {
                    "every": f"{each.every} steps",
                    "batch_size": each.batch_size,
                    "batches": batches(each),
                    "ema": each.ema or None,
                }
                for each in self.evaluations
            },
            "callbacks": [f"{function_name(call.function)} every {call.every} steps" for call in self.calls],
        }

    def _steps(self, span: Span) -> int:
        return span.steps(self.steps_per_epoch)

    def _cadence(self, span: Span | None) -> Cadence:
        if span is None:
            return Cadence()
        return Cadence(seconds=span.seconds) if span.seconds else Cadence(steps=self._steps(span))

    def _evaluations(self, eval_sets: Mapping[str, Any]) -> list[Evaluation]:
        repair = "Give each set a name, as in eval={'val': data}."
        if not isinstance(eval_sets, Mapping):
            raise UsageError(f"expected a dict, but got {brief(eval_sets)}. {repair}", "eval")
        evaluations = []
        for name, given in eval_sets.items():
            if not isinstance(name, str) or name in ("train", "perf", "") or "/" in name:
                problem = f"{name!r} can't name a set. Use text without '/', other than 'train' and 'perf'."
                raise UsageError(problem, f"eval.{name}")
            if hasattr(given, "__array__") and set(eval_sets) >= {"x", "y"}:
                raise UsageError(f"{name!r} looks like a field, not a set. {repair}", "eval")
            options = dict(vars(given if isinstance(given, EvalSet) else EvalSet(given)))
            source = open_source(options.pop("data"), f"eval.{name}")
            settings = EvalSettings.parse(options, key=f"eval.{name}")
            batch_size = settings.batch_size or self.batch_size
            if isinstance(source, Stream) and source.is_one_shot:
                repair = "Give a list, or a function that makes the iterator."
                raise source.error(f"is an iterator, which could be evaluated only once. {repair}")
            every = self._steps(settings.every)
            evaluations.append(
                Evaluation(name, every, source, batch_size, settings.max_batches, settings.ema)
            )
        return evaluations

    def _calls(self, callbacks: Any) -> list[Call]:
        calls = []
        for index, given in enumerate(callbacks if isinstance(callbacks, list | tuple) else [callbacks]):
            callback, key = given if isinstance(given, Callback) else Callback(given), f"callbacks.{index}"
            requested(callback.function, key, ("run",), offered=())
            every = CallbackSettings.parse({"every": callback.every}, key).every
            calls.append(Call(self._steps(every), callback.function))
        return calls
