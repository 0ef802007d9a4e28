"""The template for chats, or prompts with completions: a small language model, fine-tuned with LoRA."""

import contextlib
import json
from pathlib import Path

import numpy as np

from onward.data.text.forms import CHAT, COMPLETION, PLAIN
from onward.errors import UsageError, listing
from onward.tools.templates.dataset import Dataset
from onward.tools.templates.fine_tuning import FineTuning, length_setting, read_texts

_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_LENGTH = 512
_BATCH_SIZE = 4
_KINDS = {CHAT: "chats", COMPLETION: "prompts and completions", PLAIN: "plain texts"}


def write_sample(folder: Path) -> tuple[Path, str | None]:
    """Writes orders at a café, which the assistant is to answer in JSON."""
    rng = np.random.default_rng(0)
    requests = ["I'd like {}, please.", "Could you bring us {}?", "We'll have {}.", "{} to go, thanks!"]
    numbers = {"two": 2, "three": 3, "four": 4, "five": 5}
    lines = []
    for _ in range(80):
        word = str(rng.choice(list(numbers)))
        item = str(rng.choice(["coffee", "tea", "muffin", "bagel", "lemonade"]))
        question = str(rng.choice(requests)).format(f"{word} {item}s")
        answer = json.dumps({"item": item, "count": numbers[word]})
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        lines.append(json.dumps({"messages": messages}))
    path = folder / "orders.jsonl"
    path.write_text("\n".join(lines) + "\n")
    return path, None


def suits(dataset: Dataset) -> bool:
    with contextlib.suppress(UsageError):
        return not dataset.target and read_texts(dataset, _MAX_LENGTH).form().kind != PLAIN
    return False


def design(dataset: Dataset) -> FineTuning:
    if dataset.target or dataset.task:
        raise UsageError(
            "a language model learns to write the answers, so it has no target. Remove --target and --task, "
            "or use --template text to predict a label."
        )
    texts = read_texts(dataset, _MAX_LENGTH)
    form = texts.form()
    dataset.notes.append(f"The data has {_KINDS[form.kind]}, in {listing(map(repr, form.columns))}.")
    return FineTuning("chat.yaml", _MODEL, len(texts), _BATCH_SIZE, [length_setting(_MAX_LENGTH)], {})
