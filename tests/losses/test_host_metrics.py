"""Metrics that need all predictions at once, against scikit-learn."""

import functools
import json
import warnings

import numpy as np
import optax
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import onward
from onward import metrics
from onward.checkpoint.retention import Watched
from onward.losses import Classification, Regression, Sequence, scores
from tests.losses.test_ready_losses import draw, evaluate, passed_on, trainer_of
from tests.support import ONWARD, fingerprint_of, finish, logged, near, start, steps_with

RANKING = ["auc", "average_precision"]


@pytest.mark.parametrize("seed", range(20))
def test_the_scores_equal_scikit_learns_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(2, 40)
    values = rng.integers(0, rng.integers(1, 9), rows).astype(float)
    is_positive = np.r_[True, False, rng.uniform(size=rows - 2) < 0.3]
    weights = rng.uniform(0.1, 2, rows)
    for own, reference in [
        (scores.auc, sk.roc_auc_score),
        (scores.average_precision, sk.average_precision_score),
    ]:
        expected = reference(is_positive, values, sample_weight=weights)
        assert own(values, is_positive, weights) == pytest.approx(expected, rel=1e-12)
    outputs = values + rng.integers(0, 2) * rng.normal(size=rows)
    assert scores.r2(outputs, values, np.ones(rows)) == pytest.approx(sk.r2_score(values, outputs), rel=1e-12)


@pytest.mark.parametrize("form", ["one logit", "two logits"])
def test_two_classes_with_ties_and_very_sure_predictions(form):
    logits, labels = draw((42,), 2)
    logits = 100 * logits.round()
    logit = logits[:, 1] - logits[:, 0]
    results = evaluate(
        Classification, {"x": logit if form == "one logit" else logits, "y": labels}, metrics=RANKING
    )
    logit = logit.astype(np.float64)  # From version 1.10 on, scikit-learn computes in the scores' dtype.
    assert results["auc"] == pytest.approx(sk.roc_auc_score(labels, logit), rel=1e-12)
    assert results["average_precision"] == pytest.approx(sk.average_precision_score(labels, logit), rel=1e-12)


def test_several_classes_on_several_devices_with_a_short_last_batch():
    logits, labels = draw((43,), 4)
    probabilities = softmax(logits.astype(float), -1)
    macro_f1 = functools.partial(sk.f1_score, average="macro")
    functions = [sk.matthews_corrcoef, "sklearn.metrics:log_loss", macro_f1, sk.cohen_kappa_score]
    loss = Classification(forward=passed_on, metrics=[*RANKING, *functions])
    results = onward.Trainer({"w": 1.0}, loss, devices=4).evaluate({"x": logits, "y": labels}, batch_size=8)
    assert results == pytest.approx(
        {
            "loss": sk.log_loss(labels, probabilities),
            "auc": sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
            "average_precision": sk.average_precision_score(labels, probabilities),
            "matthews_corrcoef": sk.matthews_corrcoef(labels, logits.argmax(-1)),
            "log_loss": sk.log_loss(labels, probabilities),
            "f1_score": macro_f1(labels, logits.argmax(-1)),
            "cohen_kappa_score": sk.cohen_kappa_score(labels, logits.argmax(-1)),
        }
    )


def test_an_absent_class_is_left_out_and_one_class_alone_has_no_auc():
    logits, labels = draw((20,), 3)
    labels[labels == 1] = 0
    probabilities = softmax(logits.astype(float), -1)
    expected = np.mean([sk.roc_auc_score(labels == each, probabilities[:, each]) for each in (0, 2)])
    trainer = trainer_of(Classification, metrics=["auc"])
    assert trainer.evaluate({"x": logits, "y": labels})["auc"] == near(expected)
    assert np.isnan(trainer.evaluate({"x": logits, "y": 0 * labels})["auc"])
    assert np.isnan(trainer.evaluate({"x": np.nan * logits, "y": labels})["auc"])


def test_a_mask_of_weights_reaches_scikit_learn_and_sample_weights_do_not():
    logits, labels = draw((30,), 2)
    logit, weights = logits[:, 1] - logits[:, 0], np.linspace(0, 2, 30)
    data = {"x": logit, "y": labels, "w": weights, "sample_weight": weights[::-1]}
    results = evaluate(Classification, data, mask="w", metrics=["auc", sk.brier_score_loss, sk.hinge_loss])
    assert results["auc"] == near(sk.roc_auc_score(labels, logit, sample_weight=weights))
    assert results["brier_score_loss"] == near(
        sk.brier_score_loss(labels, expit(logit), sample_weight=weights)
    )
    assert results["hinge_loss"] == near(sk.hinge_loss(labels, logit, sample_weight=weights))


@pytest.mark.parametrize("shape", [(50,), (50, 3)])
def test_r2_keeps_its_digits_when_the_targets_have_a_large_mean(shape):
    rng = np.random.default_rng(0)
    targets = (1e6 + rng.normal(size=shape)).astype(np.float32)
    outputs = (targets + 0.5 * rng.normal(size=shape)).astype(np.float32)
    results = evaluate(Regression, {"x": outputs, "y": targets}, metrics=["r2", sk.r2_score])
    expected = sk.r2_score(targets.astype(float), outputs.astype(float))
    assert [results["r2"], results["r2_score"]] == pytest.approx([expected] * 2, rel=1e-9)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", [Sequence, Regression])
def test_padding_is_left_out(kind):
    rng = np.random.default_rng(0)
    examples = [{"x": rng.normal(size=n), "y": rng.integers(0, 2, n)} for n in (2, 3, 3, 2, 40, 9, 5)]
    x, y = (np.concatenate([example[name] for example in examples]) for name in "xy")
    name, reference = ("auc", sk.roc_auc_score) if kind is Sequence else ("r2", sk.r2_score)
    results = evaluate(kind, examples, metrics=[name, reference])
    assert [results[name], results[reference.__name__]] == pytest.approx([reference(y, x)] * 2, rel=1e-5)


def test_functions_that_cannot_be_compiled_run_on_the_host_with_the_arguments_that_they_name():
    def sensitivity(y_true, y_pred):
        return np.mean(y_pred[y_true == 1] == 1)

    def mean_chance(y_true, y_score):
        return {"of_truth": float(y_score[np.arange(len(y_true)), y_true].mean())}

    def median_logit(outputs, targets):
        return np.median(outputs[np.arange(len(targets)), targets])

    def highest(outputs, targets):
        return np.asarray(outputs).max(-1)

    logits, labels = draw((21,), 3)
    kept = np.arange(21) % 5 > 0
    functions = [sensitivity, mean_chance, median_logit, highest]
    results = evaluate(Classification, {"x": logits, "y": labels, "m": kept}, mask="m", metrics=functions)
    logits, labels = logits[kept], labels[kept]
    assert results["sensitivity"] == sensitivity(labels, logits.argmax(-1))
    assert results["mean_chance/of_truth"] == near(mean_chance(labels, softmax(logits, -1))["of_truth"])
    assert results["median_logit"] == near(median_logit(logits, labels))
    assert results["highest"] == near(logits.max(-1).mean())


def test_a_compiled_function_that_names_the_truth_first_keeps_its_arguments_with_a_warning():
    with pytest.warns(UserWarning, match="its `y_true` gets the outputs"):
        metric = {"gap": lambda y_true, y_pred: y_true - y_pred}
        assert evaluate(Regression, {"x": np.ones(2), "y": np.zeros(2)}, metrics=metric)["gap"] == 1


def own_loss(function):
    def loss(model, batch):
        logit = passed_on(model, batch)
        losses = optax.sigmoid_binary_cross_entropy(logit, batch["y"])
        return losses, {"auc": onward.collect(function, batch["y"], logit)}

    return loss


def sorted_by_class():
    logits, labels = draw((24,), 2)
    order = np.r_[
        np.argsort(labels)[4:], np.argsort(labels)[:4]
    ]  # The first and last batch have only class 0.
    return {"x": (logits[:, 1] - logits[:, 0])[order], "y": labels[order]}


@pytest.mark.parametrize("microbatches", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_computes_it_once_for_each_evaluation_and_can_watch_it(microbatches, tmp_path):
    sizes = []

    def auc(labels, logits):
        sizes.append(len(labels))
        return {"value": sk.roc_auc_score(labels, logits), "noise": np.random.uniform()}

    data = sorted_by_class()
    options = {
        "batch_size": 4,
        "eval": {"val": data},
        "checkpoint": {"best": {"metric": "val/auc/value", "mode": "max"}},
    }
    for out, durations in {"left": [12], "resumed": [6, 12]}.items():
        for duration in durations:
            trainer = onward.Trainer({"w": 1.0}, own_loss(auc), optax.sgd(0.1), microbatches=microbatches)
            trainer.fit(data, duration=duration, out=tmp_path / out, verbose=0, **options)
    rows = logged(tmp_path / "left")
    assert rows == logged(tmp_path / "resumed")
    assert fingerprint_of(tmp_path / "left") == fingerprint_of(tmp_path / "resumed")
    assert rows[-1]["val/auc/value"] == sk.roc_auc_score(data["y"], data["x"])
    assert steps_with(rows, "val/auc/value") == [6, 12]
    assert not any(name.startswith("train/auc") for row in rows for name in row)
    assert list(trainer.step(data)) == ["loss"] and list(trainer.evaluate_examples(data)) == ["index", "loss"]
    assert sizes == [24] * 4


def test_it_cannot_be_watched_on_the_training_data():
    data = sorted_by_class()
    trainer = trainer_of(Classification, optax.sgd(0.1), metrics=["auc"])
    with pytest.raises(onward.UsageError, match=r"train/auc.*val/auc"):
        trainer.fit(data, batch_size=4, duration=1, eval={"val": data}, early_stopping="train/auc", verbose=0)


def test_a_config_names_scikit_learns_functions(project, onward_cli):
    macro_f1 = "{use: 'sklearn.metrics:f1_score', average: macro}"
    names = f"[auc, 'sklearn.metrics:matthews_corrcoef', {{use: 'sklearn.metrics:log_loss'}}, {macro_f1}]"
    loss = f"loss={{use: 'onward.losses:Classification', metrics: {names}}}"
    onward_cli("train", project, loss, "duration=5", "checkpoint.best=val/matthews_corrcoef")
    onward_cli("predict", "runs/project", project / "val.npz", "--out", "logits.npy")
    logits, labels = np.load("logits.npy"), np.load(project / "val.npz")["y"]
    results = json.loads(onward_cli("eval", "runs/project", "--json").out)
    assert results["val/matthews_corrcoef"] == near(sk.matthews_corrcoef(labels, logits.argmax(-1)))
    assert results["val/auc"] == near(sk.roc_auc_score(labels, softmax(logits, -1), multi_class="ovr"))
    assert results["val/f1_score"] == near(sk.f1_score(labels, logits.argmax(-1), average="macro"))
    assert results["val/log_loss"] == near(results["val/loss"])


@pytest.mark.slow
def test_a_group_of_processes_scores_all_rows_and_weights_the_whole_batch(project, onward_cli):
    names = "[auc, 'sklearn.metrics:matthews_corrcoef']"
    loss = f"loss={{use: 'onward.losses:Classification', class_weight: [1, 2, 9], metrics: {names}}}"
    # Adam would blow up the rounding in the gradient of the bias before BatchNorm.
    command = ["train", project, loss, "optimizer.name=sgd", "duration=5", "eval.batch_size=6", "--out"]
    onward_cli(*command, "alone")
    finish(start(*ONWARD, *command, "group", "--processes", 2))
    assert {"val/auc", "val/matthews_corrcoef"} < logged("group")[-1].keys()
    assert logged("group") == [pytest.approx(row, rel=1e-3) for row in logged("alone")]


def test_a_warning_is_shown_once_with_the_metrics_name(capsys):
    def doubtful(labels, logits):
        warnings.warn("only one class", stacklevel=1)
        return 0.5

    trainer = onward.Trainer({"w": 1.0}, own_loss(doubtful))
    assert [trainer.evaluate(sorted_by_class())["auc"] for _ in range(2)] == [0.5, 0.5]
    assert capsys.readouterr().err.count("The metric 'auc' warns: only one class") == 1


@pytest.mark.parametrize(
    "name",
    [*RANKING, "r2", "exact_match", "micro_f1", "roc_auc_score", "d2_log_loss_score", "cohen_kappa_score"],
)
def test_higher_is_known_to_be_better(name):
    assert Watched.parse(f"val/{name}").mode == "max"


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(metrics, "MAX_COLLECTED_BYTES", 100)
    with pytest.raises(onward.UsageError, match="Evaluate fewer examples"):
        evaluate(Classification, sorted_by_class(), metrics=["auc"])


def evaluate_own(loss, data=None):
    onward.Trainer({"w": 1.0}, loss).evaluate(data or sorted_by_class(), batch_size=None if data else 8)


def collecting(*arguments, **options):
    return lambda model, batch: (0.0, {"m": onward.collect(*arguments, batch["x"], **options)})


THREE = dict(zip("xy", draw((4,), 3), strict=True))
WIDTHS = [{"x": np.ones((2, 3))}, {"x": np.ones((2, 4))}]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: evaluate_own(lambda model, batch: sk.r2_score(batch["y"], batch["x"])), r"onward.collect\("),
        (lambda: evaluate_own(lambda model, batch: float(batch["x"][0])), "is compiled with jax.jit"),
        (lambda: evaluate_own(own_loss(sk.f1_score)), "'auc' failed on 24 rows, with ValueError"),
        (lambda: evaluate_own(own_loss(lambda a, b: None)), "has no result"),
        (lambda: evaluate_own(collecting(0.5)), "needs a function and then its arrays"),
        (lambda: evaluate_own(collecting(np.median, where=np.ones(3))), r"a mask of shape \(3,\)"),
        (lambda: evaluate_own(collecting(np.median), WIDTHS), "pass the padding mask"),
        (lambda: trainer_of(Classification, optax.sgd(1), metrics=[sk.f1_score]).step(THREE), "average="),
        (lambda: evaluate(Classification, THREE, metrics=[sk.classification_report]), "Return a number"),
        (lambda: Classification(metrics=["sklearn.metrics:f2"]), "can't be imported"),
        (lambda: Classification(metrics=["model.py:score"]), "write {use: model.py:score}"),
        (lambda: Classification(metrics=["roc_auc"]), "auc"),
        (lambda: Regression(metrics=["auc"]), "Choose from: mae, mse, rmse, r2"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(onward.UsageError, match=message):
        mistake()
