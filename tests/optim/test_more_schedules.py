"""One-cycle, restarts, warmup-stable-decay and inverse square root, against PyTorch and formulas."""

import math
import random

import jax
import numpy as np
import pytest

import onward
from onward.duration import Horizon
from tests.support import blobs, fingerprint_of, line_trainer, near

LR = 0.5


def rates_of(schedule, steps, total=None):
    built = onward.optimizer("sgd", LR, schedule=schedule).schedule
    horizon = Horizon(4, total or len(steps))
    return np.asarray(jax.jit(jax.vmap(lambda step: built.rate(step, horizon, 1)))(np.array(steps, np.int32)))


def torch_rates(name, steps, **arguments):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=LR)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments)
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.slow
def test_one_cycle_equals_pytorchs():
    rng = random.Random(0)
    for total in (7, 20, 33, 1000):
        expected = torch_rates("OneCycleLR", total, max_lr=LR, total_steps=total)
        assert rates_of("one_cycle", range(total)) == near(expected, rel=1e-4, abs=1e-9)
        warmup = rng.randint(2, total - 1)
        options = {"pct_start": warmup / total, "final_div_factor": LR / 25 / 0.001}
        expected = torch_rates("OneCycleLR", total, max_lr=LR, total_steps=total, **options)
        schedule = {"name": "one_cycle", "warmup": warmup, "final": 0.001}
        assert rates_of(schedule, range(total)) == near(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "growth"), [(1, 1), (7, 1), (1, 2), (10, 2), (5, 3)])
def test_cosine_with_restarts_equals_pytorchs(every, growth):
    expected = torch_rates("CosineAnnealingWarmRestarts", 700, T_0=every, T_mult=growth, eta_min=0.01)
    schedule = {"name": "cosine_with_restarts", "every": every, "growth": growth, "final": 0.01}
    assert rates_of(schedule, range(700)) == near(expected)


def half_wave(done):
    return (1 + math.cos(math.pi * done)) / 2


FORMULAS = {
    "one cycle": (
        {"name": "one_cycle", "warmup": 5, "until": 15, "final": 0},
        lambda t: LR - 0.48 * half_wave(t / 4) if t < 4 else LR * half_wave(min((t - 4) / 10, 1)),
    ),
    "shrinking restarts after a warm-up": (
        {"name": "cosine_with_restarts", "every": "1 epoch", "factor": 0.5, "final": 0.1, "warmup": 2},
        lambda t: LR * t / 2 if t < 2 else 0.1 + 0.4 * 0.5 ** ((t - 2) // 4) * half_wave((t - 2) % 4 / 4),
    ),
    "stable, then the last fifth": ("warmup_stable_decay", lambda t: np.interp(t, [16, 20], [LR, 0])),
    "trapezoid": (
        {"name": "warmup_stable_decay", "warmup": 3, "decay": "2 epochs", "until": 18, "final": 0.1},
        lambda t: np.interp(t, [0, 3, 10, 18], [0, LR, LR, 0.1]),
    ),
    "a decay longer than the run": (
        {"name": "warmup_stable_decay", "warmup": 4, "decay": 500},
        lambda t: np.interp(t, [0, 4, 20], [0, LR, 0]),
    ),
    "Vaswani et al.": (
        {"name": "inverse_sqrt", "warmup": 4},
        lambda t: LR * 4**0.5 * min(t**-0.5, t * 4**-1.5) if t else 0,
    ),
    "inverse square root after a delay": (
        {"name": "inverse_sqrt", "delay": 9},
        lambda t: LR * 3 / math.sqrt(max(t, 9)),
    ),
}


@pytest.mark.parametrize("case", FORMULAS)
def test_a_schedule_follows_its_formula(case):
    schedule, formula = FORMULAS[case]
    assert rates_of(schedule, range(20)) == near([float(formula(step)) for step in range(20)])


def test_late_restarts_fall_on_the_exact_step():
    restarts = [3 * (2**cycles - 1) for cycles in range(1, 30)]
    schedule = {"name": "cosine_with_restarts", "every": 3, "growth": 2}
    assert rates_of(schedule, restarts) == near([LR] * len(restarts))
    assert max(rates_of(schedule, [step - 1 for step in restarts])) < LR / 3


@pytest.mark.parametrize("name", ["one_cycle", "warmup_stable_decay"])
def test_a_run_of_a_few_steps_has_rates_in_range(name):
    for total, warmup in [(1, 0), (2, 0), (3, 1), (3, 50)]:
        rates = rates_of({"name": name, "warmup": warmup}, range(total))
        assert ((rates >= 0) & (rates <= LR)).all() and rates.max() > 0


class Stop(Exception):
    pass


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", ["shrinking restarts after a warm-up", "one cycle", "trapezoid"])
def test_a_run_logs_the_schedule_and_resumes_with_the_same_bits(case, tmp_path):
    schedule, formula = FORMULAS[case]

    def fit(out, *callbacks):
        trainer = line_trainer(optimizer=onward.optimizer("adam", LR, schedule=schedule))
        options = {"batch_size": 10, "duration": "5 epochs", "log": {"every": 1}, "verbose": 0}
        return trainer.fit(blobs(), out=tmp_path / out, callbacks=callbacks, **options)

    def stop(run):
        raise Stop

    fit("alone")
    with pytest.raises(Stop):
        fit("resumed", onward.Callback(stop, every=7))
    assert [row["lr"] for row in fit("resumed")] == near([float(formula(step)) for step in range(20)])
    assert fingerprint_of(tmp_path / "resumed") == fingerprint_of(tmp_path / "alone")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosine_with_restarts", "schedule.every: required"),
        ({"name": "cosine_with_restarts", "every": 5, "growth": 1.5}, "growth: expected a whole number"),
        ({"name": "cosine", "growth": 2}, "only applies to: cosine_with_restarts"),
        ({"name": "linear", "decay": 2}, "only applies to: warmup_stable_decay"),
        ("inverse_sqrt", "it needs a warmup"),
        ({"name": "one_cycle", "delay": 3}, "set `warmup`"),
        ({"name": "one_cycle", "warmup": 3, "warmup_shape": "geometric"}, "rises along a cosine"),
        ({"name": "warmup_stable_decay", "delay": 3}, "set `decay`"),
        ("one_cycle", "set `until` to a number of steps"),
        ("warmup_stable_decay", "set `until` to a number of steps"),
    ],
    ids=str,
)
def test_mistakes_are_refused(schedule, message):
    with pytest.raises(onward.UsageError, match=message):
        line_trainer(optimizer=onward.optimizer("sgd", schedule=schedule)).step(blobs())
