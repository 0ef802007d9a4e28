"""Update rules, penalties, clipping and groups, against NumPy."""

import jax
import numpy as np
import optax
import pytest

import onward
from onward.optim.optimizers import factories
from tests.support import blobs, near, same_bits, weights_of

START = {
    "body/bias": np.array([1.0, -2.0], np.float32),
    "body/kernel": np.array([[3.0, 0.5], [-4.0, 1.0]], np.float32),
    "head/kernel": np.array([[0.25], [-0.5]], np.float32),
    "norm/scale": np.array([1.5, 1.0], np.float32),
}
KERNELS = ("body/kernel", "head/kernel")


def quartic(model, batch):
    """Its gradient is w³."""
    return sum((leaf**4).sum() for leaf in jax.tree.leaves(model)) / 4


def make(optimizer, **options):
    model = {}
    for name, array in START.items():
        model.setdefault(name.split("/")[0], {})[name.split("/")[1]] = array
    return onward.Trainer(model, quartic, optimizer, **options)


def assert_weights(trainer, expected):
    for name, array in weights_of(trainer).items():
        assert array == near(expected[name], abs=1e-6), name


def adam(g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v


RULES = {  # The direction, and the new moments.
    "sgd": lambda g, m, v, t: (g, m, v),
    "momentum": lambda g, m, v, t: (g + 0.9 * m, g + 0.9 * m, v),
    "nesterov": lambda g, m, v, t: (g + 0.9 * (g + 0.9 * m), g + 0.9 * m, v),
    "adam": adam,
    "adamw": adam,
}


@pytest.mark.parametrize("rule", RULES)
def test_decay_is_decoupled_l2_goes_through_the_optimizer_and_both_skip_vectors(rule):
    trainer = make(onward.optimizer(rule, 0.01, weight_decay=0.7), l2=0.3)
    weights, moments = {n: w.astype(float) for n, w in START.items()}, dict.fromkeys(START, (0, 0))
    for step in range(1, 5):
        metrics = trainer.step(None)
        bare = sum((w**4).sum() for w in weights.values()) / 4
        assert metrics["loss_without_penalties"] == near(bare)
        assert metrics["loss"] == near(bare + 0.15 * sum((weights[name] ** 2).sum() for name in KERNELS))
        for name, w in weights.items():
            direction, *moments[name] = RULES[rule](w**3 + 0.3 * w * (name in KERNELS), *moments[name], step)
            weights[name] = w - 0.01 * (direction + 0.7 * w * (name in KERNELS))
    assert_weights(trainer, weights)


def test_what_decay_and_l2_skip_can_be_named():
    sgd = onward.optimizer("sgd", 0.01, weight_decay=2.0, no_decay=["head", "*/bias"])
    trainer = make(sgd, l2={"strength": 5.0, "exclude": "body"})
    trainer.step(None)
    pull = {"body/bias": 0, "body/kernel": 2, "head/kernel": 5, "norm/scale": 7}
    assert_weights(trainer, {name: w - 0.01 * (w**3 + pull[name] * w) for name, w in START.items()})


def global_norm(gradients):
    return np.sqrt(sum((g**2).sum() for g in gradients.values()))


@pytest.mark.parametrize(
    ("clip", "formula"),
    [
        (2.0, lambda g, every: g * 2 / global_norm(every)),
        ({"global_norm": 1000.0}, lambda g, every: g),
        ({"tensor_norm": 2.0}, lambda g, every: g * min(1, 2 / np.linalg.norm(g))),
        ({"value": 2.0}, lambda g, every: np.clip(g, -2, 2)),
    ],
)
def test_clipping_and_the_logged_norm_from_before_it(clip, formula):
    trainer, gradients = make(onward.optimizer("sgd", 0.1, clip=clip)), {n: w**3 for n, w in START.items()}
    (row,) = trainer.fit(blobs(), batch_size=8, duration=1, verbose=0)
    assert row["grad_norm"] == near(global_norm(gradients))
    assert_weights(
        trainer, {name: w - 0.1 * formula(gradients[name], gradients) for name, w in START.items()}
    )


@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_groups_have_their_own_rate_and_decay(rule):
    groups = {"body/bias": {"lr_factor": 0}, "body": {"lr_factor": 0.1, "weight_decay": 3.0}}
    trainer = make(onward.optimizer(rule, 0.5, weight_decay=1.0, groups=groups))
    trainer.step(None, lr=0.01)
    rates = {"body/bias": 0, "body/kernel": 0.001, "head/kernel": 0.01, "norm/scale": 0.01}
    decays = {"body/bias": 0, "body/kernel": 3, "head/kernel": 1, "norm/scale": 0}
    directions = {name: RULES[rule](w**3, 0, 0, 1)[0] for name, w in START.items()}
    assert_weights(trainer, {n: w - rates[n] * (directions[n] + decays[n] * w) for n, w in START.items()})


QUICK = ["adam", "nesterov", "adagrad", "prodigy"]
# These need a line search, a Hessian, or arguments that have no default.
UNUSABLE = {"lbfgs", "sophia", "dpsgd"}
OTHERS = [
    pytest.param(name, marks=pytest.mark.slow) for name in sorted(factories().keys() - {*QUICK, *UNUSABLE})
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_after_a_reset_every_optimizer_acts_as_a_new_one(name):
    optimizer = onward.optimizer(name, 0.01, **{"key": 0} if name == "noisy_sgd" else {})
    trainer = make(optimizer)
    for _ in range(3):
        trainer.step(None)
    new = onward.Trainer(trainer.model, quartic, optimizer)
    trainer.reset_optimizer()
    for _ in range(2):
        trainer.step(None), new.step(None)
    after, expected = weights_of(trainer), weights_of(new)
    assert all(after[name].tobytes() == expected[name].tobytes() for name in START)
    assert np.isfinite(after["body/kernel"]).all() and trainer.steps_done == 5

    if name != "rprop":  # It refuses.
        trainer.step(None, lr=10.0), new.step(None)
        assert not same_bits(trainer.model, new.model), "the rate is ignored"


def test_the_average_evaluates_predicts_and_exports(tmp_path):
    trainer, average = make(onward.optimizer("sgd", 0.01), ema=0.75), dict.fromkeys(START, 0)
    for _ in range(3):
        trainer.step(None)
        average = {name: 0.75 * average[name] + 0.25 * w for name, w in weights_of(trainer).items()}
    average = {name: total / (1 - 0.75**3) for name, total in average.items()}
    trainer.save(tmp_path / "saved")
    for name, array in onward.load_weights(tmp_path / "saved", ema=True).items():
        assert array == near(average[name])
    assert np.asarray(trainer.ema_model["norm"]["scale"]) == near(average["norm/scale"])
    loss = sum((w**4).sum() for w in average.values()) / 4
    assert trainer.evaluate(blobs(), ema=True)["loss"] == near(loss) != trainer.evaluate(blobs())["loss"]
    scaled = trainer.predict({"x": np.ones((1, 2))}, lambda m, b: b["x"] * m["norm"]["scale"], ema=True)
    assert scaled[0] == near(average["norm/scale"])

    sets = {"own": blobs(), "averaged": onward.EvalSet(blobs(), ema=True)}
    (*_, row) = trainer.fit(blobs(), batch_size=8, duration=4, eval=sets, verbose=0)
    assert row["averaged/loss"] == near(trainer.evaluate(blobs(), ema=True)["loss"]) != row["own/loss"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: onward.optimizer(optax.adam(0.1), groups={"a": {}}),
            "hides its learning rate.*name or function",
        ),
        (lambda: make(optax.adam(0.1)).step(None, lr=0.1), "lr: .*hides its learning rate"),
        (lambda: make(onward.optimizer("sgd", groups={"bdy": {}})), "'bdy' matches no.*Did you mean 'body'"),
        (
            lambda: make(onward.optimizer("sgd", groups={"*": {}, "head": {}})),
            "List this group before the others",
        ),
        (lambda: make(onward.optimizer("sgd", groups={"head": {}}), freeze="head"), "no trained weight"),
        (lambda: onward.optimizer("sgd", groups={"a": {"lr": 0.1}}), "groups.a.lr: unknown key.*lr_factor"),
        (lambda: onward.optimizer("sgd", clip={"value": -1.0}), "clip.value: expected greater than 0"),
        (lambda: onward.optimizer("sgd", clipnorm=1.0), "Did you mean 'clip"),
        (lambda: onward.optimizer("adamw", mask=None, no_decay="a"), "Remove one"),
        (lambda: make(onward.optimizer("sgd", groups={"norm": {"weight_decay": 1}})), "set `no_decay`"),
        (
            lambda: make(optax.sgd(1)).step(None, loss_weight=np.ones(2)),
            r"single number, but got an array of shape \(2,\)",
        ),
        (lambda: onward.optimizer("rprop", schedule="cosine"), "adapts the step size itself"),
        (lambda: make(onward.optimizer("rprop")).step(None, lr=0.1), "adapts the step size itself"),
        (lambda: make(onward.optimizer("sophia")).step(None), "nor a Hessian"),
        (lambda: onward.optimizer("dpsgd"), "needs the argument 'l2_norm_clip'"),
        (lambda: onward.optimizer(lambda: optax.sgd(1)), r"must take \(learning_rate\) first"),
        (lambda: make(onward.optimizer("sgd", lambda step: 1 if step else 0)).step(None), "jnp.where"),
        (lambda: make(None, l2=0.1, freeze="*/kernel"), "l2: the L2 penalty applies to no trained weight"),
        (lambda: make(None).evaluate(blobs(), ema=True), "keeps no EMA"),
        (lambda: make(None, freeze="encoder*"), "'encoder\\*' matches no weight.*body/bias, body/kernel"),
        (lambda: make(optax.sgd(1), freeze="*"), "every weight is frozen"),
        (lambda: make(None, freeze_batchnorm=True), "no BatchNorm"),
        (lambda: make(None, recompute="body"), "no submodules.*jax.checkpoint"),
        (lambda: make(None, precision="fp16"), "precision.compute: expected 'float32'"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
