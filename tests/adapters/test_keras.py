import keras
import numpy as np
import optax
import pytest
from keras import layers

import onward
from tests.adapters.models import keras_net
from tests.support import blobs, classify, near, weights_of

BATCH = blobs(16)


def assert_same_update_as_keras(build, batch, **options):
    model = build()
    trainer = onward.Trainer(model, onward.losses.Classification(), optax.sgd(0.5), **options)
    loss = trainer.step(batch)["loss"]
    model.compile(keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert loss == near(model.train_on_batch(batch["x"], batch["y"]))
    for ours, theirs in zip(trainer.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Subclassed(keras.Model):
    """It has no `get_config`, shares a layer, adds a loss, and doesn't pass `training` on."""

    def __init__(self, width):
        super().__init__()
        limit = keras.constraints.MaxNorm(0.5)
        self.first = layers.Dense(width, activity_regularizer="l2", kernel_constraint=limit)
        self.blocks = [layers.BatchNormalization(), layers.BatchNormalization(trainable=False)]
        self.fixed, self.head = layers.Dense(width, trainable=False), layers.Dense(3)

    def call(self, x, training=False):
        x = self.blocks[1](self.fixed(self.blocks[0](self.first(self.first(x)))))
        self.add_loss(keras.ops.mean(x**2))
        return self.head(x)


def subclassed():
    (model := Subclassed(4))(BATCH["x"])
    return model


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("recompute", [(), "*"])
def test_a_subclassed_model_gets_the_update_that_keras_gives_it(recompute):
    assert_same_update_as_keras(subclassed, BATCH, recompute=recompute)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer 'gru.* was passed an input with a mask")  # It uses the mask up.
@pytest.mark.parametrize("recompute", [(), pytest.param("*", marks=pytest.mark.slow)])
def test_masks_reach_a_recurrent_layer(recompute):
    def build():
        embedding = layers.Embedding(5, 4, mask_zero=True)
        return keras.Sequential([keras.Input((3,), dtype="int32"), embedding, layers.GRU(4), layers.Dense(3)])

    batch = {"x": np.array([[1, 2, 0], [3, 0, 0], [4, 4, 1]]), "y": np.arange(3)}
    assert_same_update_as_keras(build, batch, recompute=recompute)


def test_augmentation_is_off_in_evaluation_and_normalization_follows_its_weights():
    def build():
        unchanged = layers.Dense(1, kernel_initializer="ones")
        return keras.Sequential(
            [keras.Input((2, 2, 1)), layers.Normalization(), layers.RandomFlip(), unchanged]
        )

    adapted, images = build(), 100 + BATCH["x"].reshape(-1, 2, 2, 1)
    adapted.layers[0].adapt(images)
    trainer = onward.Trainer(onward.Trainer(build, classify).model, classify)
    trainer.warm_start(weights_of(onward.Trainer(adapted, classify)))
    assert trainer.predict({"x": images}) == near((images - images.mean()) / images.std(), abs=1e-3)


def test_a_shared_layer_is_frozen_by_any_of_its_paths():
    shared, inputs = layers.Dense(4, name="shared"), keras.Input((4,))
    first, second = (keras.Sequential([shared, layers.Dense(4)], name=name) for name in ("first", "second"))
    trainer = onward.Trainer(keras.Model(inputs, second(first(inputs))), classify, freeze="second")
    assert sorted(trainer._core.state.params) == ["first/dense/bias", "first/dense/kernel"]


def test_a_model_that_ends_in_a_softmax_is_refused_by_a_loss_of_logits():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation="softmax")])
    with pytest.raises(onward.UsageError, match=r"expects logits.*Remove that activation"):
        onward.Trainer(model, onward.losses.Classification()).evaluate(BATCH)


def test_names_do_not_depend_on_what_the_process_built_before():
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.Dense(3, use_bias=False)])

    first, second = (weights_of(onward.Trainer(build, classify)) for _ in range(2))
    assert list(first) == list(second) == ["dense/bias", "dense/kernel", "dense_1/kernel"]
    assert all((first[name] == second[name]).all() for name in first)
    assert "first/kernel" in weights_of(onward.Trainer(subclassed, classify))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Keras's own, as it saves.
def test_the_model_that_comes_out_saves_and_trains_in_keras_and_nothing_else_changes(tmp_path):
    given = keras_net()
    start, trainer = given.get_weights(), onward.Trainer(given, classify, optax.sgd(0.1))
    trainer.step(BATCH)
    model, expected = trainer.model, trainer.predict(BATCH)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").predict(BATCH["x"], verbose=0) == near(
        expected, abs=1e-6
    )
    model.compile("sgd", "mse")
    model.fit(BATCH["x"], np.zeros((16, 3)), verbose=0)
    np.testing.assert_array_equal(trainer.predict(BATCH), expected)
    assert np.asarray(trainer.model(BATCH["x"])) == near(expected, abs=1e-6)
    assert all((a == b).all() for a, b in zip(start, given.get_weights(), strict=True))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: keras.Sequential([layers.Dense(3)]), r"no weights yet.*keras.Input"),
        (lambda: {"net": keras_net()}, "can't be part of a dict"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.Trainer(build, classify)


@pytest.mark.parametrize(
    "loss", [keras.losses.MeanSquaredError(), keras.losses.mean_squared_error, optax.squared_error]
)
def test_a_loss_of_outputs_and_targets_is_refused_with_the_alternative(loss):
    with pytest.raises(onward.UsageError, match=r"isn't a function of \(model, batch\).*onward\.losses"):
        onward.Trainer({"w": 0.0}, loss)


def test_a_keras_callback_is_refused_with_the_alternative():
    trainer = onward.Trainer({"w": 0.0}, lambda model, batch: model["w"], optax.sgd(0.1))
    with pytest.raises(onward.UsageError, match=r"EarlyStopping can't be used here.+`early_stopping`"):
        trainer.fit(np.ones(2), batch_size=2, duration=1, callbacks=[keras.callbacks.EarlyStopping()])
