import json

import jax
import numpy as np
import pytest
from flax import nnx

from tests.support import logged

TEXT = "ROMEO:\nO, señor, the quick brown fox jumps over the lazy dog.\n" * 100


def test_windows_are_shifted_by_one_and_the_parts_share_no_byte(example, tmp_path):
    (tmp_path / "input.txt").write_bytes(bytes(range(200)))
    train, val = (example("language_model/data").shakespeare(part, 8, tmp_path) for part in ("train", "val"))
    assert (train["y"] == train["x"] + 1).all() and (train["x"].min(), train["y"].max()) == (0, 179)
    assert val["y"].ravel().tolist() == list(range(181, 197))


@pytest.mark.slow
def test_no_position_sees_a_later_one(example):
    model = example("language_model/model").GPT(layers=2, heads=2, width=8, context=6, rngs=nnx.Rngs(0))
    one, other = jax.jit(lambda text: model(text))(np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 5, 6]]))
    assert np.isclose(one, other, atol=1e-6).all(-1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.real_compiler
@pytest.mark.slow
def test_the_command_learns_a_text_and_samples_it(run_example, tmp_path, onward_cli):
    (tmp_path / "data/shakespeare").mkdir(parents=True)
    (tmp_path / "data/shakespeare/input.txt").write_text(TEXT, "utf-8")
    run, _ = run_example(
        "language_model", "duration=400", "model.layers=1", "model.width=32", "optimizer.lr=1e-2"
    )
    assert logged(run)[-1]["val/loss"] < 0.1
    assert json.loads((run / "texts.jsonl").read_text())["sample"].startswith(TEXT[:20])
    onward_cli("export", run, "--what", "train-step", "--platform", "tpu", "--out", tmp_path / "step")
    assert (tmp_path / "step/step.jaxexport").exists()
