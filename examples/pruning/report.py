"""Tabulates and draws what `onward prune --json` found."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

RUNS = ["no_dropout", "dropout", "targeted_weight", "targeted_ramped", "targeted_unit"]


def report(folder: Path) -> None:
    figure, table = Figure((9, 3.4), layout="constrained"), []
    for by, axes in zip(["weight", "unit"], figure.subplots(1, 2, sharey=True), strict=True):
        for colour, run in enumerate(RUNS):
            if (file := folder / f"{run}-by-{by}.json").exists():
                rows = json.loads(file.read_text())
                pruned, right = ([100 * row[key] for row in rows] for key in ("fraction", "test/accuracy"))
                axes.plot(pruned, right, "o-", color=f"C{colour}", label=run, markersize=4)
                table.append([f"`{run}`", by, *(f"{each:.1f}" for each in right)])
        axes.set(xlabel=f"{by}s pruned, %", ylabel="test accuracy, %", ylim=(0, 100))
        axes.label_outer()
        axes.legend(loc="lower left")
    figure.savefig(folder / "results.png")
    header = ["config", "pruned by", *(f"{each:.0f}%" for each in pruned)]
    for row in (header, ["---"] * len(header), *table):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
