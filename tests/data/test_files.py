"""IDX, pictures, TFRecords and URLs, written without Onward."""

import functools
import gzip
import http.server
import io
import os
import struct
import threading

import numpy as np
import pytest
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

import onward
from onward.train.inference import make_eval_loader

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 5), dtype=np.uint8)


def read(path, **options):
    """Every field as the loss gets it, and the ids."""
    source = onward.load_data(path, **options)
    batches = list(make_eval_loader(onward.Trainer({"w": 0.0}, lambda model, batch: 0.0)._core, source, 100))
    return batches[0].fields | {"id": batches[0].identity.get("id")}


def idx(array, code):
    return bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_finds_its_labels(suffix, tmp_path):
    pack = gzip.compress if suffix else bytes
    (images := tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(pack(idx(PIXELS, 8)))
    (tmp_path / f"train-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(np.arange(6, dtype="u1"), 8)))
    (tmp_path / "floats").write_bytes(pack(idx((np.arange(6) / 2).astype(">f4"), 13)))
    assert (read(images)["x"] == PIXELS).all() and read(images)["y"].tolist() == [0, 1, 2, 3, 4, 5]
    assert read(images, labels=tmp_path / "floats")["y"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    images.write_bytes(images.read_bytes()[:-9])
    with pytest.raises(onward.UsageError, match=r"train-images.*(damaged|needs 136)"):
        read(images)


def test_a_memory_map_is_never_read_whole(tmp_path):
    (tmp_path / "huge").mkdir()
    for name, shape in {"x": (2**31, 16), "y": (2**31,)}.items():  # 34 GB, as holes.
        np.lib.format.open_memmap(tmp_path / f"huge/{name}.npy", "w+", np.uint8, shape)
    trainer = onward.Trainer(
        {"w": 1.0}, lambda model, batch: model["w"] + batch["x"], onward.optimizer("sgd", 1)
    )
    assert trainer.fit(tmp_path / "huge", batch_size=8, duration=2, verbose=0)[-1]["train/loss"] == 0


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def test_every_kind_of_picture_gives_the_same_upright_bytes(tmp_path):
    grey, turned = PIXELS[0], Image.Exif()
    rgb, turned[274] = np.dstack([grey] * 3), 6
    palette = Image.fromarray(255 - grey).convert("P")
    palette.putpalette([level for index in range(256) for level in [255 - index] * 3])
    save(tmp_path / "cat/grey.PNG", grey)
    save(tmp_path / "cat/rgba.png", np.dstack([rgb, np.full_like(grey, 255)]))
    save(tmp_path / "cat/images/palette.png", palette)
    save(tmp_path / "dog/deep.png", grey.astype(np.uint16) * 257)
    save(tmp_path / "dog/deep.TIF", grey.astype(np.uint16) * 257)
    save(tmp_path / "dog/turned.png", np.rot90(rgb).copy(), exif=turned)
    for stray in (
        ".DS_Store",
        "cat/._grey.png",
        "cat/Thumbs.db",
        "dog/notes.txt",
        ".ipynb_checkpoints/a.png",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("no picture")
    found = read(tmp_path)
    assert (
        found["x"].dtype == np.uint8
        and (found["x"] == rgb).all()
        and found["y"].tolist() == [0, 0, 0, 1, 1, 1]
    )
    assert found["id"][0] == "cat/grey.PNG"
    assert onward.load_data(tmp_path).notes == ["skipped 1 files that aren't images: notes.txt"]
    assert onward.data_spec(tmp_path)["y"].classes == ("cat", "dog")

    save(tmp_path / "dog/clear.png", np.zeros((9, 7, 4), np.uint8))
    with pytest.raises(onward.UsageError, match="Set the `size` option"):
        read(tmp_path)
    small = read(tmp_path, size=[2, 3], channels=1)
    assert small["x"].shape == (7, 2, 3, 1) and (small["x"][3] == 255).all()
    (tmp_path / "dog/clear.png").write_bytes((tmp_path / "cat/rgba.png").read_bytes()[:60])
    with pytest.raises(onward.UsageError, match=r"dog/clear\.png can't be read as an image"):
        read(tmp_path)


def test_later_folders_take_the_training_folders_classes_and_size(tmp_path):
    for name in ("train/cat/a", "train/dog/b", "val/dog/c", "new/d", "odd/dgo/e"):
        save(tmp_path / f"{name}.jpg", PIXELS[0])
    trainer = onward.Trainer({"w": 0.0}, lambda m, b: m["w"] + b["y"], onward.optimizer("sgd", 0))
    trainer.fit(onward.load_data(tmp_path / "train", size=2), batch_size=2, duration=1, verbose=0)
    assert trainer.evaluate(tmp_path / "val") == {"loss": 1}
    assert trainer.predict(tmp_path / "new", lambda model, batch: batch["x"]).shape == (1, 2, 2, 3)
    with pytest.raises(onward.UsageError, match=r"dgo/e\.jpg.*Did you mean 'dog'"):
        trainer.evaluate(tmp_path / "odd")


def test_masks_keep_their_classes_and_black_and_white_ones_become_0_and_1(tmp_path):
    classes = PIXELS[0] % 3
    coloured = Image.fromarray(classes).convert("P")
    coloured.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    for name in ("pairs/images/video/a.jpg", "samples/s1/images/s1.png"):
        save(tmp_path / name, PIXELS[0])
    save(tmp_path / "pairs/masks/video/a.png", coloured)
    save(tmp_path / "white/video/a_mask.png", np.dstack([(classes > 0).astype(np.uint8) * 255] * 3))
    for kind in (1, 2):
        save(tmp_path / f"samples/s1/masks/{kind}.png", classes == kind)
    assert (read(tmp_path / "pairs")["y"] == classes).all()
    assert (read(tmp_path / "pairs", size=[8, 10])["y"] == classes.repeat(2, 0).repeat(2, 1)).all()
    assert (read(tmp_path / "pairs/images", masks=tmp_path / "white")["y"] == (classes > 0)).all()
    assert read(tmp_path / "pairs/images", masks=tmp_path / "white", binary=False)["y"].max() == 255
    assert (read(tmp_path / "samples")["y"] == (classes > 0)).all()
    save(tmp_path / "lossy/video/a.jpg", (classes > 0).astype(np.uint8) * 255, quality=90)
    assert (read(tmp_path / "pairs/images", masks=tmp_path / "lossy")["y"] == (classes > 0)).all()
    save(tmp_path / "samples/s2/images/s2.png", PIXELS[0])
    with pytest.raises(onward.UsageError, match="s2 has no masks folder"):
        read(tmp_path / "samples")
    save(tmp_path / "pairs/images/video/b.jpg", PIXELS[0])
    with pytest.raises(onward.UsageError, match=r"no mask for video/b\.jpg"):
        read(tmp_path / "pairs")
    save(tmp_path / "pairs/masks/video/b.png", classes[:2])
    with pytest.raises(onward.UsageError, match=r"b\.png has the size \(2, 5\)"):
        read(tmp_path / "pairs")


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(index):
    """Protobuf's wire format, by hand."""
    Image.fromarray(PIXELS[index]).save(picture := io.BytesIO(), "png")
    features = {
        "image/encoded": field(1, field(1, picture.getvalue())),
        "id": field(1, field(1, b"row%d" % index)),
        "weights": field(2, field(1, struct.pack("<2f", index, 0.5))),
        "label": field(3, field(1, varint(index - 1))),
        "tokens": field(3, field(1, b"".join(map(varint, range(300, 300 + index))))),
    }
    return field(
        1, b"".join(field(1, field(1, name.encode()) + field(2, each)) for name, each in features.items())
    )


@pytest.fixture
def shards(tmp_path):
    for shard, indices in enumerate([range(4), (), range(4, 6)]):
        with (tmp_path / f"train.tfrecord-{shard:05}-of-00003").open("wb") as file:
            for index in indices:
                RecordWriter(file).write(example(index))
    return tmp_path / "train.tfrecord-*"


def test_tfrecord_shards(shards):
    found = read(shards, rename={"image/encoded": "x", "label": "y"}, channels=1)
    assert (found["x"][..., 0] == PIXELS).all() and found["y"].tolist() == [-1, 0, 1, 2, 3, 4]
    assert found["weights"][5].tolist() == [5, 0.5] and found["id"][4] == b"row4"
    assert found["tokens_mask"].sum(1).tolist() == [0, 1, 2, 3, 4, 5] and found["tokens"][2, 1] == 301


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9] + b"!" + content[-8:], "record 1 doesn't match its checksum"),
        (lambda content: b"!" + content[1:], "record 0 has a length that doesn't match"),
        (lambda content: content[:-1], "record 1 is truncated"),
        (gzip.compress, "is gzipped"),
    ],
)
def test_a_damaged_record_is_named(damage, message, shards):
    last = shards.with_name("train.tfrecord-00002-of-00003")
    last.write_bytes(damage(last.read_bytes()))
    with pytest.raises(onward.UsageError, match=f"00002-of-00003.*{message}"):
        read(shards)


def test_an_option_of_another_reader_is_refused(shards):
    with pytest.raises(
        onward.UsageError, match=r"target: .*are channels, lists, pixel_range, rename, resize, size"
    ):
        read(shards, target="label")


def test_a_url_is_fetched_once_again_when_it_changes_and_not_while_it_is_down(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in [name for name in os.environ if "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    fetches = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            fetches.append(self.path)
            super().copyfile(source, output)

    np.savez(tmp_path / "data.npz", x=np.arange(3))
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/data.npz?token=secret"
        assert read(url)["x"].tolist() == read(url)["x"].tolist() == [0, 1, 2] and len(fetches) == 1
        np.savez(tmp_path / "data.npz", x=np.arange(4))
        assert len(read(url)["x"]) == 4
        with pytest.raises(onward.UsageError, match=r"other\.npz can't be fetched") as refusal:
            read(url.replace("data", "other"))
        assert "secret" not in str(refusal.value)
        (tmp_path / "data.npz").unlink()
        source = onward.load_data(url)
        server.shutdown()
    assert len(source) == 4 and "cached copy is used" in source.notes[0]


def test_folders_and_globs_at_a_url(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    assert len(onward.load_data(f"file://{shards}")) == 6
    for name in ("cat/a", "dog/b"):
        save(tmp_path / f"pets/{name}.png", PIXELS[0])
    assert read(f"file://{tmp_path}/pets")["y"].tolist() == [0, 1]
    (tmp_path / "pets/cat/a.png").unlink()
    assert read(f"file://{tmp_path}/pets")["id"].tolist() == ["dog/b.png"]


def labelled_idx(labels, folder):
    (folder / "labels-idx1-ubyte").write_bytes(idx(labels, 8))
    (folder / "images-idx3-ubyte").write_bytes(idx(np.zeros((len(labels), 2, 2), np.uint8), 8))
    return folder / "images-idx3-ubyte"


def labelled_records(labels, folder):
    with (folder / "data.tfrecord").open("wb") as file:
        for label in labels.tolist():
            feature = field(1, b"y") + field(2, field(3, field(1, varint(label))))
            RecordWriter(file).write(field(1, field(1, feature)))
    return folder / "data.tfrecord"


@pytest.mark.parametrize("write", [labelled_idx, labelled_records])
def test_one_edited_label_in_the_middle_of_a_file_is_noticed_on_resume(write, tmp_path):
    def fit(duration):
        trainer = onward.Trainer({"w": 0.0}, lambda m, batch: m["w"] * batch["y"], onward.optimizer("sgd"))
        trainer.fit(write(labels, tmp_path), batch_size=8, duration=duration, out=tmp_path / "run", verbose=0)

    labels = np.zeros(400, np.uint8)
    fit(1)
    fit(2)
    labels[217] = 1
    with pytest.raises(onward.UsageError, match="the dataset's content has changed"):
        fit(3)
