"""Learns how a dataset's masks become labels, and refuses a later mask that contradicts what was learned."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onward.data.readers import FileOptions
from onward.data.readers.mask_files import FIRST_SHADE, Look, Mask, look_of, read_format_2_mask, read_mask
from onward.data.readers.pixels import STRETCH, WHITE, ImageFile, pillow, resized, to_survey
from onward.data.sources import Encoding
from onward.errors import UsageError, listing

MaskFiles = list[list[Path]]  # For each image, the files that are merged into its mask.

_HALF = WHITE // 2
_VALUES_LISTED = 8
_REPAIR = (
    "Set `binary` to false if the values are class numbers. For a foreground and a background, set `binary` "
    f"to true to make every value above 0 the foreground, or set `threshold`, for example to {_HALF}."
)


def given_mask_options(options: FileOptions) -> Encoding:
    """Returns what takes the place of a guess, if a dataset has the options."""
    if options.binary is None and options.threshold is None:
        return {}
    return {"binary": options.binary is not False, "threshold": options.threshold, "guess": None}


def learn_masks(masks: MaskFiles, options: FileOptions, key: str) -> Encoding:
    """Returns the part of an encoding that says how masks are read.

    Its `guess` is None if the user has said so. Otherwise it is `objects` for a file per object, `sharp` or
    `soft` for black and white masks, and `classes` for class numbers. It is `bright classes` if those
    might also be gray levels, as 255 might.

    Raises:
        UsageError: The values may be classes as well as shades.
    """
    given = given_mask_options(options)
    are_objects = any(len(files) != 1 for files in masks)
    files_by_look = collections.defaultdict(list)
    value_sets = set()
    ink = None
    for source in to_survey([file for files in masks for file in files], key):
        mask = read_mask(source, key)
        ink = ink or mask.ink
        if not given and not are_objects:
            files_by_look[look_of(mask)].append(source.name)
            value_sets.add(_values_in(mask))
    if given:
        return {"ink": ink} | given
    values = sorted(set().union(*value_sets))
    guess = "objects" if are_objects else _guess(files_by_look, value_sets, key)
    return {
        "ink": ink,
        "binary": guess not in ("classes", "bright classes"),
        "threshold": None,
        "guess": guess,
        "values": listing(values, _VALUES_LISTED),
    }


def _values_in(mask: Mask) -> frozenset[int]:
    if mask.values.dtype == np.uint8:  # Counting is several times quicker than sorting.
        return frozenset(np.flatnonzero(np.bincount(mask.values.ravel())).tolist())
    return frozenset(np.unique(mask.values.astype(np.int32)).tolist())


def _guess(files: dict[Look, list[str]], value_sets: set[frozenset[int]], key: str) -> str:
    values = set().union(*value_sets)
    soft = files[Look.SOFT]
    classes = files[Look.CLASSES]
    if not classes and soft:
        return "soft"
    if not classes and not files[Look.UNCLEAR]:
        return "sharp"
    if soft and len(soft) >= len(classes):
        raise UsageError(
            f"{soft[0]} looks like a black and white mask with soft edges, but {classes[0]} seems to hold "
            f"class numbers. {_REPAIR}",
            key,
        )
    if not classes and any(FIRST_SHADE < value < WHITE for value in values):
        raise UsageError(
            f"{files[Look.UNCLEAR][0]} has values that may be soft edges or classes. The masks hold "
            f"{listing(sorted(values), _VALUES_LISTED)}. {_REPAIR}",
            key,
        )
    if values - {0} == {1, WHITE} and not any(each >= {1, WHITE} for each in value_sets):
        raise UsageError(
            f"some masks mark their pixels with 1, as {classes[0]} does, and others with {WHITE}. {_REPAIR}",
            key,
        )
    are_spread_out = max(values) > FIRST_SHADE and len(values) < max(values) / 4
    return "bright classes" if soft or are_spread_out or max(values) >= WHITE else "classes"


def mask_notes(encoding: Encoding) -> list[str]:
    """Returns what the user should know about how the masks are read."""
    guess = encoding.get("guess")
    if guess == "bright classes":
        read = f"the masks' values are read as class numbers ({encoding['values']})"
        return [f"{read}. If they have only a foreground and a background, set `binary` or `threshold`"]
    if not encoding["binary"]:
        return []
    if guess == "sharp" and encoding["values"] == "0":
        return ["the training masks that were looked at are all empty. Check how they were saved"]
    threshold = encoding.get("threshold") or (_HALF if guess == "soft" else 0)
    return [f"masks are read as binary, so every value above {threshold} becomes 1"]


def read_labels(file: Path, encoding: Encoding, key: str) -> np.ndarray:
    """Returns the label of each pixel in one mask's file.

    Raises:
        UsageError: It isn't like the masks that `encoding` was learned from.
    """
    source = ImageFile(file, str(file))
    if "ink" not in encoding:
        values = read_format_2_mask(source, key)
        return values > (encoding.get("threshold") or 0) if encoding["binary"] else values
    mask = read_mask(source, key, encoding["ink"])
    guess = encoding["guess"]
    if mask.values.dtype == bool:
        return mask.values
    if encoding["threshold"] is not None:
        return np.asarray(mask.values > encoding["threshold"])
    if mask.is_jpeg:
        return _jpeg_labels(mask, source.name, encoding, key)
    if guess is None:
        return mask.values > 0 if encoding["binary"] else mask.values
    if guess == "objects":
        return mask.values > (mask.white // 2 if look_of(mask) is Look.SOFT else 0)
    _check_guess(mask, source.name, encoding, key)
    return mask.values > mask.white // 2 if encoding["binary"] else mask.values


def _jpeg_labels(mask: Mask, name: str, encoding: Encoding, key: str) -> np.ndarray:
    if look_of(mask) is Look.CLASSES:
        raise UsageError(
            f"{name} is a JPEG that isn't black and white, and JPEG doesn't keep class numbers. Save the "
            "masks as PNG, or set `threshold` to the value above which a pixel is foreground.",
            key,
        )
    is_foreground = mask.values > _HALF
    return is_foreground if encoding["binary"] else np.where(is_foreground, WHITE, 0)


def _check_guess(mask: Mask, name: str, encoding: Encoding, key: str) -> None:
    guess = encoding["guess"]
    if guess == "bright classes":
        return
    if guess == "classes":
        fits = mask.values.max() < WHITE or look_of(mask) not in (Look.SHARP, Look.SOFT)
        learned = f"hold class numbers ({encoding['values']})"
    else:
        look = look_of(mask)
        fits = look in (Look.SHARP, Look.SOFT) or (look is Look.UNCLEAR and guess == "soft")
        learned = "are black and white"
    if not fits:
        values = listing(sorted(_values_in(mask)), _VALUES_LISTED)
        problem = f"{name} has the values {values}, but the training masks that were looked at {learned}."
        raise UsageError(f"{problem} {_REPAIR}", key)
    if mask.ink and encoding["ink"] and not np.allclose(mask.ink, encoding["ink"], atol=FIRST_SHADE):
        raise UsageError(
            f"{name} is drawn in the colour {mask.ink}, and other masks in {encoding['ink']}. If the colours "
            "are classes, save the masks with a palette. Otherwise set `binary` to true.",
            key,
        )


def mask_fields(mask: np.ndarray, encoding: Encoding, key: str) -> dict[str, np.ndarray]:
    """Returns the mask, resized like its image, as `y`. Padding has no label, so `y_mask` leaves it out."""
    size = encoding["size"]
    how = encoding.get("resize", STRETCH)
    if how == STRETCH:
        return {"y": _stretched(mask, size)}
    images = pillow(key)

    def resize(values: np.ndarray) -> np.ndarray:
        return np.array(resized(images.fromarray(values), size, how, images.Resampling.NEAREST, key))

    if how == "crop":
        return {"y": resize(mask)}
    return {"y": resize(mask), "y_mask": resize(np.ones(mask.shape, np.uint8)) > 0}


def _stretched(mask: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Gives each new pixel the label that is nearest to its centre."""
    for axis, length in enumerate(size or ()):
        centres = (np.arange(length) + 0.5) * mask.shape[axis] / length
        mask = mask.take(centres.astype(int), axis)
    return mask
