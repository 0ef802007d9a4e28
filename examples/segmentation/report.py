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
from PIL import Image
from unet import UNet
from video import find_videos, read_mask

import onward


def restored(run: Path, **options: object) -> onward.Trainer:
    _, _, inputs, width = onward.load_weights(run)["down/0/convs/0/kernel"].shape
    trainer = onward.Trainer(
        functools.partial(UNet, width, inputs=inputs), onward.losses.Segmentation(), **options
    )
    trainer.restore(run)
    return trainer


def draw(axes: Axes, title: str, picture: np.ndarray, truth: np.ndarray | None, mask: np.ndarray) -> None:
    axes.imshow(picture, cmap="gray")
    for outlined, colour in [(truth, "white"), (mask, "red")]:
        if outlined is not None and outlined.any():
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

    figure = Figure((9, 5.6), layout="constrained")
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

    for axes, video in zip(bottom.subplots(1, 3), find_videos(data_dir, list(ious)), strict=False):
        frame, truth = np.asarray(Image.open(video.frames[-1])), video.masks[-1]
        mask = read_mask(folder / "video/adapted" / video.name / truth.name)
        draw(axes, f"{video.name}, last frame", frame, read_mask(truth) if truth.exists() else None, mask)
    figure.savefig(folder / "results.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data-dir", type=Path, required=True)
    report(**vars(parser.parse_args()))
