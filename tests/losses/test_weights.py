"""Class weights and sample weights against formulas, scikit-learn and PyTorch."""

import numpy as np
import optax
import pytest
from scipy.special import log_softmax
from sklearn.utils.class_weight import compute_class_weight

import onward
from onward.losses import Classification, Regression, Segmentation, Sequence
from tests.losses.test_ready_losses import cross_entropy, draw, passed_on
from tests.support import near

WEIGHTS = [0.5, 4.0, 0.0]


def first_step(loss, batch, **options):
    """Returns the metrics of one update, and the gradient of the factor on the logits."""
    trainer = onward.Trainer({"w": 1.0}, loss, optax.sgd(1), **options)
    metrics = {name: float(value) for name, value in trainer.step(batch).items()}
    return metrics, 1 - float(trainer.model["w"])


def weighted_loss(logits, labels, class_weight, sample_weight=1.0, smoothing=0.0):
    classes = logits.shape[-1]
    shares = np.eye(classes)[labels] * (1 - smoothing) + smoothing / classes
    losses = -(class_weight * shares * log_softmax(logits.astype(float), -1)).sum(-1)
    return (sample_weight * losses).sum() / (sample_weight * np.array(class_weight)[labels]).sum()


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_loss_and_its_gradient_are_pytorchs(smoothing):
    torch = pytest.importorskip("torch")
    logits, labels = draw((24,), 3)
    labels[:3] = -100
    factor = torch.ones((), requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        factor * torch.tensor(logits), torch.tensor(labels), torch.tensor(WEIGHTS), label_smoothing=smoothing
    )
    expected.backward()
    loss = Classification(
        forward=passed_on, class_weight=WEIGHTS, label_smoothing=smoothing, ignore_label=-100
    )
    metrics, gradient = first_step(loss, {"x": logits, "y": labels})
    assert (metrics["loss"], gradient) == (near(expected.item()), near(factor.grad.item(), rel=1e-4))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        (Classification, (16,), {}),
        (Classification, (16,), {"microbatches": 4, "devices": 2}),
        (Sequence, (8, 5), {"microbatches": 2}),
        (Segmentation, (8, 3, 2), {"devices": 4}),
    ],
)
def test_both_weights_count_in_the_training_loss_and_nowhere_else(kind, shape, options):
    logits, labels = draw(shape, 3)
    sample_weight = np.linspace(0, 3, shape[0])
    batch = {"x": logits, "y": labels, "sample_weight": sample_weight}
    loss = kind(forward=passed_on, class_weight=WEIGHTS, label_smoothing=0.1, metrics=["accuracy"])
    each = sample_weight.reshape(-1, *[1] * (len(shape) - 1))
    below, at, above = (
        weighted_loss(logits.astype(float) * w, labels, WEIGHTS, each, 0.1) for w in (0.999, 1, 1.001)
    )
    accuracy = (logits.argmax(-1) == labels).mean()

    metrics, gradient = first_step(loss, batch, **options)
    assert metrics == pytest.approx({"loss": at, "accuracy": accuracy}, rel=1e-5)
    assert gradient == near((above - below) / 0.002, rel=1e-4)
    unweighted = {"loss": cross_entropy(logits, labels, 0.1).mean(), "accuracy": accuracy}
    assert onward.Trainer({"w": 1.0}, loss).evaluate(batch) == pytest.approx(unweighted, rel=1e-5)


@pytest.mark.parametrize("form", ["one logit", "one-hot"])
def test_every_form_of_a_label_gets_its_classs_weight(form):
    logits, labels = draw((12,), 2)
    batch = {"x": logits, "y": np.eye(2)[labels]}
    if form == "one logit":
        batch = {"x": logits[:, 1] - logits[:, 0], "y": labels}
    metrics, _ = first_step(Classification(forward=passed_on, class_weight={1: 7}), batch)
    assert metrics["loss"] == near(weighted_loss(logits, labels, [1, 7]))


def test_a_regression_is_weighted_in_float32_under_mixed_precision():
    batch = {"x": np.array([1.0, 2]), "y": np.zeros(2), "sample_weight": np.array([[1e5], [300_001]])}
    metrics, _ = first_step(Regression(forward=passed_on), batch, precision="bfloat16")
    assert metrics == pytest.approx({"loss": (1e5 + 4 * 300_001) / 400_001, "mae": 1.5})


def test_a_mask_called_sample_weight_counts_once_and_in_the_metrics():
    batch = {"x": np.array([1.0, 2]), "y": np.zeros(2), "sample_weight": np.array([1.0, 3])}
    loss = Regression(forward=passed_on, mask="sample_weight")
    expected = {"loss": 13 / 4, "mae": 7 / 4}
    assert first_step(loss, batch)[0] == onward.Trainer({"w": 1.0}, loss).evaluate(batch) == expected


def test_balanced_weights_are_scikit_learns_and_wait_for_the_labels():
    logits, _ = draw((12,), 4)
    labels = np.array([0] * 7 + [2] * 3 + [9] * 2)
    batch = {"x": logits, "y": labels}
    loss = Classification(forward=passed_on, class_weight="balanced", ignore_label=9, label_smoothing=0.1)
    assert loss.needs_labels and np.isfinite(onward.Trainer({"w": 1.0}, loss).evaluate(batch)["loss"])
    with pytest.raises(onward.UsageError, match="class_weight: 'balanced' depends on the training data"):
        first_step(loss, batch)

    counted = loss.for_labels(np.bincount(labels), None)
    assert (counted.needs_labels, counted.class_weight, loss.needs_labels) == (False, "balanced", True)
    weights = np.ones(4)
    weights[[0, 2]] = compute_class_weight("balanced", classes=np.array([0, 2]), y=labels[:10])
    expected = weighted_loss(logits[:10], labels[:10], weights, smoothing=0.1)
    assert first_step(counted, batch)[0]["loss"] == near(expected)


@pytest.mark.parametrize(
    ("class_weight", "names"), [({"owl": 5, 0: 2}, ("crow", "jay", "owl")), ({"2": 5, "0": 2}, None)]
)
def test_classes_may_be_named(class_weight, names):
    logits, labels = draw((12,), 3)
    loss = Classification(forward=passed_on, class_weight=class_weight)
    assert loss.needs_labels
    metrics, _ = first_step(loss.for_labels(np.bincount(labels), names), {"x": logits, "y": labels})
    assert metrics["loss"] == near(weighted_loss(logits, labels, [2, 1, 5]))


def test_a_label_that_is_no_class_is_found_although_the_nearest_class_has_no_weight():
    trainer = onward.Trainer(
        {"w": 1.0}, Classification(forward=passed_on, class_weight=WEIGHTS), optax.sgd(1)
    )
    with pytest.raises(onward.UsageError, match="has the label 3"):
        trainer.fit({"x": np.ones((2, 3)), "y": np.array([0, 3])}, batch_size=2, duration=1, verbose=0)


def step_with(class_weight=None, **fields):
    batch = {"x": np.ones((4, 3)), "y": np.zeros(4, int), **fields}
    first_step(Classification(forward=passed_on, class_weight=class_weight), batch)


def named(class_weight, names):
    Classification(class_weight=class_weight).for_labels(np.ones(2), names)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: step_with("balance"), "loss.class_weight: expected 'balanced', a list"),
        (lambda: step_with([1, -1, 1]), "expected a finite weight, 0 or more, but got -1"),
        (lambda: step_with({0: float("nan")}), "expected a finite weight"),
        (lambda: step_with({-1: 1}), "a class number from 0 up"),
        (lambda: step_with([0, 0, 0]), "every weight is 0"),
        (lambda: step_with(np.array([1, 2])), "has 2 weights, but the model has outputs for 3 classes"),
        (lambda: step_with({3: 2}), "a weight for class 3, but"),
        (lambda: step_with(sample_weight=np.ones((4, 2))), r"'sample_weight' has shape \(4, 2\)"),
        (lambda: named({"yess": 2}, ("no", "yes")), "no class 'yess'. Did you mean 'yes'"),
        (lambda: named({"yes": 2}, None), "has no class names"),
        (lambda: named({1: 2}, ("1", "2")), "1 may be a class number, or the name of class 0"),
        (lambda: named({1: 3, "yes": 2}, ("no", "yes")), "class 1 has two weights"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
