"""Writes the real data into plain files, so that no tool's time depends on a reader."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import onward
from benchmarks.speed import jobs
from examples.language_model.data import shakespeare
from examples.pruning.data import fashion_mnist

Fields = dict[str, Any]

# By dataset: how many examples are held out, to check that all tools come to a similar loss.
CHECKED = {"fashion": 256, "pen": 256, "text": 256, "passages": 32, "tokens": 2}


def prepare(name: str, data_dir: Path | None, folder: Path) -> None:
    """Writes `<name>-train.npz` and `<name>-check.npz`."""
    read = {"fashion": _fashion, "pen": _pen, "text": _text, "passages": _passages, "tokens": _tokens}[name]
    fields = read(data_dir)
    fields["y"] = fields["y"].astype(np.int32)
    count = CHECKED[name]
    onward.save_data(folder / f"{name}-train.npz", {key: rows[count:] for key, rows in fields.items()})
    onward.save_data(folder / f"{name}-check.npz", {key: rows[:count] for key, rows in fields.items()})


def _fashion(data_dir: Path | None) -> Fields:
    return dict(fashion_mnist("train", data_dir)[:])


def _pen(data_dir: Path | None) -> Fields:
    sys.path.append(str(Path(__file__).parents[2] / "examples/handwriting"))
    from data import digits
    from ink import normalise

    job = jobs.JOBS["lstm"]
    # A turn is then an epoch, and holds the same buckets in every tool.
    samples = digits("train+val", data_dir)[::3][: CHECKED["pen"] + job.turn * job.batch_size]
    examples = [normalise(each) for each in samples]
    return {"x": [each["x"] for each in examples], "y": np.array([each["y"] for each in examples])}


def _text(data_dir: Path | None) -> Fields:
    return {name: rows[::64] for name, rows in shakespeare("train", 64, data_dir).items()}


def _passages(data_dir: Path | None) -> Fields:
    """Passages of Shakespeare, each labelled with whether its tokens are shuffled.

    The model learns this within a short run, so the final loss shows whether a tool has really trained it.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(_tokenized(jobs.TEXT_ENCODER, 64, data_dir))
    is_shuffled = rng.random(len(rows)) < 0.5
    rows[is_shuffled] = rng.permuted(rows[is_shuffled], axis=1)
    return {"x": rows, "y": is_shuffled}


def _tokens(data_dir: Path | None) -> Fields:
    rows = _tokenized(jobs.LANGUAGE_MODEL, 257, data_dir)
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def _tokenized(model: str, length: int, data_dir: Path | None) -> np.ndarray:
    import transformers

    text = shakespeare("val", 64, data_dir)["x"].tobytes().decode()
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    return np.array(tokens[: len(tokens) - len(tokens) % length], np.int32).reshape(-1, length)
