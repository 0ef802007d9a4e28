import functools
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import onward
from tests.examples import made_up
from tests.examples.conftest import EXAMPLES
from tests.support import assert_close, finish, logged, start


@pytest.fixture
def folder(tmp_path):
    made_up.pendigits(tmp_path / "data/pendigits")
    return tmp_path / "data"


def test_unipen_is_read_however_it_was_saved_and_damage_is_named(example, tmp_path):
    read = example("handwriting/data").read_unipen
    text = '.SEGMENT DIGIT 0 ? "7"\n.COMMENT 7 12 3\n.PEN_DOWN\n 1  2\n 3 4 \n.PEN_UP\n'
    text += ".DT 100\n\n.PEN_DOWN\n5\t6\n.PEN_UP"
    for name, content in [("plain", text), ("windows", "\ufeff" + text.replace("\n", "\r\n"))]:
        (tmp_path / name).write_bytes(content.encode())
        [sample] = read(tmp_path / name)
        assert (sample["x"].tolist(), sample["y"], sample["writer"]) == (
            [[1, 2, 0], [3, 4, 1], [5, 6, 1]],
            7,
            12,
        )
    for name, content, problem in [
        ("bad", text.replace("3 4", "3 x"), "line 5"),
        ("packed", "\x1f", "unpacked"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(onward.UsageError, match=problem):
            read(tmp_path / name)


def test_no_writer_is_in_training_and_validation(example, folder):
    digits = example("handwriting/data").digits
    train, val, both = (
        {each["writer"] for each in digits(part, folder)} for part in ("train", "val", "train+val")
    )
    assert train and val and not train & val and train | val == both


@pytest.mark.parametrize("part", ["train", "test"])
def test_a_lines_labels_decode_to_its_text(part, example, folder):
    decode = example("handwriting/decoding").decode
    for line in example("handwriting/data").lines(part, 30, folder):
        outputs = {
            "character": np.eye(10)[line["character"]],
            "end": line["end"] - 0.5,
            "word": line["word"] - 0.5,
        }
        padded = {name: np.concatenate([rows, np.ones_like(rows)])[None] for name, rows in outputs.items()}
        assert decode(padded | {"length": [len(line["x"])]}) == [line["text"]]
        del padded["word"]
        assert decode(padded | {"length": [len(line["x"])]}) == [line["text"].replace(" ", "")]


def test_the_edit_distance_is_its_definition(example):
    @functools.cache
    def defined(a, b):
        if not a or not b:
            return len(a + b)
        return min(defined(a[1:], b) + 1, defined(a, b[1:]) + 1, defined(a[1:], b[1:]) + (a[0] != b[0]))

    rng, distance = np.random.default_rng(0), example("handwriting/decoding").edit_distance
    for _ in range(200):
        a, b = ("".join(rng.choice(list("12 "), rng.integers(8))) for _ in range(2))
        assert distance(a, b) == defined(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("directions", [None, 1, 2], ids=["digit", "forward", "both ways"])
def test_padding_changes_no_output(directions, example):
    models, rngs = example("handwriting/model"), nnx.Rngs(0)
    model = models.LineReader(4, 2, directions, True, rngs) if directions else models.DigitReader(4, 2, rngs)
    model.eval()
    ink, call = (
        np.random.default_rng(0).normal(size=(1, 9, 3)),
        jax.jit(lambda model, *inputs: model(*inputs)),
    )
    alone, padded = call(model, ink[:, :5], np.ones((1, 5), bool)), call(model, ink, np.arange(9)[None] < 5)
    assert_close(alone, jax.tree.map(lambda rows: rows[:, :5], padded) if directions else padded)


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_learns_to_read_and_predict_takes_raw_ink(run_example, example, folder, onward_cli):
    short = "duration=300", "data.buckets=1", "data.batch_size=16", "model.layers=1", "model.width=16"
    runs, scores = run_example("handwriting", *short, "optimizer.lr=2e-2", "optimizer.schedule.factor=0.95")
    assert logged(runs / "digits_all_writers")[-1]["test/accuracy"] > 0.4
    rate = logged(runs / "lines")[-1]["test/character_error_rate"]
    assert rate < 0.6 and f"test/character_error_rate {rate:.2%}" in scores

    ink = example("handwriting/data").lines("test", 1, folder)[0]["x"]
    onward.save_data(folder / "ink.npz", {"x": [ink, ink * [7, 7, 1] + [-900, 40, 0], ink[:1]]})
    onward_cli("predict", runs / "lines", folder / "ink.npz", "--out", folder / "read.npz")
    out, _ = finish(start(sys.executable, EXAMPLES / "handwriting/decoding.py", folder / "read.npz"))
    text, on_another_tablet, dot = out.splitlines()
    assert text == on_another_tablet and len(text) > 1 == len(dot)
