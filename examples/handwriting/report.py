"""Prints the runs' scores, and draws a few lines as the two-way model read them."""

import json
import sys
from pathlib import Path

import numpy as np
from decoding import decode
from matplotlib.figure import Figure

import onward


def report(folder: Path) -> None:
    for run in ("digits_all_writers", "lines_forward", "lines"):
        rows = (folder / run / "metrics.jsonl").read_text().splitlines()
        last = {name: value for row in rows for name, value in json.loads(row).items()}
        for name in (name for name in last if name.startswith("test/") and "loss" not in name):
            print(f"{run}: {name} {last[name]:.2%}")

    inks, outputs = onward.load_data(folder / "lines/ink.npz")[:]["x"], np.load(folder / "read.npz")
    figure = Figure((9, 3.6), layout="constrained")
    figure.suptitle(
        "Colour: the point's character.   Cross: a character ends.   Ring: a word begins.", size=10
    )
    for row, (ink, text) in enumerate(zip(inks, decode(outputs), strict=True)):
        axes, x, y = figure.add_subplot(2, 2, row + 1), ink[:, 0], ink[:, 1]
        axes.scatter(x, y, 6, [f"C{digit}" for digit in outputs["character"][row, : len(ink)].argmax(-1)])
        for head, style in [("end", "kx"), ("word", "ko")]:
            if head in outputs:
                fires = outputs[head][row, : len(ink)] > 0
                axes.plot(x[fires], y[fires], style, fillstyle="none", markersize=8)
        axes.set(title=f'read as "{text}"', xticks=[], yticks=[])
        axes.axis("equal")
    figure.savefig(folder / "results.png")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
