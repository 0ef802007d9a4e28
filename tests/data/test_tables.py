import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import onward
from tests.support import near

CLEAN = """\
kind,town,mass,length,seen
owl,Zürich,1250.5,0.25,true
=crow,"Bern, Mitte",NA,1.125,false
owl,Zürich,980,-3,true
=crow,,12000,4.5,false
"""


def arrays(data, **options):
    source = onward.load_data(data, **options)
    fields = source.encoded(source.own_encoding()).whole()
    return {name: rows.tolist() for name, rows in fields.items()}


def standard(values):
    values = np.array(values, float)
    return np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values))


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    return tmp_path / "clean.csv"


def test_numbers_are_standardised_text_is_one_hot_and_gaps_are_flagged(clean):
    found = arrays(clean, target="kind")
    mass = [1250.5, np.nan, 980, 12000]
    columns = [
        standard([0.25, 1.125, -3, 4.5]),
        standard(mass),
        np.isnan(mass),
        [1, -1, 1, -1],
        [0, 1, 0, 0],
        [1, 0, 1, 0],
    ]
    assert np.array(found["x"]) == near(np.transpose(columns), abs=1e-6) and found["y"] == [1, 0, 1, 0]
    assert onward.data_spec(onward.load_data(clean, target="kind"))["y"].classes == ("=crow", "owl")
    assert arrays(clean, target="mass", drop="town", id="kind")["y"] == [1250.5, 980, 12000]
    assert arrays(clean, target="length", categories="length")["y"] == [1, 2, 0, 3]


GERMAN = """\
kind;town;mass;length;seen
owl;Zürich;1.250,5;0,25;TRUE
=crow;Bern, Mitte;;1,125;FALSE
owl;Zürich;980;-3;TRUE
=crow;#N/A;12.000;4,5;FALSE
"""
FORMS = {
    "semicolons and decimal commas": GERMAN.encode(),
    "a hint, and Windows-1252": ("sep=;\n" + GERMAN).replace("\n", "\r\n").encode("cp1252"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": GERMAN.replace(";", "\t").encode("utf-16"),
    "old line ends": CLEAN.replace("\n", "\r").encode(),
    "blank rows": CLEAN.replace("\nowl", "\n\n,,,,\n  \nowl").encode(),
    "a title": ("Birds, as counted\n\n" + CLEAN).encode(),
    "a padded title": ("Birds;;;;\nExported;2024;;;\n;;;;\n" + GERMAN).encode(),
    "stray spaces": GERMAN.replace(";", " ; ").replace("\n", "\xa0\n").encode(),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("12000", '"12,000"').encode(),
    "an empty last column": CLEAN.replace("\n", ",\n").encode(),
    "pandas's index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())).encode(),
    "a repeated header": CLEAN.replace("\n=crow,,", "\nkind,town,mass,length,seen\n=crow,,").encode(),
    "accents apart": CLEAN.replace("ü", "u\u0308", 1).encode(),
    "a footer": (CLEAN + "\nCounted in May, by hand\n© The bird society\n").encode(),
    "a padded footer": (GERMAN + "Source: the bird society;;;;\n").encode(),
    "a total": (CLEAN + "Total,,14230.5,2.875,\n").encode(),
    "R's row names": "".join(
        f'"{i}",{line}\n' if i else '"' + line.replace(",", '","') + '"\n'
        for i, line in enumerate(CLEAN.splitlines())
    ).encode(),
    "spaces before quotes": CLEAN.replace(',"', ', "').encode(),
    "some trailing delimiters": CLEAN.replace("true", "true,,").encode(),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_gives_the_same_arrays_however_it_was_saved(form, clean):
    (other := clean.with_name("OTHER.CSV")).write_bytes(FORMS[form])
    assert arrays(other, target="kind") == arrays(clean, target="kind")
    assert arrays(other) == arrays(clean)


def test_a_trainer_reads_frames_as_it_was_trained_also_after_a_warm_start(tmp_path):
    frame = pd.DataFrame({"id": 2**60 + np.arange(4), "mass": [1.0, 3, 1, 3], "age": [0.5, 1, 2, 3]})
    trainer, other = (
        onward.Trainer({"w": 0.0}, lambda m, b: m["w"] + b["y"], onward.optimizer("sgd")) for _ in "12"
    )
    trainer.fit(onward.load_data(frame, target="age"), batch_size=2, duration=1, out=tmp_path, verbose=0)
    other.warm_start(tmp_path)
    assert other.predict(pd.DataFrame({"mass": [12.0]}), lambda model, batch: batch["x"]).tolist() == [[10]]
    assert trainer.evaluate_examples(frame)["id"].tolist() == [str(2**60 + i) for i in range(4)]
    with pytest.raises(onward.UsageError, match="has the target mass, but the training data's target is age"):
        trainer.evaluate(onward.load_data(frame, target="mass"))


def test_categories_that_look_alike_are_pointed_out(clean):
    clean.write_text(CLEAN.replace("owl", "Owl.", 1), encoding="utf-8")
    source = onward.load_data(clean, target="kind")
    assert (
        "'Owl.' and 'owl' in kind look alike, but count as two categories"
        in source.encoded(source.own_encoding()).notes
    )


def test_parquet_and_a_frame_give_what_the_csv_does(clean, tmp_path):
    frame, expected = pd.read_csv(clean), arrays(clean, target="kind")
    (tmp_path / "parts").mkdir()
    frame.astype({"town": "category"}).iloc[:2].to_parquet(tmp_path / "parts/0.parquet")
    frame.astype({"town": "category"}).iloc[2:].to_parquet(tmp_path / "parts/1.parquet")
    for data in (frame, frame.convert_dtypes(), tmp_path / "parts", tmp_path / "parts/*.parquet"):
        assert arrays(data, target="kind") == expected


def test_a_frame_or_a_parquet_file_of_lists_is_fields_as_they_are(tmp_path):
    frame = pd.DataFrame({"x": [[1, 2], [3]], "y": [0.5, 1.5], "id": ["a", "b"]})
    frame.to_parquet(tmp_path / "rows.parquet")
    trainer = onward.Trainer(
        {"w": 0.0}, lambda model, batch: batch["x"].sum(1) * batch["y"] + batch["x_mask"].sum(1)
    )
    for data in (frame, tmp_path / "rows.parquet"):
        table = trainer.evaluate_examples(data)
        assert (table["id"].tolist(), table["loss"].tolist()) == (["a", "b"], [3.5, 5.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("kind,mass\n", "no examples"),
        ("kin,mass\na,1\n", "no column 'kind'. Did you mean 'kin'"),
        ("kind,mass,mass\na,1,2\n", "two columns named 'mass'"),
        ("kind,mass\na,1\nb,2,5\n", "line 3, has 3 cells, but the header has 2"),
        ("kind,mass,age\na,1,2\nSource: us\nb,2,3\n", "line 3, has 1 cells"),
        ("kind,mass,age\na,1,2\nb,2,3\n\nbarn owl,4\n", "line 5, has 2 cells"),
        ('kind,mass\n"a\nb",1\n\nc,2,\nd,3 kg\ne,4\n', "also '3 kg' on line 6"),
        ("kind,mass\na,1,5\nb,2,5\n", "line 2, has 3 cells"),
        (
            'kind,mass\n"a,1\nb,2\nc",3\nd,4\n',
            "line 2, opens a quote that joins several rows.*`quotes: false`",
        ),
        ('kind,mass\na,1\nb,"2\nc,3\n', "line 3, opens a quote"),
        ("kind,mass\na,1\nb,2\n\nc,3 kg\n", "numbers in 'mass', but also '3 kg' on line 5"),
        ("kind,mass\na,1\nb,2\nc,inf\n", "also 'inf' on line 4"),
        ("kind,mass\na,12%\nb,0.5\nc,7%\n", "amounts in % in 'mass', but also '0.5' on line 3"),
        ("kind,cost\na,$12\nb,£7\n", "amounts in . in 'cost', but also '£7' on line 3"),
        ("kind,cost\na,1.200 €\nb,700 €\n", "decimal mark is ambiguous"),
        ("kind,day\na,01/02/2024\nb,03/02/2024\n", "'01/02/2024' on line 2.*`date_order` to dmy or mdy"),
        ("kind,day\na,13/02/2024\nb,02/13/2024\nc,14/02/2024\n", "'02/13/2024' on line 3.*order dmy"),
        ("kind,day\na,2024-02-01\nb,2024-02-30\nc,2024-03-01\n", "also '2024-02-30' on line 3"),
        ("kind,mass\n2024-01-31,1\n2024-02-01,2\n", "has dates in the target"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "no column 'kind'.*no header.*`columns`"),
        ("kind\tmass\na\t1,234\nb\t2\n", "decimal mark is ambiguous"),
        ("kind;mass\na;1,5\nb;2.5\n", "decimal mark is ambiguous"),
        (
            "kind,name\n" + "".join(f"a,n{i}\n" for i in range(99)),
            "99 different text values in 'name'.*`drop`, `id`",
        ),
        ("PK\x03\x04", "is a spreadsheet"),
    ],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(onward.UsageError, match=message):
        arrays(tmp_path / "bad.csv", target="kind")


CONFIG = """\
duration: 60
model: model.py:build
loss: onward.losses:Classification
data:
  train: {path: birds.csv, target: kind, drop: flock}
  split: {val: 0.25, by: flock}
  batch_size: 16
optimizer: {lr: 0.1}
"""
MODEL = """\
from flax import nnx

def build(spec, rngs):
    return nnx.Linear(spec["x"].shape[0], len(spec["y"].classes), rngs=rngs)
"""


@pytest.mark.slow
def test_a_run_answers_raw_rows_with_class_names_from_what_its_training_rows_taught(
    onward_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    mass = np.random.default_rng(0).normal(1000, 100, 80).round()
    birds = {
        "id": range(80),
        "kind": np.where(mass > 1000, "owl", "=crow"),
        "mass": mass,
        "flock": np.arange(80) // 10,
    }
    frame = pd.DataFrame(birds | {"town": ["a", "b", None, "a"] * 20})
    frame.to_csv("birds.csv", index=False)
    Path("config.yaml").write_text(CONFIG), Path("model.py").write_text(MODEL)
    said = onward_cli("train", "config.yaml", "--out", "run").err
    assert said.count("training mean, and missing categories are encoded as all zeros: 20 in town") == 1

    assert (
        json.loads(onward_cli("eval", "run", "--json", "--per-example", "val.csv").out)["val/accuracy"] > 0.9
    )
    held_out = pd.read_csv("val.csv")["id"]
    assert len(held_out) == 20 and len(set(held_out // 10)) == 2
    training = np.delete(mass, held_out)

    Path("birds.csv").unlink()
    Path("new.csv").write_text("TOWN;note;Mass;id\nb;x;1.300,5;@first\nelsewhere;y;700;second\n;z;;third\n")
    said = onward_cli("predict", "run", "new.csv", "--out", "out.csv").err
    assert "in the training data are encoded as all zeros: 1 in town, such as 'elsewhere' on line 3" in said
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["id", "kind", "score_=crow", "score_owl", "probability_=crow", "probability_owl"]
    assert [row[:2] for row in rows[:2]] == [["'@first", "owl"], ["second", "'=crow"]]
    weights = onward.load_weights("run")
    x = np.array([[(1300.5 - training.mean()) / training.std(), 0, 1], [0, 0, 0]])
    assert np.array([rows[0][2:4], rows[2][2:4]], float) == near(
        x @ weights["kernel"] + weights["bias"], abs=1e-5
    )

    Path("other.csv").write_text("kind,mass,town\nowl,1300,a\nowel,900,b\n")
    refusal = onward_cli("eval", "run", "data.split=null", "data.eval.test=other.csv", code=2).err
    assert "'owel' on line 3 of other.csv" in refusal and "Did you mean 'owl'" in refusal
    Path("new.csv").write_text("town\na\n")
    assert "no column 'mass'" in onward_cli("predict", "run", "new.csv", "--out", "out.csv", code=2).err


def test_a_new_category_is_pointed_out_once_from_python(tmp_path, capsys):
    (tmp_path / "train.csv").write_text("town,price\n" + "Ayr,1\nEly,2\n" * 4)
    (tmp_path / "new.csv").write_text("town\nRye\n")
    trainer = onward.Trainer(
        {"w": np.zeros(2)}, lambda model, batch: batch["x"] @ model["w"], onward.optimizer("sgd")
    )
    trainer.fit(onward.load_data(tmp_path / "train.csv", target="price"), batch_size=4, duration=1, verbose=0)
    for _ in range(2):
        assert trainer.predict(tmp_path / "new.csv", lambda model, batch: batch["x"]).tolist() == [[0, 0]]
    assert capsys.readouterr().err.count("'Rye'") == 1


@pytest.mark.parametrize(("header", "is_suggested"), [("bill_mm", False), ("bill_mm,tail_m", True)])
def test_a_later_file_that_lacks_a_column_is_not_told_to_use_another_feature(header, is_suggested, tmp_path):
    (tmp_path / "train.csv").write_text("bill_mm,tail_mm,y\n1,2,3\n4,5,6\n")
    (tmp_path / "new.csv").write_text(f"{header}\n{','.join('1' for _ in header.split(','))}\n")
    encoding = onward.load_data(tmp_path / "train.csv", target="y").own_encoding()
    with pytest.raises(onward.UsageError, match="no column 'tail_mm', which the training data has") as error:
        onward.load_data(tmp_path / "new.csv").encoded(encoding, labelled=False)
    assert "bill_mm" not in str(error.value)
    assert ("Did you mean 'tail_m'" in str(error.value)) == is_suggested
