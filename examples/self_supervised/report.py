"""Tabulates and draws each probe's test accuracy. A star marks the layer that validation picks."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {"all labels": "probes", "1% of the labels": "probes_1_percent"}


def report(folder: Path) -> None:
    figure, table = Figure((9, 3.4), layout="constrained"), []
    for (labels, run), axes in zip(LABELS.items(), figure.subplots(1, 2), strict=True):
        for backbone in ("pretrained", "random"):
            rows = (folder / backbone / run / "metrics.jsonl").read_text().splitlines()
            last = {name: value for row in rows for name, value in json.loads(row).items()}
            layers = sorted({name.split("/")[1] for name in last if name.startswith("test/layer")})
            best = max(layers, key=lambda layer: last[f"val/{layer}/top1"])
            top1, top5 = ({h: 100 * last[f"test/{h}/top{k}"] for h in ["pixels", *layers]} for k in (1, 5))
            cells = [f"{top1[head]:.1f} / {top5[head]:.1f}{' ★' * (head == best)}" for head in top1]
            table.append([labels, backbone, *cells])
            axes.plot(layers, [top1[layer] for layer in layers], "o-", label=backbone)
        axes.axhline(top1["pixels"], color="grey", linestyle="--", label="raw pixels")
        axes.set(title=labels, ylabel="test top-1, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(folder / "results.png")
    header = ["trained with", "backbone", *top1]
    for row in (header, ["---"] * len(header), *table):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
