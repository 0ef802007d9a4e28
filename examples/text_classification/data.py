"""The TREC questions, each with the kind of answer that it asks for."""

from pathlib import Path
from typing import Any

import numpy as np

import onward

URL = "https://cogcomp.seas.upenn.edu/Data/QA/QC"
FILES = {
    "train": ("train_5500.label", "9e4c8bdcaffb96ed61041bd64b564183d52793a8e91d84fc3a8646885f466ec3"),
    "test": ("TREC_10.label", "033f22c028c2bbba9ca682f68ffe204dc1aa6e1cf35dd6207f2d4ca67f0d0e8e"),
}
KINDS = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "thing",
    "HUM": "person",
    "LOC": "place",
    "NUM": "number",
}


def read_rows(part: str, count: int | None, data_dir: Path | None) -> list[dict[str, str]]:
    """A seeded choice of `count` questions. A line looks like `LOC:city What is the capital of Peru ?`."""
    name, sha256 = FILES[part]
    path = onward.fetch_data(f"trec/{name}", data_dir, url=f"{URL}/{name}", sha256=sha256)
    rows = []
    for line in path.read_text("latin-1").splitlines():
        label, _, text = line.partition(" ")
        rows.append({"text": text, "kind": KINDS[label.partition(":")[0]]})
    chosen = np.random.default_rng(0).permutation(len(rows))[:count]
    return [rows[index] for index in chosen]


def read_chats(part: str, count: int | None, data_dir: Path | None) -> list[dict[str, Any]]:
    """The questions as chats, in which the assistant names the kind."""
    chats = []
    for row in read_rows(part, count, data_dir):
        messages = [
            {"role": "system", "content": "Name the kind of answer."},
            {"role": "user", "content": row["text"]},
            {"role": "assistant", "content": row["kind"]},
        ]
        chats.append({"messages": messages})
    return chats


def questions(part: str, tokenizer: str, count: int | None = None, data_dir: Path | None = None) -> Any:
    return onward.load_data(read_rows(part, count, data_dir), tokenizer=tokenizer, target="kind")


def chats(part: str, tokenizer: str, count: int | None = None, data_dir: Path | None = None) -> Any:
    return onward.load_data(read_chats(part, count, data_dir), tokenizer=tokenizer)
