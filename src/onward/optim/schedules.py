"""The learning rate, as a function of the number of steps done."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from onward.duration import Horizon, Span
from onward.errors import UsageError, brief
from onward.optim.settings import ScheduleSettings
from onward.settings import describe
from onward.utils.signatures import requested

Rate = float | Mapping[int, float] | Callable[[jax.Array], Any]

_KEY = "optimizer.schedule"
_GEOMETRIC_START = 0.01  # A geometric warm-up starts from this share of the learning rate.
_STEP_FACTOR = 0.1  # A step decay multiplies the learning rate by this, unless it has a `factor`.
_ENDING = ("linear", "cosine", "one_cycle", "warmup_stable_decay")  # These reach `final` at `until`.
_DECAYING_SHARE = 0.2  # Of a warmup-stable-decay schedule, unless it has a `decay`.
_LAST_STEP = 2**31 - 1

# These are the defaults of PyTorch's OneCycleLR.
_RISING_SHARE = 0.3
_ONE_CYCLE_START = 1 / 25
_ONE_CYCLE_END = _ONE_CYCLE_START / 1e4


class Schedule:
    """A learning rate with its warm-up and decay.

    Every point in time counts from step 0. Decay begins once the warm-up and the delay are both over.

    Attributes:
        varies: Whether the learning rate may be anything but one fixed number.
    """

    def __init__(self, lr: Rate, settings: ScheduleSettings | None) -> None:
        self.varies = settings is not None or not isinstance(lr, numbers.Real)
        settings = settings or ScheduleSettings()
        self._settings = settings
        self._function = lr if callable(lr) else None
        self._table = _read_table(lr) if isinstance(lr, Mapping) else {}
        if self._function:
            requested(self._function, "optimizer.lr", ("step",), offered=())
        elif self._table:
            self._base = self._table[1]
        else:
            self._base = check_rate(lr, "optimizer.lr")
        if (self._function or self._table) and settings.name != "constant":
            raise UsageError(
                f"the {settings.name} schedule needs a single learning rate to decay from, but `lr` is "
                "already a schedule. Set `lr` to a number, or remove the schedule's name.",
                f"{_KEY}.name",
            )
        for word in ("step", "epoch"):  # Points in different units are compared once the epoch is known.
            points = [point for point in settings.at or () if point.word == word]
            _check_order(points, [point.amount for point in points])

    @property
    def needs_horizon(self) -> bool:
        """Whether the learning rate depends on the length of an epoch or of the run."""
        settings = self._settings
        spans = [settings.warmup, settings.delay, settings.until, settings.every, settings.decay]
        spans += settings.at or []
        ends_with_run = settings.name in _ENDING and settings.until is None
        return ends_with_run or bool(self._table) or any(span and span.word == "epoch" for span in spans)

    def base_rate(self) -> Any:
        """Returns the learning rate at step 0, without warm-up and without scaling by the batch size."""
        return _call_schedule(self._function, jnp.int32(0)) if self._function else self._base

    def rate(self, step: jax.Array, horizon: Horizon, batch_size: int) -> Any:
        """Returns the learning rate once `step` steps are done, as a float or a scalar array."""
        settings = self._settings
        warmup = horizon.steps(settings.warmup, f"{_KEY}.warmup")
        delay = horizon.steps(settings.delay, f"{_KEY}.delay")
        if self._function:
            rate = _call_schedule(self._function, jnp.maximum(step - delay, 0) if delay else step)
        elif settings.name == "one_cycle":
            rate = self._one_cycle(step, horizon, warmup)
        else:
            rate = self._decayed(step, horizon, warmup, delay)
        if warmup and settings.name != "one_cycle":
            done = jnp.minimum(step / warmup, 1)
            rate *= done if settings.warmup_shape == "linear" else _GEOMETRIC_START ** (1 - done)
        if settings.reference_batch_size:
            rate *= batch_size / settings.reference_batch_size
        return rate

    def _decayed(self, step: jax.Array, horizon: Horizon, warmup: int, delay: int) -> jax.Array | float:
        settings = self._settings
        start = max(warmup, delay)
        if settings.name == "warmup_stable_decay":
            start = self._end_of_stable(horizon, warmup)
        elapsed = jnp.maximum(step - start, 0)
        if settings.name in _ENDING:
            done = jnp.minimum(elapsed / self._length_of_decay(horizon, start), 1)
            if settings.name == "cosine":
                return _along_cosine(self._base, settings.final or 0, done)
            left = 1 - done
            return self._base * left + (settings.final or 0) * (1 - left)
        if settings.name == "cosine_with_restarts":
            first_length = horizon.steps(settings.every, f"{_KEY}.every")
            cycle, done = _place_in_cycles(elapsed, first_length, settings.growth or 1)
            final = settings.final or 0
            peak = final + (self._base - final) * jnp.power(settings.factor or 1.0, cycle)
            return _along_cosine(peak, final, done)
        if settings.name == "inverse_sqrt":
            return self._base * jnp.sqrt(start / jnp.maximum(step, start))
        if settings.name == "exponential":
            every = horizon.steps(settings.every, f"{_KEY}.every")
            periods = elapsed // every if settings.staircase else elapsed / every
            return self._base * jnp.power(settings.factor or 1, periods)
        rate: jax.Array | float = self._base
        for point, later_rate in self._changes(horizon):
            rate = jnp.where(step >= max(point, delay), later_rate, rate)
        return rate

    def _one_cycle(self, step: jax.Array, horizon: Horizon, warmup: int) -> jax.Array:
        """As in PyTorch, the last update of the warm-up has the peak, and the very last one has `final`."""
        end = warmup + self._length_of_decay(horizon, warmup)
        peak_step = max((warmup or _RISING_SHARE * end) - 1, 0)
        final = self._settings.final
        if final is None:
            final = self._base * _ONE_CYCLE_END
        rising = _along_cosine(self._base * _ONE_CYCLE_START, self._base, step / (peak_step or 1))
        done = jnp.minimum((step - peak_step) / max(end - 1 - peak_step, 1), 1)
        return jnp.where(step < peak_step, rising, _along_cosine(self._base, final, done))

    def _end_of_stable(self, horizon: Horizon, warmup: int) -> int:
        """A decay that is too long for the run begins when the warm-up ends."""
        end = warmup + self._length_of_decay(horizon, warmup)
        decay = horizon.steps(self._settings.decay, f"{_KEY}.decay") or max(round(_DECAYING_SHARE * end), 1)
        return max(end - decay, warmup)

    def _length_of_decay(self, horizon: Horizon, start: int) -> int:
        key = f"{_KEY}.until"
        if self._settings.until:
            end = horizon.steps(self._settings.until, key)
            if end <= start:
                raise UsageError(
                    f"the decay would end at step {end}, but the warmup and delay last until step {start}. "
                    "Set `until` to a later point.",
                    key,
                )
            return end - start
        if horizon.total_steps is None:
            raise UsageError(
                f"the {self._settings.name} schedule decays until the end of the run, but only `fit` knows "
                "how long the run is. With Trainer.step, set `until` to a number of steps.",
                key,
            )
        return max(horizon.total_steps - start, 1)  # A trial run may well be shorter than its warm-up.

    def _changes(self, horizon: Horizon) -> list[tuple[int, float]]:
        """Returns the steps at which a table or a step decay changes the rate, and the rate from there on."""
        if self._table:
            steps_per_epoch = horizon.steps(Span(1, "epoch"), "optimizer.lr")
            return [((epoch - 1) * steps_per_epoch, rate) for epoch, rate in self._table.items()]
        spans = self._settings.at or []
        factor = self._settings.factor or _STEP_FACTOR
        points = [horizon.steps(span, f"{_KEY}.at") for span in spans]
        _check_order(spans, points)
        return [(point, self._base * factor**falls) for falls, point in enumerate(points, start=1)]


def _along_cosine(first: jax.Array | float, last: float, done: jax.Array) -> jax.Array:
    """Goes from `first` to `last` along half a cosine wave, as `done` goes from 0 to 1."""
    left = jnp.cos(jnp.pi / 2 * done) ** 2
    return first * left + last * (1 - left)


def _place_in_cycles(step: jax.Array, first_length: int, growth: int) -> tuple[jax.Array, jax.Array]:
    """Returns the number of cycles before `step`, and the share of its own cycle that is done."""
    if growth == 1:
        return step // first_length, step % first_length / first_length
    # A logarithm in float32 would put some restarts a step too early or late, so they are listed.
    starts = [0]
    lengths = [first_length]
    while starts[-1] + lengths[-1] <= _LAST_STEP:
        starts.append(starts[-1] + lengths[-1])
        lengths.append(lengths[-1] * growth)
    cycle = jnp.sum(step >= jnp.array(starts)) - 1
    return cycle, (step - jnp.array(starts)[cycle]) / jnp.array(list(map(float, lengths)))[cycle]


def _call_schedule(function: Callable[[jax.Array], Any], step: jax.Array) -> Any:
    try:
        return function(step)
    except jax.errors.ConcretizationTypeError:
        raise UsageError(
            "the schedule function runs under jit, where the step is a traced array. "
            "Use jnp.where instead of `if`, and jnp instead of math.",
            "optimizer.lr",
        ) from None


def check_rate(rate: object, key: str) -> float:
    """Returns a learning rate as a float. Raises a `UsageError` unless it is a finite number, 0 or more."""
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise UsageError(f"expected a number, 0 or more, but got {describe(rate)}.", key)
    return float(rate)


def _check_order(points: Sequence[object], values: Sequence[float], key: str = f"{_KEY}.at") -> None:
    for i in range(1, len(points)):
        if values[i] <= values[i - 1]:
            raise UsageError(
                f"{points[i]} is listed after {points[i - 1]}, but isn't later. "
                "List them in increasing order.",
                key,
            )


def _read_table(given: Mapping[Any, Any]) -> dict[int, float]:
    key = "optimizer.lr"
    example = "{1: 2e-3, 9: 2e-4}"
    for epoch in given:
        if not str(epoch).isdecimal() or int(epoch) < 1:  # JSON's keys are text.
            raise UsageError(
                f"the keys of a learning rate table are epochs counted from 1, as in {example}, but one key "
                f"is {brief(epoch)}. Put the settings of a schedule under `schedule`.",
                key,
            )
    epochs = [int(epoch) for epoch in given]
    _check_order([f"epoch {epoch}" for epoch in epochs], epochs, key)
    if 1 not in epochs:
        raise UsageError(f"the table has no learning rate for epoch 1. Add one, as in {example}.", key)
    return {int(epoch): check_rate(rate, f"{key}.{epoch}") for epoch, rate in given.items()}
