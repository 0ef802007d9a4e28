import jax
import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import Net, blobs, classify, net_trainer

ONES = {"x": np.ones((50, 200), np.float32)}


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.scale = nnx.Param(1.0)
        self.first, self.second = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)


def kept(model, batch):
    first, again, second = (layer(batch["x"]) > 0 for layer in (model.first, model.first, model.second))
    return model.scale * 0, {"kept": first, "calls_agree": first == again, "layers_agree": first == second}


def test_dropout_follows_the_seed_differs_everywhere_and_is_off_in_evaluation():
    def shares(seed):
        model = Dropping(nnx.Rngs(0))
        model.eval()  # Whichever mode it arrives in.
        trainer = onward.Trainer(model, kept, optax.sgd(0.1), seed=seed)
        assert trainer.evaluate(ONES)["kept"] == 1
        return [
            float(value) for _ in range(3) for name, value in trainer.step(ONES).items() if name != "loss"
        ]

    first = shares(0)
    assert first == pytest.approx([0.5] * 9, abs=0.02)
    assert first[:3] != first[3:6]
    assert first == shares(0) != shares(1)


def test_batchnorm_updates_in_training_only():
    trainer, batch = net_trainer(), blobs(8)
    activations = trainer.model.hidden(batch["x"])
    trainer.evaluate(batch), trainer.predict(batch)
    assert not trainer.model.norm.mean[...].any()
    trainer.step(batch)
    np.testing.assert_allclose(trainer.model.norm.mean[...], 0.1 * activations.mean(0), atol=1e-6)
    assert trainer.evaluate(batch, 1) == pytest.approx(trainer.evaluate(batch, 8))


def test_tied_weights_stay_tied():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
            self.second.kernel = self.first.kernel

        def __call__(self, x):
            return self.second(self.first(x))

    trainer = onward.Trainer(Tied, classify, optax.sgd(0.1))
    trainer.step(blobs(8))
    model = trainer.model
    assert model.first.kernel is model.second.kernel
    assert list(onward.Trainer(Tied, classify, freeze="second")._core.state.params) == ["first/bias"]


def test_stacked_layers_draw_apart():
    def stack(rngs):
        return nnx.vmap(Dropping)(rngs.split(2))

    def loss(model, batch):
        masks = nnx.vmap(lambda layer: layer.first(batch["x"]) > 0)(model)
        return model.scale[...].sum(), {"agree": masks[0] == masks[1]}

    assert onward.Trainer(stack, loss, optax.sgd(0.1)).step(ONES)["agree"] == pytest.approx(0.5, abs=0.02)


def test_a_dict_of_modules_and_optax_labels_by_path():
    model = {"frozen": Net(nnx.Rngs(0)), "trained": Net(nnx.Rngs(1))}
    labels = {"frozen": "off", "trained": "on"}
    optimizer = optax.partition({"off": optax.set_to_zero(), "on": optax.sgd(0.1)}, labels)
    trainer = onward.Trainer(model, lambda m, b: sum(classify(net, b)[0] for net in m.values()), optimizer)
    trainer.step(blobs(8))
    moved = {
        name: (net.head.kernel[...] != model[name].head.kernel[...]).any()
        for name, net in trainer.model.items()
    }
    assert jax.device_get(moved) == {"frozen": False, "trained": True}


@pytest.mark.parametrize("temperature", [2.0, np.float32(2), np.array(2.0), nnx.Param(2.0)])
def test_a_number_beside_a_module_is_trained(temperature):
    model = {"net": Net(nnx.Rngs(0)), "temperature": temperature}
    trainer = onward.Trainer(model, lambda model, batch: model["temperature"][...] ** 2, optax.sgd(0.25))
    trainer.step(blobs(8))
    assert trainer.model["temperature"][...] == 1


def test_the_optimizer_sees_the_models_pure_dict():
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(1)))
    frozen = jax.tree.map(lambda array: array.shape == (4, 3), nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    trainer = onward.Trainer(
        model, classify, optax.chain(optax.sgd(1), optax.masked(optax.set_to_zero(), frozen))
    )
    trainer.step(blobs(8))
    pairs = zip(trainer.model.layers, model.layers, strict=True)
    assert [np.array_equal(new.kernel[...], old.kernel[...]) for new, old in pairs] == [True, False]


@pytest.mark.filterwarnings("ignore:Using .Module.sow")  # Deprecated by Flax, and still common.
def test_what_an_earlier_call_sowed_is_forgotten():
    class Sowing(Dropping):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", self.scale * x)

    def loss(model, batch):
        model(batch["x"])
        return nnx.pop(model, nnx.Intermediate)["seen"][0]

    model = Sowing(nnx.Rngs(0))
    model(np.zeros(3))
    assert onward.Trainer(model, loss, optax.sgd(0.1)).step(ONES)["loss"] == 1
