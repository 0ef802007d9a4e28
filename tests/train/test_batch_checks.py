"""The mistakes that a compiled loss would silently train on: broadcasts, labels and large integers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import onward
from onward.data.pipeline import Batch
from onward.losses import Classification, Segmentation, Sequence
from tests.support import blobs, same_bits

X = blobs(8)["x"]
Y = X.sum(1)


def trainer_of(loss, outputs=1, **options):
    return onward.Trainer({"w": np.zeros((4, outputs), np.float32)}, loss, optax.sgd(0.1), **options)


def comparing(compare):
    return lambda model, batch: compare(batch["x"] @ model["w"], batch["y"])


def warnings_of(compare, capsys, rows=8):
    """Only traces the loss."""
    core = trainer_of(comparing(compare))._core
    batch = Batch({"x": X[:rows], "y": Y[:rows]}, {}, (0, 0))
    core.checks.check(core.loss_call(in_chunks=False), batch)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "compare",
    [
        lambda out, y: (out - y) ** 2,
        lambda out, y: jnp.abs(y - out).mean(),
        lambda out, y: ((out - y) ** 2).mean(-1),
        lambda out, y: (out[:, 0] - y.reshape(-1, 1)) ** 2,
        lambda out, y: (out.sum(1, keepdims=True) - y) ** 2,
        lambda out, y: jnp.where(y > 0, out, -out),
        lambda out, y: onward.mean((out - y) ** 2, where=y > 0),
        lambda out, y: optax.sigmoid_binary_cross_entropy(out, y > 0),
        lambda out, y: jax.checkpoint(jax.jit(jnp.subtract))(out, y),
        lambda out, y: ((out[:, 0] - y) ** 2, {"accuracy": (out > 0) == (y > 0)}),
    ],
)
def test_a_column_against_a_vector_gets_a_warning(compare, capsys):
    err = warnings_of(compare, capsys)
    assert "broadcasts an array of shape (8, 1) against one of shape (8,)" in err


@pytest.mark.parametrize(
    "compare",
    [
        lambda out, y: (out[:, 0] - y) ** 2,
        lambda out, y: (out - y[:, None]) ** 2,
        lambda out, y: (out - y[None, :]) ** 2,
        lambda out, y: (y[None, :] - out) ** 2,
        lambda out, y: (2 * out[:, 0][:, None] - y) ** 2,
        lambda out, y: jnp.where(y[:, None] > y, jax.nn.softplus(out - out.T), 0),
        lambda out, y: (out - out[:, 0]) ** 2 * (y.reshape(-1, 1) == y),
        lambda out, y: (out**2).sum(1, keepdims=True) + y**2 - 2 * out @ y[None],
        lambda out, y: jnp.abs(out - y).min(1),
    ],
)
def test_pairs_that_are_meant_get_none(compare, capsys):
    assert not warnings_of(compare, capsys)


def test_an_axis_that_happens_to_be_as_long_as_the_batch_gets_none(capsys):
    trainer_of(lambda model, batch: (batch["x"] @ model["w"]) * batch["x"].mean(0)).step({"x": X[:4]})
    assert not capsys.readouterr().err


@pytest.mark.parametrize("way", ["evaluate", "fit", "step", "microbatches"])
@pytest.mark.slow_after(1)
def test_the_warning_comes_once_however_the_loss_is_used(way, capsys):
    trainer = trainer_of(comparing(lambda out, y: (out - y) ** 2), microbatches=1 + (way == "microbatches"))
    data = {"x": X, "y": Y}
    if way == "evaluate":
        trainer.evaluate(data, 1)
        assert not capsys.readouterr().err
        trainer.evaluate(data, 5)
    elif way == "step":
        trainer.step(data)
        trainer.step(data)
    else:
        trainer.fit(data, batch_size=4, duration=3, eval={"val": data}, verbose=0)
    err = capsys.readouterr().err
    assert err.count("broadcasts") == 1 and "test_batch_checks.py" in err


def built_in(kind=Classification, **options):
    return kind(forward=lambda model, batch: batch["x"] @ model["w"], **options)


optax_loss = comparing(optax.softmax_cross_entropy_with_integer_labels)
indexing_loss = comparing(lambda out, y: -jax.nn.log_softmax(out)[jnp.arange(len(y)), y])
LABELS = np.arange(8) % 3


def with_label(label, row=5):
    return {"x": X, "y": np.where(np.arange(8) == row, label, LABELS)}


@pytest.mark.parametrize("loss", [built_in(), optax_loss, indexing_loss])
@pytest.mark.slow_after(1)
def test_labels_counted_from_one_are_named_before_anything_is_written(loss, tmp_path):
    data = {"x": X, "y": LABELS + 1}
    with pytest.raises(
        onward.UsageError, match=r"'y' has the label 3 .* 0 to 2\..* counted from 1"
    ) as caught:
        trainer_of(loss, 3).fit(data, batch_size=8, duration=2, out=tmp_path / "run", verbose=0)
    assert "diverged" not in str(caught.value) and not (tmp_path / "run/run.json").exists()
    with pytest.raises(onward.UsageError, match="counted from 1"):
        trainer_of(loss, 3).evaluate(data)


@pytest.mark.parametrize(
    ("loss", "label", "workers"),
    [(optax_loss, -1, 0), (optax_loss, 7, {"count": 1, "kind": "thread"}), (built_in(), -1, 0)],
)
@pytest.mark.slow_after(1)
def test_one_bad_label_is_found_in_whichever_batch_it_is(loss, label, workers):
    message = rf"has the label {label} \(in the examples with the indices 5\)"
    with pytest.raises(onward.UsageError, match=message):
        trainer_of(loss, 3).fit(with_label(label), batch_size=1, duration=8, workers=workers, verbose=0)
    with pytest.raises(onward.UsageError, match=rf"eval\.val: .*{message}"):
        trainer_of(loss, 3).fit(with_label(0), batch_size=2, duration=1, eval={"val": with_label(label)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "outputs", "labels", "message"),
    [
        (built_in(), 1, LABELS, "label 2 .* one logit"),
        (built_in(), 3, np.where(np.arange(8) == 7, 0.5, LABELS), "label 0.5 .* whole number"),
        (built_in(), 3, np.eye(3)[LABELS] + (np.arange(8) == 7)[:, None], r"such as \[1, 2, 1\]"),
        (built_in(), 3, LABELS[:, None] + 1, "label 3 "),
        (built_in(ignore_label=-100), 3, np.array([-100, 0, 1, 2, -100, 9, 0, 0]), "has the label 9 "),
        (
            lambda model, batch: optax_loss(model, batch) * jnp.minimum(batch["y"] + 100, 1),
            3,
            np.array([0, 0, 1, 2, -100, 1, 0, 0]),
            "has the label -100 ",
        ),
        (
            lambda model, batch: optax_loss(model, batch | {"y": jnp.maximum(batch["y"][:, 1], 0)}),
            3,
            np.stack([LABELS, np.array([-1, 0, 1, 2, -1, 9, 0, 0])], 1),
            "has the label 9 ",
        ),
    ],
)
def test_other_labels_that_make_the_loss_nan_are_named(loss, outputs, labels, message):
    data = {"x": X, "y": labels}
    with pytest.raises(onward.UsageError, match=message):
        trainer_of(loss, outputs).evaluate(data, 2)
    with pytest.raises(onward.UsageError, match=message):
        trainer_of(loss, outputs, microbatches=2).fit(data, batch_size=2, duration=4, verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape"), [(Sequence, (2, 4)), (Segmentation, (2, 2, 2))])
def test_labels_of_tokens_and_pixels_are_named(kind, shape):
    data = {"x": X.reshape(*shape, 4), "y": with_label(255)["y"].reshape(shape).astype(np.uint8)}
    with pytest.raises(onward.UsageError, match=r"label 255 \(in the examples with the indices 1\)"):
        trainer_of(built_in(kind), 3).evaluate(data, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        built_in(ignore_label=-1),
        built_in(mask="known"),
        lambda model, batch: onward.mean(optax_loss(model, batch), where=batch["y"] >= 0),
        lambda model, batch: onward.mean(optax_loss(model, batch), where=batch["y"] != -1),
        lambda model, batch: optax_loss(model, batch) * batch["known"],
        lambda model, batch: optax_loss(model, batch | {"y": jnp.maximum(batch["y"], 0)}),
    ],
)
def test_labels_that_the_loss_leaves_out_are_no_mistake(loss, capsys):
    data = with_label(-1) | {"known": np.arange(8) != 5}
    rows = trainer_of(loss, 3).fit(data, batch_size=4, duration=2, eval={"val": data}, verbose=0)
    assert np.isfinite(rows[-1]["val/loss"]) and not capsys.readouterr().err


@pytest.mark.slow
def test_where_training_can_go_on_the_labels_get_one_warning(capsys):
    one_hot = comparing(lambda out, y: optax.softmax_cross_entropy(out, jax.nn.one_hot(y, 3)))
    trainer_of(one_hot, 3).fit({"x": X, "y": LABELS + 1}, batch_size=8, duration=3, verbose=0)
    assert capsys.readouterr().err.count("counted from 1") == 1

    binary = comparing(lambda out, y: optax.sigmoid_binary_cross_entropy(out[:, 0], y))
    trainer_of(binary).evaluate({"x": X, "y": np.sign(Y)})
    assert capsys.readouterr().err.count("has the label -1 ") == 1

    trainer = trainer_of(built_in(), 3)
    trainer.fit(with_label(7), batch_size=4, duration=4, nonfinite="skip", verbose=0)
    assert trainer.steps_skipped == 2 and capsys.readouterr().err.count("has the label 7 ") == 1

    trainer = trainer_of(optax_loss, 3)
    trainer.step(with_label(0))
    assert np.isnan(trainer.step(with_label(7))["loss"]) and "has the label 7" in capsys.readouterr().err
    with pytest.raises(onward.UsageError, match="has the label -1"):
        trainer.step(with_label(-1))


LARGE = np.where(np.arange(8) == 6, 2**40 + 3, np.arange(8))


def timed(model, batch):
    return (batch["x"] @ model["w"])[:, 0] * batch["time"]


def fit(data, **options):
    return trainer_of(timed).fit(data, batch_size=2, duration=4, verbose=0, **options)


def examples(data):
    return [{"x": x, "time": int(time)} for x, time in zip(data["x"], data["time"], strict=True)]


@pytest.mark.parametrize(
    "use",
    [
        lambda data: trainer_of(timed).step(data),
        lambda data: trainer_of(timed).predict(data, timed),
        lambda data: trainer_of(timed).evaluate(data | {"time": data["time"].astype(np.uint64)}, 2),
        fit,
        lambda data: fit(data, workers={"count": 1, "kind": "thread"}),
        lambda data: fit(examples(data)),
        lambda data: fit(lambda: iter(examples(data))),
        lambda data: fit({"x": X}, transform=lambda batch, rng: batch | {"time": LARGE[5:7]}),
        lambda data: trainer_of(timed).fit([data], batch_size=None, duration=1),
        lambda data: trainer_of(lambda model, batch, context: 0.0, context=data),
        lambda data: onward.Trainer({"w": 0.0, "time": data["time"]}, timed),
    ],
)
@pytest.mark.slow_after(2)
def test_an_integer_past_32_bits_is_refused_where_it_is_used(use):
    with pytest.raises(onward.UsageError, match=r"'time' has the integer 1099511627779, .* 32 bits"):
        use({"x": X, "time": LARGE})


@pytest.mark.slow
def test_large_integers_that_are_only_carried_along_come_back_whole():
    data = {"x": X, "y": Y, "id": LARGE, "unused": -LARGE}
    loss = comparing(lambda out, y: (out[:, 0] - y) ** 2)
    trainer, plain = trainer_of(loss), trainer_of(loss)
    trainer.fit(data, batch_size=4, duration=2, verbose=0)
    plain.fit({"x": X, "y": Y}, batch_size=4, duration=2, verbose=0)
    assert same_bits(trainer.model, plain.model)
    assert trainer.evaluate_examples(data, 4)["id"].tolist() == LARGE.tolist()
    assert trainer.step(data, per_example=True)["id"].tolist() == LARGE.tolist()
    outputs = trainer.predict(data, lambda model, batch: (batch["x"] @ model["w"], batch["id"]), 4)
    assert outputs[1].tolist() == LARGE.tolist()


@pytest.mark.slow
def test_with_64_bits_on_large_integers_are_used_as_they_are():
    with jax.enable_x64(True):
        outputs = trainer_of(timed).predict({"time": LARGE}, lambda model, batch: batch["time"] + 1)
    assert outputs.tolist() == (LARGE + 1).tolist()
