"""Folders of images: by class, with masks, or with no labels at all."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from onward.data.checksums import checksum_files, format_2_checksum_of
from onward.data.readers import FORMATS, FileOptions
from onward.data.readers.files import normal_name, visible_files
from onward.data.sampler import Indices
from onward.data.sources import ID, Encoding, FileSource, Source
from onward.errors import UsageError, listing, suggest
from onward.utils.extras import require

_SAMPLE_FOLDERS = [("images",), ("masks",)]  # A sample with a folder of its own has only these in it.
_MASKS_SAMPLED = 64
_WHITE = 255
_WHITE_IN_16_BITS = 65535

_Masks = list[list[Path]]  # For each image, the files that are merged into its mask.


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads a folder or glob of images, in any of the layouts that `docs/guides/files.md` lists."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    masks_root = options.masks
    if masks_root is None and (path / "images").is_dir() and (path / "masks").is_dir():
        root = path / "images"
        masks_root = path / "masks"
        files = visible_files(root)
    images = _images_among(files)
    strays = [file.name for file in sorted(set(files) - set(images))]
    masks: _Masks = []
    if masks_root:
        images = [file for file in images if not file.is_relative_to(masks_root)]
        masks = _masks_by_name(images, root, masks_root, key)
    elif images and all(file.relative_to(root).parts[1:-1] in _SAMPLE_FOLDERS for file in images):
        images = [file for file in images if file.parent.name == "images"]
        masks = _masks_by_sample(images, key)
    elif options.binary is not None:
        raise UsageError(
            f"`binary` only applies to masks, and {path} has none. "
            "Set `masks` to the folder that holds them.",
            key,
        )
    source = ImageFolder(root, images, masks, options, key, path.name)
    if strays:
        source.notes.append(f"skipped {len(strays):,} files that aren't images: {listing(strays, 3)}")
    return source


def _images_among(files: list[Path]) -> list[Path]:
    return [file for file in files if FORMATS["images"].matches(file)]


def _masks_by_name(images: list[Path], root: Path, masks_root: Path, key: str) -> _Masks:
    def stem(file: Path, folder: Path) -> str:
        return normal_name(str(file.relative_to(folder).with_suffix("")))

    by_stem = {stem(file, masks_root): file for file in _images_among(visible_files(masks_root))}
    masks = [by_stem.get(stem(file, root)) or by_stem.get(f"{stem(file, root)}_mask") for file in images]
    unmasked = [file.relative_to(root) for file, mask in zip(images, masks, strict=True) if not mask]
    if unmasked:
        repair = (
            "Give each mask the same name as its image, with any image extension and an optional _mask "
            "suffix."
        )
        raise UsageError(f"{masks_root} has no mask for {listing(unmasked, 3)}. {repair}", key)
    return [[mask] for mask in masks if mask]


def _masks_by_sample(images: list[Path], key: str) -> _Masks:
    """Finds the masks where each sample has a folder of its own, with one mask for each object."""
    samples = [file.parent.parent for file in images]
    masks = [_images_among(visible_files(sample / "masks")) for sample in samples]
    if not any(masks):
        return []
    for sample in samples:
        if not (sample / "masks").is_dir():
            raise UsageError(
                f"{sample} has no masks folder. If its image has no objects, add an empty masks folder.", key
            )
    return masks


class ImageFolder(FileSource):
    """Image files, which are decoded as they are asked for. `y` is a mask, or the top folder's class."""

    uneven_repair = "Set the `size` option, for example to [224, 224], or crop the images in `preprocess`."

    def __init__(
        self, root: Path, files: list[Path], masks: _Masks, options: FileOptions, key: str, label: str
    ) -> None:
        super().__init__(len(files), key, label)
        self._files = files
        self._masks = masks
        self._options = options
        self._names = [normal_name(file.relative_to(root).as_posix()) for file in files]
        self._folders = [name.partition("/")[0] if "/" in name else None for name in self._names]
        self._encoding: Encoding = {}
        self._labels: dict[str | None, int] = {}

    def checksum(self) -> str | None:
        return checksum_files(dict(zip(self._names, self._files, strict=True)))

    def format_2_checksum(self) -> str | None:
        sizes = [(name, file.stat().st_size) for name, file in zip(self._names, self._files, strict=True)]
        return format_2_checksum_of(repr(sizes).encode())

    def field(self, name: str) -> np.ndarray:
        folders = [path.rpartition("/")[0] for path in self._names]
        return np.array(self._pick({ID: self._names, "folder": folders}, name))

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        binary = self._options.binary
        if self._masks and binary is None:
            binary = self._masks_look_binary()
        classes = sorted({folder for folder in self._folders if folder})
        return {
            "reader": "images",
            "classes": None if self._masks else classes,
            "size": self._options.size,
            "channels": self._options.channels or 3,
            "binary": binary,
        }

    def _masks_look_binary(self) -> bool:
        if any(len(files) != 1 for files in self._masks):
            return True
        sample = self._masks[:: math.ceil(len(self._masks) / _MASKS_SAMPLED)]
        return all(np.isin(_read_mask(file, self.key), (0, _WHITE)).all() for [file] in sample)

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "images":
            return self.encoded(self.own_encoding(), labelled)
        given = self._options.model_dump(include={"size", "channels", "binary"}, exclude_none=True)
        source = copy.copy(self)
        source._encoding = encoding | given
        source._labels = {}
        source._masks = self._masks if labelled else []
        source.notes = list(self.notes)
        if labelled and not self._masks and encoding["classes"]:
            source._labels = self._number_classes(encoding["classes"])
        if source._masks and source._encoding["binary"]:
            source.notes.append("masks are read as binary, so every value above 0 becomes 1")
        return source

    def _number_classes(self, classes: list[str]) -> dict[str | None, int]:
        labels: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
        for folder, name in zip(self._folders, self._names, strict=True):
            if folder not in labels:
                repair = suggest(folder, classes) if folder else "Move it into the folder of its class."
                raise self.error(f"has {name}, which is not in any of the training data's classes. {repair}")
        return labels

    def example(self, index: int) -> dict[str, Any]:
        file = self._files[index]
        size = self._encoding["size"]
        image, original_size = read_image(file, str(file), self.key, size, self._encoding["channels"])
        example: dict[str, Any] = {"x": image, ID: self._names[index]}
        if self._labels:
            example["y"] = np.int32(self._labels[self._folders[index]])
        if self._masks:
            merged = np.zeros(original_size, np.int32)
            for mask_file in self._masks[index]:
                mask = _read_mask(mask_file, self.key)
                if mask.shape != original_size:
                    raise UsageError(
                        f"{mask_file} has the size {mask.shape}, but {file} has {original_size}. "
                        "Resize the mask to match its image.",
                        self.key,
                    )
                merged = np.maximum(merged, mask > 0 if self._encoding["binary"] else mask)
            example["y"] = _resize_mask(merged, size)
        return example


@contextlib.contextmanager
def _open_upright(file: Path | IO[bytes], name: str, key: str) -> Iterator[Any]:
    """Opens an image with Pillow, and turns it as a viewer would show it."""
    pillow = require("PIL.Image", "files", "reading images", key)
    operations = require("PIL.ImageOps", "files", "reading images", key)
    try:
        with pillow.open(file) as image:
            yield operations.exif_transpose(image)
    except UsageError:
        raise
    except Exception as error:  # Pillow's decoders raise all sorts.
        raise UsageError(f"{name} can't be read as an image: {error}. Replace or remove it.", key) from None


def read_image(
    file: Path | IO[bytes], name: str, key: str, size: Sequence[int] | None, channels: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """Decodes an image, however it was saved.

    Args:
        file: The image's file.
        name: How messages refer to it.
        key: The argument or config key that errors are blamed on.
        size: The height and width to stretch it to, if any.
        channels: 3 for RGB, or 1 for grey.

    Returns:
        Its bytes in the shape (height, width, channels), and the height and width that it had.
    """
    from PIL import Image

    with _open_upright(file, name, key) as image:
        original_size = (image.height, image.width)
        if image.mode == "F":
            raise UsageError(
                f"{name} has floating-point pixels, whose range is unknown. "
                "Save it as an 8-bit or 16-bit image.",
                key,
            )
        if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
            scaled = np.asarray(image).clip(0, _WHITE_IN_16_BITS) / (_WHITE_IN_16_BITS // _WHITE)
            image = Image.fromarray(scaled.round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB" if channels == 3 else "L")
        if size:
            height, width = size
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.array(image)), original_size


def _read_mask(file: Path, key: str) -> np.ndarray:
    """Returns a palette's indices, or the grey values."""
    with _open_upright(file, str(file), key) as image:
        pixels = np.atleast_3d(np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image))
    if file.name.lower().endswith((".jpg", ".jpeg")):  # JPEG has blurred all but black and white.
        return np.where(pixels.mean(-1) > _WHITE // 2, _WHITE, 0).astype(np.int32)
    if (pixels[..., 1:] != pixels[..., :1]).any():
        raise UsageError(
            f"{file} is a colour image, so it can't be read as a mask. "
            "Save it with a palette, or in grayscale with the class indices as pixel values.",
            key,
        )
    return pixels[..., 0].astype(np.int32)


def _resize_mask(mask: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Gives each new pixel the label that is nearest to its centre."""
    for axis, length in enumerate(size or ()):
        centres = (np.arange(length) + 0.5) * mask.shape[axis] / length
        mask = mask.take(centres.astype(int), axis)
    return mask
