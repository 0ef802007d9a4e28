"""Prints the three parts' scores, and draws examples of each: white is the truth, and red the prediction."""

import argparse
import functools
import json
from pathlib import Path

import clicks
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nuclei import add_contrast, nuclei
from unet import UNet
from video import find_videos, iou, read_mask

import onward


def restored(run: Path, **options: object) -> onward.Trainer:
    _, _, inputs, width = onward.load_weights(run)["down/0/convs/0/kernel"].shape
    trainer = onward.Trainer(
        functools.partial(UNet, width, inputs=inputs), onward.losses.Segmentation(), **options
    )
    trainer.restore(run)
    return trainer


def draw(axes: Axes, title: str, picture: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> None:
    axes.imshow(picture, cmap="gray")
    for outlined, colour in [(truth, "white"), (mask, "red")]:
        if outlined.any():
            axes.contour(outlined, [0.5], colors=colour, linewidths=0.8)
    axes.set_title(title, size=9, parse_math=False)
    axes.axis("off")


def report(folder: Path, data_dir: Path) -> None:
    for run in ("nuclei", "clicks"):
        rows = (folder / run / "metrics.jsonl").read_text().splitlines()
        last = {name: value for row in rows for name, value in json.loads(row).items()}
        for name in (name for name in last if name.startswith("test/") and "iou" in name):
            print(f"{run}: {name} {last[name]:.3f}")
    ious = json.loads((folder / "video/iou.json").read_text())
    for method in next(iter(ious.values())):
        print(f"video, {method}: mean IoU {np.mean([each[method] for each in ious.values()]):.3f}")

    figure = Figure((9, 6), layout="constrained")
    top, middle, bottom = figure.subfigures(3)
    data = {name: rows[:5] for name, rows in nuclei("test", data_dir).items()}
    masks = restored(folder / "nuclei", preprocess=add_contrast).predict(data) > 0
    for axes, *shown in zip(top.subplots(1, 5), data["x"], data["y"], masks, strict=False):
        draw(axes, "nuclei", *shown)

    data = {name: rows[:40] for name, rows in clicks.objects("test", data_dir).items()}
    masks = clicks.corrected(restored(folder / "clicks"), data, 5)
    hard = (masks[0] != data["y"]).sum((1, 2)).argmax()
    for count, (axes, mask) in enumerate(zip(middle.subplots(1, 5), masks, strict=True), 1):
        draw(axes, f"a hard object, click {count}", data["x"][hard, ..., 3], data["y"][hard], mask[hard])

    for axes, video in zip(
        bottom.subplots(1, 3, sharey=True), find_videos(data_dir, list(ious)), strict=False
    ):
        truths = {frame: file for frame, file in enumerate(video.masks) if frame and file.exists()}
        for method in ious[video.name]:
            found = folder / "video" / method / video.name
            scores = [iou(read_mask(found / file.name), read_mask(file)) for file in truths.values()]
            axes.plot(list(truths), scores, label=method)
        axes.set_title(video.name, size=9, parse_math=False)
        axes.set(xlabel="frame", ylabel="IoU", ylim=(0, 1))
        axes.label_outer()
    bottom.axes[0].legend(loc="lower left", fontsize=8)
    figure.savefig(folder / "results.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data-dir", type=Path, required=True)
    report(**vars(parser.parse_args()))
