"""The ready losses against NumPy and scikit-learn. The model hands back the batch's `x`."""

import numpy as np
import optax
import pytest
from scipy.special import log_softmax
from sklearn import metrics as sk

import onward
from onward.losses import Classification, Regression, Segmentation, Sequence
from tests.support import near


def passed_on(model, batch):
    return model["w"] * batch["x"]


def trainer_of(kind, optimizer=None, microbatches=1, **options):
    return onward.Trainer(
        {"w": 1.0}, kind(forward=passed_on, **options), optimizer, microbatches=microbatches
    )


def evaluate(kind, data, **options):
    return trainer_of(kind, **options).evaluate(data, batch_size=4)


def draw(shape, classes, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, classes, shape)
    return (rng.normal(size=(*shape, classes)) + np.eye(classes)[labels]).astype(np.float32), labels


def cross_entropy(logits, labels, smoothing=0.0):
    classes = logits.shape[-1]
    shares = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
    return -(shares * log_softmax(logits.astype(float), -1)).sum(-1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", ["integers", "floats", "a column", "one-hot"])
def test_classification(form):
    logits, labels = draw((42,), 5)
    given = {"floats": labels * 1.0, "a column": labels[:, None], "one-hot": np.eye(5)[labels]}
    names = ["accuracy", "top2_accuracy", "precision", "recall", "f1", "confusion"]
    results = evaluate(
        Classification, {"x": logits, "y": given.get(form, labels)}, label_smoothing=0.2, metrics=names
    )
    predicted = logits.argmax(-1)
    np.testing.assert_array_equal(results.pop("confusion"), sk.confusion_matrix(labels, predicted))
    precision, recall, f1, _ = sk.precision_recall_fscore_support(labels, predicted, average="macro")
    assert results == pytest.approx(
        {
            "loss": cross_entropy(logits, labels, 0.2).mean(),
            "accuracy": sk.accuracy_score(labels, predicted),
            "top2_accuracy": sk.top_k_accuracy_score(labels, logits, k=2),
            "precision": precision,
            "recall": recall,
            "f1": f1,
        }
    )


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_single_logit_is_class_1s_and_example_weights_count(shape):
    logits, labels = draw((42,), 2)
    logit, weight = logits[:, 1] - logits[:, 0], np.linspace(0, 2, 42)
    data = {"x": logit.reshape(shape), "y": labels == 1, "weight": weight}
    assert evaluate(Classification, data, mask="weight", metrics=["f1", "accuracy"]) == pytest.approx(
        {
            "loss": sk.log_loss(labels, 1 / (1 + np.exp(-logit)), sample_weight=weight),
            "accuracy": sk.accuracy_score(labels, logit > 0, sample_weight=weight),
            "f1": sk.f1_score(labels, logit > 0, sample_weight=weight),
        },
        rel=1e-5,
    )


def test_equal_logits_are_not_all_in_the_top_and_absent_classes_are_left_out():
    data = {"x": np.zeros((4, 9)), "y": np.arange(4)}
    results = evaluate(Classification, data, metrics=["top2_accuracy", "recall"])
    assert (results["top2_accuracy"], results["recall"]) == (0.5, 0.25)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("labels", [[1, 2, 3, 0], [-1, 0, 0, 0], [0.5, 0, 0, 0], np.ones((4, 3))], ids=str)
def test_a_label_that_is_no_class_stops_the_run(labels):
    data = {"x": np.ones((4, 3)), "y": np.array(labels)}
    with pytest.raises(onward.NonFiniteError, match="Check the labels"):
        trainer_of(Classification, optax.sgd(1)).fit(data, batch_size=4, duration=1, verbose=0)


@pytest.mark.parametrize("error", ["mse", "mae", "huber"])
def test_regression(error):
    outputs, targets = np.random.default_rng(0).normal(size=(2, 10))
    known = np.arange(10) != 3
    data = {"x": outputs[:, None], "y": np.where(known, targets, np.nan), "known": known}
    gap, options = abs(outputs - targets)[known], {"delta": 0.5} if error == "huber" else {}
    losses = {"mse": gap**2, "mae": gap, "huber": np.where(gap < 0.5, gap**2 / 2, (gap - 0.25) / 2)}
    trainer = trainer_of(
        Regression, optax.sgd(1), error=error, mask="known", metrics=["mae", "rmse"], **options
    )
    expected = {"loss": losses[error].mean(), "mae": gap.mean(), "rmse": (gap**2).mean() ** 0.5}
    assert trainer.evaluate(data, 4) == pytest.approx(expected)
    assert {name: float(value) for name, value in trainer.step(data).items()} == pytest.approx(expected)
    assert trainer.steps_skipped == 0


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("by", ["mask", "ignore_label"])
def test_sequences_count_tokens_in_evaluation_and_over_microbatches(by):
    logits, labels = draw((4, 64), 7)
    mask = np.arange(64) < np.array([[64], [16], [0], [1]])
    data = {"x": logits, "y": np.where(mask, labels, -100)} | ({"mask": mask} if by == "mask" else {})
    options = {"label_smoothing": 0.1, "ignore_label": None if by == "mask" else -100}
    expected = {
        "loss": cross_entropy(logits, labels, 0.1)[mask].mean(),
        "accuracy": (logits.argmax(-1) == labels)[mask].mean(),
        "perplexity": np.exp(cross_entropy(logits, labels)[mask].mean()),
    }
    trainer = trainer_of(Sequence, optax.sgd(1), microbatches=4, **options)
    assert trainer.evaluate(data, 3) == pytest.approx(expected)
    assert {name: float(value) for name, value in trainer.step(data).items()} == pytest.approx(expected)
    up, down = (cross_entropy(logits.astype(float) * w, labels, 0.1)[mask].mean() for w in (1.001, 0.999))
    assert 1 - trainer.model["w"] == near((up - down) / 0.002, rel=1e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("classes", [2, 3])
def test_segmentation(classes):
    logits, labels = draw((6, 5, 4), classes)
    labelled = np.random.default_rng(1).uniform(size=labels.shape) < 0.8
    labelled[0], labelled[1, 1:] = False, False
    labels[2], logits[2, ..., 0] = 0, 9  # Background alone, and predicted so.
    predicted, errors = logits.argmax(-1), cross_entropy(logits, labels)
    hardest = [np.sort(errors[i][labelled[i]])[-max(1, labelled[i].sum() // 5) :] for i in range(1, 6)]

    def iou(where):
        average = "binary" if classes == 2 else "macro"
        return sk.jaccard_score(labels[where], predicted[where], average=average, zero_division=1)

    each = [iou(labelled & (np.arange(6) == i)[:, None, None]) for i in range(1, 6)]
    outputs = logits[..., 1:] - logits[..., :1] if classes == 2 else logits
    data = {"x": outputs, "y": np.where(labelled, labels, 255).astype(np.uint8)}
    trainer = trainer_of(Segmentation, optax.sgd(1), microbatches=3, ignore_label=255, hardest=0.2)
    expected = {"loss": np.concatenate(hardest).mean(), "iou": np.mean(each), "pooled_iou": iou(labelled)}
    assert trainer.evaluate(data, 4) == pytest.approx(expected)
    assert trainer.evaluate_examples(data, 6)["iou"] == pytest.approx([np.nan, *each], nan_ok=True)
    assert {name: float(value) for name, value in trainer.step(data).items()} == pytest.approx(expected)


def test_own_metrics_get_the_outputs_and_targets_and_are_masked():
    def largest(outputs, targets):
        return outputs.max(-1)

    def tokens(outputs, targets, mask):
        return onward.statistic(mask.sum(), lambda count: count)

    logits, labels = draw((6, 3), 4)
    data = {"x": logits, "y": labels, "mask": labels > 0}
    results = evaluate(Sequence, data, metrics=[largest, tokens])
    assert (results["largest"], results["tokens"]) == (
        near(logits.max(-1)[labels > 0].mean()),
        (labels > 0).sum(),
    )
    assert list(evaluate(Sequence, data, metrics={"acc": "accuracy"})) == ["loss", "acc"]


def test_an_own_metric_is_masked_after_it_has_reduced_an_axis_and_nothing_broadcasts():
    data = {"x": np.array([[3.0, 4], [60, 80]]), "y": np.zeros((2, 2)), "mask": np.array([True, False])}
    distance = {"distance": lambda outputs, targets: ((outputs - targets) ** 2).sum(-1) ** 0.5}
    assert evaluate(Regression, data, mask="mask", metrics=distance)["distance"] == 5
    perfect = {"x": np.arange(4.0)[:, None], "y": np.arange(4.0)}
    assert evaluate(Regression, perfect, metrics={"gap": lambda a, b: abs(a - b)})["gap"] == 0


def test_a_pair_is_inputs_and_targets_and_predict_calls_the_model_the_same_way():
    logits, labels = draw((6,), 3)
    trainer = onward.Trainer({"w": 2.0}, Classification(forward=lambda model, batch: model["w"] * batch[0]))
    assert trainer.evaluate((logits, labels))["loss"] == near(cross_entropy(2 * logits, labels).mean())
    np.testing.assert_array_equal(trainer.predict((logits,)), 2 * logits)


DATA = {"x": np.ones((4, 3)), "y": np.ones((4, 2))}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Classification(metrics=["acuracy"]), "loss.metrics: .*Did you mean 'accuracy'"),
        (lambda: Classification(metrics=["top5"]), "top5_accuracy"),
        (lambda: Classification(metrics=[lambda a, b: a, lambda a, b: b]), "have the same name"),
        (lambda: Classification(metrics=[lambda a: a]), r"must take \(outputs, targets\)"),
        (lambda: Classification(smoothing=0.1), "loss.smoothing: .*Did you mean 'label_smoothing'"),
        (lambda: Segmentation(hardest=25), "loss.hardest: expected less"),
        (lambda: Regression(delta=2.0), "only the Huber loss uses this setting, but `error` is mse"),
        (lambda: onward.Trainer({"w": 1.0}, Regression), r"pass an instance, Regression\(\)"),
        (lambda: onward.Trainer({"w": 1.0}, Regression()).evaluate(DATA), "isn't callable"),
        (lambda: evaluate(Regression, DATA), r"shape \(4, 3\), but the targets have shape \(4, 2\)"),
        (lambda: evaluate(Sequence, DATA), r"shape \(4, 3\), but the targets have shape \(4, 2\)"),
        (lambda: evaluate(Sequence, DATA, mask="padding"), "loss.mask: the batch has no field 'padding'"),
        (lambda: evaluate(Regression, DATA, target="price"), "no field 'price', only 'x', 'y'"),
        (lambda: evaluate(Classification, {"x": np.ones((1, 2)), "y": ["cat"]}), "holds text"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
