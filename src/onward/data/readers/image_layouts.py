"""Tells the images in a folder from their masks, and finds the masks of each image."""

import collections
import os
import re
from pathlib import Path
from typing import NamedTuple

from onward.data.readers import FORMATS
from onward.data.readers.files import common_folder, normal_name, visible_files
from onward.data.readers.masks import MaskFiles
from onward.data.readers.split_names import parse_name
from onward.errors import UsageError, listing

# These are matched against a folder's words, without any split: `JPEGImages`, `train_masks`, `ann_dir`.
_IMAGES_FOLDER = re.compile(r"(jpeg |png )?(images?|imgs?|frames)( dir)?")
_MASKS_FOLDER = re.compile(
    r"(masks?|labels?|ann|annot|annotations?|gt|ground ?truths?|segmentations?( class| object)?)( dir)?"
)


class Layout(NamedTuple):
    """What a folder of images holds.

    Attributes:
        root: The folder that the images' ids start from.
        images: The images, without any masks.
        masks: The masks of each image, or an empty list if there are none.
        has_samples: Whether each sample has its own `images` and `masks` folders.
    """

    root: Path
    images: list[Path]
    masks: MaskFiles
    has_samples: bool = False


def images_among(files: list[Path]) -> list[Path]:
    return [file for file in files if FORMATS["images"].matches(file)]


def find_layout(root: Path, images: list[Path], masks_root: Path | None, key: str) -> Layout:
    """Sorts out the image files below `root`. `masks_root` is the `masks` option."""
    if masks_root:
        images = [file for file in images if not file.is_relative_to(masks_root)]
        return Layout(root, images, _masks_by_name(images, root, masks_root, key))
    if not images:
        return Layout(root, [], [])
    sample_depth = len(root.parts) + 3  # That of sample/images/a.png.
    if all(file.parent.name in ("images", "masks") and len(file.parts) >= sample_depth for file in images):
        images = [file for file in images if file.parent.name == "images"]
        return Layout(root, images, _masks_by_sample(images, key), has_samples=True)
    wrappers = common_folder(images).relative_to(root).parts
    for depth in range(len(wrappers) + 1):
        layout = _beside_masks(root.joinpath(*wrappers[:depth]), images, key)
        if layout:
            return layout
    return Layout(root, images, [])


def _beside_masks(folder: Path, files: list[Path], key: str) -> Layout | None:
    """Reads `folder` as one subfolder of images and one of masks, if their names say so."""
    by_subfolder = collections.defaultdict(list)
    for file in files:
        by_subfolder[file.parts[len(folder.parts)]].append(file)
    if "images" in by_subfolder and (folder / "masks").is_dir():
        images = by_subfolder["images"]
        masks = _masks_by_name(images, folder / "images", folder / "masks", key)
        return Layout(folder / "images", images, masks)

    subfolders = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir())
    named_like_masks = [name for name in subfolders if _MASKS_FOLDER.fullmatch(parse_name(name).rest)]
    for name in sorted(by_subfolder.keys() & set(subfolders)):
        images = by_subfolder[name]
        partners = [folder / other for other in named_like_masks if _belong_together(name, other)]
        if by_subfolder.keys() != {name, *(other.name for other in partners)}:
            # Among many classes, two may have such names, but their files aren't named alike.
            partners = [other for other in partners if any(_namesakes(images, folder / name, other))]
        if len(partners) > 1:
            raise UsageError(
                f"{folder} has several folders of masks: {listing(other.name for other in partners)}. "
                f"Give {folder / name} as the path, and set `masks` to one of them.",
                key,
            )
        if partners:
            return Layout(folder / name, images, _masks_by_name(images, folder / name, partners[0], key))
    return None


def _belong_together(images_folder: str, masks_folder: str) -> bool:
    images = parse_name(images_folder)
    masks = parse_name(masks_folder)
    if _IMAGES_FOLDER.fullmatch(images.rest):
        return masks.split in ("", images.split)
    return not images.rest and bool(images.split) and masks.split == images.split


def _namesakes(images: list[Path], root: Path, masks_root: Path) -> list[Path | None]:
    """Returns the mask that is named like each image, or None where there is none."""

    def stem(file: Path, folder: Path) -> str:
        return normal_name(str(file.relative_to(folder).with_suffix("")))

    def match(images_folder: Path, masks_folder: Path) -> list[Path | None]:
        by_stem = {stem(file, masks_folder): file for file in masks}
        stems = [stem(file, images_folder) for file in images]
        return [by_stem.get(name) or by_stem.get(f"{name}_mask") for name in stems]

    masks = images_among(visible_files(masks_root))
    found = match(root, masks_root)
    # Only the images may be in a folder for their split. Masks in another split's folder are never theirs.
    if images and not any(found):
        return match(common_folder(images), masks_root)
    return found


def _masks_by_name(images: list[Path], root: Path, masks_root: Path, key: str) -> MaskFiles:
    masks = _namesakes(images, root, masks_root)
    unmasked = [file.relative_to(root) for file, mask in zip(images, masks, strict=True) if not mask]
    if unmasked:
        repair = (
            "Give each mask the same name as its image, with any image extension and an optional _mask "
            "suffix."
        )
        raise UsageError(f"{masks_root} has no mask for {listing(unmasked, 3)}. {repair}", key)
    return [[mask] for mask in masks if mask]


def masks_of_sample(image: Path) -> list[Path]:
    """Returns everything in the `masks` folder beside an image's own folder."""
    return images_among(visible_files(image.parents[1] / "masks"))


def _masks_by_sample(images: list[Path], key: str) -> MaskFiles:
    """Finds the masks where each sample, patient or video has its own `images` and `masks` folders."""
    by_sample = collections.defaultdict(list)
    for file in images:
        by_sample[file.parents[1]].append(file)
    objects = {sample: masks_of_sample(files[0]) for sample, files in by_sample.items()}
    if not any(objects.values()):
        return []
    masks: dict[Path, list[Path]] = {}
    for sample, files in by_sample.items():
        if not (sample / "masks").is_dir():
            raise UsageError(
                f"{sample} has no masks folder. If its image has no objects, add an empty masks folder.", key
            )
        # Several images of one sample may share its objects, or each have a mask of their own name.
        if len(files) > 1 and _has_a_mask_each(files, objects[sample], sample):
            own_masks = _masks_by_name(files, sample / "images", sample / "masks", key)
            masks.update(zip(files, own_masks, strict=True))
        else:
            masks.update(dict.fromkeys(files, objects[sample]))
    return [masks[file] for file in images]


def _has_a_mask_each(images: list[Path], masks: list[Path], sample: Path) -> bool:
    return len(images) == len(masks) or any(_namesakes(images, sample / "images", sample / "masks"))
