"""`MultiLabel` against formulas and scikit-learn."""

import numpy as np
import optax
import pytest
from scipy.special import expit
from sklearn import metrics as sk

import onward
from onward.losses import MultiLabel
from tests.losses.test_ready_losses import evaluate, trainer_of
from tests.support import near


def draw_labels(rows=42, labels=4):
    rng = np.random.default_rng(0)
    present = rng.uniform(size=(rows, labels)) < 0.4
    return (rng.normal(size=present.shape) + present - 0.5).round(1).astype(np.float32), present.astype(int)


def binary_cross_entropy(logits, targets):
    return -targets * np.log(expit(logits)) - (1 - targets) * np.log(expit(-logits))


def test_the_loss_and_every_metric():
    logits, labels = draw_labels()
    names = ["accuracy", "exact_match", "precision", "recall", "f1", "micro_f1", "auc", "average_precision"]
    metrics = [*names, sk.hamming_loss, sk.label_ranking_loss]
    results = evaluate(MultiLabel, {"x": logits, "y": labels == 1}, label_smoothing=0.2, metrics=metrics)
    predicted = logits > 0
    precision, recall, f1, _ = sk.precision_recall_fscore_support(labels, predicted, average="macro")
    assert results == pytest.approx(
        {
            "loss": binary_cross_entropy(logits, 0.8 * labels + 0.1).mean(),
            "accuracy": (predicted == labels).mean(),
            "exact_match": sk.accuracy_score(labels, predicted),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "micro_f1": sk.f1_score(labels, predicted, average="micro"),
            "auc": sk.roc_auc_score(labels, logits),
            "average_precision": sk.average_precision_score(labels, logits),
            "hamming_loss": sk.hamming_loss(labels, predicted),
            "label_ranking_loss": sk.label_ranking_loss(labels, logits),
        }
    )


@pytest.mark.filterwarnings("ignore:No positive class found")
def test_a_label_that_never_occurs():
    logits, labels = draw_labels()
    logits[:, 0], labels[:, 0] = -1, 0
    results = evaluate(MultiLabel, {"x": logits, "y": labels}, metrics=["auc", "average_precision", "f1"])
    assert results["auc"] == near(sk.roc_auc_score(labels[:, 1:], logits[:, 1:]))
    assert results["average_precision"] == near(sk.average_precision_score(labels, logits))
    assert results["f1"] == near(sk.f1_score(labels, logits > 0, average="macro", zero_division=0))


def test_unknown_labels_are_left_out_and_sample_weights_count_over_microbatches():
    logits, labels = draw_labels(rows=16)
    known = np.random.default_rng(1).uniform(size=labels.shape) < 0.8
    sample_weight = np.linspace(0.5, 2, 16)
    data = {"x": logits, "y": np.where(known, labels, -1), "sample_weight": sample_weight}
    trainer = trainer_of(MultiLabel, optax.sgd(1), microbatches=2, ignore_label=-1, metrics=["auc"])
    losses = binary_cross_entropy(logits, labels)
    aucs = [sk.roc_auc_score(labels[known[:, i], i], logits[known[:, i], i]) for i in range(4)]
    assert trainer.evaluate(data, 5) == pytest.approx({"loss": losses[known].mean(), "auc": np.mean(aucs)})

    weights = known * sample_weight[:, None]
    assert trainer.step(data) == {"loss": near(np.average(losses, weights=weights))}
    assert 1 - trainer.model["w"] == near(
        np.average((expit(logits) - labels) * logits, weights=weights), 1e-4
    )
    with pytest.raises(onward.UsageError, match="leaves out parts of an example"):
        evaluate(MultiLabel, data, ignore_label=-1, metrics=[sk.hamming_loss])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.zeros(4), "use Classification"), (np.full((4, 3), 2), "has the label 2.*must be from 0 to 1")],
)
def test_mistakes_are_explained(labels, message):
    with pytest.raises(onward.UsageError, match=message):
        evaluate(MultiLabel, {"x": np.ones((4, 3)), "y": labels})
