"""`fit` counts the training labels for `class_weight="balanced"`, and gets scikit-learn's weights."""

import numpy as np
import optax
import pytest
from PIL import Image
from sklearn.utils.class_weight import compute_class_weight

import onward
from tests.support import Examples, assert_close, same_bits

LABELS = np.repeat([0, 1, 2], [200, 70, 30])
X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)


def balanced(labels):
    return compute_class_weight("balanced", classes=np.unique(labels), y=labels).tolist()


def logits(model, batch):
    return batch["x"].reshape(len(batch["x"]), -1)[:, :3] * model["w"] + model["b"]


def make(class_weight, **options):
    loss = onward.losses.Classification(class_weight=class_weight, forward=logits)
    model = {"w": np.full(3, 0.01, np.float32), "b": np.zeros(3, np.float32)}
    return onward.Trainer(model, loss, optax.sgd(1e-3), **options)


def fit(class_weight, data, trainer=None, batch_size=30, duration=3, **options):
    trainer = trainer or make(class_weight)
    history = trainer.fit(data, batch_size=batch_size, duration=duration, verbose=0, **options)
    return trainer, [row["train/loss"] for row in history]


def assert_weighted_by(expected, data, class_weight="balanced", trainer=(), **options):
    actual = fit(None, data, make(class_weight, **dict(trainer)), **options)
    reference = fit(None, data, make(expected, **dict(trainer)), **options)
    assert actual[1] == pytest.approx(reference[1], rel=1e-6)
    assert_close(actual[0].model, reference[0].model, 1e-7)
    [loss] = actual[0]._core.train_step.losses
    assert loss.function._class_weights(3) == pytest.approx(expected)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"x": X, "y": LABELS}, {}),
        ({"x": X, "y": np.eye(3)[LABELS]}, {}),
        ({"x": X, "y": LABELS[:, None]}, {}),
        ({"x": X, "y": LABELS}, {"trainer": {"devices": 2, "microbatches": 3}}),
        (Examples({"x": X, "y": LABELS}), {"workers": {"count": 1, "kind": "thread"}}),
        ({"x": X, "y": LABELS + 1}, {"trainer": {"preprocess": lambda batch: batch | {"y": batch["y"] - 1}}}),
    ],
    ids=["labels", "one-hot", "a column", "devices", "a dataset", "preprocessed"],
)
def test_balanced_weights_are_scikit_learns(data, options):
    assert_weighted_by(balanced(LABELS), data, **options)


def test_only_the_training_part_of_a_table_is_counted_and_classes_go_by_name(tmp_path):
    names = np.array(["ant", "bee", "cat"])[LABELS]
    rows = [f"{a},{b},{c},{name}" for (a, b, c), name in zip(X, names, strict=True)]
    (tmp_path / "pets.csv").write_text("\n".join(["a,b,c,kind", *rows]))
    train, _ = onward.split_data(onward.load_data(tmp_path / "pets.csv", target="kind"), 0.4)
    assert_weighted_by(balanced(train[:]["y"]), train)
    assert_weighted_by([1, 1, 4], train, {"cat": 4})


@pytest.mark.slow
def test_image_folders_are_counted_without_decoding_them(tmp_path):
    for number, label in enumerate(LABELS[::10]):
        (tmp_path / "abc"[label]).mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (number, 0, 9)).save(tmp_path / "abc"[label] / f"{number}.png")
    assert_weighted_by(balanced(LABELS[::10]), tmp_path, batch_size=10)


@pytest.mark.slow
def test_a_mix_is_counted_as_training_draws_from_it():
    parts = {"common": {"x": X[:270], "y": LABELS[:270]}, "rare": {"x": X[270:], "y": LABELS[270:]}}
    as_drawn = np.concatenate([LABELS[:270], np.tile(LABELS[270:], 9)])
    assert_weighted_by(balanced(as_drawn), onward.mix_data(parts, {"common": 1, "rare": 1}))


def test_padding_and_ignored_labels_are_not_counted():
    loss = onward.losses.Sequence(class_weight="balanced", ignore_label=-100)
    batch = {"y": np.array([[2, 1, 0], [-100, 2, 2]]), "y_mask": np.array([[1, 1, 0], [1, 1, 1]], bool)}
    assert loss.count_labels(batch, None).tolist() == [0, 1, 3]
    soft = onward.losses.Classification().count_labels({"y": np.array([0.25, 1, 0])}, None)
    assert soft.tolist() == [1.75, 1.25]


def test_a_resume_counts_nothing_again_and_has_the_same_bits(tmp_path):
    fit("balanced", Examples({"x": X, "y": LABELS}), duration=2, out=tmp_path)
    data = Examples({"x": X, "y": LABELS})
    resumed, _ = fit("balanced", data, duration=4, out=tmp_path)
    assert len(data.reads) < len(LABELS)
    assert same_bits(resumed.model, fit("balanced", data, duration=4)[0].model)


def test_other_data_gets_other_weights():
    trainer, _ = fit("balanced", {"x": X, "y": LABELS})
    fit(None, {"x": X, "y": 2 - LABELS}, trainer, duration=4)
    assert trainer._core.train_step.losses[0].function._class_weights(3) == pytest.approx(
        balanced(2 - LABELS)
    )


def test_a_changed_list_of_weights_refuses_a_resume(tmp_path):
    fit([1, 2, 3], {"x": X, "y": LABELS}, out=tmp_path)
    with pytest.raises(onward.UsageError, match=r"loss.class_weight: \[1.0, 2.0, 3.0\] -> \[1.0, 2.0, 4.0\]"):
        fit([1, 2, 4], {"x": X, "y": LABELS}, out=tmp_path, duration=4)


def test_streams_and_batches_cannot_be_counted():
    with pytest.raises(onward.UsageError, match="is a stream or is already batched, so its labels can't be"):
        fit("balanced", lambda: iter(Examples({"x": X, "y": LABELS})))
    with pytest.raises(onward.UsageError, match="Give a weight for each class instead"):
        fit("balanced", [{"x": X, "y": LABELS}], batch_size=None)
