"""Histograms, pictures and text, as TensorBoard's own reader finds them."""

import io
import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import onward
from onward.engine.histograms import BINS, distribution
from onward.utils.images import to_png
from tests.support import blobs, fingerprint_of, line_trainer, logged, net_trainer, regress, tensorboard_of


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)))


def with_pictures(model, batch):
    return regress(model, batch), {
        "seen": onward.images(jnp.tile(batch["x"][:, None] > 0, (1, 96, 24)), limit=2)
    }


def details_in(run):
    events = tensorboard_of(run)
    tags = events.Tags()
    return {
        "histograms": {
            t: [(e.step, e.histogram_value) for e in events.Histograms(t)] for t in tags["histograms"]
        },
        "images": {t: [(e.step, e.encoded_image_string) for e in events.Images(t)] for t in tags["images"]},
        "norms": {
            t: [(e.step, e.value) for e in events.Scalars(t)] for t in tags["scalars"] if "_norm/" in t
        },
        "text": [(e.step, e.tensor_proto.string_val[0]) for e in events.Tensors("sample")]
        if "sample" in tags["tensors"]
        else [],
    }


def test_histograms_are_those_of_the_update_and_change_neither_the_weights_nor_the_log(
    tmp_path, compilations
):
    def fit(out, **log):
        compilations.clear()
        net_trainer().fit(blobs(), batch_size=8, duration=7, out=tmp_path / out, log=log, verbose=0)
        return tmp_path / out

    off = fit("off")
    assert not {"jit(_gradients)", "jit(distribution)"} & set(compilations) and not any(
        details_in(off).values()
    )
    on = fit("on", histograms=3)
    assert compilations.count("jit(_update)") == compilations.count("jit(_gradients)") == 1
    assert (fingerprint_of(on), logged(on)) == (fingerprint_of(off), logged(off))
    norms = [dict(each) for tag, each in details_in(on)["norms"].items() if tag.startswith("gradients_norm/")]
    assert len(norms) == 6 and list(norms[0]) == [3, 6, 7]
    for row in (row for row in logged(on) if row["step"] in norms[0]):  # With that step's dropout.
        assert np.linalg.norm([each[row["step"]] for each in norms]) == pytest.approx(
            row["grad_norm"], rel=1e-5
        )


def test_a_gradients_histogram_is_that_of_the_formula(tmp_path):
    data = blobs(8)
    line_trainer().fit(data, batch_size=8, duration=1, out=tmp_path, log={"histograms": True}, verbose=0)
    gradient = 2 * (data["x"].sum(1) * 0.1 - data["y"]) @ data["x"] / 8
    ((_, found),) = details_in(tmp_path)["histograms"]["gradients/w"]
    counts, edges = np.histogram(gradient, BINS)
    assert found.bucket == counts.tolist() and found.bucket_limit == pytest.approx(
        edges[1:], rel=1e-4, abs=1e-6
    )
    assert details_in(tmp_path)["norms"]["weights_norm/w"] == [(1, pytest.approx(0.2))]


def test_a_distribution_counts_each_finite_value_once():
    rng, take = np.random.default_rng(0), jax.jit(distribution)
    for _ in range(30):
        values = (rng.normal(size=50) * 10.0 ** rng.integers(-8, 8) * rng.integers(2)).astype(np.float32)
        values[rng.integers(50, size=rng.integers(4))] = rng.choice([np.nan, np.inf, -np.inf])
        found, finite = take(values), values[np.isfinite(values)]
        assert (found.counts.sum(), found.least, found.most) == (len(finite), finite.min(), finite.max())
        assert not np.ptp(finite) or abs(found.counts.astype(int) - np.histogram(finite, BINS)[0]).sum() <= 2


@pytest.mark.slow
def test_pictures_and_text_are_logged_once_even_if_the_run_stops_in_the_middle_of_a_step(tmp_path, capsys):
    def fit(out, stop_at=None):
        def describe(run):
            if run.step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            return {"sample": f"# <b>{run.step}</b>\nline", "drawn": onward.images(np.eye(96)), "n": 1}

        options = {"eval": {"val": blobs(20, 1)}, "log": {"histograms": 5}, "callbacks": [describe]}
        line_trainer(with_pictures, microbatches=2).fit(
            blobs(), batch_size=8, duration=12, out=out, **options
        )
        return details_in(out), (out / "texts.jsonl").read_text()

    found, texts = fit(tmp_path / "alone")
    assert "sample, at step 5  # <b>5</b>" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        fit(tmp_path / "stopped", stop_at=10)
    assert fit(tmp_path / "stopped") == (found, texts)
    steps = {tag: [step for step, _ in each] for tag, each in found["images"].items()}
    assert steps == {tag: [5, 10, 12] for tag in ("train/seen", "val/seen", "drawn")}
    sheet = pixels(found["images"]["val/seen"][0][1])
    assert sheet.shape == (96, 194) and np.array_equal(sheet[0, 98:102], 255 * (blobs(20, 1)["x"][1] > 0))
    assert found["text"][0] == (5, b"    # <b>5</b>\n    line")
    assert json.loads(texts.splitlines()[0]) == {"step": 5, "sample": "# <b>5</b>\nline"}
    assert not any("seen" in name or "drawn" in name for row in logged(tmp_path / "alone") for name in row)


def test_pictures_are_no_metric_of_a_step_or_an_evaluation():
    trainer = line_trainer(with_pictures)
    assert trainer.step(blobs(8)).keys() == trainer.evaluate(blobs(8)).keys() == {"loss"}


def test_the_config_and_the_program_are_in_tensorboard(project, onward_cli):
    onward_cli("train", project, "duration=1", "--out", "run")
    config, program = (
        tensorboard_of("run").Tensors(tag)[0].tensor_proto.string_val[0] for tag in ("config", "program")
    )
    assert b"    duration: 1 step\n" in config and b"stablehlo.dot_general" in program


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        ([[0.0, 0.5]], [0, 128]),
        ([[-1.0, 3.0]], [0, 255]),
        ([[np.nan, 1.0]], [0, 255]),
        (np.array([[3, 200]], np.uint8), [3, 200]),
        (jnp.array([[0.25, 1]], jnp.bfloat16), [64, 255]),
        ([[False, True]], [0, 255]),
    ],
)
def test_each_kind_of_array_has_its_scale(array, expected):
    assert pixels(to_png(onward.images(array)))[0, [0, -1]].tolist() == expected


def test_classes_keep_their_colours_whichever_are_present():
    few, many = (
        pixels(to_png(onward.images(np.array([row]))))[0, ::32].tolist() for row in ([0, 7, 7], [0, 3, 7])
    )
    assert to_png(onward.images(np.eye(2, dtype=np.uint8))) == to_png(onward.images(np.eye(2, dtype=int)))
    assert few[0] == many[0] == [0, 0, 0] and few[2] == many[2] != many[1]


@pytest.mark.parametrize("array", [np.ones(5), np.ones((2, 3, 8, 8)), "cat.png", np.ones((0, 8, 8))])
def test_what_is_no_picture_is_refused(array):
    with pytest.raises(onward.UsageError, match=r"onward\.images"):
        onward.images(array)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_fit_names_weights_without_a_gradient_once_but_not_those_whose_gradient_is_zero(microbatches, capsys):
    def loss(model, batch):
        hidden = (
            batch["x"] @ model["first"]
            + jax.lax.stop_gradient(model["stopped"])
            + jnp.round(model["rounded"])
        )
        return (hidden * model["starts_at_zero"] - batch["y"]) ** 2

    model = {"first": np.ones(4)} | dict.fromkeys(
        ["starts_at_zero", "stopped", "rounded", "unused", "fixed"], np.zeros(())
    )
    trainer = onward.Trainer(
        model, loss, onward.optimizer("sgd", 0.01), freeze="fixed", microbatches=microbatches
    )
    trainer.fit(blobs(), batch_size=8, duration=6, verbose=0)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "get no gradient, so they can't learn: rounded, stopped, unused." in warning
