import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import onward
from onward.config.datasets import Datasets
from onward.config.jobs import job_from_file
from onward.data.loader import Loader, TrainingData
from onward.data.sampler import Ingredient, ShuffledOrder
from onward.data.settings import Loading
from onward.data.stages import Stage
from tests.support import Examples, blobs, fingerprint_of, net_trainer, same_bits, write_project


def loader_of(data, batch_size, transform=None, buckets=None):
    settings = Loading(batch_size=batch_size, buckets=buckets)
    return Loader(TrainingData(data, settings, Stage.of(transform=transform), seed=0))


def numbered(start, size):
    return {"x": np.arange(start, start + size)}


@pytest.mark.parametrize("seed", range(12))
def test_each_dataset_gives_its_share_in_passes_without_repeats(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(5, 200, 2 + seed % 4).tolist()
    shares = rng.dirichlet(np.ones(len(sizes)))
    batch_size = int(rng.integers(1, 10))
    mixture = [Ingredient("", *pair) for pair in zip(sizes, shares, strict=True)]
    order = ShuffledOrder(sum(sizes), batch_size, seed, mixture)
    seen = np.zeros(sum(sizes), int)
    for step in range(400):
        np.add.at(seen, order.indices(step), 1)
        for own, share in zip(np.split(seen, np.cumsum(sizes)[:-1]), shares, strict=True):
            assert np.ptp(own) <= 1
            assert abs(own.sum() - share * batch_size * (step + 1)) < len(sizes) / 2
    sought = ShuffledOrder(sum(sizes), batch_size, seed, mixture).indices(399)
    assert sought.tolist() == order.indices(399).tolist()
    other = ShuffledOrder(sum(sizes), batch_size, seed + 1, mixture)
    assert any((other.indices(step) != order.indices(step)).any() for step in range(10))


def test_a_large_dataset_goes_on_across_epochs_until_all_of_it_is_used():
    mixture = [Ingredient("large", 70_000, 0.25), Ingredient("small", 1000, 0.75)]
    order = ShuffledOrder(71_000, 1000, 0, mixture)
    batches = np.array([order.indices(step) for step in range(280)])
    assert np.sort(batches[batches < 70_000]).tolist() == list(range(70_000))
    assert 0.24 < (batches[:, :500] < 70_000).mean() < 0.26  # Each half of a batch is mixed too.
    huge = ShuffledOrder(10**12 + 7, 10, 0, [Ingredient("a", 10**12, 0.8), Ingredient("b", 7, 0.2)])
    assert (huge.indices(10**10) >= 10**12).sum() == 2


@pytest.mark.parametrize("wrap", [dict, Examples])
def test_batches_hold_the_examples_that_their_indices_name(wrap):
    parts = {"a": numbered(0, 90), "b": wrap(numbered(90, 10)), "unused": numbered(100, 10)}
    loader = loader_of(onward.mix_data(parts, {"a": 3, "b": 1, "unused": 0}), 8)
    for step in range(30):
        batch = loader.batch(step)
        assert batch.fields["x"].tolist() == batch.identity["index"].tolist()
        assert np.bincount(batch.fields["x"] // 10, minlength=11)[9:].tolist() == [2, 0]


def test_mixes_of_mixes_multiply_their_weights_and_sizes_are_the_default():
    inner = onward.mix_data({"a": numbered(0, 75), "b": numbered(75, 25)})
    outer = onward.mix_data({"inner": inner, "c": numbered(100, 5)}, {"inner": 1, "c": 1})
    x = loader_of(outer, 16).batch(3).fields["x"]
    assert np.histogram(x, [0, 75, 100, 105])[0].tolist() == [6, 2, 8]


def test_a_repeated_example_is_augmented_anew():
    data = onward.mix_data({"a": numbered(0, 100), "b": numbered(100, 1)}, {"a": 3, "b": 1})
    loader = loader_of(data, 4, lambda example, rng: example | {"noise": rng.random()})
    batches = [loader.batch(step).fields for step in range(10)]
    assert len({batch["noise"][batch["x"] == 100].item() for batch in batches}) == 10


@pytest.mark.parametrize("short", [np.ones((10, 2), int), [[1], [1, 1]] * 5])
def test_lengths_may_differ_within_and_between_datasets(short):
    data = onward.mix_data(
        {"short": {"x": short}, "long": {"x": np.full((70, 9), 2)}}, {"short": 1, "long": 1}
    )
    loader = loader_of(data, 4, buckets=2)
    batches = [loader.batch(step).fields for step in range(20)]
    assert all(((batch["x"] > 0) == batch["x_mask"]).all() for batch in batches)
    assert sum((batch["x"][:, 0] == 1).sum() for batch in batches) == 40
    assert {batch["x"].shape[1] for batch in batches} == {2, 9}


def test_evaluation_reads_each_example_once():
    data = onward.mix_data({"a": numbered(0, 9), "b": numbered(9, 2)}, {"a": 1, "b": 5})
    table = onward.Trainer({"w": 1.0}, lambda model, batch: batch["x"] * 1.0).evaluate_examples(data)
    assert table["loss"].tolist() == list(range(11))


def test_a_split_takes_its_share_of_each_dataset_and_keeps_the_weights():
    data = onward.mix_data({"a": numbered(0, 90), "b": numbered(90, 10)}, {"a": 1, "b": 1})
    train, val = onward.split_data(data, 0.2)
    assert (val[:]["x"] >= 90).sum() == 2
    loader = loader_of(train, 8)
    x = np.array([loader.batch(step).fields["x"] for step in range(18)])
    assert (x >= 90).sum(axis=1).tolist() == [4] * 18
    assert set(x.flat) == set(train[:]["x"])
    with pytest.raises(onward.UsageError, match="no example of 'b' left to train on"):
        loader_of(onward.split_data(data, 0.2, time="x")[0], 8)


def test_mixed_tables_are_encoded_like_one_table_of_all_their_rows(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=30), "town": list("abc" * 5 + "bcd" * 5), "floor": 2})
    frame["left"] = ["yes"] * 15 + ["no"] * 15
    frame.loc[20, "size"] = np.nan
    frame[:15].assign(extra=1).to_csv(tmp_path / "yes.csv", index=False)
    parts = {
        "yes": onward.load_data(tmp_path / "yes.csv", target="left", drop="extra"),
        "no": onward.load_data(frame[15:], target="left"),
    }
    mixed = onward.mix_data(parts)
    whole = onward.load_data(frame, target="left")
    assert onward.data_spec(mixed)["y"].classes == ("no", "yes")
    ours, _ = onward.split_data(mixed, 0.3, stratify=True)
    theirs, _ = onward.split_data(whole, 0.3, stratify=True)
    np.testing.assert_allclose(ours[:]["x"], theirs[:]["x"], atol=1e-6)
    assert ours[:]["y"].tolist() == theirs[:]["y"].tolist()

    other = onward.load_data(frame.assign(age=3), target="left")
    with pytest.raises(onward.UsageError, match="only one of them has the column 'age'"):
        onward.mix_data({"a": whole, "b": other})[0]
    with pytest.raises(onward.UsageError, match="because `target` is"):
        onward.mix_data({"a": whole, "b": onward.load_data(frame, target="town")})[0]
    with pytest.raises(onward.UsageError, match="another kind of data"):
        onward.mix_data({"a": whole, "b": blobs()})[0]


def test_mixed_image_folders_share_their_classes(tmp_path):
    for name in ("a/cat", "a/owl", "b/dog", "b/owl", "c/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (5, 4)).save(tmp_path / name / "0.png")
    mixed = onward.mix_data({name: onward.load_data(tmp_path / name, size=3) for name in "abc"})
    assert onward.data_spec(mixed)["y"].classes == ("cat", "dog", "owl")
    assert mixed[:]["y"].tolist() == [0, 2, 1, 2, 1]
    with pytest.raises(onward.UsageError, match=r"`size` is \[3, 3\] for the one and None for the other"):
        onward.mix_data({"a": onward.load_data(tmp_path / "a", size=3), "b": tmp_path / "b"})[0]


def jitter(example, rng):
    return example | {"x": example["x"] + rng.normal(size=4).astype(np.float32)}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_on_several_devices_has_the_same_bits(tmp_path, workers):
    def train(steps, weight=1, **options):
        data = onward.mix_data({"a": blobs(40), "b": blobs(5, seed=1)}, {"a": 2, "b": weight})
        trainer = net_trainer(devices=2)
        trainer.fit(data, batch_size=8, duration=steps, transform=jitter, verbose=0, **options)
        return trainer.model

    train(7, out=tmp_path)
    with pytest.raises(onward.UsageError, match="content has changed"):
        train(12, weight=2, out=tmp_path)
    assert same_bits(train(12, out=tmp_path, workers=workers), train(12))


MIX = """\
extends: config.yaml
data:
  train:
    path: null
    mix:
      first: train.npz
      second: {path: more.npz}
    weights: {first: 1, second: 3}
"""


@pytest.fixture
def mixed_config(tmp_path):
    project = write_project(tmp_path / "project")
    np.savez(project / "more.npz", **blobs(8, seed=2))
    (project / "mixed.yaml").write_text(MIX)
    return project / "mixed.yaml"


def test_a_config_finds_its_datasets_beside_it_or_under_the_data_folder(mixed_config, tmp_path):
    def mixture(*overrides):
        return Datasets(job_from_file(mixed_config, overrides)).splits["train"].mixture

    assert mixture() == [("first", 40, 0.25), ("second", 8, 0.75)]
    np.savez(tmp_path / "train.npz", **blobs(3))
    np.savez(tmp_path / "more.npz", **blobs(4))
    assert mixture(f"data.dir={tmp_path}", "data.train.weights.first=3") == [
        ("first", 3, 0.5),
        ("second", 4, 0.5),
    ]
    assert mixture("data.train.mix.first=null") == [("second", 8, 1.0)]
    with pytest.raises(onward.UsageError, match=r"data\.train\.mix\.second: .*gone\.npz doesn't exist"):
        Datasets(job_from_file(mixed_config, ["data.train.mix.second=gone.npz"])).check_paths()
    with pytest.raises(onward.UsageError, match=r"data\.train\.mix\.second\.sise: unknown key"):
        mixture("data.train.mix.second.sise=3")
    with pytest.raises(onward.UsageError, match="weights have no effect"):
        mixture("data.eval.more={mix: {a: a.npz}, weights: {a: 1}}")


def test_a_data_function_keeps_its_own_argument_called_mix(mixed_config):
    job = job_from_file(mixed_config, ["data.train={use: model.py:loss, mix: {a: loud}}"])
    assert job.config.data.train.arguments == {"mix": {"a": "loud"}}


def test_a_config_resumes_until_one_of_its_datasets_is_edited(mixed_config, tmp_path, onward_cli):
    def train(run, epochs):
        return onward_cli("train", mixed_config, f"duration={epochs} epochs", "--out", tmp_path / run)

    train("resumed", 1)
    shutil.copytree(tmp_path / "resumed", tmp_path / "edited")
    train("resumed", 2)
    train("whole", 2)
    assert fingerprint_of(tmp_path / "resumed") == fingerprint_of(tmp_path / "whole")
    np.savez(mixed_config.parent / "more.npz", **blobs(8, seed=3))
    assert (
        "content has changed" in onward_cli("train", mixed_config, "--out", tmp_path / "edited", code=2).err
    )


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (blobs(), {"a": 1}, "'b' has no weight"),
        (blobs(), {"a": 1, "b": 1, "c": 1}, "weights.c: no dataset has this name"),
        (blobs(), {"a": 1, "b": -1}, "0 or more, but got -1"),
        (blobs(), {"a": 1, "b": np.nan}, "0 or more, but got nan"),
        (blobs(), {"a": 0, "b": 0}, "all weights are 0"),
        (blobs(), [0.5, 0.5], "expected a number for each name"),
        (iter([blobs()]), None, "'b' is a stream"),
        ({"x": blobs()["x"]}, None, r"'b' has x float32\[4\]\. Give them the same fields"),
        (blobs() | {"y": np.zeros(40)}, None, r"'a' has .*y int64\[\], but 'b' has .*y float64\[\]"),
    ],
)
def test_mistakes_are_explained(other, weights, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.data_spec(onward.mix_data({"a": blobs(), "b": other}, weights))
