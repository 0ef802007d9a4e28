import equinox as eqx
import jax
import keras
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import onward
from tests.support import Net, blobs, classify, near, net_trainer, weights_of

NAMES = ["head/bias", "head/kernel", "hidden/bias", "hidden/kernel"]
NAMES += ["norm/bias", "norm/mean", "norm/scale", "norm/var"]


def nothing(model, batch):
    return 0.0


def test_from_a_run_it_takes_the_weights_and_nothing_else(tmp_path):
    source = net_trainer(ema=0.5, seed=1)
    source.fit(blobs(), batch_size=8, duration=4, out=tmp_path, checkpoint={"every": 2}, verbose=0)
    trainer, fresh = net_trainer(ema=0.5), onward.Trainer(Net, classify)
    assert trainer.warm_start(tmp_path).loaded == NAMES
    assert trainer.steps_done == 0 and trainer.evaluate(blobs(), ema=True) == source.evaluate(blobs())

    assigned = net_trainer(ema=0.5)
    assigned.model = source.model
    assert [trainer.step(blobs(8))["loss"] for _ in "12"] == [assigned.step(blobs(8))["loss"] for _ in "12"]

    fresh.warm_start(tmp_path, ema=True)
    assert fresh.evaluate(blobs()) == source.evaluate(blobs(), ema=True)
    fresh.warm_start(tmp_path, checkpoint=2)
    np.testing.assert_array_equal(weights_of(fresh)["norm/var"], onward.load_weights(tmp_path, 2)["norm/var"])


def test_a_file_is_renamed_converted_and_reported(tmp_path, capsys):
    arrays = {
        "model.backbone.fc0.kernel": np.full((4, 8), 1.5, ml_dtypes.bfloat16),
        "model.backbone.fc0.b": np.full(8, 2.5, np.float16),
        "model.backbone.fc00.kernel": np.ones((4, 8)),
        "model.head.kernel": np.ones((8, 1000), np.float32),
    }
    save_file(arrays, tmp_path / "model.safetensors")
    trainer = net_trainer()
    before = weights_of(trainer)
    rename = {"model": "", "backbone.fc0": "hidden", "*/b": "*/bias"}
    report = trainer.warm_start(tmp_path, rename=rename, skip="head")
    assert (report.loaded, report.skipped, report.missing) == (NAMES[2:4], NAMES[:2], NAMES[4:])
    assert report.unused == ["model.backbone.fc00.kernel", "model.head.kernel"]
    assert capsys.readouterr().err == (
        "Warm start: loaded 2 of the model's 8 arrays.\n"
        "  4 missing from the source: norm/bias, norm/mean, norm/scale, norm/var\n"
        "  2 skipped: head/bias, head/kernel\n"
        "  2 unused: model.backbone.fc00.kernel, model.head.kernel\n"
    )
    for name, array in weights_of(trainer).items():
        expected = {"hidden/kernel": 1.5, "hidden/bias": 2.5}.get(name, before[name])
        assert array.dtype == np.float32 and (array == expected).all()


@pytest.mark.parametrize(
    ("rules", "name"),
    [
        ({"": "net"}, "net/layer3/conv/w"),
        ({"layer*": "blocks/*"}, "blocks/3/conv/w"),
        ({"layer*.*.w": "*/*_kernel"}, "3/conv_kernel"),
        ({"layer3": "a", "a/conv": "b"}, "b/w"),
        ({"*": ""}, "conv/w"),
    ],
)
def test_rename_rules(rules, name):
    report = onward.Trainer({name: 0.0}, nothing).warm_start({"layer3": {"conv.w": 1.0}}, rename=rules)
    assert report.loaded == [name]


def torch_arrays():
    rng = np.random.default_rng(0)
    shapes = {"conv.weight": (3, 3, 2, 2), "conv.bias": (3,), "fc.weight": (3, 3), "fc.bias": (3,)}
    shapes |= {f"bn.{name}": (3,) for name in ("weight", "bias", "running_mean", "running_var")}
    return {name: rng.uniform(0.5, 1.5, shape).astype(np.float32) for name, shape in shapes.items()}


def torch_forward(w, images, normalises):
    """PyTorch's formulas, with the channels first. Every size is the same, so a wrong axis would fit."""
    x = np.einsum("bihw,oihw->bo", images, w["conv.weight"]) + w["conv.bias"]
    if normalises:
        x = (x - w["bn.running_mean"]) / np.sqrt(w["bn.running_var"] + 1e-5) * w["bn.weight"] + w["bn.bias"]
    return x @ w["fc.weight"].T + w["fc.bias"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("library", ["nnx", "keras", "equinox"])
def test_pytorchs_layout(library):
    arrays, images = torch_arrays(), np.random.default_rng(1).normal(size=(5, 3, 2, 2)).astype(np.float32)
    channels_last, key, rngs = images.transpose(0, 2, 3, 1), jax.random.key(0), nnx.Rngs(0)
    if library == "nnx":
        conv = nnx.Conv(3, 3, (2, 2), padding="VALID", rngs=rngs)
        model = {"conv": conv, "bn": nnx.BatchNorm(3, rngs=rngs), "fc": nnx.Linear(3, 3, rngs=rngs)}
    elif library == "keras":
        layers = [
            keras.layers.Conv2D(3, 2, name="conv"),
            keras.layers.BatchNormalization(epsilon=1e-5, name="bn"),
        ]
        model = keras.Sequential([keras.Input((2, 2, 3)), *layers, keras.layers.Dense(3, name="fc")])
    else:
        model = {"conv": eqx.nn.Conv2d(3, 3, 2, key=key), "fc": eqx.nn.Linear(3, 3, key=key)}
    trainer = onward.Trainer(model, nothing)
    assert not trainer.warm_start(arrays, layout="torch").missing
    m = trainer.model
    if library == "equinox":
        outputs = jax.vmap(lambda image: m["fc"](m["conv"](image)[:, 0, 0]))(images)
    else:
        outputs = m(channels_last) if library == "keras" else m["fc"](m["bn"](m["conv"](channels_last)))
    assert np.reshape(outputs, (5, 3)) == near(torch_forward(arrays, images, library != "equinox"), abs=1e-5)


KERNEL = np.ones((8, 3), np.float32)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            {"head/kernel": KERNEL.T},
            {},
            r"head/kernel is float32\[3, 8\] in the source and float32\[8, 3\].*skip",
        ),
        ({"head/kernel": KERNEL.astype(np.int8)}, {}, r"int8\[8, 3\] in the source"),
        ({"fc.weight": KERNEL}, {}, "The source has fc/weight, and the model has .*layout: torch"),
        ({"fc/kernel": KERNEL}, {"rename": {"fcc": "head"}}, "rename: 'fcc' matches no name.*fc/kernel"),
        ({"a/kernel": KERNEL, "b/kernel": KERNEL}, {"rename": {"*/kernel": "head/kernel"}}, "both be loaded"),
        ({"head/kernel": KERNEL}, {"rename": {"head": "*"}}, "different numbers of"),
        ({"head/kernel": KERNEL}, {"skip": "haed"}, "skip: 'haed' matches no weight. Did you mean 'head'"),
        (
            "cut.safetensors",
            {"checkpoint": "best"},
            "checkpoint: this setting only applies when the source is a run folder",
        ),
        ("cut.safetensors", {}, "can't be read as safetensors.*download it again"),
        ("cot.safetensors", {}, "doesn't exist. Did you mean 'cut.safetensors'"),
        ("weights.npz", {}, "zip archive"),
        ("pointer.safetensors", {}, "git lfs pull"),
        (".", {}, "Name one of its files: cut.safetensors, pointer"),
        ("s3://bucket/model.safetensors", {}, "download the file first"),
        (7, {}, "source: expected a path"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(source, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"head/kernel": KERNEL}, cut := tmp_path / "cut.safetensors")
    cut.write_bytes(cut.read_bytes()[:-4])
    np.savez("weights.npz", kernel=KERNEL)
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    trainer = onward.Trainer({"head": {"kernel": 2 * KERNEL}}, nothing)
    with pytest.raises(onward.UsageError, match=message):
        trainer.warm_start(source, **options)
    assert (trainer.model["head"]["kernel"] == 2).all()


def test_skipping_what_the_source_could_have_given_is_a_warning(capsys):
    trainer = onward.Trainer({"body": np.zeros(2), "head": np.zeros(2)}, lambda model, batch: 0.0)
    trainer.warm_start({"body": np.ones(2), "head": np.ones(5)}, skip="head", verbose=0)
    trainer.warm_start({"body": np.ones(2)}, skip="head", verbose=0)
    assert not capsys.readouterr().err
    trainer.warm_start({"body": np.ones(2), "head": np.ones(2)}, skip="head", verbose=0)
    assert "untrained, although the source has them in the same shape: head." in capsys.readouterr().err
