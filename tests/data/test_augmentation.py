import pickle

import keras
import numpy as np
import pytest
from flax import nnx
from keras import layers
from PIL import Image

import onward
from onward.config.jobs import job_from_file
from onward.data.load import open_source
from onward.data.loader import Loader, TrainingData
from onward.data.settings import Loading
from onward.data.stages import Stage
from tests.support import Examples, fingerprint_of, same_bits


def loader_of(data, transform, preprocess=None, batch_size=8):
    stages = Stage.of(preprocess=preprocess, transform=transform)
    return Loader(TrainingData(open_source(data, "data"), Loading(batch_size=batch_size), stages, seed=0))


def first_batch(data, transform, preprocess=None):
    batch = loader_of(data, transform, preprocess).batch(0)
    return batch.fields, batch.identity["index"]


def tiles():
    """Images whose brightness is 60 times their mask."""
    mask = np.random.default_rng(0).integers(1, 4, (8, 4, 4)).repeat(8, axis=1).repeat(8, axis=2)
    x = (60 * mask[..., None]).repeat(3, axis=-1).astype(np.uint8)
    return {"x": x, "y": mask.astype(np.int32), "y_mask": mask > 0}


def shades(side=8):
    """Images whose brightness is 100 times their class."""
    y = np.arange(24) % 3
    x = np.broadcast_to(100 * y[:, None, None, None], (24, side, side, 3))
    return {"x": x.astype(np.uint8), "y": y}


GEOMETRIC = {
    "flip": lambda: layers.RandomFlip(),
    "crop": lambda: layers.RandomCrop(20, 32),
    "corners": lambda: layers.RandomRotation(0.1, fill_mode="constant", fill_value=10),
    "zoom": lambda: layers.RandomZoom((-0.5, 0)),
    "shift": lambda: layers.RandomTranslation(0.2, 0.2),
    "shear": lambda: layers.RandomShear(0.3, 0.3),
    "uncompiled": lambda: layers.RandomElasticTransform(),
    "mosaic": lambda: layers.Mosaic(),
    "cutmix": lambda: layers.CutMix(),
    "enlarging crop": lambda: layers.RandomCrop(40, 48),
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", GEOMETRIC)
def test_masks_move_like_their_images(name):
    data = tiles()
    batch, indices = first_batch(data, GEOMETRIC[name]())
    assert {key: rows.dtype for key, rows in batch.items()} == {key: rows.dtype for key, rows in data.items()}
    assert not np.array_equal(batch["y"], data["y"][indices])
    assert np.mean((batch["x"][..., 0] / 60).round() == batch["y"]) > 0.95  # Edges are interpolated.
    assert set(np.unique(batch["y"])) == ({0, 1, 2, 3} if name == "corners" else {1, 2, 3})
    np.testing.assert_array_equal(batch["y_mask"], batch["y"] > 0)


def test_a_colour_layer_leaves_masks_alone():
    batch, indices = first_batch(tiles(), [layers.RandomBrightness(0.2)])
    np.testing.assert_array_equal(batch["y"], tiles()["y"][indices])
    shifts = batch["x"].astype(int) - tiles()["x"][indices]
    assert (
        np.ptp(shifts, axis=(1, 2, 3)).max() == 0 and abs(shifts).max() <= 51 and len(np.unique(shifts)) > 4
    )


def test_each_example_is_cropped_in_a_place_of_its_own():
    image = np.arange(16, dtype=np.uint8).reshape(4, 4)
    loader = loader_of((np.tile(image, (64, 1, 1)), np.zeros(64)), layers.RandomCrop(2, 3), batch_size=64)
    crops = {crop.tobytes() for crop in loader.batch(0).fields[0]}
    assert crops == {image[top : top + 2, left : left + 3].tobytes() for top in range(3) for left in range(2)}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["MixUp", "CutMix", "Mosaic"])
def test_labels_and_weights_are_blended_like_the_pixels(kind):
    data = shades(100) | {"sample_weight": shades()["y"].astype(np.float32)}
    batch, _ = first_batch(data, [getattr(layers, kind)(1.0)])
    assert batch["y"].shape == (8, 3) and batch["y"].max(axis=1).min() < 0.9
    np.testing.assert_allclose(batch["y"].sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(batch["sample_weight"], batch["y"] @ [0, 1, 2], atol=1e-6)
    # CutMix's weight is the area of a rectangle that isn't aligned to the pixels.
    tolerance = 0.5 if kind == "MixUp" else 4
    np.testing.assert_allclose(batch["x"].mean(axis=(1, 2, 3)), batch["y"] @ [0, 100, 200], atol=tolerance)


def test_a_batch_depends_only_on_its_step():
    def loader():
        return loader_of(tiles(), keras.Sequential([layers.RandomFlip(), layers.RandomBrightness(0.2)]))

    in_order = loader()
    batches = [in_order.batch(step).fields["x"] for step in range(4)]
    assert len({np.sort(x, axis=None).tobytes() for x in batches}) == 4
    sought = loader()
    sought.pipeline = pickle.loads(pickle.dumps(sought.pipeline))
    np.testing.assert_array_equal(sought.batch(3).fields["x"], batches[3])


def test_listed_functions_run_in_order_with_random_numbers_of_their_own():
    def first(example, rng):
        return {"x": example["x"] + 1, "a": rng.random()}

    def second(batch, rng):
        return batch | {"x": batch["x"] * 2}

    def third(example, rng):
        return example | {"x": example["x"] + 3, "b": rng.random()}

    batch, indices = first_batch({"x": np.arange(8)}, [first, second, third])
    assert batch["x"].tolist() == (2 * indices + 5).tolist()
    assert len({*batch["a"], *batch["b"]}) == 16


def normalize(example):
    return example | {"x": (example["x"] / np.float32(255) - 0.45) / 0.225}


def test_preprocess_may_run_after_the_layers():
    plain, _ = first_batch(tiles(), [layers.RandomBrightness(0.2)])
    late, _ = first_batch(tiles(), [layers.RandomBrightness(0.2), "preprocess"], normalize)
    np.testing.assert_array_equal(late["x"], normalize(plain)["x"])
    flipped, _ = first_batch(tiles(), [layers.RandomFlip()])
    early, _ = first_batch(tiles(), [layers.RandomFlip()], normalize)
    np.testing.assert_array_equal(early["x"], normalize(flipped)["x"])


@pytest.mark.parametrize(
    ("data", "transform", "preprocess", "message"),
    [
        (
            tiles,
            lambda: [layers.RandomBrightness(0.2)],
            normalize,
            "expects pixels from 0 to 255, but got -0.9",
        ),
        (tiles, lambda: [layers.RandomBrightness(0.2, (0, 1))], None, "from 0 to 1, but got 60 to 180"),
        (
            tiles,
            lambda: [layers.Rescaling(1 / 255)],
            None,
            "transform.0: Rescaling would change only the training",
        ),
        (tiles, lambda: [layers.MixUp()], None, "can't blend the masks in y, y_mask"),
        (tiles, lambda: [layers.RandAugment()], None, "too slow on JAX"),
        (tiles, lambda: ["preprocess"], None, "there is no such function"),
        (tiles, lambda: ["preprocess", "preprocess"], normalize, "listed twice"),
        (tiles, lambda: ["flip"], None, "transform.0: expected a function"),
        (tiles, lambda: [layers.RandomFlip], None, "is a class. Pass an instance"),
        (lambda: {"image": tiles()["x"]}, layers.RandomFlip, None, "the batch has image"),
        (lambda: {"x": np.ones((8, 3))}, layers.RandomFlip, None, r"has the shape \(3,\)"),
        (lambda: Examples(shades()), layers.MixUp, None, "doesn't tell its number of classes"),
        (lambda: shades() | {"y": np.arange(24) % 2 - 1}, layers.MixUp, None, "can't blend the label -1"),
    ],
)
def test_mistakes_are_explained(data, transform, preprocess, message):
    with pytest.raises(onward.UsageError, match=message):
        first_batch(data(), transform(), preprocess)


class Pooled(nnx.Module):
    def __init__(self, rngs):
        self.head = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(x.mean(axis=(1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, {"count": 2, "kind": "thread"}])
def test_a_resumed_run_with_workers_has_the_same_bits(tmp_path, workers, capsys):
    def train(steps, brightness=0.2, **options):
        loss = onward.losses.Classification()
        trainer = onward.Trainer(Pooled, loss, onward.optimizer("adam"), preprocess=normalize, devices=2)
        transform = [
            layers.RandomCrop(6, 6),
            layers.RandomBrightness(brightness),
            "preprocess",
            layers.MixUp(),
        ]
        history = trainer.fit(
            shades(),
            batch_size=8,
            duration=steps,
            transform=transform,
            eval={"val": shades()},
            verbose=0,
            **options,
        )
        assert "val/accuracy" in history[-1]
        return trainer.model

    train(4, out=tmp_path)
    assert same_bits(train(7, out=tmp_path, workers=workers), train(7))
    assert "code has changed" not in capsys.readouterr().err
    train(8, brightness=0.3, out=tmp_path)
    assert "(the arguments of transform.1)" in capsys.readouterr().err


CONFIG = """\
duration: 2 epochs
model: tests.data.test_augmentation:Pooled
loss: onward.losses:Classification
data:
  train: {path: photos, size: 8, resize: crop}
  split: {val: 0.25, stratify: true}
  batch_size: 6
  preprocess: tests.data.test_augmentation:normalize
  transform:
    - keras.layers:RandomFlip
    - {use: keras.layers:RandomBrightness, factor: 0.2}
    - keras.layers:MixUp
    - preprocess
"""


@pytest.mark.slow
def test_a_config_lists_the_layers(tmp_path, onward_cli):
    for number, (x, y) in enumerate(zip(*shades().values(), strict=True)):
        (tmp_path / f"photos/shade{y}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(x).save(tmp_path / f"photos/shade{y}/{number}.png")
    config = tmp_path / "config.yaml"
    config.write_text(CONFIG)
    onward_cli("train", config, "--out", tmp_path / "whole")
    onward_cli("train", config, "duration=4 steps", "--out", tmp_path / "resumed")
    changed = onward_cli(
        "train", config, "data.transform.1.factor=0.3", "--out", tmp_path / "resumed", code=2
    )
    assert "data.transform.1.factor: 0.2 -> 0.3" in changed.err
    onward_cli("train", config, "--out", tmp_path / "resumed")
    assert fingerprint_of(tmp_path / "resumed") == fingerprint_of(tmp_path / "whole")
    assert "val/accuracy" in onward_cli("eval", tmp_path / "whole").out


def test_a_mistake_in_a_listed_transform_names_its_place(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG.replace("use: keras", "uses: keras"))
    with pytest.raises(onward.UsageError, match=r"line 11: data\.transform\.1\.uses: unknown key"):
        job_from_file(tmp_path / "config.yaml", [])
