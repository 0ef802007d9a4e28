"""Picks out one object by clicks: a nucleus, or a clump of them that touch.

The network sees the picture and two more channels, which peak at the clicks on and off the object.
"""

from pathlib import Path

import numpy as np
from nuclei import Example, add_contrast, crop_and_turn, nuclei
from scipy import ndimage

import onward

SIZE = 32


def objects(part: str, data_dir: Path | None = None) -> Example:
    """Windows that each hold an object somewhere: up to 4 objects of each image, of 20 pixels or more."""
    rng, data, windows, masks = np.random.default_rng(0), nuclei(part, data_dir), [], []
    for image, mask in zip(data["x"], data["y"], strict=True):
        image, labels = add_contrast({"x": image})["x"], ndimage.label(mask)[0]
        for label in rng.permutation(np.flatnonzero(np.bincount(labels.ravel())[1:] >= 20) + 1)[:4]:
            corner = rng.choice(np.argwhere(labels == label)) - rng.integers(SIZE // 4, 3 * SIZE // 4, 2)
            top, left = np.clip(corner, 0, np.subtract(mask.shape, SIZE))
            window = np.s_[top : top + SIZE, left : left + SIZE]
            windows.append(np.pad(image[window], [(0, 0), (0, 0), (0, 2)]))
            masks.append(labels[window] == label)
    return {"x": np.stack(windows), "y": np.stack(masks)}


def click(x: np.ndarray, mask: np.ndarray, place: np.ndarray) -> None:
    """Draws a click into `x`. Whether it is on or off the object is the truth's to say."""
    distance = np.hypot(*(np.indices(mask.shape) - place[:, None, None]))
    channel = x[..., -2 if mask[*place] else -1]
    np.maximum(channel, 4 / (1 + distance), out=channel)


def random_clicks(example: Example, rng: np.random.Generator) -> Example:
    """For training: one click on the object, and up to 9 near its edge, where corrections mostly fall."""
    example = crop_and_turn(example, rng, SIZE)
    x, mask = example["x"].copy(), example["y"]
    to_edge = ndimage.distance_transform_cdt(mask) + ndimage.distance_transform_cdt(~mask)
    near = np.argwhere(to_edge <= rng.choice([1, 1, 2, 6]))
    for place in (rng.choice(np.argwhere(mask)), *rng.choice(near, rng.integers(10))):
        click(x, mask, place)
    return {"x": x, "y": mask}


def corrected(run: onward.RunView | onward.Trainer, data: Example, count: int) -> list[np.ndarray]:
    """The masks after 1, 2, ... clicks, each at the point that lies deepest inside the last mask's errors."""
    x, masks = data["x"].copy(), [np.zeros_like(data["y"])]
    for _ in range(count):
        for picture, truth, guess in zip(x, data["y"], masks[-1], strict=True):
            depth = ndimage.distance_transform_edt(np.pad(truth != guess, 1))[1:-1, 1:-1]
            if depth.any():
                click(picture, truth, np.argwhere(depth == depth.max())[0])
        masks.append(run.predict({"x": x}, batch_size=64) > 0)
    return masks[1:]


def iou_by_clicks(run: onward.RunView, part: str, data_dir: Path | None = None) -> dict[str, float]:
    data = objects(part, data_dir)
    return {
        f"{part}/iou_{count}_clicks": np.mean((mask & data["y"]).sum((1, 2)) / (mask | data["y"]).sum((1, 2)))
        for count, mask in enumerate(corrected(run, data, 10), 1)
    }
