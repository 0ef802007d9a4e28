import jax
import jax.numpy as jnp
import optax
import pytest

import onward
from tests.support import assert_close, blobs, line_trainer

PARAMS = {"kernel": jnp.full((2, 2), 2.0), "vector": jnp.full(2, 3.0), "heads": {"bias": jnp.ones((2, 2))}}
DECAYS = {"kernel": True, "vector": False, "heads": {"bias": False}}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 4)


def cubes(params, batch=None):
    return sum((leaf**3).sum() for leaf in jax.tree.leaves(params)) / 10


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("ours", "reference"),
    [
        (onward.optimizer("sgd", 0.1, momentum=0.9, nesterov=True), optax.sgd(0.1, 0.9, True)),
        (onward.optimizer("AdamW", 0.1, weight_decay=0.3), optax.adamw(0.1, weight_decay=0.3, mask=DECAYS)),
        (onward.optimizer("adam", 0.1, weight_decay=0.3), optax.adamw(0.1, weight_decay=0.3, mask=DECAYS)),
        (onward.optimizer("lamb", 0.1, weight_decay=0.3), optax.lamb(0.1, weight_decay=0.3, mask=DECAYS)),
        (onward.optimizer("nadam", 0.1), optax.nadam(0.1)),
        (onward.optimizer(optax.rmsprop, SCHEDULE, decay=0.8), optax.rmsprop(SCHEDULE, decay=0.8)),
    ],
)
def test_named_optimizers_match_optax(ours, reference):
    trainer, params, state = onward.Trainer(PARAMS, cubes, ours), PARAMS, reference.init(PARAMS)
    for _ in range(6):
        trainer.step(None)
        updates, state = reference.update(jax.grad(cubes)(params), state, params)
        params = optax.apply_updates(params, updates)
    assert_close(trainer.model, params)


def test_the_logged_rate_is_the_applied_one_and_a_ready_optimizer_logs_none():
    options = {"batch_size": 8, "duration": 3, "log": {"every": 1}, "verbose": 0}
    history = line_trainer(optimizer=onward.optimizer("sgd", SCHEDULE)).fit(blobs(), **options)
    assert [row["lr"] for row in history] == pytest.approx([0.1, 0.0775, 0.055])
    assert not any("lr" in row for row in line_trainer(optimizer=optax.sgd(0.1)).fit(blobs(), **options))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("adamm", {}, "optimizer.name: .*Did you mean 'adam"),
        ("adam", {"learning_rate": 0.1}, "Did you mean 'lr'"),
        ("adam", {"weight_decai": 0.1}, "optimizer.weight_decai: .*Did you mean 'weight_decay'"),
        ("sgd", {"momentun": 0.9}, "Did you mean 'momentum'"),
        ("sgd", {"momentum": "high"}, "expects a number, but got the text 'high'"),
        ("adam", {"b1": "high"}, "expects a number"),
        ("adam", {"lr": "1e-3"}, "optimizer.lr: expected a number"),
        ("adam", {"lr": -1}, "0 or more"),
        ("adam", {"weight_decay": -1}, "optimizer.weight_decay: expected greater"),
    ],
)
def test_mistakes_are_explained(name, options, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.optimizer(name, **options)


def test_a_complex_weight_goes_downhill():
    model, sgd = {"w": jnp.zeros((), complex)}, onward.optimizer("sgd", lr=0.5)
    trainer = onward.Trainer(model, lambda model, batch: abs(model["w"] - (1 + 2j)) ** 2, sgd)
    trainer.step(blobs())
    assert complex(trainer.model["w"]) == pytest.approx(1 + 2j)


def test_an_optimizer_gets_the_loss_and_one_that_needs_more_is_refused():
    trainer, polyak = onward.Trainer(PARAMS, cubes, optax.polyak_sgd()), optax.polyak_sgd()
    trainer.step(blobs())
    updates, _ = polyak.update(jax.grad(cubes)(PARAMS), polyak.init(PARAMS), PARAMS, value=cubes(PARAMS))
    assert_close(trainer.model, optax.apply_updates(PARAMS, updates))
    with pytest.raises(onward.UsageError, match="neither a line search"):
        line_trainer(optimizer=onward.optimizer("lbfgs", weight_decay=0.1)).step(blobs())
