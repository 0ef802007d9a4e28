"""Tables in files: encodings, headers, quotes, limits, partitions and JSON Lines."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import onward
from onward.data.load import open_source
from onward.data.readers import csv_files, text_files
from onward.utils.files import decode


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(text, name="t.csv", saved_as="utf-8", **options):
    Path(name).write_bytes(text.encode(saved_as))
    return onward.load_data(name, **options)


def later(training, text, saved_as="utf-8", name="new.csv", labelled=False):
    """Reads a bare path as `predict` and `evaluate` do."""
    Path(name).write_bytes(text.encode(saved_as))
    return open_source(name, "data").encoded(json.loads(json.dumps(training.own_encoding())), labelled)


@pytest.mark.parametrize("text", ["a: café\n", "€;°C\n3\xa0000 €;±4°\n", '"ÉTÉ",µg/m³\n£3,½\n'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_and_symbolic_text_is_decoded_exactly(text, encoding):
    assert decode(text.encode(encoding), "the file", "") == (text, encoding == "cp1252")


@pytest.mark.parametrize(("encoding", "classes"), [("cp1251", ("кот", "пёс")), ("shift_jis", ("犬", "猫"))])
def test_another_encoding_is_noticed_can_be_named_and_holds_for_later_files(encoding, classes, capsys):
    text = f"a,kind\n1,{classes[0]}\n3,{classes[1]}\n"
    load(text, saved_as=encoding, target="kind")
    assert "set `encoding`" in capsys.readouterr().err
    training = load(text, saved_as=encoding, target="kind", encoding=encoding)
    assert onward.data_spec(training)["y"].classes == classes and not capsys.readouterr().err
    for saved_as in (encoding, "utf-8"):
        source = later(training, text, saved_as, labelled=True)
        assert source.whole()["y"].tolist() == [0, 1] and not source.notes


def test_an_encoding_that_does_not_fit_is_named():
    text = "a,b\n1,、\n3,x\n"  # Windows-1252 has no character for the first byte of this comma.
    with pytest.raises(
        onward.UsageError, match=r"neither a Unicode encoding nor Windows-1252. Set `encoding`"
    ):
        load(text, saved_as="shift_jis")
    training = load(text, saved_as="shift_jis", encoding="shift_jis")
    assert later(training, text, "shift_jis").whole()["x"].tolist() == training[:]["x"].tolist()
    with pytest.raises(onward.UsageError, match="neither a Unicode"):
        later(load(text), text, "shift_jis")
    with pytest.raises(onward.UsageError, match="isn't utf-8 text"):
        load(text, saved_as="shift_jis", encoding="utf-8")
    with pytest.raises(onward.UsageError, match="'base64' is not a text encoding"):
        load(text, encoding="base64")
    with pytest.raises(onward.UsageError, match=r"no column 'вид'.*`encoding`"):
        load("a,вид\n1,2\n", saved_as="cp1251", target="вид")


def test_columns_name_a_file_without_a_header_and_later_ones_too():
    rows = "1,10,owl\n3,30,wren\n"
    options = {"columns": ["a", "b", "kind"], "target": "kind"}
    for top in ("", "a,b,kind\n", "one,two,three\n", "|1x3 Cross validator\n"):
        assert load(top + rows, "t.data", **options)[:]["x"].tolist() == [[-1, -1], [1, 1]]
    training = load(rows, **options)
    for text in ("4,20,owl\n", "4,20\n", "b,a\n20,4\n"):
        assert later(training, text).whole()["x"].tolist() == [[2, 0]]
    assert later(training, rows, labelled=True).whole()["y"].tolist() == [0, 1]
    with pytest.raises(onward.UsageError, match="line 1, has 3 cells, but `columns` has 2"):
        load(rows, columns=["a", "b"])
    with pytest.raises(onward.UsageError, match=r"looks like data.*`columns`"):
        load(rows + "2,20,owl\n")[0]
    with pytest.raises(onward.UsageError, match=r"begins with numbers.*`columns`"):
        load("1,2\n3,4\n")


def test_a_bad_path_for_training_is_blamed_on_the_file():
    Path("t.csv").write_text("a,b\n1,2,3\n4,5\n")
    trainer = onward.Trainer(
        {"w": 1.0}, lambda model, batch: model["w"] * batch["x"], onward.optimizer("sgd")
    )
    with pytest.raises(onward.UsageError, match="line 2, has 3 cells"):
        trainer.fit("t.csv", batch_size=8, duration="1 epoch", verbose=0)


def test_a_delimiter_need_not_be_ascii():
    data = load('a§kind\n1§"x§y"\n3§z§\n', target="kind", delimiter="§")
    assert onward.data_spec(data)["y"].classes == ("x§y", "z")


def test_runs_of_spaces_are_one_delimiter():
    data = load(' 1   "barn owl"\n 3  wren \n', columns=["a", "kind"], target="kind", delimiter=" ")
    assert onward.data_spec(data)["y"].classes == ("barn owl", "wren")


@pytest.mark.parametrize(
    "sizes", [['"large', "small", 'small"', "large"], ["small", "large", '"tiny'], ['5"', '"a', '"b']]
)
@pytest.mark.parametrize("layout", ["{0}\t{1}\n", "{1}\t{0}\n"])
def test_bare_quotes_in_a_tsv_lose_no_row(sizes, layout):
    rows = [("size", "grams"), *zip(sizes, range(9), strict=False)]
    data = load("".join(layout.format(*row) for row in rows), "t.tsv", target="size")
    assert onward.data_spec(data)["y"].classes == tuple(sorted(sizes)) and len(data) == len(sizes)


def test_quotes_still_enclose_line_breaks_and_delimiters():
    for delimiter in ",\t":
        text = 'a|kind\n1|"two\nlines, really"\n2|"ends,"\n3|""\n4|"x"\n'.replace("|", delimiter)
        assert onward.data_spec(load(text, target="kind"))["y"].classes == (
            "ends,",
            "two\nlines, really",
            "x",
        )
    joined = 'kind,a\n"x,1\ny,2\nz",3\nw,4\n'
    assert (len(load(joined, quotes=False)), len(load(joined, quotes=True))) == (4, 2)


@pytest.mark.parametrize("last", ["Total,9", "barn owl,", "\nbarn owl,7", "all,NA"])
def test_a_last_row_that_may_be_data_is_kept(last):
    assert len(load(f"kind,mass\nowl,1\nwren,2\n{last}\n")) == 3


def test_a_footer_is_named_and_can_be_kept():
    text = "kind,mass\nowl,1\nwren,2\nTotal,3\n"
    assert "'Total' on line 4 is skipped" in load(text).notes[0]
    assert len(load(text, footer=False)) == 3


def test_what_passes_a_limit_is_refused(monkeypatch):
    Path("endless.csv.gz").write_bytes(gzip.compress(b"a" * 2**20) * 4000)
    with pytest.raises(onward.UsageError, match="line 1, is over 16 MiB long"):
        onward.load_data("endless.csv.gz")
    with pytest.raises(onward.UsageError, match="over 100,000 columns"):
        load("a," * 100_001)
    monkeypatch.setattr(csv_files, "MAX_CELLS", 10)
    with pytest.raises(onward.UsageError, match="over 10 cells"):
        load("a,b\n" + "1,2\n" * 6)
    monkeypatch.setattr(text_files, "MAX_LINES", 5)
    with pytest.raises(onward.UsageError, match="over 5 lines"):
        load("{}\n" * 6, "t.jsonl")


def test_a_long_column_of_different_values_reads_like_a_short_one():
    values = np.random.default_rng(0).normal(size=70_000).round(9)
    lines = [f"{value};1".replace(".", ",") for value in values]
    assert load("\n".join(["a;b", *lines]), target="a")[:]["y"].tolist() == values.astype("f4").tolist()


def test_partition_columns_are_columns():
    frame = pd.DataFrame(
        {"a": [1.0, 2, 3, 4], "kind": ["a/b c", "a/b c", "star", None], "year": [9, 10, 9, 9]}
    )
    frame.to_parquet("x=1/sky", partition_cols=["kind", "year"])
    Path("x=1/sky/_SUCCESS").touch()
    expected = onward.load_data(frame, target="kind")[:]
    for path in ("x=1/sky", "x=1/sky/*/*/*.parquet"):
        found = onward.load_data(path, target="kind", format="parquet")[:]
        order = found["x"][:, 0].argsort()
        assert found["x"][order].tolist() == expected["x"].tolist() and found["y"][order].tolist() == [
            0,
            0,
            1,
        ]


def test_parquet_parts_may_type_a_column_differently():
    Path("parts").mkdir()
    with pytest.raises(onward.UsageError, match="holds no"):
        onward.load_data("parts", format="parquet")
    pd.DataFrame({"zone": [1, 2]}).to_parquet("parts/0.parquet")
    pd.DataFrame({"zone": ["7A", "1"]}).to_parquet("parts/1.parquet")
    assert onward.load_data("parts", categories="zone")[:]["x"].argmax(1).tolist() == [0, 1, 2, 0]


def test_json_lines_give_what_a_csv_does():
    expected = load(
        "kind,mass,at.town,seen\nowl,1.5,Bern,true\nwren,,Rom,false\nowl,7,,true\n", target="kind"
    )
    text = """\
{"kind": "owl", "mass": 1.5, "at": {"town": "Bern"}, "seen": true}

{"seen": false, "at": {"town": "Rom"}, "kind": "wren", "mass": "NA"}
{"kind": "owl", "mass": 7, "seen": true, "at": null}
"""
    Path("t.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    found = onward.load_data("t.jsonl.gz", target="kind")
    assert found[:]["x"].tolist() == expected[:]["x"].tolist() and found[:]["y"].tolist() == [0, 1, 0]
    with pytest.raises(onward.UsageError, match="line 2, is not valid JSON"):
        load('{"a": 1}\n{"a": \n', "t.jsonl")


def test_json_lines_with_lists_are_fields_unless_training_had_a_table():
    text = '{"x": [1, 2], "a": 4}\n{"x": [3], "a": 1}\n'
    data = load(text, "t.jsonl")
    assert data[0]["x"].tolist() == [1, 2] and data[1]["a"] == 1
    assert later(load("a\n1\n3\n"), text, name="new.jsonl").whole()["x"].tolist() == [[2], [-1]]


@pytest.mark.parametrize(
    ("rows", "repair", "checksum"),
    [
        ("a,1,p\nb,2,q\nTotal,3,p\n", {"footer": False}, "e9fa31de"),
        ("a,1,p\nb,2,null\nc,3,null\n", {"missing": ["null"]}, "a93ebed3"),
        ('"a\t1\tp\nb"\t2\tq\nc\t3\tp\n', {"quotes": True}, "b0493923"),
    ],
)
def test_a_run_of_format_2_that_misread_the_rows_names_the_option_that_gives_them(rows, repair, checksum):
    """The checksums are those that such runs recorded."""
    text = ("name\ta\tkind\n" if "\t" in rows else "name,a,kind\n") + rows
    inputs = [{"name": "a", "mean": 0.0, "std": 1.0, "whole": True, "flagged": False}]
    targets = [{"name": "kind", "categories": ["p", "q"], "numeric": False}]
    encoding = {"reader": "table", "inputs": inputs, "targets": targets, "classes": ["p", "q"], "id": None}
    with pytest.raises(onward.UsageError, match=f"`{next(iter(repair))}"):
        load(text, target="kind").encoded(encoding)
    data = load(text, target="kind", **repair)
    assert len(data.encoded(encoding)) == len(data) and data.format_2_checksum() == checksum
