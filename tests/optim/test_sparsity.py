import equinox as eqx
import jax
import keras
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from onward.utils.ranking import least
from tests.support import blobs, near, weights_of

RNG = np.random.default_rng(0)
MODEL = {
    "conv": {"kernel": RNG.normal(size=(2, 5, 10, 200)).astype(np.float32), "bias": np.ones(200, np.float32)},
    "head": {"kernel": RNG.normal(size=(8, 4)).astype(np.float32)},
}
MATRIX = MODEL["conv"]["kernel"].reshape(100, 200)


def total(model, batch):
    return sum(leaf.sum() for leaf in jax.tree.leaves(model))


def candidates(fraction, by):
    if by == "weight":
        return abs(MATRIX).argsort(0).argsort(0) < round(fraction * 100)
    ranks = np.linalg.norm(MATRIX, axis=0).argsort().argsort()
    return np.broadcast_to(ranks < round(fraction * 200), MATRIX.shape)


def dropped(steps, seed=0, **settings):
    """For each step, which of the conv kernel's weights the loss saw as zero."""

    def seen(model, batch):
        kernel = onward.statistic(model["conv"]["kernel"].reshape(100, 200), lambda kernel: kernel)
        return total(model, batch), {"kernel": kernel, "head": abs(model["head"]["kernel"]).sum()}

    trainer = onward.Trainer(MODEL, seen, optax.sgd(0), seed=seed, targeted_dropout=settings)
    reports = [trainer.step(None) for _ in range(steps)]
    for report in reports:
        np.testing.assert_array_equal(report["kernel"], np.where(report["kernel"] == 0, 0, MATRIX))
        is_whole = report["head"] == near(abs(MODEL["head"]["kernel"]).sum())
        assert is_whole or "exclude" not in settings
    np.testing.assert_array_equal(trainer.evaluate(blobs(4))["kernel"], MATRIX)
    return [np.asarray(report["kernel"] == 0) for report in reports]


@pytest.mark.parametrize("by", ["weight", "unit"])
def test_only_the_least_are_dropped_each_by_chance_and_nothing_is_rescaled(by):
    masks, weakest = dropped(12, gamma=0.75, alpha=0.6, by=by, exclude="head"), candidates(0.75, by)
    assert not np.any(masks & ~weakest)
    assert np.mean([mask[weakest] for mask in masks]) == pytest.approx(0.6, abs=0.04)
    assert (masks[0] != masks[1]).any()
    assert all((mask == mask[0]).all() for mask in masks) == (by == "unit")


def test_the_draws_follow_the_seed():
    first, again, other = (dropped(1, seed, gamma=0.5)[0] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_gamma_and_alpha_ramp_up():
    for step, mask in enumerate(dropped(6, gamma=0.8, alpha=1.0, gamma_ramp=4)):
        np.testing.assert_array_equal(mask, candidates(0.2 * min(step, 4), "weight"))
    shares = [mask.mean() for mask in dropped(4, gamma=1.0, alpha=0.8, alpha_ramp="2 steps")]
    assert shares == pytest.approx([0, 0.4, 0.8, 0.8], abs=0.02)


def test_a_dropped_weight_gets_no_gradient_and_keeps_its_value():
    trainer = onward.Trainer(MODEL, total, optax.sgd(1.0), targeted_dropout={"alpha": 1.0})
    trainer.step(None)
    after = weights_of(trainer)
    expected = np.where(candidates(0.5, "weight"), MATRIX, MATRIX - 1)
    np.testing.assert_array_equal(after["conv/kernel"].reshape(100, 200), expected)
    assert not after["conv/bias"].any()


@pytest.mark.parametrize("by", ["weight", "unit"])
@pytest.mark.parametrize("fraction", [0, 0.29, 1])
def test_pruning_zeroes_the_least(by, fraction):
    trainer = onward.Trainer(MODEL, total)
    assert trainer.prune(fraction, by=by, exclude="head") == ["conv/kernel"]
    after = weights_of(trainer)
    np.testing.assert_array_equal(after["conv/kernel"].reshape(100, 200), MATRIX * ~candidates(fraction, by))
    assert after["conv/bias"].all() and after["head/kernel"].all()


def stack(build):
    return jax.tree.map(
        lambda *layers: np.stack([w * 10**i for i, w in enumerate(layers)]), *map(build, range(3))
    )


def keras_layer(layer):
    return keras.Sequential([keras.Input((4, 4, 6)), layer])


@pytest.mark.slow_after(2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "inputs", "stacked"),
    [
        (lambda: stack(lambda i: nnx.Linear(4, 6, use_bias=False, rngs=nnx.Rngs(i))), (1,), True),
        (lambda: stack(lambda i: eqx.nn.Conv1d(4, 6, 2, key=jax.random.key(i))), (2, 3), True),
        (lambda: stack(lambda i: {"w": MATRIX[:4, :6], "bias": np.ones(6), "pos_embed": MATRIX}), (1,), True),
        (lambda: nnx.LinearGeneral(4, (2, 3), rngs=nnx.Rngs(0)), (0,), False),
        (lambda: keras_layer(keras.layers.DepthwiseConv2D(2)), (0, 1), False),
        (lambda: keras_layer(keras.layers.Conv2DTranspose(4, 2)), (0, 1, 3), False),
    ],
)
def test_units_are_found_in_stacks_attention_and_other_layouts(build, inputs, stacked):
    for by in ("weight", "unit"):
        trainer = onward.Trainer(build, total)
        (name,) = trainer.prune(0.5, by=by)
        shares = (weights_of(trainer)[name] == 0).mean(inputs)
        assert set(shares.flat) == ({0.5} if by == "weight" else {0, 1})
        assert (shares.reshape(3 if stacked else 1, -1).mean(1) == 0.5).all()


def test_ranking_agrees_with_a_stable_sort_whatever_the_ties_and_sizes():
    rng = np.random.default_rng(0)
    values = np.array([0.0, -0.0, 1e-30, 0.5, 0.5000001, 1, 3e38, np.inf], np.float32)
    scores, counts = rng.choice(values, (13, 500)), rng.integers(0, 14, 500)
    expected = scores.argsort(0, kind="stable").argsort(0) < counts
    np.testing.assert_array_equal(jax.jit(least)(scores, counts), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targeted_dropout": {"match": "*/bias"}}, "matches no dense or conv kernel.*conv/kernel"),
        ({"targeted_dropout": {"exclude": "*"}}, "every matching kernel is excluded"),
        ({"targeted_dropout": {"gamma": 75}}, "gamma: expected less than or equal to 1"),
        ({"targeted_dropout": {"match": "head"}, "freeze": "head"}, "frozen"),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.Trainer(MODEL, total, **options)
