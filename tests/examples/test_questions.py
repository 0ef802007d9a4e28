"""The two examples on TREC, with tiny models in the place of the Hub's."""

import importlib.util
import sys

import pytest

from tests.support import ROOT, finish, logged, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs PEFT")]


@pytest.mark.parametrize(
    ("name", "family", "metric"),
    [("chat", "llama", "test/exact_match"), ("text_classification", "bert", "test/accuracy")],
)
def test_the_config_and_its_twin_in_transformers_run(name, family, metric, onward_cli, tmp_path):
    from tests.adapters.pytorch import families
    from tests.data.text import tiny

    model = tmp_path / "model"
    built = families.build(family, vocab_size=tiny.VOCABULARY)
    (built if name == "chat" else built.bert).save_pretrained(model)
    tokenizer = tiny.save_tokenizer(model, kind="decoder" if name == "chat" else "encoder")
    tokenizer.pad_token = "<unk>"
    tokenizer.save_pretrained(model)
    (tmp_path / "trec").mkdir()
    lines = "LOC:city Where is Paris ?\nHUM:ind Who is Hugo ?\n" * 40
    for file in ("train_5500.label", "TREC_10.label"):
        (tmp_path / "trec" / file).write_text(lines)

    folder = ROOT / "examples" / name
    keys = ["model.source", "data.train.tokenizer", "data.eval.test.tokenizer"]
    overrides = [f"{key}={model}" for key in keys]
    onward_cli("train", folder / "config.yaml", *overrides, "--data-dir", tmp_path, "--out", tmp_path / "run")
    assert 0 <= logged(tmp_path / "run")[-1][metric] <= 1
    script = folder / "with_transformers.py"
    out, _ = finish(start(sys.executable, script, "--model", model, "--data-dir", tmp_path))
    assert out.splitlines()[-1].startswith(metric)
