"""Text in each form and file format, its cache, and reading later data like the training data."""

import concurrent.futures
import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import onward
from onward.data.text import records, tokenizing
from tests.data.text import tiny
from tests.data.text.tiny import (
    chat,
    counted_texts,
    make_trainer,
    save_tokenizer,
    sums,
    tokens_of,
    write_lines,
)

TEXTS = ["NA", "null", ' a "b", c; d', "one, 1\ntwo, 2\nthree, 3", "é🙂\u2028x", "007", "a;b", "Total"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/onward/text"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tokenizer"


@pytest.fixture
def tokenizer(folder):
    return save_tokenizer(folder)


def save(rows, path):
    frame = pd.DataFrame(rows)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix in (".csv", ".tsv"):
        frame = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
        frame.to_csv(path, index=False, sep="," if path.suffix == ".csv" else "\t")
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_lines(path, rows).read_bytes()))
    else:
        write_lines(path, rows)
    return path


def notes_of(data):
    return " ".join(data.encoded(data.own_encoding()).notes)


FILES = ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.csv", "a.tsv"]


@pytest.mark.parametrize("name", FILES)
def test_every_format_keeps_the_texts_as_they_are(tmp_path, folder, tokenizer, name):
    plain = onward.load_data(save([{"text": text} for text in TEXTS], tmp_path / name), tokenizer=folder)
    assert len(plain) == len(TEXTS)
    for index, text in enumerate(TEXTS):
        assert tokens_of(plain[index]) == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
        assert plain[index]["mask"].all()

    rows = [{"prompt": text, "completion": text} for text in TEXTS]
    pairs = onward.load_data(save(rows, tmp_path / name), tokenizer=folder)
    for index, text in enumerate(TEXTS):
        assert tokenizer.decode(tokens_of(pairs[index])) == f"<s>{text}{text}</s>"
        assert counted_texts(tokenizer, pairs[index]) == [f"{text}</s>"]

    rows = [{"messages": chat("Hi", text), "id": f"n{n}"} for n, text in enumerate(TEXTS)]
    chats = onward.load_data(save(rows, tmp_path / name), tokenizer=folder)
    for index, text in enumerate(TEXTS):
        assert counted_texts(tokenizer, chats[index]) == [f"{text}<|im_end|>"]
        assert chats[index]["id"] == f"n{index}"


@pytest.mark.parametrize("pieces", ["bytes", "words"])
def test_a_completion_follows_the_tokens_of_its_prompt(folder, pieces):
    tokenizer = save_tokenizer(folder, pieces=pieces)
    rows = [
        ("The capital is", " Paris"),
        ("The capital is ", "Paris"),
        ("The cap", "ital"),
        ("<s>Hi\n", "a</s>"),
    ]
    data = onward.load_data([{"q": q, "a": a} for q, a in rows], tokenizer=folder, text=["q", "a"])
    prompts = data.encoded(data.own_encoding(), labelled=False).examples(np.arange(len(rows)))
    for index, (prompt, completion) in enumerate(rows):
        tokens = tokens_of(data[index])
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        assert text == (prompt + completion).removeprefix("<s>").removesuffix("</s>")
        assert tokens.count(tokenizer.bos_token_id) == tokens.count(tokenizer.eos_token_id) == 1
        assert (prompts[index]["prompt"], prompts[index]["reference"]) == (prompt, completion)
        if pieces == "bytes":
            assert tokens[: 1 + data[index]["mask"].argmax()] == prompts[index]["x"].tolist()


@pytest.mark.parametrize(
    ("labels", "classes", "y"),
    [
        (["pos", "NA", "pos"], ("NA", "pos"), [1, 0, 1]),
        ([10, 2, 1.0], ("1", "2", "10"), [2, 1, 0]),
        ([True, False, True], ("false", "true"), [1, 0, 1]),
        ([0.5, 2, -1], None, [0.5, 2, -1]),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_labels_are_named_classes_unless_they_have_fractions(tmp_path, folder, name, labels, classes, y):
    tokenizer = save_tokenizer(folder, kind="encoder")
    texts = ["Paris", "Hello there, user and assistant. What is the capital of France?", "NA"]
    file = save([{"review": a, "stars": b} for a, b in zip(texts, labels, strict=True)], tmp_path / name)
    data = onward.load_data(file, tokenizer=folder, target="stars", max_length=8)
    assert onward.data_spec(data)["y"].classes == classes
    assert data[:]["y"].tolist() == y
    assert [x.tolist() for x in data[:]["x"]] == tokenizer(texts, truncation=True, max_length=8)["input_ids"]
    assert "1 of 3 examples are cut to 8 tokens" in notes_of(data)


def test_a_classifier_with_pairs_splits_and_balanced_classes(tmp_path, folder):
    tokenizer = save_tokenizer(folder, kind="encoder")
    rows = [
        {"id": f"r{n}", "premise": "a" * (n % 5), "hypothesis": "Paris" if n % 4 else "France", "who": n // 4}
        | {"label": "yes" if n % 4 else "no"}
        for n in range(40)
    ]
    rows[1]["label"] = None
    data = onward.load_data(save(rows, tmp_path / "a.csv"), tokenizer=folder, target="label")
    assert data[2]["x"].tolist() == tokenizer("aa", "Paris")["input_ids"]
    assert "1 of 40 examples have no label" in notes_of(data)
    train, val = onward.split_data(data, folds=5, stratify=True, by="who")
    assert not set(train.field("who")) & set(val.field("who"))

    loss = onward.losses.Classification(forward=tiny.bag_of_words, class_weight="balanced")
    trainer = make_trainer(loss, outputs=2)
    assert (
        trainer.fit(train, batch_size=8, duration=40, eval={"val": val}, verbose=0)[-1]["val/accuracy"] == 1
    )
    assert trainer.classify([("a", "France"), ("a", "Paris")])["class"].tolist() == ["no", "yes"]
    table = trainer.classify(pd.DataFrame(rows[:3]).drop(columns="label"))
    assert (table["id"].tolist(), table["class"].tolist()) == (["r0", "r1", "r2"], ["no", "yes", "yes"])
    with pytest.raises(onward.UsageError, match="'maybe' as 'label' in row 0, which isn't one of"):
        trainer.evaluate(save([rows[0] | {"label": "maybe"}], tmp_path / "b.jsonl"))


def test_examples_with_nothing_to_learn_are_counted_and_skipped(tmp_path, folder, tokenizer, capsys):
    chats = [chat("a", "b"), chat("a"), chat("x" * 90, "b"), chat("a", "x" * 90), chat("c", "d")]
    file = write_lines(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    data = onward.load_data(file, tokenizer=folder, max_length=50)
    assert len(data[3]["x"]) == 50
    trainer = make_trainer()
    history = trainer.fit(data, batch_size=1, duration="1 epoch", verbose=0)
    assert history[-1]["step"] == 3
    said = " ".join(capsys.readouterr().err.split())
    assert "2 of 5 examples are cut to 50 tokens" in said
    assert "1 of 5 examples have nothing left to learn after the cut" in said
    assert "1 of 5 examples have no answer" in said
    assert trainer.evaluate_examples(file)["index"].tolist() == [0, 3, 4]
    assert len(trainer.predict(file)) == 5
    for part in onward.split_data(data, 0.4):
        prompts = part.encoded(data.own_encoding(), labelled=False).examples(np.arange(len(part)))
        rows = part.origin(np.arange(len(part)))
        assert [each["prompt"] for each in prompts] == [chats[row][0]["content"] for row in rows]
        assert all(tokenizer.decode(each["x"]).endswith("assistant\n") for each in prompts)
    with pytest.raises(onward.UsageError, match=r"no example with anything to learn.*cut to 5 tokens"):
        trainer.fit(data, batch_size=1, pack=5, duration=9, verbose=0)


def test_later_data_is_read_like_the_training_data(tmp_path, folder, tokenizer):
    rows = sums(6)
    data = onward.load_data(write_lines(tmp_path / "train.jsonl", rows), tokenizer=folder)
    trainer = make_trainer()
    trainer.fit(data, batch_size=6, duration=1, verbose=0)
    expected = trainer.evaluate(data)
    pairs = [
        {"prompt": a["content"], "completion": b["content"]} for a, b in (row["messages"] for row in rows)
    ]
    others = [rows, [row["messages"] for row in rows], pd.DataFrame(rows), save(pairs, tmp_path / "b.csv")]
    others.append(pd.read_parquet(save(rows, tmp_path / "b.parquet")))
    for other in [*others, *(save(rows, tmp_path / name) for name in FILES)]:
        assert trainer.evaluate(other) == expected

    def inputs(given):
        return trainer.predict(given, lambda model, batch: batch["x"]).tolist()

    questions = [pair["prompt"] for pair in pairs]
    for other in (questions, np.array(questions), pd.Series(questions), {"prompt": questions}):
        assert inputs(other) == inputs(data)
    prompt = tokenizer.apply_chat_template(chat(questions[5]), add_generation_prompt=True)["input_ids"]
    assert inputs(data)[5][: len(prompt)] == prompt


def test_later_files_borrow_the_options_that_they_need(tmp_path, folder, tokenizer):
    for name in ("train.csv", "val.csv"):
        (tmp_path / name).write_bytes("щи~южный\n".encode("cp1251") * 2)
    options = {"columns": ["q", "a"], "text": ["q", "a"], "delimiter": "~", "encoding": "cp1251"}
    data = onward.load_data(tmp_path / "train.csv", tokenizer=folder, **options)
    assert counted_texts(tokenizer, data[0]) == ["южный</s>"]
    trainer = make_trainer()
    trainer.fit(data, batch_size=2, duration=1, verbose=0)
    (tmp_path / "other.csv").write_text("q,a\n" + "щи,южный\n" * 2)
    for name in ("val.csv", "other.csv"):
        assert trainer.evaluate(tmp_path / name) == trainer.evaluate(data)


def test_a_mix_may_have_several_forms_but_only_one_tokenizer(tmp_path, folder, tokenizer):
    chats = onward.load_data(sums(4), tokenizer=folder)
    texts = onward.load_data(["Paris", "", "Hello there"], tokenizer=folder)
    mix = onward.mix_data({"chats": chats, "texts": texts})
    assert [tokens_of(mix[index]) for index in (0, 4)] == [tokens_of(chats[0]), tokens_of(texts[0])]
    assert make_trainer().fit(mix, batch_size=2, duration="1 epoch", verbose=0)[-1]["step"] == 3
    save_tokenizer(tmp_path / "other", pieces="words")
    other = onward.load_data(["Paris"], tokenizer=tmp_path / "other")
    with pytest.raises(onward.UsageError, match="isn't the tokenizer that the model is trained with"):
        onward.data_spec(onward.mix_data({"chats": chats, "other": other}))
    parts = {
        name: onward.load_data([{"text": "a", "y": name}], tokenizer=folder, target="y") for name in "ba"
    }
    assert onward.mix_data(parts)[:]["y"].tolist() == [1, 0]


@pytest.fixture
def tokenized(monkeypatch):
    """The number of rows in each call of the tokenizer."""
    counts = []
    original = tokenizing.tokenize_examples

    def tokenize_examples(tokenizer, form, rows):
        counts.append(len(rows))
        return original(tokenizer, form, rows)

    monkeypatch.setattr(tokenizing, "tokenize_examples", tokenize_examples)
    monkeypatch.setattr(records, "_ROWS_AT_ONCE", 4)
    return counts


def test_a_file_is_tokenized_once_until_it_or_the_tokenizer_changes(
    tmp_path, folder, tokenizer, tokenized, cache
):
    file = write_lines(tmp_path / "a.jsonl", sums(10))

    def load(**options):
        return tokens_of(onward.load_data(file, tokenizer=folder, **options)[9])

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: load(), range(3))
    assert others == [first, first]
    assert load(max_length=7) == first[:8]
    assert tokenized == [4, 4, 2]

    [tokens] = cache.glob("*/tokens")
    tokens.write_bytes(tokens.read_bytes()[:-4])
    leftover = tokens.parent.with_name(f".{tokens.parent.name}.partial")
    shutil.copytree(tokens.parent, leftover)  # A kill would leave this.
    assert load() == first
    assert not leftover.exists()

    file.write_text(file.read_text().replace('"10"', '"11"'))
    edited = load()
    save_tokenizer(folder, tiny.GEMMA)
    assert first != edited != load()
    assert sum(tokenized) == 40


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, folder, tokenizer):
    (tmp_path / "cache").write_text("This is no folder.")
    data = onward.load_data(write_lines(tmp_path / "a.jsonl", sums(2)), tokenizer=folder)
    assert counted_texts(tokenizer, data[1]) == ["2<|im_end|>"]


def test_a_file_that_changes_after_it_was_opened_is_not_cached(tmp_path, folder, tokenizer):
    data = onward.load_data(write_lines(tmp_path / "a.jsonl", sums(2)), tokenizer=folder)
    write_lines(tmp_path / "a.jsonl", sums(3))
    with pytest.raises(onward.UsageError, match="has changed since it was opened"):
        data.encoded(data.own_encoding(), labelled=False)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "a", "messages": chat("a", "b")}], {}, "Choose with `text: messages` or `text: text`"),
        ([{"a": "b", "c": "d"}], {}, "none of the usual columns of text, only 'a', 'c'"),
        ([{"body": "a"}], {"text": "bodi"}, "no column 'bodi'. Did you mean 'body'"),
        ([{"text": "a"}, {"text": [1, 2]}], {}, r"\[1, 2\] as 'text' on line 2"),
        ([{"text": "a"}], {"drop": "a"}, "drop: this option doesn't apply to the text in a.jsonl"),
        ([{"text": "a"}], {"tokenizer": "owner/name"}, "tokenizer: owner/name is neither a folder"),
        ([{"text": "a"}], {"tokenizer": None, "max_length": 5}, "needs a `tokenizer`"),
        ([{"text": "a", "y": f"b{n}"} for n in range(30)], {"target": "y"}, r"set `text: \[PROMPT, y\]`"),
        ([{"text": "a", "y": 1}], {"target": "y", "max_length": 1}, "max_length: 1 leaves no room"),
        ([], {}, "has no examples"),
    ],
)
def test_mistakes_are_explained(tmp_path, folder, tokenizer, rows, options, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.load_data(write_lines(tmp_path / "a.jsonl", rows), **{"tokenizer": folder} | options)[0]


def test_a_tokenizer_is_whole_even_if_the_hubs_cache_has_only_a_part(
    tmp_path, folder, tokenizer, monkeypatch
):
    commit = "a" * 40
    snapshot = tmp_path / "hub/models--owner--name/snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")

    def download(repository, name, revision):
        return str(shutil.copy(folder / name, snapshot)) if (folder / name).exists() else None

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    data = onward.load_data(sums(1), tokenizer=f"hf://owner/name@{commit}")
    assert counted_texts(tokenizer, data[0]) == ["1<|im_end|>"]


def test_a_label_that_is_not_used_is_noticed(folder, tokenizer):
    assert "set `target: label`" in notes_of(onward.load_data([{"text": "a", "label": 1}], tokenizer=folder))
