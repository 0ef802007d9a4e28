"""Small, easy data in the formats that the examples read."""

import gzip
import struct

import numpy as np
from PIL import Image


def fashion_mnist(folder):
    """Each class is a noisy pattern of blocks, over a ramp that shows which way is up."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    patterns = np.kron(rng.integers(2, size=(10, 4, 4)), np.full((7, 7), 80)) + 4 * np.arange(28)[:, None]
    for part, size in [("train", 1000), ("t10k", 100)]:
        labels = np.arange(size) % 10
        images = patterns[labels] + rng.integers(60, size=(size, 28, 28))
        for kind, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + array.astype("u1").tobytes())
            )


def pendigits(folder):
    """A digit is a straight stroke whose slope tells its class. Odd ones take two strokes."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for suffix, writers in [("tra", 7), ("tes", 2)]:
        lines = [".INCLUDE        dene.doc", '.LEXICON "0" "1"', ".HIERARCHY      DIGIT", ""]
        for number in range(writers * 20):
            digit, writer = number % 10, number // 20 + 1
            lines += [f'.SEGMENT DIGIT {number:4} ? "{digit}"', f".COMMENT {digit} {writer}  {number}"]
            points = np.linspace([200, 100], [200 + 80 * (digit - 4.5), 400], rng.integers(6, 12))
            for stroke in np.array_split(points + rng.normal(0, 2, points.shape), 1 + digit % 2):
                lines += [".PEN_DOWN", *(f" {x:.0f}  {y:.0f}" for x, y in stroke), ".PEN_UP", ".DT 100"]
        (folder / f"pendigits-orig.{suffix}").write_text("\n".join(lines))


def disc(shape, row, column, radius):
    return np.hypot(*(np.indices(shape) - np.reshape([row, column], (2, 1, 1)))) < radius


def nuclei(folder, count=24):
    """In the publisher's layout: bright discs, and a mask file for each."""
    rng = np.random.default_rng(0)
    for number in range(count):
        sample = folder / "stage1_train" / f"sample{number}"
        (sample / "images").mkdir(parents=True), (sample / "masks").mkdir()
        masks = [disc((128, 128), *rng.uniform(10, 118, 2), rng.uniform(6, 11)) for _ in range(8)]
        picture = 120 * np.any(masks, axis=0) + rng.integers(30, size=(128, 128))
        Image.fromarray(picture.astype("u1")).convert("RGBA").save(sample / f"images/sample{number}.png")
        for index, mask in enumerate(masks):
            Image.fromarray(255 * mask.astype("u1")).save(sample / f"masks/{index}.png")


def davis(folder, name="ball", frames=4):
    """A red disc that rolls to the right."""
    rng = np.random.default_rng(0)
    pictures, masks = (folder / kind / "480p" / name for kind in ("JPEGImages", "Annotations"))
    pictures.mkdir(parents=True), masks.mkdir(parents=True)
    for frame in range(frames):
        mask = disc((48, 66), 24, 20 + 6 * frame, 12)
        picture = np.where(mask[..., None], [200, 20, 20], [20, 90, 120]) + rng.integers(40, size=(48, 66, 3))
        Image.fromarray(picture.astype("u1")).save(pictures / f"{frame:05}.jpg")
        Image.fromarray(255 * mask.astype("u1")).save(masks / f"{frame:05}.png")


def resnet18():
    """Random weights for the first three stages, with PyTorch's names and axes."""
    rng, weights = np.random.default_rng(0), {}

    def add(conv, norm, width, inputs, size):
        weights[f"{conv}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (width, inputs, size, size))
        for name, centre in [("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)]:
            weights[f"{norm}.{name}"] = centre + rng.uniform(-0.2, 0.2, width)

    add("conv1", "bn1", 64, 3, 7)
    for stage, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256)], 1):
        for block, number in [(0, 1), (0, 2), (1, 1), (1, 2)]:
            fed = inputs if (block, number) == (0, 1) else width
            add(f"layer{stage}.{block}.conv{number}", f"layer{stage}.{block}.bn{number}", width, fed, 3)
        if stage > 1:
            add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", width, inputs, 1)
    return {name: array.astype(np.float32) for name, array in weights.items()}
