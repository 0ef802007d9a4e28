"""The learning rate range test of Smith (2017): train with a rising rate, and watch the loss."""

import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onward.config.experiment import Preview, build
from onward.config.jobs import Job
from onward.errors import NonFiniteError, UsageError
from onward.logs.display import Display
from onward.optim.optimizers import HIDDEN_RATE

_BASELINE_STEPS = 10  # The loss of so many first steps is the level that the rest is measured against.
_RECENT_STEPS = 5  # Divergence is judged by their median, so that one hard batch doesn't end the test.
_BLOW_UP = 3  # The loss has diverged once it has risen by so many times its initial size.
_SMOOTHING = 0.25  # The width of the Gaussian that smooths the loss, in powers of ten of the rate.
_VALLEY_DEPTH = 0.1  # The valley is where the loss is within this share of its whole fall from its lowest.
_SAFETY_FACTOR = 3
_SIGNIFICANCE = 3  # The loss must fall by so many standard errors.
_ROUNDING = 1e-5  # A smaller change in the loss, relative to its size, may be only rounding.


@dataclass(frozen=True)
class RangeTest:
    """The result of a range test. Every learning rate is a value for the config's `optimizer.lr`.

    Attributes:
        suggestion: The learning rate to try first, or None if the loss never fell.
        valley: The lowest and the highest learning rate at which the smoothed loss was near its minimum.
        diverged_at: The learning rate at which the test was stopped, if it was.
        lr: The learning rate of each update.
        loss: The loss on the next batch after each update.
        smoothed_loss: That loss, smoothed.
    """

    suggestion: float | None
    valley: list[float]
    diverged_at: float | None
    lr: list[float]
    loss: list[float]
    smoothed_loss: list[float]


def find_lr(job: Job, lowest: float, highest: float, steps: int) -> RangeTest:
    """Trains a config's model for `steps` updates, with a rate that rises geometrically. Nothing is saved.

    Raises:
        UsageError: The config has a mistake, or an optimizer whose learning rate can't be set.
        NonFiniteError: The loss is NaN or infinite from the start.
    """
    if job.config.phases:
        repair = "Compare a few instead, as in `onward sweep CONFIG phases.NAME.optimizer.lr=1e-4,1e-3`."
        raise UsageError(f"A range test finds one learning rate, but this config has phases. {repair}")
    if job.config.unfreeze:  # A part that thawed midway would bend the curve.
        job = dataclasses.replace(job, config=job.config.model_copy(update={"unfreeze": {}}))
        Display(verbose=0).warn(
            "The weights in `unfreeze` stay frozen in this test. They often need a lower learning rate. To "
            "test with them, add the overrides unfreeze=null 'freeze=[]'."
        )
    rates = np.geomspace(lowest, highest, steps).tolist()
    with build(job) as experiment:
        preview = experiment.preview()
        with contextlib.closing(preview.loader):
            losses, diverged_at = _train(preview, rates)
    if len(losses) < _RECENT_STEPS:
        problem = "The loss or a gradient is NaN or infinite from the first steps on."
        raise NonFiniteError(f"{problem} Lower --min-lr, or look for the cause with `onward inspect`.")
    return analyze(list(losses), list(losses.values()), diverged_at)


def _train(preview: Preview, rates: Sequence[float]) -> tuple[dict[float, float], float | None]:
    """Returns the loss after the update with each rate, and the rate at which it diverged, if it did."""
    scale = _batch_size_factor(preview)

    def train_step(step: int, rate: float) -> float:
        batch = preview.loader.batch(step)
        preview.loader.consumed(step)
        return float(preview.trainer.step(batch.fields, lr=rate * scale)["loss"])

    losses: dict[float, float] = {}
    skipped_in_a_row = 0
    train_step(0, rates[0])
    # A step returns the loss from before its own update, which is the result of the rate before.
    for step, (rate, next_rate) in enumerate(itertools.pairwise([*rates, 0.0]), start=1):
        loss = train_step(step, next_rate)
        if math.isfinite(loss):
            losses[rate] = loss
            skipped_in_a_row = 0
        else:
            skipped_in_a_row += 1
        if skipped_in_a_row > preview.plan.settings.skips_allowed or _has_blown_up(list(losses.values())):
            return losses, rate
    return losses, None


def _batch_size_factor(preview: Preview) -> float:
    """Returns what linear scaling multiplies `optimizer.lr` by. Refuses a rate that can't be set."""
    optimizer = preview.core.train_step.optimizer
    assert optimizer is not None
    if optimizer.schedule is None:
        repair = "Give the optimizer by its name, as in `optimizer: {name: adam}`."
        raise UsageError(f"{HIDDEN_RATE}, so a range test can't change it. {repair}", "optimizer")
    try:
        optimizer.check_rate_can_change()
    except UsageError:
        raise UsageError(
            "this optimizer adapts its own step size, so it needs no range test.", "optimizer"
        ) from None
    reference = optimizer.recipe.schedule and optimizer.recipe.schedule.reference_batch_size
    return len(preview.loader.batch(0).identity["index"]) / reference if reference else 1.0


def _has_blown_up(losses: Sequence[float]) -> bool:
    if len(losses) <= _RECENT_STEPS:
        return False
    baseline = statistics.median(losses[:_BASELINE_STEPS])
    size = max(abs(baseline), baseline - min(losses))  # A loss may start at 0, and be negative.
    return statistics.median(losses[-_RECENT_STEPS:]) > baseline + _BLOW_UP * size


def analyze(rates: Sequence[float], losses: Sequence[float], diverged_at: float | None) -> RangeTest:
    """Smooths the losses, and suggests a third of the rate in the middle of their valley.

    The lowest point itself would be less steady: on a flat floor, noise decides where it lies.
    """
    values = np.array(losses)
    baseline = np.median(values[:_BASELINE_STEPS])
    # The huge losses at the end would otherwise be smeared over the good rates before them.
    capped = np.minimum(values, baseline + max(abs(baseline), baseline - values.min()))
    smoothed = [float(_smoothing_weights(rates, rate) @ capped) for rate in rates]
    best = int(np.argmin(smoothed))
    fall = smoothed[0] - smoothed[best]
    walls = [index for index, loss in enumerate(smoothed) if loss > smoothed[best] + _VALLEY_DEPTH * fall]
    first = max((wall + 1 for wall in walls if wall < best), default=0)
    last = min((wall - 1 for wall in walls if wall > best), default=len(rates) - 1)

    suggestion = None
    if fall > _SIGNIFICANCE * _error_of_fall(rates, capped, best) + _ROUNDING * abs(smoothed[0]):
        middle = math.sqrt(rates[first] * rates[last])
        suggestion = float(f"{middle / _SAFETY_FACTOR:.2g}")
    return RangeTest(
        suggestion, [rates[first], rates[last]], diverged_at, list(rates), list(losses), smoothed
    )


def _smoothing_weights(rates: Sequence[float], centre: float) -> np.ndarray:
    """Returns each rate's share in the smoothed loss at `centre`."""
    distances = np.log10(rates) - math.log10(centre)
    weights: np.ndarray = np.exp(-0.5 * (distances / _SMOOTHING) ** 2)
    weights /= weights.sum()
    return weights


def _error_of_fall(rates: Sequence[float], losses: np.ndarray, best: int) -> float:
    """Returns the standard error of the smoothed loss's fall, from how the loss varies between batches."""
    noise = np.std(np.diff(losses[: max(best, _BASELINE_STEPS)])) / math.sqrt(2)
    weights = _smoothing_weights(rates, rates[0]) - _smoothing_weights(rates, rates[best])
    return float(noise * np.linalg.norm(weights))
