"""The nuclei of the 2018 Data Science Bowl at 96 by 96 pixels, and what is done to them for training."""

import functools
from pathlib import Path

import numpy as np

import onward

Example = dict[str, np.ndarray]
SHARES = {"train": (0.0, 0.7), "val": (0.7, 0.8), "test": (0.8, 1.0)}
BRIGHT = 100
SOURCE = "Unpack stage1_train.zip from https://bbbc.broadinstitute.org/BBBC038 into a folder stage1_train"


def nuclei(part: str, data_dir: Path | None = None) -> Example:
    images, masks = read(data_dir)
    start, stop = (round(share * len(images)) for share in SHARES[part])
    rows = np.random.default_rng(0).permutation(len(images))[start:stop]
    if part == "train":  # Images with a bright background are few, and the hardest.
        rows = np.repeat(rows, np.where(np.median(images[rows], axis=(1, 2, 3)) > BRIGHT, 3, 1))
    return {"x": images[rows], "y": masks[rows]}


@functools.cache
def read(data_dir: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """From the publisher's folders, or from one file that holds them resized."""
    for folder in (Path(data_dir, "nuclei"), Path(data_dir)) if data_dir else ():
        if (folder / "all_96x96.npz").is_file():
            with np.load(folder / "all_96x96.npz") as arrays:
                return arrays["images"], arrays["masks"]
        if (folder / "stage1_train").is_dir():
            arrays = onward.load_data(folder / "stage1_train", size=[96, 96])[:]
            return arrays["x"], arrays["y"]
    raise onward.UsageError(f"Found no nuclei. {SOURCE}, and give the folder above that as --data-dir.")


def add_contrast(example: Example) -> Example:
    """Adds a channel with bright nuclei on a background of 0, whatever the stain and exposure."""
    colours = example["x"].astype(np.float32)
    grey = colours.mean(-1, keepdims=True)
    background = np.median(grey)
    contrast = background - grey if background > BRIGHT else grey - background
    brightness = np.sqrt((contrast**4).sum() / ((contrast**2).sum() + 1)) + 1  # Of nuclei, however few.
    return example | {"x": np.concatenate([colours / 255, 3 * contrast / brightness], axis=-1)}


def crop_and_turn(example: Example, rng: np.random.Generator, size: int) -> Example:
    top, left = (rng.integers(side - size + 1) for side in example["y"].shape)
    turns, flip = rng.integers(4), rng.choice([1, -1])
    window = np.s_[top : top + size, left : left + size]
    return {name: np.rot90(array[window][::flip], turns) for name, array in example.items()}
