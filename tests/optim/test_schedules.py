"""Each schedule against its formula: 4 steps per epoch, 20 in all, and a base rate of 0.5."""

import math

import numpy as np
import optax
import pytest

import onward
from tests.support import near

DATA = {"x": np.ones(8, np.float32)}


def slope(model, batch):
    return model["w"] + 0 * batch["x"]


def trainer_with(lr=0.5, **schedule):
    return onward.Trainer({"w": 0.0}, slope, onward.optimizer("sgd", lr, schedule=schedule or None))


def cosine(done, final=0.0):
    return final + (0.5 - final) * (1 + math.cos(math.pi * min(max(done, 0), 1))) / 2


CASES = {
    "constant": ({}, lambda t: 0.5),
    "warm-up": ({"warmup": 5}, lambda t: 0.5 * min(t / 5, 1)),
    "geometric": (
        {"warmup": "1 epoch", "warmup_shape": "geometric"},
        lambda t: 0.005 * 100 ** min(t / 4, 1),
    ),
    "linear": ({"name": "linear"}, lambda t: 0.5 - 0.025 * t),
    "linear with ends": (
        {"name": "linear", "delay": 2, "until": "3 epochs", "final": 0.1},
        lambda t: np.interp(t, [2, 12], [0.5, 0.1]),
    ),
    "cosine": ({"name": "cosine"}, lambda t: cosine(t / 20)),
    "cosine after a warm-up": (
        {"name": "cosine", "warmup": 4, "final": 0.05},
        optax.warmup_cosine_decay_schedule(0, 0.5, 4, 20, 0.05),
    ),
    "cosine after both": (
        {"name": "cosine", "warmup": 2, "delay": "2 epochs"},
        lambda t: min(t / 2, 1) * cosine((t - 8) / 12),
    ),
    "exponential": (
        {"name": "exponential", "factor": 0.5, "every": "1 epoch"},
        lambda t: 0.5 * 0.5 ** (t / 4),
    ),
    "staircase": (
        {"name": "exponential", "factor": 0.5, "every": 3, "staircase": True, "delay": 5},
        lambda t: 0.5 * 0.5 ** (max(t - 5, 0) // 3),
    ),
    "step": (
        {"name": "step", "at": [3, "2 epochs"], "factor": 0.2, "warmup": 5},
        lambda t: 0.5 * min(t / 5, 1) * 0.2 ** ((t >= 3) + (t >= 8)),
    ),
    "table": ({"lr": {1: 0.2, 3: 0.02, 5: 0.1}}, lambda t: [0.2, 0.2, 0.02, 0.02, 0.1][t // 4]),
    "table with a delay": ({"lr": {1: 0.2, 2: 0.02}, "delay": 6}, lambda t: 0.2 if t < 6 else 0.02),
    "optax": (
        {"lr": optax.linear_schedule(1, 0, 10), "delay": 3, "warmup": 2},
        lambda t: min(t / 2, 1) * np.interp(t, [3, 13], [1, 0]),
    ),
    "reference batch size": ({"name": "cosine", "reference_batch_size": 8}, lambda t: cosine(t / 20) / 4),
}


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("case", CASES)
def test_the_logged_rate_follows_the_formula_and_is_the_applied_one(case):
    settings, formula = CASES[case]
    watch = onward.Callback(lambda run: {"w": run.model["w"]}, every=1)
    options = {"batch_size": 2, "duration": "5 epochs", "log": {"every": 1}, "verbose": 0}
    history = trainer_with(**settings).fit(DATA, callbacks=[watch], **options)
    expected = [float(formula(step)) for step in range(20)]
    assert [row["lr"] for row in history] == near(expected)
    assert -np.diff([0, *(row["w"] for row in history)]) == near(expected, abs=2e-6)


def test_in_an_own_loop_a_schedule_counts_steps_and_lr_overrides_one(compilations):
    trainer = trainer_with(name="linear", until=4)
    trainer.step(DATA)
    compilations.clear()
    trainer.step(DATA, lr=8.0, loss_weight=0.25), trainer.step(DATA)
    assert not any("_update" in name for name in compilations)
    assert trainer.model["w"] == near(-(0.5 + 2 + 0.25))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "step", "at": [9, 3]}, "schedule.at: 3 steps is listed after 9 steps"),
        ({"name": "step", "at": [3, 3]}, "List them in increasing order"),
        ({"name": "step", "at": [9, "2 epochs"]}, "2 epochs is listed after 9 steps"),
        ({"name": "step"}, "schedule.at: required"),
        ({"lr": {2: 0.1}}, "no learning rate for epoch 1"),
        ({"lr": {}}, "no learning rate for epoch 1"),
        ({"lr": {0: 0.1, 1: 0.1}}, "counted from 1"),
        ({"lr": {1: 0.1, 9: 0.1, 5: 0.1}}, "epoch 5 is listed after epoch 9"),
        ({"lr": {1: "fast"}}, "optimizer.lr.1: expected a number"),
        ({"lr": {"name": "cosine"}}, "settings of a schedule under `schedule`"),
        ({"lr": {1: 0.1}, "name": "cosine"}, "already a schedule"),
        ({"name": "cosin"}, "optimizer.schedule.name: expected 'constant', 'linear'"),
        ({"name": "cosine", "factor": 0.5}, "schedule.factor: the cosine schedule doesn't use this setting"),
        (
            {"name": "cosine", "warmup": 9, "until": 5},
            "end at step 5, but the warmup and delay last until step 9",
        ),
        ({"name": "exponential", "factor": 0.5}, "needs `factor` and `every`"),
        ({"warm_up": 3}, "Did you mean 'warmup'"),
        ({"warmup": "3 minutes"}, "is in minutes"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_the_first_update(settings, message):
    with pytest.raises(onward.UsageError, match=message):
        trainer_with(**settings).fit(DATA, batch_size=2, duration=20, verbose=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "cosine"}, "set `until` to a number of steps"),
        ({"warmup": "1 epoch"}, "only `fit` knows the length of an epoch"),
    ],
)
def test_an_own_loop_has_no_epochs_and_no_end(settings, message):
    with pytest.raises(onward.UsageError, match=message):
        trainer_with(**settings).step(DATA)
