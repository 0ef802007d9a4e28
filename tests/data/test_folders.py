"""Folders that hold splits, wrappers or masks, and paths that look like patterns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

import onward
from onward.data import readers
from onward.data.readers import FileOptions
from tests.data.test_files import PIXELS, field, idx, save, varint


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


def images(names):
    """Each image is filled with its position among the names."""
    for number, name in enumerate(names.split()):
        save(Path(f"d/{name}.png"), np.full((2, 2), number, np.uint8))


def write(name, rows):
    path = Path("d", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame({"a": np.arange(rows) / 2, "b": np.arange(rows) / 4})
    if ".tfrec" in name:
        feature = field(1, b"x") + field(2, field(3, field(1, varint(1))))
        with path.open("wb") as file:
            for _ in range(rows):
                RecordWriter(file).write(field(1, field(1, feature)))
    elif "ubyte" in name:
        path.write_bytes(idx(np.zeros(rows, np.uint8), 8))
    elif path.suffix == ".npz":
        np.savez(path, x=np.arange(rows))
    elif path.suffix == ".npy":
        np.save(path, np.arange(rows))
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)


def read_as(key, path="d", **options):
    return readers.read(path, FileOptions(**options), key)


def numbers(data):
    return data[:]["x"][:, 0, 0, 0].tolist()


def classes(data):
    return data.own_encoding()["classes"]


@pytest.mark.parametrize(
    ("layout", "other"),
    [
        ("train/cat/a train/dog/b test/cat/c", "test"),
        ("Training/cat/a Training/dog/b TESTING/cat/c", "test"),
        ("pets/train/cat/a pets/train/dog/b pets/valid/cat/c", "val"),
        ("TrainSet/cat/a TrainSet/dog/b devset/cat/c", "validation"),
        ("train2017/cat/a train2017/dog/b val2017/cat/c", "val"),
        ("seg_train/seg_train/cat/a seg_train/seg_train/dog/b seg_test/seg_test/cat/c seg_pred/d", "test"),
        ("Training/cat/a Training/dog/b PublicTest/cat/c", "test"),
        ("train/cat/a train/dog/b test_stg1/c", "test"),
        ("train/cat/a train/dog/b unlabeled/c", "unlabeled"),
        ("train/cat/a train/dog/b test/cat/c extra/d more/e misc/f", "test"),
        ("split=train/cat/a split=train/dog/b split=test/cat/c", "test"),
        ("cat/train/a dog/train/b cat/test/c", "test"),
        ("cat/a dog/b test/cat/c", "test"),
        ("cat/train_1 dog/train_2 cat/test_1", "test"),
    ],
)
def test_splits_of_images_are_not_classes(layout, other):
    images(layout)
    with pytest.raises(onward.UsageError, match=r"holds several splits: .*train.*`split`"):
        onward.load_data("d")
    train = onward.load_data("d", split="train")
    assert numbers(train) == [0, 1] and classes(train) == ["cat", "dog"]
    assert numbers(onward.load_data("d", split=other)) == [2]
    assert numbers(onward.load_data("d/**/*.png", split="train")) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        "bus car train",
        "invalid valid",
        "bus car train unlabeled",
        "bullet_train test_tube",
        "bus test_tube train",
        "constraint contest latest",
        "apple bus car test train",
        "image label stamp",
        "mask no_mask",
    ],
)
def test_classes_that_are_named_like_splits_or_masks_stay_classes(names):
    images(" ".join(f"{name}/{name}_1" for name in names.split()))
    assert classes(onward.load_data("d")) == names.split()


def test_a_class_named_test_gets_a_notice_and_all_reads_splits_as_classes():
    images("control/a test/b")
    data = onward.load_data("d")
    assert "the folder test is read as a class" in data.encoded(None).notes[0]
    images("train/c")
    data = onward.load_data("d", split="all")
    assert classes(data) == ["control", "test", "train"] and not data.encoded(None).notes


def test_images_that_were_dealt_into_new_splits_keep_their_old_names():
    images("train/cat/train_1 train/dog/test_1")
    assert numbers(onward.load_data("d/train")) == [0, 1]


def test_the_folders_of_one_split_are_not_classes():
    images("train1/cat/a train2/dog/b test/cat/c")
    with pytest.raises(onward.UsageError, match="several folders for the split 'train': train1, train2"):
        onward.load_data("d", split="train")[0]


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        (
            "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "data/test-0-a9f.parquet",
            "",
        ),
        ("train.csv", "test.csv", "sample_submission.csv"),
        ("train.parquet", "test.csv", ""),
        ("ab_test_train.csv", "ab_test_test.csv", ""),
        ("train/part-0.parquet train/part-1.parquet", "Test/part-0.parquet", ""),
        ("split=train/0.parquet", "split=test/0.parquet", "split=extra/0.parquet"),
        ("part-0.parquet part-1.parquet", "test.parquet", ""),
        ("train.parquet", "later/test.parquet", ""),
        ("mnist-train.tfrecord-00000-of-00001", "mnist-test.tfrecord-00000-of-00001", ""),
        ("train.npz", "test.npz", "trainval.npz"),
        ("x_train.npy y_train.npy", "x_test.npy y_test.npy", ""),
        ("train/x.npy train/y.npy", "test/x.npy test/y.npy", ""),
        (
            "train-images-idx3-ubyte train-labels-idx1-ubyte",
            "t10k-images-idx3-ubyte t10k-labels-idx1-ubyte",
            "",
        ),
    ],
)
def test_splits_of_files_are_never_mixed(train, test, others):
    for names, rows in ((train, 4), (test, 3), (others, 5)):
        for name in names.split():
            write(name, rows)
    with pytest.raises(onward.UsageError, match=r"holds several splits: .*test.*`split`"):
        onward.load_data("d")
    shards = len(train.split()) if "parquet" in train else 1
    training = read_as("data.train")
    assert len(training) == 4 * shards and "only train is read" in training.notes[0]
    assert any("belongs to no split" in note for note in training.notes) == (
        "extra" in others or "sample" in others
    )
    testing = read_as("data.eval.test")
    assert len(testing) == 3
    assert training[0].keys() == testing[0].keys() <= {"x", "y"}


@pytest.mark.parametrize(
    "names",
    [
        "bus.parquet car.parquet train.parquet",
        "label=valid/0.parquet label=invalid/0.parquet",
        "env=dev/0.parquet env=test/0.parquet env=prod/0.parquet",
        "blood_test_1.parquet blood_test_2.parquet",
        "train-0.parquet train-1.parquet",
    ],
)
def test_files_that_only_mention_a_split_are_all_read(names):
    for name in names.split():
        write(name, 2)
    assert len(onward.load_data("d")) == 2 * len(names.split())


def test_fields_that_mention_splits_stay_fields():
    for name in ("x", "train_mask", "test_mask"):
        write(f"{name}.npy", 2)
    assert onward.load_data("d")[0].keys() == {"x", "train_mask", "test_mask"}


def test_evaluation_never_gets_the_training_split_unasked():
    images("train/cat/a train/dog/b test/dog/c")
    trainer = onward.Trainer({"w": 0.0}, lambda m, b: m["w"] + b["y"], onward.optimizer("sgd", 0))
    history = trainer.fit("d", eval={"test": "d"}, batch_size=2, duration=1, verbose=0)
    assert (history[-1]["train/loss"], history[-1]["test/loss"]) == (0.5, 1)
    for key in ("eval.val", "data.eval.training", "data"):
        with pytest.raises(onward.UsageError, match="holds several splits"):
            read_as(key)
    write("only/train-0.parquet", 2)
    assert "holds only a train split" in read_as("eval.val", "d/only").notes[0]


def test_a_split_that_is_not_there_is_refused():
    images("train/cat/a test/cat/b")
    with pytest.raises(onward.UsageError, match=r"no split 'val'\. .* test \(test\), train \(train\)"):
        onward.load_data("d", split="val")
    with pytest.raises(onward.UsageError, match="no split 'val', since it isn't divided"):
        onward.load_data("d/train", split="val")
    assert len(onward.load_data("d/train", split="train")) == 1


def test_a_wrapper_folder_is_not_a_class():
    images("a/train/bus/a a/train/train/b b/train/c c/x/y/bus/d c/x/y/train/e")
    encoding = onward.load_data("d/a").own_encoding()
    assert encoding["classes"] == ["bus", "train"]
    for folder, labels in {"a": [0, 1], "b": [1], "c": [0, 1]}.items():
        examples = onward.load_data(f"d/{folder}").encoded(encoding).examples(np.arange(len(labels)))
        assert [example["y"] for example in examples] == labels
    alone = onward.load_data("d/b")
    assert "y" not in alone[0] and "no classes" in alone.encoded(None).notes[0]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}", "masks/{split}/{n}"),
        ("images/{split}/{n}", "masks/{split}{n}"),
        ("{split}/images/{n}", "{split}/masks/{n}"),
        ("wrapper/{split}/Images/{n}", "wrapper/{split}/Labels/{n}"),
        ("{split}/patient/images/{n}", "{split}/patient/masks/{n}_mask"),
        ("{split}_images/{n}", "{split}_masks/{n}"),
        ("{split}/{n}", "{split}annot/{n}"),
        ("JPEGImages/{split}/{n}", "Annotations/{split}/{n}"),
    ],
)
def test_each_image_of_a_split_gets_its_own_mask(image, mask):
    if mask.endswith("{split}{n}"):
        image = image.replace("{n}", "{split}{n}")
    for split, values in {"train": (2, 3), "val": (4, 5)}.items():
        for n, value in enumerate(values):
            for name in (image, mask):
                save(Path(f"d/{name.format(split=split, n=n)}.png"), np.full((2, 2), value, np.uint8))
    for split, values in {"train": [2, 3], "val": [4, 5]}.items():
        data = onward.load_data("d", split=split)
        assert numbers(data) == data[:]["y"][:, 0, 0].tolist() == values


def test_folders_of_masks_that_cannot_be_paired_are_not_classes():
    images("images/a labels/a_L")
    with pytest.raises(onward.UsageError, match=r"labels has no mask for a\.png"):
        onward.load_data("d")
    images("labels/a SegmentationClass/a")
    with pytest.raises(onward.UsageError, match=r"several folders of masks.*`masks`"):
        onward.load_data("d")


def test_masks_among_the_images_get_a_notice():
    images("benign/a benign/a_mask normal/b")
    assert "a_mask.png are read as images" in onward.load_data("d").notes[0]


@pytest.mark.parametrize("is_url", [False, True])
def test_brackets_are_a_name_wherever_something_has_that_name(is_url, tmp_path):
    for name, rows in {"v[12]/a[0]-1": 2, "v[12]/a[0]-2": 3, "v[12]/a0-1": 7, "v1/a0-1": 11}.items():
        write(f"{name}.parquet", rows)
    folder = f"file://{tmp_path}/d" if is_url else "d"
    sizes = {"": 12, "/a[0]-1.parquet": 2, "/*.parquet": 12, "/a[0]-*.parquet": 5, "/a[0-9]-1.parquet": 7}
    for name, size in sizes.items():
        data = onward.load_data(f"{folder}/v[12]{name}")
        assert len(data) == size
        assert any("read as a glob pattern" in note for note in data.notes) == ("0-9" in name)


def test_the_checksum_covers_the_masks_and_not_the_place():
    for name in ("d/images/a", "d/masks/a"):
        save(Path(f"{name}.png"), PIXELS[0] % 2)
    before = onward.load_data("d")
    recorded = before.checksum(), before.format_2_checksum()
    Path("d").rename("moved")
    assert onward.load_data("moved").checksum() == recorded[0]
    save(Path("moved/masks/a.png"), 1 - PIXELS[0] % 2)
    after = onward.load_data("moved")
    assert after.checksum() != recorded[0] and after.format_2_checksum() == recorded[1]


@pytest.mark.parametrize("names", [["features", "train_mask", "test_mask"], ["inputs", "std_dev", "pred"]])
def test_fields_that_are_named_like_splits_stay_fields(names, tmp_path):
    for name in names:
        np.save(tmp_path / f"{name}.npy", np.zeros(6))
    assert set(onward.load_data(tmp_path)[0]) == set(names)
