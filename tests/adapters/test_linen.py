import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import onward
from tests.support import assert_close, classify, near

X = np.random.default_rng(0).normal(size=(4, 5, 6)).astype(np.float32)


class Coder(nn.Module):
    """It has `setup`, two methods, a scanned cell, attention, and a collection of its own."""

    def setup(self):
        self.reader, self.attention = nn.RNN(nn.GRUCell(6)), nn.MultiHeadAttention(2)
        self.calls = self.variable("counts", "calls", lambda: jnp.zeros((), int))

    def encode(self, x):
        self.calls.value += 1
        return self.reader(x)

    def decode(self, code):
        return self.attention(code)


def both(model, x):
    return model.decode(model.encode(x))


@pytest.mark.parametrize("recompute", [(), pytest.param("*", marks=pytest.mark.slow)])
def test_an_update_matches_a_hand_written_one(recompute):
    model = onward.linen(Coder(), init=lambda model: both(model, X))
    trainer = onward.Trainer(model, lambda m, x: (both(m, x) - x) ** 2, optax.sgd(1.0), recompute=recompute)
    variables = trainer.model.variables

    def loss(params):
        outputs, _ = Coder().apply({**variables, "params": params}, X, method=both, mutable="counts")
        return ((outputs - X) ** 2).mean()

    value, gradients = jax.jit(jax.value_and_grad(loss))(variables["params"])
    assert trainer.step(X)["loss"] == near(value)
    assert_close(
        trainer.model.variables["params"], jax.tree.map(jnp.subtract, variables["params"], gradients)
    )
    assert trainer.model.variables["counts"]["calls"] == variables["counts"]["calls"] + 1


@pytest.mark.parametrize(
    "init",
    [
        lambda key: nn.Dense(3).init(key, X),
        lambda rng: nn.Dense(3).init(rng, X),
        lambda module, key: module.init(key, X),
    ],
)
def test_init_may_return_the_variables(init):
    usual = onward.Trainer(onward.linen(nn.Dense(3), init=lambda model: model(X)), classify).model
    assert_close(
        onward.Trainer(onward.linen(nn.Dense(3), init), classify).model.variables, usual.variables, 0
    )


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(nn.BatchNorm(use_running_average=False, epsilon=0)(x), False)


def test_evaluation_and_a_context_switch_dropout_and_batchnorm_off():
    def loss(model, x, context):
        return 0.0, {"dropped": model(x) == 0, "context_error": abs(context(x) - x)}

    model = onward.linen(AlwaysTraining(), init=lambda model: model(X))
    trainer = onward.Trainer(model, loss, optax.sgd(0), context=model)
    np.testing.assert_array_equal(trainer.predict({"x": X}), X)
    metrics = trainer.step(X)
    assert metrics["context_error"] == 0 and 0.3 < metrics["dropped"] < 0.7


def test_a_bound_module_keeps_its_variables_and_works_under_transformations():
    variables = nn.Dense(3).init(jax.random.key(5), X)
    trainer = onward.Trainer(nn.Dense(3).bind(variables), classify)
    expected = nn.Dense(3).apply(variables, X)
    assert trainer.predict(X, lambda model, x: jax.vmap(model)(x)) == near(expected, abs=1e-6)
    assert np.asarray(jax.jit(trainer.model.__call__)(X)) == near(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Dense(3), r"no weights until it is called. Write onward.linen"),
        (lambda: onward.linen(nn.Dense, init=print), "expected a Linen module"),
        (
            lambda: onward.linen(nn.Dense(3), init=lambda key: None),
            "must return the variables from module.init",
        ),
    ],
)
def test_mistakes_are_explained(model, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.Trainer(model, classify)
