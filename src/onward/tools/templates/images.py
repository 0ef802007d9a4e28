"""The template for images: a convolutional network for classes or numbers, or a U-Net for masks."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.sources import ArraySource, Encoding, Source
from onward.errors import UsageError, listing
from onward.tools.templates import REGRESSION, targets
from onward.tools.templates.arrays import Arrays, inputs_name, shape_of
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.literals import scale_of
from onward.tools.templates.preparation import Preparation
from onward.tools.templates.project import fill
from onward.tools.templates.recipe import Budget, Recipe, Setting
from onward.tools.templates.targets import PLAIN_CALL, Target
from onward.utils.extras import require

_BUDGET = Budget(max_batch_size=64, epochs=25, max_epochs=30)
_MASKS_BUDGET = Budget(max_batch_size=8, epochs=8, max_epochs=20)
_IMAGES_SAMPLED = 64
_LONGEST_SIDE = 64  # Larger images are shrunk to this, so that a CPU can train on them.
_LONGEST_SIDE_WITH_MASKS = 96
_SMALL_SIDE = 32
_SLOW_TO_DECODE = 256 * 256  # This is a number of pixels.
_CHANNELS = (1, 3, 4)
_LAYOUTS = (
    "Put each class in a folder of its own, such as cat/1.jpg and dog/2.jpg. For segmentation, put the "
    "images in images/ and masks of the same names in masks/."
)


def write_sample(folder: Path) -> tuple[Path, str | None]:
    """Writes a folder each of circles, squares and triangles, in random colours and places."""
    pillow = require("PIL.Image", "files", "writing images")
    drawing = require("PIL.ImageDraw", "files", "writing images")
    rng = np.random.default_rng(0)
    for shape, sides in {"circle": 32, "square": 4, "triangle": 3}.items():
        (folder / "shapes" / shape).mkdir(parents=True)
        for number in range(40):
            image = pillow.new("RGB", (16, 16), tuple(rng.integers(0, 80, 3).tolist()))
            circle = (*rng.uniform(6.5, 9.5, 2).tolist(), rng.uniform(4.5, 6.5))
            colour = tuple(rng.integers(140, 256, 3).tolist())
            drawing.Draw(image).regular_polygon(circle, sides, fill=colour)
            image.save(folder / "shapes" / shape / f"{number:02}.png")
    return folder / "shapes", None


def suits(dataset: Dataset) -> bool:
    if dataset.format == "images":
        return True
    if not isinstance(dataset.source, ArraySource):
        return False
    name = inputs_name(dataset)
    inputs = dataset.source.whole()[name]
    shape = shape_of(inputs)
    if isinstance(inputs, np.ndarray) and len(shape) == 2:  # Sequences of features have two axes too.
        is_square = inputs.shape[1] == inputs.shape[2] > max(_CHANNELS)
        return is_square or inputs.dtype == np.uint8 or "image" in name.lower()
    return len(shape) == 3


def design(dataset: Dataset) -> Recipe:
    return _design_for_files(dataset) if dataset.format == "images" else _design_for_arrays(dataset)


def _design_for_files(dataset: Dataset) -> Recipe:
    require("PIL.Image", "files", "reading images")
    if dataset.target or dataset.task == REGRESSION:
        problem = f"{dataset.name} has image files, whose labels are their folders or their masks."
        raise UsageError(f"{problem} Remove --target and --task.")
    encoding = dataset.source.own_encoding() or {}
    classes = encoding["classes"]
    has_masks = classes is None
    if not has_masks and len(classes) < 2:
        found = f"only the folders {listing(classes)}" if classes else "no subfolders"
        raise UsageError(f"{dataset.parts['train'].path} has images, but {found}. {_LAYOUTS}", KEY)

    source = dataset.source.encoded(encoding)
    sample = [_example(source, index)["x"] for index in _spread(len(source))]
    reading = _reading(dataset, sample, _LONGEST_SIDE_WITH_MASKS if has_masks else _LONGEST_SIDE)
    encoding |= {setting.key: setting.value for setting in reading}
    source = dataset.source.encoded(encoding)
    preparation = Preparation()
    if has_masks:
        labels = np.arange(2) if encoding["binary"] else _mask_values(source)
        target = preparation.dense_target(dataset, "the set of masks", labels, PLAIN_CALL)
    else:
        targets.announce_classes(dataset, f"the folder {dataset.name!r}", classes)
        target = targets.named_classes()
    dataset.keep_usable_parts(lambda part: _check_labels(part, encoding))

    pixels = np.stack([_example(source, index)["x"] for index in _spread(len(source))])
    recipe = _recipe(dataset, pixels, target, len(source))
    recipe.reading = reading
    recipe.prepare = preparation.code()
    if np.mean([image[..., 0].size for image in sample]) > _SLOW_TO_DECODE:
        workers = {"count": 4, "kind": "thread"}
        recipe.loading = [Setting("workers", workers, "Data loader workers decode the large images.")]
    return recipe


def _example(source: Source, index: int) -> Any:
    return source.examples(np.array([index]))[0]


def _mask_values(source: Source) -> np.ndarray:
    """Reads every mask, because a rare class may be in any of them."""
    return np.concatenate([np.unique(_example(source, index)["y"]) for index in range(len(source))])


def _spread(size: int) -> list[int]:
    """Returns the indices of a sample that is evenly spaced over the examples."""
    return list(range(0, size, math.ceil(size / _IMAGES_SAMPLED)))


def _reading(dataset: Dataset, sample: list[np.ndarray], longest_side: int) -> list[Setting]:
    """Returns the reader's `size` and `channels` for images like these."""
    usual = np.median([image.shape[:2] for image in sample], axis=0)
    factor = min(1, longest_side / usual.max())
    height, width = (max(1, round(side * factor)) for side in usual.tolist())
    is_grey = all((image == image[..., :1]).all() for image in sample)
    note = f"The images are read in {'grey' if is_grey else 'colour'}, at {height} by {width} pixels."
    if factor < 1:
        note += " For more detail and slower training, raise `size` in config.yaml."
    dataset.notes.append(note)
    return [
        Setting("size", [height, width], "Every image is resized to this height and width."),
        Setting("channels", 1 if is_grey else 3, "This is 1 for grey, or 3 for colour."),
    ]


def _check_labels(part: Source, encoding: Encoding) -> None:
    if "y" not in _example(part.encoded(encoding), 0):
        raise part.error("has no labels.")


def _design_for_arrays(dataset: Dataset) -> Recipe:
    arrays = Arrays(dataset)
    shape = shape_of(arrays.inputs)
    has_channels = len(shape) == 3 and (shape[-1] in _CHANNELS or shape[0] in _CHANNELS)
    if not isinstance(arrays.inputs, np.ndarray) or not (len(shape) == 2 or has_channels):
        found = f"the shape {shape}" if shape[0] else "a variable length"
        problem = f"each example of {arrays.inputs_name!r} has {found}."
        repair = (
            "Images need one shape: (height, width), or (height, width, channels) with 1, 3 or 4 channels."
        )
        raise UsageError(f"{problem} {repair} For sequences, use --template sequences.", KEY)
    pixels = arrays.inputs[_spread(len(arrays.inputs))]
    preparation = arrays.preparation
    if len(shape) == 2:
        pixels = pixels[..., None]
        preparation.inputs["x"] += "[..., None]"
    elif shape[-1] not in _CHANNELS:
        pixels = pixels.transpose(0, 2, 3, 1)
        preparation.inputs["x"] += ".transpose(0, 2, 3, 1)"
    height, width = pixels.shape[1:3]
    dataset.notes.append(f"The field {arrays.inputs_name!r} has images of {height} by {width} pixels.")

    if shape_of(arrays.labels) in ((height, width), (height, width, 1)):
        target = preparation.dense_target(dataset, arrays.subject, np.asarray(arrays.labels), PLAIN_CALL)
    else:
        target = arrays.example_target(PLAIN_CALL)
    arrays.finish(also_used=[])
    recipe = _recipe(dataset, pixels, target, len(arrays.inputs))
    recipe.prepare = preparation.code()
    return recipe


def _recipe(dataset: Dataset, pixels: np.ndarray, target: Target, size: int) -> Recipe:
    """Returns the network for images like `pixels`, which is a sample as the model will get it."""
    blocks = fill("conv_block.py", **scale_of(pixels.ravel()))
    comment = "The number of channels in each block."
    if target.is_dense:
        dataset.notes.append("The model is a U-Net, which predicts a class for each pixel.")
        network = blocks + fill("unet.py", outputs=target.outputs)
        return Recipe(network, [Setting("widths", [16, 32, 64], comment)], target, size, _MASKS_BUDGET)
    is_small = max(pixels.shape[1:3]) <= _SMALL_SIDE
    widths = [32, 64, 128] if is_small else [16, 32, 64, 128]
    arguments = [Setting("widths", widths, comment), Setting("dropout", 0.1)]
    network = blocks + fill("conv_net.py", outputs=target.outputs, rescale=target.rescale)
    return Recipe(network, arguments, target, size, _BUDGET)
