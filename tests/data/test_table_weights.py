import numpy as np
import pandas as pd
import pytest

import onward
from tests.support import same_bits

FRAME = pd.DataFrame({"months": [3, 40, 7, 12], "left": [1.0, 0.0, None, 1.0], "w": [2.5, 0, None, 1]})


def trainer_with(loss):
    return onward.Trainer({"w": np.ones(1, np.float32)}, loss, onward.optimizer("sgd", lr=0.1))


def weighted_error(model, batch):
    return batch["sample_weight"] * (batch["x"] @ model["w"] - batch["y"]) ** 2


def outputs(model, batch):
    return batch["x"] @ model["w"]


@pytest.mark.parametrize("name", ["a.csv", "comma.csv", "a.parquet", "a.jsonl", "frame"])
def test_the_column_becomes_a_field_and_is_no_feature(tmp_path, name):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_csv(tmp_path / "comma.csv", index=False, sep=";", decimal=",")
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    fields = onward.load_data(FRAME if name == "frame" else tmp_path / name, target="left", weight="W")[:]
    assert fields["sample_weight"].tolist() == [2.5, 0, 1] and fields["sample_weight"].dtype == np.float32
    assert fields["x"].tolist() == onward.load_data(FRAME, target="left", drop="w")[:]["x"].tolist()


@pytest.mark.parametrize("has_header", [True, False])
def test_later_files_may_lack_the_column(tmp_path, has_header):
    def saved(name, columns):
        FRAME.dropna()[columns].to_csv(tmp_path / name, index=False, header=has_header)
        return tmp_path / name

    columns = ["w", "months", "left"]
    options = {} if has_header else {"columns": columns}
    train = onward.load_data(saved("train.csv", columns), target="left", weight="w", **options)
    trainer = trainer_with(weighted_error)
    trainer.fit(train, batch_size=3, duration=1, verbose=0)
    predictions = trainer.predict(saved("new.csv", ["months"]), outputs)
    errors = (predictions - [1, 0, 1]) ** 2
    assert trainer.evaluate(saved("val.csv", ["months", "left"]))["loss"] == pytest.approx(errors.mean())
    assert trainer.evaluate(tmp_path / "train.csv")["loss"] == pytest.approx((errors * [2.5, 0, 1]).mean())
    assert len(trainer.predict(FRAME, outputs)) == 4  # Its missing weight doesn't matter here.


def test_a_resume_keeps_its_bits_and_notices_other_weights(tmp_path):
    def train(steps, weight="w", **options):
        trainer = trainer_with(weighted_error)
        data = onward.load_data(FRAME.assign(v=1), target="left", weight=weight, drop=["v", "w"])
        trainer.fit(data, batch_size=2, duration=steps, verbose=0, **options)
        return trainer.model

    train(2, out=tmp_path)
    for other in ("v", None):
        with pytest.raises(onward.UsageError, match="content has changed"):
            train(5, other, out=tmp_path)
    assert same_bits(train(5, out=tmp_path), train(5))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("-1", "a negative weight in 'w': '-1' on line 3"),
        ("", "a missing weight in 'w': '' on line 3"),
        ("heavy", "a weight that is not a number in 'w': 'heavy' on line 3"),
        ("1e300", "too large"),
        ("0", "only zeros"),
    ],
)
def test_a_bad_weight_is_refused(tmp_path, cell, message):
    (tmp_path / "a.csv").write_text(f"months,left,w\n3,yes,0\n4,no,{cell}\n")
    with pytest.raises(onward.UsageError, match=message):
        onward.load_data(tmp_path / "a.csv", target="left", weight="w")[0]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        ("month", "no column 'month'"),
        ("left", "both its `target` and its `weight`"),
        (True, "expected the name"),
    ],
)
def test_a_bad_option_is_refused(weight, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.load_data(FRAME, target="left", weight=weight)[0]


@pytest.mark.parametrize(
    ("name", "options", "is_noted"),
    [
        ("sample_weight", {}, True),
        ("Weight", {}, True),
        ("weight", {"weight": False}, False),
        ("body_weight", {}, False),
        ("weight_kg", {}, False),
    ],
)
def test_a_feature_that_is_named_like_a_weight_stays_one_with_a_notice(name, options, is_noted):
    data = onward.load_data(FRAME.dropna().rename(columns={"w": name}), target="left", **options)
    assert data[0].keys() == {"x", "y"} and data[0]["x"].shape == (2,)
    assert any(f"set `weight: {name}`" in note for note in data.notes) == is_noted
