"""A tied array is found by each of its names."""

import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import blobs, same_bits, weights_of


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.second = nnx.Linear(4, 4, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.other = nnx.Linear(4, 4, rngs=rngs)
        self.same = self.other

    def __call__(self, x):
        return self.same(self.other(self.second(self.first(x))))


def make(optimizer=None, **options):
    return onward.Trainer(Tied, lambda model, batch: model(batch["x"]) ** 2, optimizer, **options)


@pytest.mark.parametrize(
    "build",
    [
        lambda name: make(onward.optimizer("sgd", 0.1, groups={name: {"lr_factor": 0.5}})),
        lambda name: make(onward.optimizer("sgd", 0.1, weight_decay=1, no_decay=name)),
        lambda name: make(optax.sgd(0.1), l2={"strength": 1, "exclude": name}),
        lambda name: make(optax.sgd(0.1), targeted_dropout={"match": name}),
        lambda name: make(optax.sgd(0.1), targeted_dropout={"exclude": name}),
    ],
)
@pytest.mark.slow
def test_a_setting_trains_alike_by_either_name(build):
    trainers = [build("first/kernel"), build("second/kernel")]
    for trainer in trainers:
        trainer.step(blobs(8))
    assert same_bits(*map(weights_of, trainers))


def test_pruning_sharding_and_gradient_checkpointing_find_the_second_name():
    assert make().prune(0.5, match="second") == ["first/kernel"]
    assert make(recompute="same")._core.train_step.objective.model.mode.recomputed == {"other"}
    sharding = {"mesh": {"model": 2}, "rules": {"second/kernel": [None, "model"]}}
    kernel = make(devices=2, sharding=sharding)._core.state.params["first/kernel"]
    assert kernel.addressable_shards[0].data.shape == (4, 2)


def test_a_warm_start_finds_the_second_name(capsys):
    kernel = np.arange(16.0).reshape(4, 4)
    trainer = make()
    report = trainer.warm_start({"second.weight": kernel.T}, layout="torch", verbose=0)
    assert report.loaded == ["first/kernel"] and np.array_equal(weights_of(trainer)["first/kernel"], kernel)
    assert not trainer.warm_start({"second/kernel": kernel, "first/kernel": kernel}, verbose=0).unused
    assert not capsys.readouterr().err

    report = trainer.warm_start({"second/kernel": kernel, "first/kernel": -kernel}, verbose=0)
    assert report.unused == ["second/kernel"] and "different values" in capsys.readouterr().err
    source = {"first/kernel": kernel, "same/bias": np.ones(4)}
    report = trainer.warm_start(source, skip="second/kernel", verbose=0)
    assert (report.loaded, report.skipped) == (["other/bias"], ["first/kernel"])
    assert np.array_equal(weights_of(trainer)["first/kernel"], -kernel)
