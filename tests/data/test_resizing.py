import io

import numpy as np
import pytest
from PIL import Image, ImageOps
from tensorboard.summary.writer.record_writer import RecordWriter

import onward
from tests.data.test_files import field

REFERENCES = {"crop": ImageOps.fit, "pad": ImageOps.pad}


def photo(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8))


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.parametrize("resize", ["crop", "pad"])
@pytest.mark.parametrize("shape", [(10, 31), (37, 9), (6, 8)])
def test_folders_and_records_are_resized_as_pillow_does(tmp_path, resize, shape):
    save(tmp_path / "photos/a.png", photo(*shape))
    content = io.BytesIO()
    photo(*shape).save(content, "PNG")
    with (tmp_path / "a.tfrecord").open("wb") as file:
        feature = field(1, field(1, content.getvalue()))
        RecordWriter(file).write(field(1, field(1, field(1, b"x") + field(2, feature))))
    expected = np.array(REFERENCES[resize](photo(*shape), (16, 12), Image.Resampling.BILINEAR))
    for name in ("photos", "a.tfrecord"):
        data = onward.load_data(tmp_path / name, size=(12, 16), resize=resize)
        np.testing.assert_array_equal(data[0]["x"], expected)


def with_mask(folder, mask):
    save(folder / "images/a.png", Image.fromarray(mask * 50))
    save(folder / "masks/a.png", Image.fromarray(mask))
    return folder


def test_a_mask_is_cropped_and_padded_like_its_image(tmp_path):
    stripes = np.repeat([[1, 2, 3, 4]], 4, axis=1).repeat(8, axis=0).astype(np.uint8)
    cropped = onward.load_data(with_mask(tmp_path, stripes), size=4, resize="crop", channels=1)[0]
    assert cropped["y"].tolist() == [[2, 2, 3, 3]] * 4 and "y_mask" not in cropped
    assert cropped["y"].tolist() == (cropped["x"][..., 0] / 50).round().tolist()
    padded = onward.load_data(tmp_path, size=4, resize="pad", channels=1)[0]
    assert padded["y"].tolist() == [[0] * 4, [1, 2, 3, 4], [1, 2, 3, 4], [0] * 4]
    assert padded["y"].tolist() == (padded["x"][..., 0] / 50).round().tolist()
    assert padded["y"].dtype == np.int32 and padded["y_mask"].tolist() == (padded["y"] > 0).tolist()


def test_padded_pixels_count_in_no_metric(tmp_path):
    data = onward.load_data(with_mask(tmp_path, np.full((4, 8), 2, np.uint8)), size=8, resize="pad")
    loss = onward.losses.Classification(forward=lambda model, batch: 0.0 * batch["x"] + model["logits"])
    assert onward.Trainer({"logits": np.array([0.0, 0, 1])}, loss).evaluate(data)["accuracy"] == 1


def test_the_choice_is_saved_with_the_weights_and_a_resume_refuses_another(tmp_path):
    save(tmp_path / "train/a.png", photo(8, 20))
    save(tmp_path / "new/a.png", photo(30, 9))

    def trainer():
        optimizer = onward.optimizer("sgd")
        return onward.Trainer({"w": 1.0}, lambda model, batch: model["w"] * batch["x"].mean(), optimizer)

    def train(resize, steps):
        data = onward.load_data(tmp_path / "train", size=6, resize=resize)
        trainer().fit(data, batch_size=1, duration=steps, out=tmp_path / "run", verbose=0)

    train("pad", 1)
    restored = trainer()
    restored.restore(tmp_path / "run")
    [seen] = restored.predict(tmp_path / "new", lambda model, batch: batch["x"])
    np.testing.assert_array_equal(seen, ImageOps.pad(photo(30, 9), (6, 6), Image.Resampling.BILINEAR))
    with pytest.raises(onward.UsageError, match="checksum"):
        train("crop", 2)


def test_resize_needs_a_size(tmp_path):
    save(tmp_path / "a.png", photo(4, 4))
    with pytest.raises(onward.UsageError, match=r"resize: .*`size`, which isn't set"):
        onward.load_data(tmp_path, resize="crop")[0]
