"""Fine-tunes on text from a config: generating, exporting and being killed, against Transformers and PEFT."""

import csv
import json
import random
import re
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import onward
from tests.adapters.pytorch import families
from tests.crash import killing
from tests.data.text import tiny
from tests.support import logged, near, record_of

CHAT = """\
model: base
lora: {rank: 4, alpha: 8}
loss: onward.losses:Sequence
data:
  train: {path: chats.jsonl, tokenizer: base}
  eval: {val: val.jsonl}
  pack: 128
  batch_size: 2
optimizer: {name: adamw, lr: 2e-2}
generate: {max_new_tokens: 5, metrics: [exact_match, {use: metric.py:length}]}
duration: 12
"""
CLASSIFIER = """\
model: {source: bert, task: text-classification}
loss: onward.losses:Classification
data: {train: {path: labelled.csv, tokenizer: bert, target: size}, batch_size: 4, buckets: 1}
duration: 3
"""
METRIC = "def length(predictions, references):\n    return sum(map(len, predictions))\n"
QUESTIONS = ["What is 3 + 1?", "Hello there, what is the capital of France?", "=1+1"]


def write_project(folder):
    families.build("llama", vocab_size=tiny.VOCABULARY).save_pretrained(folder / "base")
    tiny.save_tokenizer(folder / "base")
    tiny.write_lines(folder / "chats.jsonl", tiny.sums(40))
    tiny.write_lines(folder / "val.jsonl", tiny.sums(5))
    (folder / "config.yaml").write_text(CHAT)
    (folder / "metric.py").write_text(METRIC)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path)
    return tmp_path


def greedy(model, tokenizer, question, limit):
    """One prompt at a time, with neither padding nor a cache."""
    tokens = tokenizer.apply_chat_template(tiny.chat(question), add_generation_prompt=True)["input_ids"]
    answer = []
    for _ in range(limit):
        token = model(torch.tensor([tokens + answer])).logits[0, -1].argmax().item()
        if token in tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"]):
            break
        answer.append(token)
    return tokenizer.decode(answer, skip_special_tokens=True)


def logits_of(trainer, tokens):
    padded = trainer.predict({"x": tokens}, lambda model, batch: model(batch["x"]).logits)
    return padded[:, : tokens.shape[1]]


def rows_of(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_chat_run_generates_and_exports_what_transformers_and_peft_do(folder, onward_cli):
    onward_cli("train", "config.yaml", "--out", "run")
    onward_cli("export", "run", "--what", "adapter", "--out", "adapter")
    onward_cli("export", "run", "--what", "hub", "--out", "hub")
    adapted = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "adapter")
    merged = hf.AutoModelForCausalLM.from_pretrained("hub")
    tokenizer = hf.AutoTokenizer.from_pretrained("hub")
    trainer = onward.load_run("run")
    tokens = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(2, 9))
    own = logits_of(trainer, tokens)
    for model in (adapted, merged):
        np.testing.assert_allclose(model(torch.tensor(tokens)).logits.detach(), own, atol=1e-4)
    with adapted.disable_adapter():
        assert np.abs(adapted(torch.tensor(tokens)).logits.detach().numpy() - own).max() > 0.1
    np.testing.assert_allclose(
        onward.load_weights("run")["model/layers/0/mlp/up_proj/weight"],
        merged.model.layers[0].mlp.up_proj.weight.detach(),
        atol=1e-6,
    )

    expected = [greedy(adapted, tokenizer, question, 5) for question in QUESTIONS]
    assert any(expected) and trainer.generate(QUESTIONS, max_new_tokens=5) == expected
    tiny.write_lines(Path("new.jsonl"), [{"id": f"q{n}", "prompt": text} for n, text in enumerate(QUESTIONS)])
    onward_cli("predict", "run", "new.jsonl", "--out", "answers.jsonl")
    rows = [json.loads(line) for line in Path("answers.jsonl").read_bytes().splitlines()]
    assert [(row["id"], row["completion"]) for row in rows] == list(
        zip(["q0", "q1", "q2"], expected, strict=True)
    )
    onward_cli("predict", "run", "new.jsonl", "generate.max_new_tokens=1", "--out", "answers.csv")
    assert rows_of("answers.csv")[2]["prompt"] == "'=1+1"
    assert ".jsonl" in onward_cli("predict", "run", "new.jsonl", "--out", "answers.npy", code=2).err

    chats = [row["messages"] for row in tiny.sums(5)]
    answers = [greedy(adapted, tokenizer, chat[0]["content"], 5) for chat in chats]
    matches = np.mean(
        [answer.strip() == chat[1]["content"] for answer, chat in zip(answers, chats, strict=True)]
    )
    for metrics in (logged("run")[-1], json.loads(onward_cli("eval", "run", "--json").out)):
        assert metrics["val/length"] == sum(map(len, answers))
        assert metrics["val/exact_match"] == near(matches)
    samples = json.loads(Path("run/texts.jsonl").read_bytes().splitlines()[-1])
    assert f"Generated: {answers[0]}\nExpected: 1" in samples["val/samples"]

    sampled = [
        trainer.generate(QUESTIONS, do_sample=True, temperature=5.0, max_new_tokens=5) for _ in range(2)
    ]
    assert sampled[0] == sampled[1] != expected


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["false", "2"])
def test_an_exported_classifier_has_its_labels_and_the_runs_logits(lora, folder, onward_cli):
    families.build("bert", vocab_size=tiny.VOCABULARY).bert.save_pretrained("bert")
    tiny.save_tokenizer("bert", kind="encoder")
    rows = [f"{'Hello ' * n}there,{('short', 'medium', 'long')[n // 4]}" for n in range(12)]
    Path("labelled.csv").write_text("\n".join(["text,size", *rows]))
    Path("classifier.yaml").write_text(CLASSIFIER)
    onward_cli("train", "classifier.yaml", f"lora={lora}", "--out", "run")
    own = onward.load_run("run").predict(["Hello there"])

    onward_cli("export", "run", "--what", "hub", "--out", "hub")
    models = [hf.AutoModelForSequenceClassification.from_pretrained("hub")]
    assert models[0].config.id2label == {0: "long", 1: "medium", 2: "short"}
    if lora == "false":
        assert (
            "--what hub" in onward_cli("export", "run", "--what", "adapter", "--out", "adapter", code=2).err
        )
    else:
        onward_cli("export", "run", "--what", "adapter", "--out", "adapter")
        base = hf.AutoModelForSequenceClassification.from_pretrained("bert", num_labels=3)
        models.append(peft.PeftModel.from_pretrained(base, "adapter"))
    tokens = hf.AutoTokenizer.from_pretrained("hub")("Hello there", return_tensors="pt")["input_ids"]
    for model in models:
        np.testing.assert_allclose(model(input_ids=tokens).logits.detach(), own, atol=1e-5)

    assert "--overwrite" in onward_cli("export", "run", "--what", "hub", "--out", "hub", code=2).err
    onward_cli("export", "run", "--what", "hub", "--out", "hub", "--overwrite")
    Path("hub/notes.txt").write_text("mine")
    assert (
        "other files"
        in onward_cli("export", "run", "--what", "hub", "--out", "hub", "--overwrite", code=2).err
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generate.metrics=bleu", "there is no metric 'bleu'"),
        ("generate.temprature=2", "Did you mean 'temperature'?"),
        ("generate.temperature=2", "Set do_sample"),
        ("data.eval=null", "there are none"),
        ("data.eval.val=plain.jsonl", "has no expected answers"),
        ("early_stopping={metric: val/exact_mach, mode: max}", "val/exact_match"),
    ],
)
def test_mistakes_in_generating_show_before_training(override, message, folder, onward_cli):
    tiny.write_lines(Path("plain.jsonl"), [{"text": "Hello there"}] * 3)
    assert message in onward_cli("train", "config.yaml", override, "--out", "run", code=2).err
    assert not list(Path().glob("run/checkpoints/*"))


def test_another_kind_of_model_is_told_to_sample_by_itself():
    with pytest.raises(onward.UsageError, match="own sampling loop"):
        tiny.make_trainer().generate(["Hello"])


@pytest.mark.slow
@pytest.mark.real_compiler
def test_a_chat_run_killed_five_times_ends_like_its_twin_and_peft_loads_it(folder, onward_cli):
    overrides = [
        "duration=240",
        "lora.dropout=0.1",
        "eval.every=20",
        "checkpoint.every=7",
        "generate.do_sample=true",
    ]
    config = folder / "config.yaml"
    expected = killing.run_to_the_end(folder / "twin", *overrides, config=config)
    rng = random.Random(0)
    for aim in ("saving", "evaluating", "compiling", "saving", "evaluating"):
        assert killing.kill(killing.train(folder / "run", *overrides, config=config), aim, rng)
    assert killing.run_to_the_end(folder / "run", *overrides, config=config) == expected
    assert Path("run/texts.jsonl").read_bytes() == Path("twin/texts.jsonl").read_bytes()
    onward_cli("export", "run", "--what", "adapter", "--out", "adapter")
    adapted = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "adapter")
    tokens = np.arange(12).reshape(2, 6)
    own = logits_of(onward.load_run("run"), tokens)
    np.testing.assert_allclose(adapted(torch.tensor(tokens)).logits.detach(), own, atol=1e-3)


@pytest.mark.slow
def test_the_first_twenty_losses_are_those_of_transformers_trainer(folder, onward_cli):
    """Each batch is the whole dataset, so that both see the same ones. Only Onward packs it."""
    chats = tiny.sums(6)
    tiny.write_lines(Path("chats.jsonl"), chats)
    overrides = ["data.pack=512", "data.batch_size=1", "duration=20", "log.every=1", "optimizer.clip=1.0"]
    overrides += ["optimizer.weight_decay=0", "optimizer.lr=3e-3", "generate=false"]
    onward_cli("export", "config.yaml", *overrides, "--what", "adapter", "--out", "start")
    onward_cli("train", "config.yaml", *overrides, "--out", "run")
    assert record_of("run")["steps_per_epoch"] == 1

    tokenizer = hf.AutoTokenizer.from_pretrained("base", pad_token="<unk>")
    examples = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat["messages"][:1], add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.apply_chat_template(chat["messages"])["input_ids"][:-1]
        examples.append({"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]})
    base = hf.AutoModelForCausalLM.from_pretrained("base")
    model = peft.PeftModel.from_pretrained(base, "start", is_trainable=True)
    settings = {"max_steps": 20, "learning_rate": 3e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
    arguments = hf.TrainingArguments("theirs", **settings, save_strategy="no", report_to="none", use_cpu=True)
    trainer = hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), examples)
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    ours = [row["train/loss"] for row in logged("run") if "train/loss" in row]
    assert len(ours) == 20 and ours[-1] < 0.8 * ours[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.real_compiler
def test_a_real_model_from_the_hub_learns_to_complete_prompts(folder, onward_cli):
    name = "distilbert/distilgpt2"
    colours = ["red", "green", "blue", "black", "white", "brown", "pink", "yellow"]
    rows = [{"prompt": f"The door is {colour}. Colour:", "completion": f" {colour}"} for colour in colours]
    tiny.write_lines(Path("chats.jsonl"), rows)
    tiny.write_lines(Path("val.jsonl"), rows)
    overrides = [f"model=hf://{name}", f"data.train.tokenizer=hf://{name}", "optimizer.lr=3e-3"]
    onward_cli(
        "train", "config.yaml", *overrides, "data.pack=48", "eval.every=20", "duration=20", "--out", "run"
    )
    assert logged("run")[-1]["val/exact_match"] == 1
    onward_cli("export", "run", "--what", "adapter", "--out", "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    tokenizer = hf.AutoTokenizer.from_pretrained("adapter")
    prompt = tokenizer("The door is purple. Colour:", return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == " purple<|endoftext|>"


@pytest.mark.slow
@pytest.mark.parametrize(("template", "family"), [("chat", "llama"), ("text", "bert")])
def test_a_template_trains_and_predicts(template, family, folder, onward_cli):
    families.build(family, vocab_size=tiny.VOCABULARY).save_pretrained("tiny")
    tiny.save_tokenizer("tiny", kind="decoder" if template == "chat" else "encoder")
    commands = onward_cli("init", "project", "--template", template).err.splitlines()[-3:]
    config = Path("project/config.yaml")
    config.write_text(re.sub(r"hf://[\w/-]+", "../tiny", config.read_text()))
    for command in commands:
        onward_cli(*command.split()[1:])
    rows = rows_of("predictions.csv")
    assert len(rows) == {"chat": 80, "text": 200}[template]
    assert {"chat": "completion", "text": "sentiment"}[template] in rows[0]
