"""Another kind of step can take the usual one's place, and keeps the guard, the logs and the resume."""

import jax.numpy as jnp
import numpy as np
import pytest

import onward
from onward.engine.step import TrainStep
from tests.support import logged, same_bits


class SignStep(TrainStep):
    """Moves each weight against the sign of its summed gradients."""

    def init_optimizer(self, params):
        return {name: jnp.zeros_like(weight) for name, weight in params.items()}

    def apply(self, state, proposal, controls):
        sums = {name: state.optimizer[name] + gradient for name, gradient in proposal.gradients.items()}
        params = {name: weight - proposal.lr * jnp.sign(sums[name]) for name, weight in state.params.items()}
        return state.replace(params=params, optimizer=sums)


def loss(model, batch, step):
    return model["w"] ** 2 * jnp.where(step == 2, jnp.nan, 1)


def fit(out, duration):
    trainer = onward.Trainer({"w": 0.625}, loss, onward.optimizer("sgd", 0.25))
    core, usual = trainer._core, trainer._core.train_step
    core.train_step = SignStep(usual.objective, usual.optimizer, usual.placement)
    core.reset(optimizer=True)
    trainer.fit(
        np.ones(4), batch_size=2, duration=duration, out=out, nonfinite="skip", log={"every": 1}, verbose=0
    )
    return trainer


def test_a_subclass_trains_skips_and_resumes(tmp_path):
    weight, total = 0.625, 0.0
    for _ in range(9):  # One of the ten steps is skipped.
        total += 2 * weight
        weight -= 0.25 * np.sign(total)
    straight = fit(tmp_path / "straight", 10)
    assert float(straight.model["w"]) == pytest.approx(weight) and straight.steps_skipped == 1
    fit(tmp_path / "resumed", 4)
    assert same_bits(fit(tmp_path / "resumed", 10).model, straight.model)
    assert logged(tmp_path / "resumed") == logged(tmp_path / "straight")
