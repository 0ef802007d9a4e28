"""Draws a run's losses beside its last sample, from the logs alone."""

import json
import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure


def report(run: Path) -> None:
    rows, texts = (
        [json.loads(line) for line in (run / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "texts.jsonl")
    )
    figure = Figure((9, 3.4), layout="constrained")
    curves, page = figure.subplots(1, 2)
    for name, style in [("train/loss", "-"), ("val/loss", "o-")]:
        steps, losses = zip(*((row["step"], row[name]) for row in rows if name in row), strict=True)
        curves.plot(steps, losses, style, label=name)
        print(f"{name} {losses[-1]:.3f} at step {steps[-1]:,}")
    curves.set(xlabel="step", ylabel="nats per character")
    curves.legend()
    printable = "".join(c if c == "\n" or " " <= c <= "~" else "?" for c in texts[-1]["sample"])
    sample = "\n".join(textwrap.fill(line, 50) for line in printable.splitlines())
    page.text(0, 1, sample, family="monospace", va="top", parse_math=False, clip_on=True)
    page.axis("off")
    figure.savefig(run / "results.png")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
