"""Folders of images: by class, with masks, or with no labels at all."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.checksums import checksum_files, combine, format_2_checksum_of
from onward.data.readers import FileOptions
from onward.data.readers.files import common_folder, nearest_folder, normal_name
from onward.data.readers.image_layouts import Layout, find_layout, images_among, masks_of_sample
from onward.data.readers.masks import given_mask_options, learn_masks, mask_fields, mask_notes, read_labels
from onward.data.readers.pixels import (
    ImageDecoder,
    ImageFile,
    given_pixel_range,
    learn_pixel_range,
    pixel_range_notes,
    to_survey,
    with_given_size,
    with_resizing,
)
from onward.data.readers.split_names import parse_name
from onward.data.readers.splits import ALL, is_held_out
from onward.data.sampler import Indices
from onward.data.sources import ID, Encoding, FileSource, Origin, Source
from onward.errors import UsageError, listing, suggest

_MAY_HAVE_16_BITS = (".png", ".tif", ".tiff", ".pgm", ".ppm")


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads a folder or glob of images, in any of the layouts that `docs/guides/files.md` lists."""
    images = images_among(files)
    layout = find_layout(nearest_folder(path), images, options.masks, key)
    for option in ("binary", "threshold"):
        if not layout.masks and getattr(options, option) is not None:
            problem = f"`{option}` only applies to masks, and {path} has none."
            raise UsageError(f"{problem} Set `masks` to the folder that holds them.", key)
    if options.binary is False and options.threshold is not None:
        raise UsageError(
            "`threshold` makes the masks binary, but `binary` is false. Remove one of them.", key
        )

    source = ImageFolder(layout, options, key, path.name)
    strays = [file.name for file in sorted(set(files) - set(images)) if file.is_relative_to(layout.root)]
    if strays:
        source.notes.append(f"skipped {len(strays):,} files that aren't images: {listing(strays, 3)}")
    named_like_masks = [file.name for file in layout.images if file.stem.endswith("_mask")]
    if 0 < len(named_like_masks) < len(layout.images):
        source.notes.append(
            f"{listing(named_like_masks, 3)} are read as images. If they are masks, move them to a folder of "
            "their own"
        )
    return source


class ImageFolder(FileSource):
    """Image files, which are decoded as they are asked for. `y` is a mask, or the class of a folder."""

    uneven_repair = "Set the `size` option, for example to [224, 224], or crop the images in `preprocess`."

    def __init__(self, layout: Layout, options: FileOptions, key: str, label: str) -> None:
        super().__init__(len(layout.images), key, label)
        self._files = layout.images
        self._masks = layout.masks
        self._has_samples = layout.has_samples
        self._options = options
        self._names = [normal_name(file.relative_to(layout.root).as_posix()) for file in self._files]
        self._wrappers = common_folder(self._files).relative_to(layout.root).parts
        self._encoding: Encoding = {}
        self._labels: list[int] = []

    def checksum(self) -> str | None:
        images = checksum_files(dict(zip(self._names, self._files, strict=True)))
        masks: dict[str, Path] = {}
        for name, files in zip(self._names, self._masks, strict=False):
            masks |= {f"{name}/{number}": file for number, file in enumerate(files)}
        content = combine([images, checksum_files(masks)]) if masks else images
        return with_resizing(content, self._options)

    def format_2_checksum(self) -> str | None:
        sizes = [(name, file.stat().st_size) for name, file in zip(self._names, self._files, strict=True)]
        return format_2_checksum_of(repr(sizes).encode())

    def field(self, name: str) -> np.ndarray:
        folders = [path.rpartition("/")[0] for path in self._names]
        return np.array(self._pick({ID: self._names, "folder": folders}, name))

    def labels(self) -> np.ndarray:
        if self._masks or not self._find_classes():
            raise self.error(
                "has no class folders to stratify by. Remove `stratify`, or set it to `folder` to stratify "
                "by the folder that holds each image."
            )
        return np.array(self._folders_at(len(self._wrappers)))

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        return dict(self._learned)

    def fit_together(self, origins: list[Origin]) -> Encoding | None:
        folders = [source for source, _ in origins if isinstance(source, ImageFolder)]
        if len(folders) < len(origins):
            return super().fit_together(origins)
        for folder in folders:
            self.check_same_options(folder, self._decoding_options, folder._decoding_options)
            if bool(folder._masks) != bool(self._masks):
                problem = f"can't be mixed with {folder.label}, because only one of them has masks."
                raise self.error(f"{problem} Set `masks` for the other too.")
        return self._learn_from(folders)

    @property
    def _decoding_options(self) -> dict[str, Any]:
        return self._options.model_dump(exclude={"format", "split", "masks"})

    @functools.cached_property
    def _learned(self) -> Encoding:
        return self._learn_from([self])

    def _learn_from(self, folders: list["ImageFolder"]) -> Encoding:
        options = self._options
        encoding = {"reader": "images", "size": options.size, "channels": options.channels or 3}
        if self._masks:
            masks = [files for folder in folders for files in folder._masks]
            labels = {"classes": None} | learn_masks(masks, options, self.key)
        else:
            classes = {name for folder in folders for name in folder._find_classes()}
            labels = {"classes": sorted(classes), "binary": None}
        files = [file for folder in folders for file in folder._files]
        may_be_deep = [file for file in files if file.suffix.lower() in _MAY_HAVE_16_BITS]
        depth = learn_pixel_range(to_survey(may_be_deep, self.key), options.pixel_range, self.key)
        return with_given_size(encoding, options, self.key) | labels | depth

    def _find_classes(self) -> list[str]:
        """The folders that hold all the images only wrap the classes."""
        classes = sorted(set(filter(None, self._folders_at(len(self._wrappers)))))
        split = self._options.split
        if split and split != ALL and classes and all(parse_name(name).split == split for name in classes):
            raise self.error(
                f"has several folders for the split {split!r}: {listing(classes)}. Give the path of one of "
                "them, or move their images into one folder with a subfolder for each class."
            )
        return classes

    def _folders_at(self, depth: int) -> list[str]:
        """Returns the name of each image's folder at this depth, or an empty one if it lies higher up."""
        return ["".join(name.split("/")[:-1][depth : depth + 1]) for name in self._names]

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "images":
            return self.encoded(self.own_encoding(), labelled)
        options = self._options
        masks = self._masks if labelled else []
        is_format_2 = "pixel_range_is" not in encoding
        if masks and is_format_2 and self._has_samples:
            masks = list(map(masks_of_sample, self._files))  # It merged them, whatever they were named.
        if masks and not is_format_2 and encoding["classes"] is not None:
            encoding = encoding | learn_masks(masks, options, self.key)  # The training data had none.
        encoding = with_given_size(encoding, options, self.key)
        encoding |= given_mask_options(options) | given_pixel_range(options.pixel_range)

        source = copy.copy(self)
        source._encoding = encoding
        source._labels = []
        source._masks = masks
        source.notes = self.notes + pixel_range_notes(encoding)
        if masks:
            source.notes += mask_notes(encoding)
        elif labelled:
            source._labels = self._number_classes(encoding["classes"]) if encoding["classes"] else []
            source.notes += self._class_notes(encoding["classes"] or [])
        return source

    def _class_notes(self, classes: list[str]) -> list[str]:
        if self._wrappers and not classes and not any(self._folders_at(len(self._wrappers))):
            return [
                f"all images are in the folder {'/'.join(self._wrappers)}, so there are no classes and no y"
            ]
        doubtful = [name for name in classes if is_held_out(name) and not parse_name(name).rest]
        if doubtful and self._options.split != ALL:
            return [f"the folder {doubtful[0]} is read as a class. If it is a split, move it elsewhere"]
        return []

    def _number_classes(self, classes: list[str]) -> list[int]:
        numbers = {name: number for number, name in enumerate(classes)}

        def fitness(folders: list[str]) -> tuple[int, bool]:
            return sum(folder in numbers for folder in folders), any(folders)

        # In later data, the one folder that holds every image may be a class as well as a wrapper.
        depths = range(len(self._wrappers), -1, -1)
        folders = max(map(self._folders_at, depths), key=fitness)
        for folder, name in zip(folders, self._names, strict=True):
            if folder not in numbers:
                repair = suggest(folder, classes) if folder else "Move it into the folder of its class."
                raise self.error(f"has {name}, which is not in any of the training data's classes. {repair}")
        return [numbers[folder] for folder in folders]

    def example(self, index: int) -> dict[str, Any]:
        file = self._files[index]
        decode = ImageDecoder.of(self._encoding, self.key)
        image, original_size = decode(ImageFile(file, str(file)))
        example: dict[str, Any] = {"x": image, ID: self._names[index]}
        if self._labels:
            example["y"] = np.int32(self._labels[index])
        if self._masks:
            merged = np.zeros(original_size, np.int32)
            for mask_file in self._masks[index]:
                labels = read_labels(mask_file, self._encoding, self.key)
                if labels.shape != original_size:
                    raise UsageError(
                        f"{mask_file} has the size {labels.shape}, but {file} has {original_size}. "
                        "Resize the mask to match its image.",
                        self.key,
                    )
                merged = np.maximum(merged, labels.astype(np.int32))
            example |= mask_fields(merged, self._encoding, self.key)
        return example
