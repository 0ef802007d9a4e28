import contextlib
import csv
import gzip
import json
import runpy
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from PIL import Image
from ruamel.yaml import YAML

import onward
from onward.tools.templates.literals import as_python, as_yaml
from tests.support import contents

ODD_NAMES = ['say "hi"', "it's: #1", "two\nlines", "[a], {b}", "yes", "null", "1e3", "$x\\n", "é\x85\u2028z"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path):
    with contextlib.chdir(tmp_path):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def init(onward_cli):
    """Writes the project `new`, and returns its config and what was printed."""

    def run(*arguments):
        printed = onward_cli("init", "new", *arguments).err
        return YAML(typ="safe", pure=True).load(Path("new/config.yaml")), printed

    return run


@pytest.fixture
def refusal(onward_cli):
    """Returns the message with which `init` refuses, and checks that it wrote nothing."""

    def run(*arguments):
        message = onward_cli("init", "new", *arguments, code=2).err
        assert not Path("new").exists()
        return message

    return run


@pytest.fixture
def follow(onward_cli):
    """Runs `init` and then the commands that it prints, and returns the metrics."""

    def run(*arguments, overrides=()):
        printed = onward_cli("init", "new", *arguments).err
        train, evaluate, predict = (shlex.split(command) for command in printed.split("\n  onward ")[1:])
        onward_cli(*train, *overrides, "eval.every=1000 epochs", "log.tensorboard=false")
        onward_cli(*predict)
        return json.loads(onward_cli(*evaluate, "--json").out)

    return run


def write_table(path, **columns):
    Path(path).parent.mkdir(exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, sep="\t" if path.endswith(".tsv") else ",")


def write_images(folder, names, shape=(6, 6, 3), count=3):
    """Each name's images are brighter than those of the name before."""
    rng = np.random.default_rng(0)
    for level, name in enumerate(names):
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = 70 * level + rng.integers(40, size=shape)
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{number}.png"))


def predictions():
    with open("predictions.csv", newline="") as file:
        return list(csv.DictReader(file))


def generated():
    return runpy.run_path("new/model.py")


# The command


def test_the_default_project_keeps_its_files(init):
    config, _ = init()
    assert {file.name for file in Path("new").iterdir()} == {
        "config.yaml",
        "model.py",
        "data.py",
        "points.npy",
    }
    assert config["data"]["train"] == {"use": "data.py:spirals", "size": 3000, "seed": 1}


def test_help_does_not_import_jax():
    code = "import sys, onward.cli.app; sys.exit('jax' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("taken", ["model.py", "fruit.csv"])
def test_nothing_is_overwritten(onward_cli, taken):
    Path("new").mkdir()
    Path("new", taken).write_text("mine")
    assert taken in onward_cli("init", "new", "--template", "table", code=2).err
    assert [file.read_text() for file in Path("new").iterdir()] == ["mine"]


def test_a_failed_write_leaves_nothing_behind(refusal, monkeypatch):
    real_open = Path.open

    def fail_on_the_model(path, *arguments, **options):
        if path.name == "model.py":
            raise OSError(28, "No space left on device")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", fail_on_the_model)
    assert "No space left" in refusal()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--template tabel", "'table'"),
        ("--target y", "--data"),
        ("--data t.csv --target y --task ranking", "regression"),
        ("--data missing.csv", "missing.csv"),
        ("--data t.xlsx", "CSV"),
        ("--data t.csv --template images", "--template"),
        ("--data t.csv --template sequences", "--template"),
        ("--data photos --template table", "--template"),
        ("--data photos --target y", "--target"),
        ("--data photos/cat", "cat/1.jpg"),
    ],
)
def test_bad_arguments_are_refused(refusal, arguments, named):
    write_table("t.csv", x=[1, 2], y=[0, 1])
    write_images("photos", ["cat", "dog"], count=1)
    Path("t.xlsx").touch()
    assert named in refusal(*arguments.split())


@pytest.mark.parametrize("arguments", ["--template images", "--data photos"])
def test_a_missing_extra_is_named(refusal, monkeypatch, arguments):
    write_images("photos", ["cat", "dog"], count=1)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert "`files`" in refusal(*arguments.split())


@pytest.mark.parametrize("text", [*ODD_NAMES, "~", "1_000", "_1", ".inf", "a: b", "", "\t😀\x1b"])
def test_text_stays_text(text):
    assert YAML(typ="safe", pure=True).load(f"key: {as_yaml([text])}") == {"key": [text]}
    assert eval(as_python([text] * 30)) == [text] * 30


# Tables


@pytest.mark.parametrize(
    ("values", "task", "is_classification"),
    [
        (["a", "b", "c"] * 4, None, True),
        ([True, False] * 6, None, True),
        ([-1, 1] * 6, None, True),
        ([3, 4, 5, 6, 7, 8] * 5, None, True),
        (["1", "2", "3+"] * 4, None, True),
        ([3, 4, 5, 6, 7, 8] * 5, "regression", False),
        ([0.5, 1.5, 2.5] * 4, None, False),
        ([0.5, 1.5, 2.5] * 4, "classification", True),
        (range(200_000, 212_000, 1000), None, False),
        (list(range(30)) * 4, None, False),
    ],
)
def test_the_target_decides_the_task(init, rng, values, task, is_classification):
    write_table("t.csv", size=rng.normal(size=len(values)), y=values)
    config, _ = init("--data", "t.csv", "--target", "Y", *(["--task", task] if task else []))
    assert (config["loss"] == "onward.losses:Classification") == is_classification
    classes = onward.data_spec(onward.load_data(**config["data"]["train"]))["y"].classes
    assert len(classes or ()) == (len(set(values)) if is_classification else 0)


@pytest.mark.parametrize("target", [(), ("--target", "prise")])
def test_a_missing_target_lists_the_columns(refusal, target):
    write_table("t.csv", rooms=[1, 2], price=[3, 4], town=["a", "b"])
    assert "'rooms', 'price', 'town'" in refusal("--data", "t.csv", *target)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ([7] * 30, "'7'"),
        ([f"2024-01-{n + 1:02}" for n in range(30)], "dates"),
        ([*range(29), "lots"], "'lots'"),
    ],
)
def test_a_target_that_cannot_be_learned_is_refused(refusal, rng, values, named):
    write_table("t.csv", size=rng.normal(size=30), y=values)
    assert named in refusal("--data", "t.csv", "--target", "y")


@pytest.mark.parametrize("rows", [12, 200])
def test_ids_and_names_are_no_features_but_dates_are(init, rng, rows):
    write_table(
        "t.csv",
        PassengerId=np.arange(rows) + 892,
        n=rng.permutation(rows),
        userid=rng.permutation(10 * rows)[:rows],
        store_id=rng.integers(4, size=rows),
        Name=[f"Smith, Mr. {n}" for n in range(rows)],
        Ticket=[f"A/{n}" if n % 4 == 0 else 1000 + n for n in range(rows)],
        Boarded=[f"1912-04-1{n % 3}" for n in range(rows)],
        paid=rng.permutation(10 * rows)[:rows],
        Sex=["f", "m"] * (rows // 2),
        Survived=rng.integers(2, size=rows),
    )
    config, printed = init("--data", "t.csv", "--target", "Survived")
    train = config["data"]["train"]
    assert (train["id"], train["drop"]) == (
        "PassengerId",
        ["n", "userid", "store_id", "Name", "Ticket"],
    )
    assert all(repr(name) in printed for name in train["drop"])
    assert onward.load_data(**train)[0]["x"].shape == (3 + 5,)  # A date becomes five features.


def test_an_amount_is_a_number_to_predict(init, rng):
    write_table("t.csv", size=rng.normal(size=30), y=[f"${n % 3 + 1},000" for n in range(1, 31)])
    config, _ = init("--data", "t.csv", "--target", "y")
    assert config["loss"] == "model.py:loss"
    assert generated()["TARGET_MEAN"] == 2000


def test_a_count_that_is_the_only_feature_is_kept(init):
    write_table("t.csv", x=range(40), y=np.arange(40) * 0.3)
    assert init("--data", "t.csv", "--target", "y")[0]["data"]["train"].keys() == {"path", "target"}


def test_a_table_without_a_header_is_refused(refusal):
    Path("iris.data").write_text("5.1,3.5,setosa\n6.3,3.3,virginica\n")
    assert "header" in refusal("--data", "iris.data", "--target", "kind")


def test_a_table_without_features_is_refused(refusal):
    write_table("t.csv", review=[f"text {n}" for n in range(80)], y=[0, 1] * 40)
    assert "'review'" in refusal("--data", "t.csv", "--target", "y")


@pytest.mark.parametrize("name", ["t.tsv", "t.parquet", "t.data", "t.jsonl"])
def test_other_table_formats_are_read(init, name):
    columns = {"size": [1.5, 2, 3, 2], "y": [True, False] * 2}
    if name.endswith(".parquet"):
        pd.DataFrame(columns).to_parquet(name)
    elif name.endswith(".jsonl"):
        pd.DataFrame(columns).to_json(name, orient="records", lines=True)
    else:
        write_table(name, **columns)
    config, _ = init("--data", name, "--target", "y")
    assert onward.load_data(**config["data"]["train"])[:]["y"].tolist() == [1, 0, 1, 0]


def test_a_test_table_without_the_target_is_for_predicting(init, rng):
    write_table("kaggle/train.csv", size=rng.normal(size=10), y=[0, 1] * 5)
    write_table("kaggle/valid.csv", size=[1, 2], y=[0, 1])
    write_table("kaggle/test.csv", size=[1, 2])
    config, printed = init("--data", "kaggle", "--target", "y")
    assert config["data"]["eval"] == {"val": {"path": str(Path("kaggle/valid.csv").absolute())}}
    assert "split" not in config["data"]
    assert f"onward predict runs/new {Path('kaggle/test.csv').absolute()}" in printed


def test_data_inside_the_project_moves_with_it(init):
    write_table("new/t.csv", size=[1, 2, 4], y=[0, 1, 0])
    assert init("--data", "new/t.csv", "--target", "y")[0]["data"]["train"]["path"] == "t.csv"


def test_a_url_stays_a_url(init):
    write_table("t.csv", size=[1, 2, 4], y=[0, 1, 0])
    url = Path("t.csv").absolute().as_uri()
    config, printed = init("--data", url, "--target", "y")
    assert config["data"]["train"]["path"] == url
    assert f" {url} " in printed


@pytest.mark.parametrize(("size", "batch_size"), [(3, 2), (12, 8), (1_000_000, 64)])
def test_the_training_suits_the_size(init, size, batch_size):
    np.savez("d.npz", x=np.ones((size, 2), np.float32), y=np.arange(size) % 2)
    config, _ = init("--data", "d.npz")
    assert config["data"]["batch_size"] == batch_size
    steps_per_epoch = round(size * (1 - config["data"]["split"]["val"])) // batch_size
    assert 200 <= int(config["duration"].split()[0]) * steps_per_epoch < 20_000


# Images


@pytest.mark.parametrize(
    ("folders", "train", "held_out"),
    [
        (["cat", "dog"], ".", []),
        (["archive/pets/cat", "archive/pets/dog"], "archive/pets", []),
        (["bus", "train"], ".", []),
        (["train/cat", "train/dog", "valid/cat", "test/dog"], "train", ["val", "test"]),
        (
            ["seg_train/seg_train/cat", "seg_train/seg_train/dog", "seg_test/dog"],
            "seg_train/seg_train",
            ["test"],
        ),
        (["train/cat", "train/dog", "test"], "train", []),
        (["train/cat", "train/dog", "test/unknown"], "train", []),
    ],
)
def test_the_class_folders_are_found(init, folders, train, held_out):
    write_images("photos", folders)
    data = init("--data", "photos")[0]["data"]
    assert data["train"]["path"] == str(Path("photos", train).absolute())
    assert list(data.get("eval", ())) == held_out
    assert ("split" in data) == ("val" not in held_out)


@pytest.mark.parametrize("folders", [["train", "test"], ["val/cat", "val/dog", "test/cat"], ["cat"]])
def test_images_without_classes_are_refused(refusal, folders):
    write_images("photos", folders)
    assert "photos" in refusal("--data", "photos")


@pytest.mark.parametrize(
    ("shape", "size", "channels"),
    [((2, 3), [2, 3], 1), ((300, 600, 3), [32, 64], 3), ((40, 20, 3), [40, 20], 3)],
)
def test_images_get_their_usual_size(init, shape, size, channels):
    write_images("photos", ["cat", "dog"], shape, count=2)
    Image.new("L", (9, 9)).save("photos/cat/odd.jpg")
    train = init("--data", "photos")[0]["data"]["train"]
    assert onward.load_data(**train)[:]["x"].shape == (5, *size, channels)


@pytest.mark.parametrize(("images", "masks"), [("images", "labels"), ("JPEGImages", "Annotations")])
def test_masks_under_another_name_are_no_class(init, images, masks):
    write_images("scans", [images, masks])
    for number in range(3):
        Image.fromarray(np.array([[0, 1, 2, 255, 0, 0]] * 6, np.uint8)).save(f"scans/{masks}/{number}.png")
    config, _ = init("--data", "scans")
    assert config["loss"] == {"use": "onward.losses:Segmentation", "ignore_label": -1}
    batch = generated()["prepare"](onward.load_data(**config["data"]["train"])[:])
    assert batch["y"][0, 0].tolist() == [0, 1, 2, -1, 0, 0]


def test_a_folder_of_idx_files_has_training_and_test_data(init, rng):
    Path("mnist").mkdir()
    for part in ("train", "t10k"):
        for name, array in {
            "images-idx3": rng.integers(255, size=(9, 5, 5)),
            "labels-idx1": np.arange(9) % 3,
        }.items():
            header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
            Path(f"mnist/{part}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + array.astype("u1").tobytes())
            )
    data = init("--data", "mnist")[0]["data"]
    assert Path(data["eval"]["test"]["path"]).name == "t10k-images-idx3-ubyte.gz"
    assert generated()["prepare"](onward.load_data(**data["train"])[:])["x"].shape == (9, 5, 5, 1)


def test_arrays_with_channels_first_and_one_hot_labels_are_converted(init, rng):
    np.savez("d.npz", images=rng.random((9, 3, 6, 8)), labels=np.eye(3)[np.arange(9) % 3])
    init("--data", "d.npz")
    batch = generated()["prepare"](dict(np.load("d.npz")))
    assert (batch["x"].shape, batch["y"].tolist()) == ((9, 6, 8, 3), [0, 1, 2] * 3)


# Sequences


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"x": [[1, 2], [3]]}, "labels"),
        ({"x": ["some text", "more"], "y": [0, 1]}, "token ids"),
        ({"x": [[1.0, np.nan], [3.0]], "y": [0, 1]}, "NaN"),
        ({"x": [[1, 2], [3]], "y": [[0.5, 0.1], [0.2]]}, "whole numbers"),
        ({"x": [[1, 2], [3]], "y": [[0], [1, 0, 1]]}, "one label"),
        ({"x": [[1, 2], [3]], "age": [0, 1], "sex": [0, 1]}, "'age', 'sex'"),
        ({"left": [[1, 2], [3]], "right": [[1], [2]], "y": [0, 1]}, "'left', 'right'"),
    ],
)
def test_sequences_that_cannot_be_used_are_refused(refusal, fields, named):
    onward.save_data("d.npz", fields)
    assert named in refusal("--data", "d.npz")


@pytest.mark.parametrize("extra", [{"lengths": [3, 1]}, {"attention_mask": [[1, 1, 1], [1, 0, 0]]}])
def test_data_that_is_already_padded_keeps_its_mask(init, extra):
    np.savez("d.npz", input_ids=[[4, 5, 6], [7, 0, 0]], label=[-1, 1], **extra)
    init("--data", "d.npz")
    batch = generated()["prepare"](dict(np.load("d.npz")))
    assert (batch["x_mask"].tolist(), batch["y"].tolist()) == ([[1, 1, 1], [1, 0, 0]], [0, 1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_padding_changes_no_output(init, dtype):
    onward.save_data("d.npz", {"x": [np.array(row, dtype) for row in ([1, 2, 3], [4])], "y": [0, 1]})
    init("--data", "d.npz")
    model = generated()["Net"](width=8, depth=3, dropout=0, rngs=nnx.Rngs(0))
    x = np.array([[1, 2, 3, 99, 99, 99, 99]], dtype)
    run = nnx.jit(lambda model, x: model(x, x < 99))
    np.testing.assert_allclose(run(model, x), run(model, x[:, :3]), atol=1e-5)


# The projects learn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "column", "classes"),
    [
        ("table", "fruit", {"apple", "lemon", "pear"}),
        ("images", "class", {"circle", "square", "triangle"}),
        ("sequences", "class", {"0", "1", "2"}),
    ],
)
def test_each_sample_trains_as_it_is(follow, template, column, classes):
    assert follow("--template", template)["val/accuracy"] > 0.85
    assert {row[column] for row in predictions()} == classes


@pytest.mark.slow
@pytest.mark.parametrize("unit", [200_000, 0.0001])
def test_regression_learns_in_the_targets_own_units(follow, rng, unit):
    size = rng.normal(size=200)
    price = unit * (1 + 0.1 * size)
    write_table("t.csv", size=size, price=price)
    assert follow("--data", "t.csv", "--target", "price")["val/mae"] < 0.01 * unit
    assert np.median(abs(np.array([float(row["price"]) for row in predictions()]) / price - 1)) < 0.01


@pytest.mark.slow
def test_twelve_rows_with_odd_names_train_from_any_folder(follow, onward_cli):
    names = [name for name in ODD_NAMES if name != "yes"]
    columns = {name: [f"2020-01-{day + 10}" for day in range(12)] for name in names}
    write_table("it's #1: [data]/t.csv", **columns, size=[-1.5, 1.5] * 6, yes=[-1, 1] * 6)
    before = contents(Path("it's #1: [data]"))
    assert follow("--data", "it's #1: [data]/t.csv", "--target", "yes")["val/accuracy"] == 1
    assert [row["yes"].lstrip("'") for row in predictions()] == ["-1", "1"] * 6
    assert contents(Path("it's #1: [data]")) == before
    with contextlib.chdir("new"):
        onward_cli("train", "config.yaml", "duration=1")


@pytest.mark.slow
def test_masks_are_learned(follow, rng):
    for folder in ("images", "masks"):
        Path("scans", folder).mkdir(parents=True)
    masks = rng.random((10, 9, 10)) > 0.5
    for number, mask in enumerate(masks):
        Image.fromarray((mask * 100 + rng.integers(80, size=mask.shape)).astype("u1")).save(
            f"scans/images/{number}.png"
        )
        Image.fromarray(mask).convert("L").save(f"scans/masks/{number}.png")
    assert follow("--data", "scans", overrides=["duration=60", "model.widths=[8, 8]"])["val/iou"] > 0.8
    assert (np.load("predictions.npy") == masks).mean() > 0.9


SMALL = ["duration=150", "model.width=16", "model.depth=1", "optimizer.lr=0.02"]


@pytest.mark.slow
def test_token_ids_in_parquet_learn_text_labels(follow, rng):
    tokens = [rng.integers(12, size=rng.integers(4, 12)) for _ in range(200)]
    labels = ['say "7"' if 7 in row else "none" for row in tokens]
    pd.DataFrame({"tokens": tokens, "kind": labels, "day": pd.Timestamp(0)}).to_parquet("d.parquet")
    assert follow("--data", "d.parquet", "--target", "kind", overrides=SMALL)["val/accuracy"] > 0.9
    said = [float(row['score_say "7"']) > 0.5 for row in predictions()]
    assert np.mean(np.equal(said, [7 in row for row in tokens])) > 0.9


@pytest.mark.slow
def test_fixed_length_features_in_an_npy_folder_learn_a_number(follow, rng):
    Path("d").mkdir()
    x = rng.normal(500, 100, size=(200, 6, 2))
    y = 1000 * x[..., 0].mean(1)
    np.save("d/x.npy", x)
    np.save("d/y.npy", y)
    assert follow("--data", "d", overrides=SMALL)["val/mae"] < 0.3 * y.std()


@pytest.mark.slow
def test_a_label_for_each_position_is_learned(follow, rng):
    tokens = [rng.integers(9, size=rng.integers(3, 9)) for _ in range(100)]
    onward.save_data("d.npz", {"x": tokens, "y": [1 + row % 3 for row in tokens]})
    assert follow("--data", "d.npz", overrides=SMALL)["val/accuracy"] > 0.95
    for row, predicted in zip(tokens[:5], np.load("predictions.npy"), strict=False):
        assert predicted[: len(row)].tolist() == (1 + row % 3).tolist()


def test_a_hub_folder_of_shards_trains_on_its_train_split_only(init):
    Path("hub/data").mkdir(parents=True)
    for name, rows in {"train-00000": 20, "train-00001": 20, "test-00000": 5, "test-00001": 5}.items():
        frame = pd.DataFrame({"size": 0.7 * np.arange(rows), "${kind}": np.resize(["a", "b"], rows)})
        frame.to_parquet(f"hub/data/{name}.parquet")
    config, _ = init("--data", "hub", "--target", "${kind}")
    assert config["data"]["train"]["target"] == r"\${kind}"
    assert len(onward.load_data(**config["data"]["train"] | {"target": "${kind}"})) == 40
    assert len(onward.load_data(**config["data"]["eval"]["test"])) == 10


@pytest.mark.slow
def test_a_regression_project_predicts_in_the_targets_units_with_a_built_in_loss_too(init, onward_cli, rng):
    size = rng.normal(size=100)
    pd.DataFrame({"size": size, "grams": 4000 + 800 * size}).to_csv("t.csv", index=False)
    init("--data", "t.csv", "--target", "grams")
    onward_cli("train", "new/config.yaml", "loss=onward.losses:Regression")
    onward_cli("predict", "runs/new", "t.csv", "--out", "grams.npy")
    assert np.abs(np.load("grams.npy") - (4000 + 800 * size)).mean() < 200
