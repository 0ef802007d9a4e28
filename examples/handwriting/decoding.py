"""From the three heads' logits to text. As a program, it prints the text in what `onward predict` wrote."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from data import lines
from model import read_line

import onward


def decode(outputs: Mapping[str, np.ndarray]) -> list[str]:
    """Cuts each line where a character ends, and has the points between two cuts vote."""
    texts, outputs = [], dict(outputs)
    for row, length in enumerate(outputs["length"]):
        cuts, text = np.flatnonzero(outputs["end"][row, : length - 1] > 0) + 1, ""
        for points in np.split(np.arange(length), cuts):
            begins_word = "word" in outputs and outputs["word"][row, points[0]] > 0
            text += " " * bool(begins_word) + str(outputs["character"][row, points].sum(0).argmax())
        texts.append(text.strip())
    return texts


def edit_distance(found: str, wanted: str) -> int:
    """The fewest insertions, deletions and substitutions that turn one text into the other."""
    above = list(range(len(wanted) + 1))
    for done, letter in enumerate(found, 1):
        row = [done]
        for column, other in enumerate(wanted):
            row.append(min(row[-1] + 1, above[column + 1] + 1, above[column] + (letter != other)))
        above = row
    return above[-1]


def error_rate(run: onward.RunView, part: str, count: int, data_dir: Path | None = None) -> dict[str, float]:
    """A callback for the character error rate. Spaces count, if the model has a head for them."""
    data = lines(part, count, data_dir)
    outputs = run.predict(data, read_line, batch_size=100)
    wanted = [line["text"] if "word" in outputs else line["text"].replace(" ", "") for line in data]
    if run.folder:
        onward.save_data(
            run.folder / "ink.npz", {"x": [line["x"] for line in data[:4]]}
        )  # To try predict on.
    return {
        f"{part}/character_error_rate": sum(map(edit_distance, decode(outputs), wanted))
        / len("".join(wanted))
    }


if __name__ == "__main__":
    print(*decode(np.load(sys.argv[1])), sep="\n")
