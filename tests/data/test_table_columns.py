"""What each kind of column becomes, in the training file and in later ones."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import onward
from onward.data.readers import table_features, table_rules
from tests.support import near


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns, name="t.csv", sep=",", **options):
    pd.DataFrame(columns).to_csv(name, sep=sep, index=False)
    return onward.load_data(name, **options)


def later(training, data, labelled=False):
    return data.encoded(training.own_encoding(), labelled).whole()


def notes(data):
    return " ".join(data.encoded(data.own_encoding()).notes)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$1,200.50", "-$3", "($4.25)", "$-5", "USD 6", "7"], [1200.5, -3, -4.25, -5, 6, 7]),
        (["1.200,50 €", "-3 €", "1.000 EUR", "4,5€"], [1200.5, -3, 1000, 4.5]),
        (["€1.5M", "€700K", "€0"], [1.5e6, 7e5, 0]),
        (["£1,200", "£15"], [1200, 15]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["12%", "-0.5 %", "0", "100%"], [12, -0.5, 0, 100]),
        (["12,5\xa0%", "3\xa0%"], [12.5, 3]),
        (["(1,200.5)", "3", "4-", "1e-2"], [-1200.5, 3, -4, 0.01]),
        ([f"{n} kg" for n in range(60)], list(range(60))),
    ],
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_amounts_are_numbers(cells, numbers, as_frame):
    columns = {"a": cells, "b": cells}
    data = onward.load_data(pd.DataFrame(columns), target="b") if as_frame else table(columns, target="b")
    assert data[:]["y"] == near(numbers)
    assert data[:]["x"][:, 0] == near((numbers - np.mean(numbers)) / np.std(numbers), abs=1e-6)


def test_a_later_amount_needs_the_same_unit():
    training = table({"cost": ["$10", "$30"], "share": ["10%", "30%"]})
    new = table({"cost": [40], "share": [50]})
    assert later(training, new)["x"].tolist() == [[2, 3]]
    assert "'50' on line 2 of t.csv is read as that many %" in new.encoded(training.own_encoding()).notes[0]
    with pytest.raises(onward.UsageError, match=r"amounts in \$ in 'cost', but also '€40'"):
        later(training, table({"cost": ["€40"], "share": ["5%"]}))


@pytest.mark.parametrize("sep", [";", "\t"])
def test_the_decimal_mark_of_training_settles_a_later_row(sep):
    training = table({"a": ["1.000,0", "3.000,0"], "b": ["0,5", "1,5"]}, sep=sep)
    assert later(training, table({"a": ["4.000"], "b": ["1,250"]}, sep=sep))["x"].tolist() == [[2, 0.5]]
    # This file shows that it was saved in another locale.
    assert later(training, table({"a": ["4,000"], "b": ["1.25"]}, sep=sep))["x"].tolist() == [[2, 0.5]]


DAYS = [datetime.datetime(2023, 12, 30), datetime.datetime(2024, 2, 1), datetime.datetime(2024, 7, 4)]


def date_features(moments, cycles):
    days = np.array([(moment - datetime.datetime(1970, 1, 1)).total_seconds() / 86400 for moment in moments])
    features = [(days - days.mean()) / days.std()]
    for length in cycles:
        features += [np.sin(2 * np.pi * days / length), np.cos(2 * np.pi * days / length)]
    return np.transpose(features)


@pytest.mark.parametrize(
    "layout",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y"],
)
def test_a_date_is_a_trend_a_season_and_a_weekday(layout):
    data = table({"day": [day.strftime(layout) for day in DAYS]})
    assert data[:]["x"] == near(date_features(DAYS, [365.2425, 7]), abs=1e-5)


def test_a_time_adds_a_daily_cycle_in_any_zone_and_format():
    moments = [day + datetime.timedelta(hours=hours) for day, hours in zip(DAYS, (0.5, 12, 23), strict=True)]
    zoned = pd.DatetimeIndex(moments, tz="UTC").tz_convert(datetime.timezone(-datetime.timedelta(hours=3.5)))
    pd.DataFrame({"at": zoned}).to_parquet("t.parquet")
    for data in (
        table({"at": [moment.strftime("%m/%d/%Y %I:%M %p") for moment in moments]}),
        table({"at": zoned}),
        onward.load_data(pd.DataFrame({"at": moments})),
        onward.load_data("t.parquet"),
    ):
        assert data[:]["x"] == near(date_features(moments, [365.2425, 7, 1]), abs=1e-5)


def test_a_missing_date_is_flagged():
    x = table({"day": ["2024-01-01", "NA", "2024-01-03"], "n": [1, 2, 3]})[:]["x"]
    assert x[1, :6].tolist() == [0, 0, 0, 0, 0, 1] and x[:, 0].tolist() == [-1, 0, 1]


def test_the_order_of_day_and_month_comes_from_an_option_another_column_or_training():
    expected = table({"a": ["2024-01-02", "2024-03-04"]})[:]["x"]
    doubtful = ["01/02/2024", "03/04/2024"]
    assert table({"a": doubtful}, date_order="mdy")[:]["x"] == near(expected)
    assert table({"a": doubtful, "b": ["01/13/2024", "02/02/2024"]})[:]["x"][:, :5] == near(expected)

    training = table({"a": ["01/02/2024", "01/31/2024"]})
    for written in ("01/02/2024", "2024-01-02", "02.01.2024"):
        assert later(training, table({"a": [written]}))["x"] == near(training[:1]["x"])
    with pytest.raises(onward.UsageError, match=r"no date in the order mdy.*`date_order`"):
        later(training, table({"a": ["31/01/2024"]}))
    with pytest.raises(onward.UsageError, match="ambiguous"):
        later(table({"a": ["2024-01-02", "2024-03-04"]}), table({"a": ["01/02/2024"]}))


@pytest.mark.parametrize(
    "codes", [["2011-12", "2012-13"], ["12-34-56", "20-45-11"], ["36 months", "60 months"]]
)
def test_codes_that_resemble_dates_or_amounts_are_categories(codes):
    assert table({"code": codes})[:]["x"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("values", [["5%", "10%", "other"], ["2024-01-01", "2024-01-02", "never"]])
def test_a_few_recurring_values_with_a_word_among_them_are_categories(values):
    assert table({"a": values * 2}).own_encoding()["inputs"][0]["categories"] == sorted(values)


def test_a_text_id_is_carried_along_and_free_text_is_left_out():
    columns = {
        "name": [f"Doe, Mr. J{n}" for n in range(80)],
        "ticket": [f"PC {n}" if n % 4 == 0 else str(1000 + n // 2 * 3) for n in range(80)],
        "age": np.arange(80) % 7,
    }
    data = table(columns)
    assert data[:]["x"].shape == (80, 1) and data[:]["id"].tolist() == columns["name"]
    assert "name looks like an id" in notes(data) and "left out of `x`: ticket" in notes(data)
    assert later(data, table({"age": [3], "name": ["new"]}))["id"].tolist() == ["new"]
    assert table({"order_id": ["a1", "b2"], "age": [1, 2]})[:]["id"].tolist() == ["a1", "b2"]
    assert table(columns, categories="name")[:]["x"].shape == (80, 81)


def test_a_numeric_id_gets_a_warning():
    rng = np.random.default_rng(0)
    columns = {"PassengerId": rng.integers(0, 9, 30), "n": np.arange(30), "humid": rng.integers(0, 9, 30)}
    said = notes(table(columns | {"mass": rng.permutation(30) * 37}))
    assert said.count("looks like an id") == 2 and "PassengerId looks" in said and "n looks" in said


def test_limits_on_categories_name_a_repair_that_helps(monkeypatch):
    data = table({"code": list("abcd")}, categories="code")
    monkeypatch.setattr(table_features, "MAX_FEATURE_VALUES", 15)
    with pytest.raises(onward.UsageError, match=r"4 rows of 4 features.*'code' under `drop`"):
        data[0]
    monkeypatch.setattr(table_rules, "MAX_CATEGORIES", 3)
    with pytest.raises(onward.UsageError, match="at most 3 categories") as caught:
        data[0]
    assert "`categories`" not in str(caught.value)


@pytest.mark.parametrize(
    "names",
    [
        [f"pixel{n}" for n in range(12)],
        [str(n) for n in range(12)],
        [f"{row}x{column}" for row in (1, 2, 10) for column in (1, 2, 10)],
        [f"cell1.{n}" for n in range(1, 12)],
        ["-10", "-2", "400.25", "400.5", "1000"],
        ["a", "a b", "a2", "a10", "a_b", "b"],
    ],
)
def test_numbered_columns_are_in_the_order_of_their_numbers(names):
    frame = pd.DataFrame(np.eye(len(names)), columns=names)
    assert onward.load_data(frame[names[::-1]])[:]["x"].argmax(1).tolist() == list(range(len(names)))


@pytest.mark.parametrize(
    "classes",
    [
        ["+", "-"],
        ["+", "-", "0"],
        ["EU", "NA", "SA"],
        ["APAC", "EMEA", "NA"],
        ["Cl", "K", "Na"],
        ["alt", "null"],
    ],
)
def test_a_class_that_is_spelt_like_a_missing_value_is_kept(classes):
    data = table({"a": range(2 * len(classes)), "kind": classes * 2}, target="kind")
    assert sorted(onward.data_spec(data)["y"].classes) == classes and len(data) == 2 * len(classes)
    assert "counts as a category" in notes(data)
    for index, name in enumerate(classes):
        one_row = table({"a": [1], "kind": [name]})
        assert later(data, one_row, labelled=True)["y"].tolist() == [data[index]["y"]]


def test_the_missing_option_says_what_is_missing():
    columns = {"a": ["1", "-999.0", "3", "NA"], "kind": ["pass", "fail", "n/a", "n/a"]}
    assert len(table(columns, target="kind")) == 2
    assert "If 'n/a' is not a missing value, set `missing: []`" in notes(table(columns, target="kind"))
    data = table(columns, target="kind", missing=[-999])
    assert data[:]["y"].tolist() == [2, 0, 1, 1] and data[:]["x"].tolist() == [
        [-1, 0],
        [0, 1],
        [1, 0],
        [0, 1],
    ]
    assert later(data, onward.load_data(pd.DataFrame({"a": [-999]})))["x"].tolist() == [[0, 1]]
    frame = pd.DataFrame({"a": [1, 2, 3], "kind": ["NA", "x", np.nan]})
    assert len(onward.load_data(frame, target="kind", missing=[])) == 2


def test_a_code_is_the_same_however_a_later_file_types_it():
    training = table(
        {"zone": ["01", "02", "7A"], "seen": ["true", "false", "true"]}, target="seen", categories="zone"
    )
    for zones in ([1, 2], [1.0, 2.0], ["1", "02"]):
        found = later(
            training, onward.load_data(pd.DataFrame({"zone": zones, "seen": [1, 0]})), labelled=True
        )
        assert found["x"].tolist() == [[1, 0, 0], [0, 1, 0]] and found["y"].tolist() == [1, 0]
    assert table({"zone": ["07", "7"]}, categories="zone")[:]["x"].tolist() == [[1, 0], [0, 1]]


def test_a_later_whole_target_beyond_32_bits_keeps_its_size():
    training = table({"a": [1, 2], "b": [1, 2]}, target="b")
    assert later(training, table({"a": [1], "b": [5 * 10**9]}), labelled=True)["y"].tolist() == [5e9]


def test_an_encoding_of_format_2_is_applied_as_it_was():
    number = {"mean": 0.0, "std": 1.0, "whole": True, "flagged": False}
    inputs = [
        {"name": "day", "categories": ["2024-01-01", "2024-01-02"], "numeric": False},
        {"name": "p10", **number},
        {"name": "p2", **number},
        {"name": "zone", "categories": ["01", "7A"], "numeric": False},
    ]
    encoding = {"reader": "table", "inputs": inputs, "targets": [], "classes": None, "id": None}
    data = table({"p2": [2], "p10": [10], "day": ["2024-01-02"], "zone": [1]})
    assert data.encoded(encoding).whole()["x"].tolist() == [[0, 1, 10, 2, 0, 0]]


def test_the_checksum_follows_the_content_and_not_the_spelling():
    columns = {"a": [1.5, None, 1000], "b": ["x", "yz", None], "c": [2**60, 1, 2]}
    checksum = table(columns).checksum()
    assert onward.load_data(pd.DataFrame(columns)).checksum() == checksum
    Path("t.csv").write_text(f'c;b;a\n{2**60};"x";1,50\n1;yz;NA\n2,0;;1.000\n')
    assert onward.load_data("t.csv").checksum() == checksum
    edits = [
        {"a": [1.5, 0, 1000]},
        {"b": ["xy", "z", None]},
        {"b": ["x", None, "yz"]},
        {"c": [2**60 + 1, 1, 2]},
    ]
    assert all(table(columns | edit).checksum() != checksum for edit in edits)


@pytest.mark.parametrize("cells", [["1.2.10", "1.3.11", "2.1.12"], ["2009-10", "2010-11", "2011-12"]])
def test_dates_that_may_be_versions_or_seasons_are_pointed_out(cells, tmp_path):
    (tmp_path / "t.csv").write_text("when,y\n" + "".join(f"{cell},1\n" for cell in cells * 3))
    table = onward.load_data(tmp_path / "t.csv", target="y")
    assert any("when is read as dates" in note for note in table.encoded(table.own_encoding()).notes)
