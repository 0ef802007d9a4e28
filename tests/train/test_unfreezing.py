"""`unfreeze`: frozen weights start to train within a run, with an optimizer state that is fresh."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import onward
from onward.engine.flops import count_flops
from tests.support import Net, assert_close, blobs, classify, logged, net_trainer, state_of, weights_of

BATCH = blobs(8)


def layers():
    rng = np.random.default_rng(0)
    shapes = {"first": (4, 6), "second": (6, 6), "head": (6, 3)}
    return {name: rng.normal(size=shape).astype(np.float32) / 2 for name, shape in shapes.items()}


def loss(model, batch):
    logits = jnp.tanh(jnp.tanh(batch["x"] @ model["first"]) @ model["second"]) @ model["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def by_hand(starts, steps, make_optimizer):
    """Each layer has an optimizer of its own, which is made when the layer starts to train."""
    model = layers()
    moments = {}
    gradient = jax.jit(jax.grad(lambda model: loss(model, BATCH).mean()))
    for step in range(steps):
        gradients = gradient(model)
        for name in [name for name, start in starts.items() if step >= start]:
            optimizer = make_optimizer(name)
            state = moments.get(name) or optimizer.init(model[name])
            update, moments[name] = optimizer.update(gradients[name], state, model[name])
            model[name] = model[name] + update
    return model


@pytest.mark.parametrize("way", ["fit", "step", pytest.param("devices", marks=pytest.mark.slow)])
def test_each_part_trains_from_its_own_step_with_a_fresh_optimizer(way):
    optimizer = onward.optimizer("adamw", 0.05, weight_decay=0.1, groups={"first": {"lr_factor": 0.5}})
    placing = {"devices": 2, "sharding": "fsdp"} if way == "devices" else {}
    unfreeze = {"second": 3, "*": 7 if way == "step" else "7 epochs"}
    trainer = onward.Trainer(layers(), loss, optimizer, train_only="head", unfreeze=unfreeze, **placing)
    if way == "step":
        for _ in range(10):
            trainer.step(BATCH)
    else:
        trainer.fit(BATCH, batch_size=8, duration=10, log={"every": 10}, verbose=0)

    def adamw(name):
        return optax.adamw(0.025 if name == "first" else 0.05, weight_decay=0.1)

    assert_close(trainer.model, by_hand({"head": 0, "second": 3, "first": 7}, 10, adamw))


def test_until_it_thaws_the_run_is_the_frozen_run_and_costs_the_same():
    def flops(trainer):
        core = trainer._core
        return count_flops(core.compiled.update.trace(*core.inputs(BATCH)).jaxpr.jaxpr)

    options = {"freeze": ["hidden", "norm"], "ema": 0.9, "l2": 0.01}
    frozen = net_trainer(**options)
    thawing = net_trainer(**options, unfreeze={"*": 3})
    initial = weights_of(thawing)
    for _ in range(3):
        assert thawing.step(BATCH)["loss"] == frozen.step(BATCH)["loss"]
    assert flops(thawing) == flops(frozen)
    assert_close(thawing.ema_model, frozen.ema_model)
    unchanged = {name for name, array in weights_of(thawing).items() if (array == initial[name]).all()}
    assert unchanged == {name for name in initial if not name.startswith("head/")}

    thawing.step(BATCH)
    assert flops(thawing) == flops(net_trainer()) > flops(frozen)
    assert not any(
        (weights_of(thawing)[name] == initial[name]).all() for name in ("norm/mean", "hidden/kernel")
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("stop", [5, 4, 6])
def test_a_run_resumes_across_a_thaw_with_the_same_bits(stop, tmp_path):
    def fit(out, duration):
        trainer = net_trainer(train_only="head", unfreeze={"*": "1 epoch"}, ema=0.9)
        trainer.fit(blobs(), batch_size=8, duration=duration, out=out, log={"every": 1}, verbose=0)
        return state_of(trainer)

    expected = fit(tmp_path / "alone", 9)
    fit(tmp_path / "resumed", stop)
    np.testing.assert_equal(fit(tmp_path / "resumed", 9), expected)
    assert logged(tmp_path / "resumed") == logged(tmp_path / "alone")


def test_a_keras_layer_thaws_unless_keras_itself_has_frozen_it():
    body = keras.layers.Dense(4, name="body", trainable=False)
    model = keras.Sequential([keras.Input((4,)), body, keras.layers.Dense(3, name="head")])
    with pytest.raises(onward.UsageError, match="Leave it trainable, and list it in `freeze`"):
        onward.Trainer(model, classify, onward.optimizer("adam"), unfreeze={"body": 1})
    body.trainable = True
    trainer = onward.Trainer(model, classify, onward.optimizer("adam"), freeze="body", unfreeze={"body": 1})
    changed = []
    for _ in range(2):
        trainer.step(BATCH)
        changed.append(not np.array_equal(trainer.model.get_layer("body").kernel, body.kernel))
    assert changed == [False, True]


def test_the_run_says_what_thaws_and_what_never_will(capsys):
    trainer = onward.Trainer(
        layers(), loss, optax.sgd(0.1), train_only="head", unfreeze={"second": 1, "*": 2}
    )
    trainer.fit(BATCH, batch_size=8, duration=2)
    said = "".join(capsys.readouterr())
    assert "18 trainable, 60 frozen" in said
    assert "Unfreezing 'second' after step 1. Parameters: 54 trainable, 24 frozen." in said
    assert "The run ends at step 2, so '*' stays frozen" in said


def test_a_part_without_a_gradient_is_found_before_training():
    def looping(model, batch):
        scale = jax.lax.while_loop(lambda w: w < 10, lambda w: 2 * w, model["body"])
        return scale * model["head"]

    model = {"body": 1.0, "head": 1.0}
    trainer = onward.Trainer(model, looping, optax.sgd(0.1), freeze="body", unfreeze={"body": 3})
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        trainer.fit(BATCH, batch_size=8, duration=5, verbose=0)
    assert trainer.steps_done == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"unfreeze": {"hidden": 1}},
            "no weight that 'hidden' matches is frozen. List them in `freeze` too.",
        ),
        ({"freeze": "hidden", "unfreeze": {"hiden": 1}}, "Did you mean 'hidden'"),
        ({"freeze": "hidden", "unfreeze": {"*": 2, "hidden": 1}}, "List this pattern before the others"),
        ({"freeze": "hidden", "unfreeze": "hidden"}, "as in {encoder: 2 epochs}, but got the text"),
        ({"freeze": "hidden", "unfreeze": {"hidden": "1 hour"}}, "unfreeze.hidden: '1 hour' is in hours"),
        ({"freeze": "*", "unfreeze": {"hidden": 1}}, "every weight is frozen"),
        ({"freeze": "hidden", "unfreeze": {"hidden": "1 epoch"}}, "With Trainer.step, give it in steps"),
    ],
)
def test_mistakes_in_unfreezing(options, message):
    with pytest.raises(onward.UsageError) as error:
        onward.Trainer(Net, classify, optax.sgd(0.1), **options).step(BATCH)
    assert message in str(error.value)
