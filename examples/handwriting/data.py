"""Pendigits' pen trajectories, alone and composed into lines."""

import functools
import itertools
from pathlib import Path

import numpy as np
from ink import Example, restroke

import onward

COMMIT = "03382e1457941714439d40b67e53eaf117fe4d08"
URL = f"https://raw.githubusercontent.com/choucavalier/pendigits-hmm/{COMMIT}/data/pendigits"
FILES = {
    "train": ("pendigits-orig.tra", "a66225d68d7d68591e62944df1ad33b3f5aa608e2df2505844b41f5568a80da4"),
    "test": ("pendigits-orig.tes", "ddb1c19e277a56c7ffe682cc024d6ab73696f9adcc1643ef9ed5aa753007e081"),
}


def digits(part: str, data_dir: Path | None = None) -> list[Example]:
    """`train` and `val` divide the 30 writers of `train+val`, and `test` has 14 others."""
    file = "test" if part == "test" else "train"
    name, sha256 = FILES[file]
    samples = read_unipen(
        onward.fetch_data(f"pendigits/{name}", data_dir, url=f"{URL}-{file}", sha256=sha256)
    )
    held_out = sorted({sample["writer"] for sample in samples})[::6]
    is_wanted = {"train": False, "val": True, "train+val": None, "test": None}[part]
    return [each for each in samples if is_wanted in (None, each["writer"] in held_out)]


def lines(part: str, count: int, data_dir: Path | None = None) -> list[Example]:
    """Lines of 2 to 6 digits in words. The writers take turns, and each line is one writer's."""
    rng, by_writer, composed = np.random.default_rng(0), {}, []
    for sample in digits(part, data_dir):
        by_writer.setdefault(sample["writer"], []).append(sample)
    for hand in itertools.islice(itertools.cycle(by_writer.values()), count):
        chosen = [hand[index] for index in rng.integers(len(hand), size=rng.integers(2, 7))]
        if "train" in part:
            chosen = [restroke(each, rng) if rng.random() < 0.5 else each for each in chosen]
        composed.append(compose(chosen, rng))
    return composed


def compose(samples: list[Example], rng: np.random.Generator) -> Example:
    """Sets the digits side by side, with a label for each head at every point."""
    height = np.mean([np.ptp(sample["x"][:, 1]) for sample in samples])
    parts, text, right = [], "", 0.0
    for sample in samples:
        ink, begins_word = sample["x"].copy(), not text or rng.random() < 0.3
        gap = rng.uniform(0.6, 1.0) if begins_word else rng.uniform(0.0, 0.3)
        ink[:, 0] += right + gap * height - ink[:, 0].min()
        ink[:, 1] += rng.normal(0, 0.05) * height - ink[:, 1].mean()
        right, place = ink[:, 0].max(), np.arange(len(ink))
        parts.append((ink, np.full(len(ink), sample["y"]), place == len(ink) - 1, (place == 0) & begins_word))
        text += " " * begins_word + str(sample["y"])
    fields = zip(
        ("x", "character", "end", "word"), map(np.concatenate, zip(*parts, strict=True)), strict=True
    )
    return dict(fields) | {"text": text.strip()}


@functools.cache
def read_unipen(path: Path) -> list[Example]:
    samples: list[Example] = []
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        try:
            match line.split():
                case [".SEGMENT", *_, label]:
                    samples.append({"x": [], "y": int(label.strip('"')), "writer": 0})
                case [".COMMENT", _, writer, *_] if samples:
                    samples[-1]["writer"] = int(writer)
                case [".PEN_UP"]:
                    samples[-1]["x"][-1][2] = 1
                case [x, y] if not x.startswith("."):
                    samples[-1]["x"].append([float(x), float(y), 0])
        except (ValueError, IndexError):
            raise onward.UsageError(f"{path}, line {number}, is damaged. Get the file again.") from None
    if not samples or not all(sample["x"] for sample in samples):
        raise onward.UsageError(f"{path} lacks digits or their points. Get Pendigits' unpacked UNIPEN file.")
    return [sample | {"x": np.array(sample["x"], np.float32)} for sample in samples]
