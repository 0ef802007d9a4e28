"""Folders of pictures: by class, with masks, or with no labels at all."""

import copy
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.readers.pixels import read_mask, read_picture, resized_mask
from onward.data.sampler import Indices
from onward.data.settings import FileOptions
from onward.data.sources import ID, Encoding, Lengths, Source
from onward.errors import UsageError, listing, suggest

NAME = r"\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgp]m)$"

_LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}
_MASKS_SAMPLED = 64


def visible(folder: Path) -> list[Path]:
    """The files below `folder`, without what systems and editors leave behind."""
    files = []
    for root, folders, names in os.walk(folder, followlinks=True):
        ancestors = {os.path.realpath(parent) for parent in (Path(root), *Path(root).parents)}
        folders[:] = [n for n in folders if _shows(n) and os.path.realpath(Path(root, n)) not in ancestors]
        files += [Path(root, name) for name in names if _shows(name)]
    return sorted(files, key=lambda file: [_normal(part) for part in file.parts])


def _shows(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents apart.


def _pictures(files: Sequence[Path]) -> list[Path]:
    return [file for file in files if re.search(NAME, file.name, re.IGNORECASE)]


def read_folder(path: Path, matched: list[Path], options: FileOptions, key: str) -> Source:
    """`matched` are the files of a glob, if `path` isn't a folder."""
    root = path if path.is_dir() else next(parent for parent in path.parents if parent.is_dir())
    files, masks_root = matched or visible(path), options.masks
    if masks_root is None and not matched and all((path / name).is_dir() for name in ("images", "masks")):
        root, masks_root, files = path / "images", path / "masks", visible(path / "images")
    pictures, masks = _pictures(files), None
    strays = [file.name for file in sorted(set(files) - set(pictures))]
    if masks_root:
        pictures = [file for file in pictures if not file.is_relative_to(masks_root)]
        masks = _pair(pictures, root, masks_root, key)
    elif pictures and all(
        file.relative_to(root).parts[1:-1] in (("images",), ("masks",)) for file in pictures
    ):
        # Each sample has a folder of its own, with one mask for each object.
        pictures = [file for file in pictures if file.parent.name == "images"]
        masks = [_pictures(visible(file.parent.parent / "masks")) for file in pictures]
        for file in pictures if any(masks) else ():
            if not (file.parent.parent / "masks").is_dir():
                raise UsageError(
                    f"{file.parent.parent} has no masks folder. For no objects, add an empty one.", key
                )
    if options.binary is not None and masks is None:
        raise UsageError(
            f"`binary` applies to masks, and {path} has none. Give their folder as `masks`.", key
        )
    source = ImageFolder(root, pictures, masks if masks and any(masks) else None, options, key, path.name)
    source.notes += [f"left out {len(strays):,} files that aren't images: {listing(strays, 3)}"] * bool(
        strays
    )
    return source


def _pair(pictures: list[Path], root: Path, masks_root: Path, key: str) -> list[list[Path]]:
    def stem(file: Path, folder: Path) -> str:
        return _normal(str(file.relative_to(folder).with_suffix("")))

    by_stem = {stem(file, masks_root): file for file in _pictures(visible(masks_root))}
    masks = [by_stem.get(stem(file, root)) or by_stem.get(f"{stem(file, root)}_mask") for file in pictures]
    if lonely := [file.relative_to(root) for file, mask in zip(pictures, masks, strict=True) if not mask]:
        repair = "Name each mask like its image, with any extension, and optionally with _mask."
        raise UsageError(f"{masks_root} has no mask for {listing(lonely, 3)}. {repair}", key)
    return [[mask] for mask in masks if mask]


class ImageFolder(Source):
    uneven_repair = "Give the reader a `size`, such as [224, 224], or crop in `preprocess`."

    def __init__(
        self,
        root: Path,
        files: list[Path],
        masks: list[list[Path]] | None,
        options: FileOptions,
        key: str,
        label: str,
    ) -> None:
        super().__init__(len(files), key, label)
        self._files, self._masks, self._options = files, masks, options
        self._names = [_normal(file.relative_to(root).as_posix()) for file in files]
        self._folders = [name.partition("/")[0] if "/" in name else None for name in self._names]
        self._encoding: Encoding = {}
        self._labels: dict[str | None, int] = {}
        sizes = [(name, file.stat().st_size) for name, file in zip(self._names, files, strict=True)]
        self.checksum = f"{zlib.crc32(repr(sizes).encode()):08x}"

    def lengths(self, also: Collection[str]) -> Lengths | None:
        return {}

    def field(self, name: str) -> np.ndarray:
        folders = [name.rpartition("/")[0] for name in self._names]
        return np.array(self._pick({ID: self._names, "folder": folders}, name))

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        options, binary = self._options, self._options.binary
        if self._masks and binary is None:
            sample = self._masks[:: -(-len(self._masks) // _MASKS_SAMPLED)]
            is_merged = any(len(files) != 1 for files in self._masks)
            binary = is_merged or all(
                np.isin(read_mask(files[0], self.key), (0, 255)).all() for files in sample
            )
        classes = None if self._masks else sorted({folder for folder in self._folders if folder})
        return {
            "reader": "images",
            "classes": classes,
            "size": options.size,
            "channels": options.channels or 3,
            "binary": binary,
        }

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        encoded = copy.copy(self)
        fitted = encoding if encoding and encoding["reader"] == "images" else self.own_encoding()
        given = self._options.model_dump(include={"size", "channels", "binary"}, exclude_none=True)
        encoded._encoding = {**(fitted or {}), **given}
        classes = encoded._encoding["classes"] if labelled and not self._masks else None
        encoded._labels = {name: label for label, name in enumerate(classes or ())}
        encoded._masks = self._masks if labelled else None
        for folder, name in zip(self._folders, self._names, strict=True):
            if classes and folder not in encoded._labels:
                repair = suggest(folder, classes) if folder else "Move it into its class's folder."
                raise self.error(f"has {name}, which is in none of the training data's classes. {repair}")
        is_binary = encoded._masks and encoded._encoding["binary"]
        encoded.notes = self.notes + ["masks are read as 0 and 1"] * bool(is_binary)
        return encoded

    def examples(self, indices: Indices) -> list[Any]:
        return list(map(self._example, indices.tolist()))

    def _example(self, index: int) -> dict[str, Any]:
        file, size = self._files[index], self._encoding["size"]
        picture, original = read_picture(file, str(file), self.key, size, self._encoding["channels"])
        example: dict[str, Any] = {"x": picture, ID: self._names[index]}
        if self._labels:
            example["y"] = np.int32(self._labels[self._folders[index]])
        if self._masks:
            merged = np.zeros(original, np.int32)
            for part in self._masks[index]:
                if (mask := read_mask(part, self.key)).shape != original:
                    raise UsageError(
                        f"{part} has the size {mask.shape}, but {file} has {original}.", self.key
                    )
                merged = np.maximum(merged, mask > 0 if self._encoding["binary"] else mask)
            example["y"] = resized_mask(merged, size)
        return example
