"""Training on text and packed rows: against PyTorch, after an interruption, and from a config."""

import json
import shutil

import numpy as np
import pytest
import torch

import onward
from tests.adapters.pytorch.families import llama
from tests.data.text import tiny
from tests.data.text.tiny import chat, make_trainer, save_tokenizer, sums, write_lines
from tests.support import near, same_bits, state_of

MODEL = """
from flax import nnx

class Bigrams(nnx.Module):
    def __init__(self, rngs):
        self.table = nnx.Embed(400, 400, rngs=rngs)

    def __call__(self, x, segments=None):
        return self.table(x)
"""
CONFIG = """
model: model.py:Bigrams
loss: onward.losses:Sequence
data:
  train: {path: chats.jsonl, tokenizer: tokenizer}
  eval: {val: chats.jsonl}
  batch_size: 2
optimizer: adam
duration: 2 steps
"""


@pytest.mark.slow
def test_packed_rows_give_the_loss_and_the_gradient_of_each_example_alone(tmp_path):
    save_tokenizer(tmp_path)
    data = onward.load_data(sums(5), tokenizer=tmp_path)
    torch.manual_seed(0)
    model = llama(vocab_size=tiny.VOCABULARY)
    trainer = onward.Trainer(model, onward.losses.Sequence(), onward.optimizer("sgd", 1.0, momentum=0.0))
    [row] = trainer.fit(data, batch_size=2, pack=160, duration="1 epoch", verbose=0)

    losses = []
    for index in range(len(data)):
        x, y, mask = (torch.tensor(data[index][name].tolist()) for name in ("x", "y", "mask"))
        losses.append(torch.nn.functional.cross_entropy(model(x[None]).logits[0], y, reduction="none")[mask])
    loss = torch.cat(losses).mean()
    loss.backward()
    assert row["train/loss"] == near(loss.item())
    for before, after in zip(model.parameters(), trainer.model.parameters(), strict=True):
        np.testing.assert_allclose((before - after).detach(), before.grad, atol=2e-5)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("pack", [None, 128])
def test_a_resumed_run_has_the_same_bits(tmp_path, pack, workers):
    save_tokenizer(tmp_path / "tokenizer")
    file = write_lines(tmp_path / "chats.jsonl", sums(20))

    def fit(out, duration, tokenizer="tokenizer", **options):
        data = onward.load_data(file, tokenizer=tmp_path / tokenizer)
        trainer = make_trainer()
        options |= {"out": tmp_path / out, "eval": {"val": file}, "pack": pack, "verbose": 0}
        trainer.fit(data, batch_size=2, duration=duration, **options)
        return state_of(trainer)

    twin = fit("twin", 13)
    fit("run", 3)
    (tmp_path / "tokenizer").rename(tmp_path / "moved")
    assert same_bits(fit("run", 13, "moved", workers=workers), twin)
    save_tokenizer(tmp_path / "moved", tiny.CHATML + "{# changed #}")
    with pytest.raises(onward.UsageError, match=r"data\.train\.\(checksum\)"):
        fit("run", 14, "moved")


@pytest.fixture
def config(tmp_path):
    folder = tmp_path / "project"
    save_tokenizer(folder / "tokenizer")
    write_lines(folder / "chats.jsonl", [{"messages": chat("⟦a⟧\x1b[2J\u202e", f"b{n}")} for n in range(8)])
    (folder / "model.py").write_text(MODEL)
    (folder / "config.yaml").write_text(CONFIG)
    return folder / "config.yaml"


def test_inspect_marks_the_counted_tokens(config, onward_cli):
    shown = onward_cli("inspect", config).out
    assert "user\\n\\u27e6a\\u27e7\\x1b[2J\\u202e<|im_end|>\\n<|im_start|>assistant\\n⟦b" in shown
    assert shown.count("<|im_end|>⟧\\n\n") == 2
    found = json.loads(onward_cli("inspect", config, "data.pack=256", "--json").out)
    answers = [piece["text"] for each in found["text"] for piece in each["pieces"] if piece["counted"]]
    assert sorted(answers) == [f"b{n}<|im_end|>" for n in range(8)]
    assert found["packing"]["rows"] == 2
    assert (
        "Packing: 8 examples fill 2 rows of 256 tokens" in onward_cli("inspect", config, "data.pack=256").out
    )


def test_a_config_trains_evaluates_and_keeps_to_its_tokenizer(config, onward_cli, tmp_path):
    run = tmp_path / "run"
    onward_cli("train", config, "data.pack=128", "--out", run)
    packed = json.loads(onward_cli("eval", run, "--json").out)
    table = onward.load_run(run).evaluate_examples(config.parent / "chats.jsonl")
    assert packed["val/loss"] == near(table["loss"].mean())
    shutil.rmtree(config.parent / "tokenizer")
    save_tokenizer(config.parent / "tokenizer", tiny.GEMMA)
    assert "has changed since the model was trained" in " ".join(onward_cli("eval", run, code=2).err.split())
