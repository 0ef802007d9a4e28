import datetime

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import model_selection

import onward
from onward.config.datasets import Datasets
from onward.config.jobs import job_from_file
from onward.data.settings import Split
from onward.data.split import split_source
from tests.support import Examples, write_project


def rows(part):
    return part.origin(np.arange(len(part)))


def lists(parts):
    return [rows(part).tolist() for part in parts]


def patients(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(300, 900))
    group = rng.integers(0, 90, size)
    # A patient's examples mostly share a class, which is what makes stratifying hard.
    y = np.where(rng.random(size) < 0.7, np.minimum(group % 7, 2), rng.integers(0, 3, size))
    return {"x": np.arange(size), "y": y, "group": group, "day": rng.integers(0, 200, size)}


@pytest.mark.parametrize("seed", range(10))
def test_a_stratified_split_has_the_class_counts_of_scikit_learn(seed):
    data = patients(seed)
    train, val = onward.split_data(data, 0.2, stratify=True, seed=seed)
    _, theirs = model_selection.train_test_split(data["y"], test_size=len(val), stratify=data["y"])
    assert len(val) == round(0.2 * len(data["y"]))
    assert abs(np.bincount(val[:]["y"]) - np.bincount(theirs)).max() <= 1
    assert abs(np.bincount(val[:]["y"]) - np.bincount(data["y"]) * len(val) / len(data["y"])).max() < 1
    assert sorted([*rows(train), *rows(val)]) == data["x"].tolist()
    assert lists([val]) != lists(onward.split_data(data, 0.2, stratify=True, seed=seed + 1)[1:])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("by", [None, "group"])
@pytest.mark.parametrize("stratify", [False, True])
def test_folds_validate_each_example_once_beside_one_test_set(seed, by, stratify):
    data = patients(seed)
    options = {"folds": 3 + seed, "by": by, "stratify": stratify}
    splits = [lists(onward.split_data(data, 0.1, fold=fold, **options)) for fold in range(3 + seed)]
    test = splits[0][2]
    assert abs(len(test) - 0.1 * len(data["x"])) <= (15 if by else 0.5)
    assert sorted([row for _, val, _ in splits for row in val] + test) == data["x"].tolist()
    for train, val, own_test in splits:
        assert own_test == test
        assert sorted(train + val + test) == data["x"].tolist()
        if by:
            assert sum(len(set(data[by][part])) for part in (train, val, test)) == len(set(data[by]))
    assert np.ptp([len(val) for _, val, _ in splits]) <= (20 if by else 1)
    assert splits[0] != lists(onward.split_data(data, 0.1, seed=1, **options))


def imbalance(y, folds):
    counts = np.array([np.bincount(y[fold], minlength=3) for fold in folds])
    return np.ptp(counts, axis=0)


@pytest.mark.parametrize("seed", range(5))
def test_stratified_folds_are_as_even_as_those_of_scikit_learn(seed):
    data = patients(seed)
    ours = [rows(onward.split_data(data, folds=5, fold=fold, stratify=True)[1]) for fold in range(5)]
    theirs = [val for _, val in model_selection.StratifiedKFold(5).split(data["x"], data["y"])]
    assert imbalance(data["y"], ours).tolist() == imbalance(data["y"], theirs).tolist()


def test_stratified_folds_of_groups_are_about_as_even_as_those_of_scikit_learn():
    ours = theirs = unstratified = 0
    for seed in range(8):
        data = patients(seed)
        reference = model_selection.StratifiedGroupKFold(5).split(data["x"], data["y"], data["group"])
        theirs += imbalance(data["y"], [val for _, val in reference]).sum()
        folds = [onward.split_data(data, folds=5, fold=fold, by="group", stratify=True) for fold in range(5)]
        ours += imbalance(data["y"], [rows(val) for _, val in folds]).sum()
        folds = [onward.split_data(data, folds=5, fold=fold, by="group") for fold in range(5)]
        unstratified += imbalance(data["y"], [rows(val) for _, val in folds]).sum()
    assert ours <= 1.25 * theirs < unstratified / 2


def test_every_part_gets_a_group_however_small_its_share():
    data = {"y": np.arange(30) % 2, "group": np.arange(30) // 10}
    assert list(map(len, onward.split_data(data, 0.01, 0.01, by="group", stratify=True))) == [10, 10, 10]


def test_folds_of_a_billion_examples_need_no_table():
    train, val = onward.split_data(range(10**9), folds=5, fold=2)
    assert (len(train), len(val)) == (8 * 10**8, 2 * 10**8)
    around_the_gap = train.origin(np.arange(4 * 10**8 - 1000, 4 * 10**8 + 1000))
    ends = val.origin(np.r_[:1000, len(val) - 1000 : len(val)])
    assert len({*around_the_gap, *ends}) == 4000


def test_folds_by_time_are_those_of_scikit_learn():
    order = np.random.default_rng(0).permutation(120)
    for fold, (train, val) in enumerate(model_selection.TimeSeriesSplit(5).split(order)):
        parts = onward.split_data({"t": order}, folds=5, fold=fold, time="t")
        assert [sorted(part[:]["t"]) for part in parts] == [train.tolist(), val.tolist()]


@pytest.mark.parametrize("seed", range(5))
def test_parts_by_time_follow_each_other_and_share_no_moment(seed):
    data = patients(seed)
    train, val, test = (part[:]["day"] for part in onward.split_data(data, 0.1, 0.2, time="day"))
    assert train.max() < val.min() and val.max() < test.min()
    assert len(train) + len(val) + len(test) == len(data["x"])
    assert abs(len(test) - 0.2 * len(data["x"])) <= np.bincount(data["day"]).max() / 2
    _, last_fold, same_test = onward.split_data(data, 0.2, time="day", folds=3, fold=2)
    assert last_fold[:]["day"].max() == val.max() and same_test[:]["day"].tolist() == test.tolist()


def test_dates_are_ordered_as_dates_in_every_kind_of_data(tmp_path):
    days = [datetime.date(2023, 12, 1) + datetime.timedelta(7 * int(n)) for n in np.arange(20) * 7 % 20]
    latest = sorted(np.argsort(days)[-5:].tolist())
    texts = [day.strftime("%d/%m/%Y") for day in days]
    frame = pd.DataFrame({"when": pd.to_datetime(days), "size": range(20)})
    frame.assign(when=texts).to_csv(tmp_path / "a.csv", index=False)
    for data in (
        onward.load_data(tmp_path / "a.csv", target="size", drop="when"),
        onward.load_data(frame, target="size"),
        frame,
        {"when": np.array(days, "datetime64[D]")},
        {"when": texts},
        [{"when": day} for day in days],
    ):
        assert lists(onward.split_data(data, 0.25, time="when"))[1] == latest


def test_the_label_is_found_in_every_kind_of_data(tmp_path):
    y = (np.arange(40) >= 30).astype(int)
    x = np.arange(40.0)
    names = np.array(["cat", "dog"])[y]
    for number, name in enumerate(names):
        (tmp_path / name / f"album{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name / f"album{number % 3}" / f"{number}.png")
    table = onward.load_data(pd.DataFrame({"size": x, "pet": names}), target="pet")
    for data in (
        (x, y),
        {"x": x, "label": np.eye(2)[y]},
        Examples({"x": x, "y": y}),
        list(zip(x, y, strict=True)),
        table,
        onward.load_data(tmp_path),
    ):
        for seed in range(3):
            _, val = onward.split_data(data, 0.2, stratify=True, seed=seed)
            assert y[rows(val)].sum() == 2
    rest, _ = onward.split_data(table, 0.5, stratify="pet")
    assert y[rows(onward.split_data(rest, 0.2, stratify=True)[1])].sum() == 1


def test_a_class_that_cannot_be_in_every_fold_is_noted():
    train, _ = onward.split_data({"y": np.array(["a"] * 20 + ["b"] * 2)}, folds=5, stratify=True)
    assert train.notes == ["some parts of the split lack a class that has too few examples: 'b'"]


@pytest.mark.parametrize("name", ["time", "folds", "fold", "stratify"])
def test_an_evaluation_set_may_be_named_like_a_setting(name):
    source, _ = onward.split_data({"x": np.arange(50)}, 0.1)
    settings = Split.parse({"a": 0.1, name: 0.2, "b": 0.3})
    assert list(settings.model_dump(exclude_none=True).items()) == [("a", 0.1), (name, 0.2), ("b", 0.3)]
    parts = split_source(source, settings, seed=0)
    assert list(parts) == ["train", "a", name, "b"]
    assert lists(parts.values()) == lists(onward.split_data(source, 0.1, 0.2, 0.3))


def test_released_splits_keep_their_rows():
    data = {"x": np.arange(20), "group": np.arange(20) % 7}
    assert lists(onward.split_data(data, 0.2, 0.1, seed=3))[1:] == [[1, 3, 6, 15], [7, 10]]
    assert lists(onward.split_data(data, 0.3, 0.1, by="group", seed=3))[1:] == [
        [1, 3, 8, 10, 15, 17],
        [6, 13],
    ]


def test_a_config_names_its_fold_val(tmp_path):
    config = write_project(tmp_path / "project") / "config.yaml"
    overrides = ["data.eval=null", "data.split={val: 0.2, test: 0.1}", "data.split.val=null"]
    job = job_from_file(config, [*overrides, "data.split.folds=4", "data.split.fold=3"])
    sets = Datasets(job).for_evaluation()
    assert list(sets) == job.config.data.set_names == ["val", "test"]
    expected = onward.split_data(config.parent / "train.npz", 0.1, folds=4, fold=3)
    assert lists(sets.values()) == lists(expected[1:])
    with pytest.raises(onward.UsageError, match="also creates a dataset with this name"):
        job_from_file(config, ["data.split.folds=4"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 5, "fold": 5}, "counted from 0.*Use 0 to 4"),
        ({"fold": 1}, "needs the number of folds"),
        ({"folds": 1}, "greater than or equal to 2"),
        ({"folds": 40}, "too few examples.*fewer folds"),
        ({"folds": 5, "by": "y"}, "2 different values, too few for 6 parts"),
        ({"folds": 2, "time": "y"}, "2 different values, too few for 4 parts"),
        ({"time": "x", "stratify": True}, "Remove `stratify` or `time`"),
        ({"time": "x", "by": "y"}, "Remove `by` or `time`"),
        ({"time": "x", "seed": 1}, "Remove `seed` or `time`"),
        ({"time": 0.2}, "0.2 is a fraction"),
        ({"time": "gaps"}, "missing in 1 of the 30 examples"),
        ({"time": "word"}, "aren't dates or numbers, such as 'soon' in example 0"),
        ({"time": "mask"}, "several values per example"),
        ({"stratify": "x"}, "30 different values in 30 examples, so it isn't a class"),
        ({"stratify": "mask"}, r"has the shape \(2, 2\)"),
        ({"stratify": "tokens"}, "whose length varies"),
        ({"stratify": np.arange(30)}, "expected true, or the name of a field"),
    ],
)
def test_mistakes_are_explained(options, message):
    data = {
        "x": np.arange(30.0),
        "y": np.arange(30) % 2,
        "gaps": np.r_[np.nan, 1:30],
        "word": ["soon"] * 30,
        "mask": np.zeros((30, 2, 2)),
        "tokens": [[1], [1, 2]] * 15,
    }
    with pytest.raises(onward.UsageError, match=message):
        onward.split_data(data, 0.1, **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"val": 0.2, "folds": 5}, "one fold is `val`"),
        ({"val": 0.2, "stratified": True}, "Did you mean 'stratify'"),
    ],
)
def test_mistakes_in_a_config_are_explained(values, message):
    with pytest.raises(onward.UsageError, match=message):
        Split.parse(values)


def test_data_without_a_label_cannot_be_stratified():
    with pytest.raises(onward.UsageError, match=r"no label to stratify by.*field: x"):
        onward.split_data({"x": np.arange(10)}, 0.2, stratify=True)
