"""Decodes a mask's file, and tells from its values whether they are classes or shades of black and white."""

import enum
from typing import Any, NamedTuple

import numpy as np

from onward.data.readers.pixels import WHITE, WHITE_IN_16_BITS, ImageFile, open_image, upright
from onward.errors import UsageError

_BLACK_AND_WHITE = {(0, 0, 0), (WHITE, WHITE, WHITE)}
FIRST_SHADE = WHITE // 8  # Class numbers are usually below this, and the shades of a soft edge go beyond it.
_ROUNDING = 8  # Drawing programs and JPEG shift a colour by up to this much.
_MANY_SHADES = 8
_MANY_COLOURS = 64


class Look(enum.Enum):
    """What a mask's values look like."""

    SHARP = "only black and white"
    SOFT = "black and white, with shades along the edges"
    UNCLEAR = "thin or faint, so that its values may be shades or classes"
    CLASSES = "areas of other values"


class Mask(NamedTuple):
    """A decoded mask.

    Attributes:
        values: The palette indices, grey values or opacities. They are booleans if it has only two colours.
        is_jpeg: Whether compression has changed the values.
        ink: The colour that it was drawn in, if it is drawn on a transparent background.
    """

    values: np.ndarray
    is_jpeg: bool = False
    ink: list[int] | None = None

    @property
    def white(self) -> int:
        return WHITE_IN_16_BITS if self.values.max() == WHITE_IN_16_BITS else WHITE


def read_mask(source: ImageFile, key: str, usual_ink: list[int] | None = None) -> Mask:
    """Decodes a mask. If it is opaque and all in `usual_ink`, the foreground covers it."""
    with open_image(source, key) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        image = upright(image, key)
        if image.mode == "P":
            return Mask(_palette_values(image))
        if image.mode == "F":
            return Mask(_whole_numbers(np.asarray(image), source.name, key))
        if len(image.getbands()) == 1:
            return Mask(np.asarray(image), is_jpeg)
        has_alpha = "A" in image.getbands()
        pixels = np.asarray(image.convert("RGBA" if has_alpha else "RGB"))
    colours = pixels[..., :3]
    if is_jpeg and np.mean(np.ptp(colours, axis=-1) > FIRST_SHADE) < 0.001:  # JPEG tints the edges.
        return Mask(colours.mean(-1).astype(np.uint8), is_jpeg)
    if has_alpha and pixels[..., 3].min() < pixels[..., 3].max():
        return _read_transparent(colours, pixels[..., 3], source.name, key)
    if has_alpha and (pixels == pixels[0, 0]).all():
        *colour, alpha = pixels[0, 0].tolist()
        if alpha == 0:
            return Mask(pixels[..., 3])
        if colour == usual_ink or len(set(colour)) > 1:
            return Mask(np.full_like(pixels[..., 3], WHITE), ink=colour)
    return Mask(_grey_values(colours, source.name, key))


def read_format_2_mask(source: ImageFile, key: str) -> np.ndarray:
    """Returns a mask's values as a run of format 2 was trained on them."""
    with open_image(source, key) as image:
        image = upright(image, key)
        pixels = np.atleast_3d(np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image))
    if source.name.lower().endswith((".jpg", ".jpeg")):
        return np.where(pixels.mean(-1) > WHITE // 2, WHITE, 0)
    return _grey_values(pixels, source.name, key).astype(np.int32)


def _grey_values(colours: np.ndarray, name: str, key: str) -> np.ndarray:
    if (colours[..., 1:] != colours[..., :1]).any():
        raise UsageError(
            f"{name} is a colour image, so it can't be read as a mask. "
            "Save it with a palette, or in grayscale with the class indices as pixel values.",
            key,
        )
    return colours[..., 0]


def _palette_values(image: Any) -> np.ndarray:
    """Returns the indices, unless the palette only serves to make a black and white image smaller."""
    indices = np.asarray(image)
    palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    if image.has_transparency_data or indices.max() >= len(palette):
        return indices
    colours = set(map(tuple, palette.tolist()))
    if indices.max() <= 1 and colours <= _BLACK_AND_WHITE and palette.any():
        return np.asarray(palette[:, 0][indices] == WHITE)
    if (palette == palette[:, :1]).all():
        shades = np.asarray(palette[:, 0][indices])
        if look_of(Mask(shades)) is Look.SOFT:
            return shades
    return indices


def _whole_numbers(values: np.ndarray, name: str, key: str) -> np.ndarray:
    if np.isfinite(values).all() and (values == values.round()).all():
        return values.astype(np.int32)
    if values.min() >= 0 and values.max() <= 1:
        return np.asarray((values * WHITE).round(), np.uint8)
    raise UsageError(f"{name} has values that aren't whole numbers. Save it with the class indices.", key)


def _read_transparent(colours: np.ndarray, alpha: np.ndarray, name: str, key: str) -> Mask:
    """Reads a mask whose opacity varies. That is the mask, unless the visible colours tell classes apart."""
    visible = colours[alpha > alpha.max() // 2]
    ink = colours.reshape(-1, 3)[alpha.argmax()]
    is_grey = (visible == visible[:, :1]).all()
    if is_grey:
        is_one_ink = (visible == ink).all() and ink[0] in (0, WHITE)
    else:
        is_one_ink = np.ptp(visible, axis=0).max() <= _ROUNDING
    if is_one_ink:
        if ink.any() and alpha.max() > FIRST_SHADE:  # An overlay is often drawn half transparent.
            alpha = np.asarray((alpha * (WHITE / alpha.max())).round(), np.uint8)
        return Mask(alpha, ink=ink.tolist())
    count = len(np.unique(visible.astype(np.int32) @ [1, 2**8, 2**16]))
    if count > max(_MANY_SHADES, min(_MANY_COLOURS, len(visible) // 2)):  # The object is cut out of a photo.
        return Mask(alpha)
    return Mask(_grey_values(colours * (alpha > 0)[..., None], name, key))


def _shades_in(mask: Mask) -> np.ndarray:
    """Returns where a mask is neither black nor white."""
    if mask.values.dtype == bool:
        return np.zeros_like(mask.values)
    return np.asarray((mask.values != 0) & (mask.values != mask.white))


def look_of(mask: Mask) -> Look:
    """A soft edge is a slope between black and white, whereas a class covers an area with one value."""
    values = mask.values
    is_shade = _shades_in(mask)
    if not is_shade.any():
        return Look.SHARP
    step = mask.white // WHITE
    if values.min() < 0 or not FIRST_SHADE * step < values.max() <= mask.white:
        return Look.CLASSES
    if not _are_gradual(mask, is_shade):
        return Look.CLASSES
    shades = values[is_shade]
    has_shades = mask.is_jpeg or (shades.min() < shades.max() and shades.max() > FIRST_SHADE * step)
    return Look.SOFT if has_shades and values.max() > mask.white // 2 else Look.UNCLEAR


def _are_gradual(mask: Mask, is_shade: np.ndarray) -> bool:
    """Whether the pixels that are neither black nor white could come from smoothing or compression."""
    shades = mask.values[is_shade]
    lowest = _among_neighbours(np.minimum, mask.values)[is_shade]
    highest = _among_neighbours(np.maximum, mask.values)[is_shade]
    distinct = np.unique(shades).astype(np.int32)
    margin = FIRST_SHADE * (mask.white // WHITE)
    is_middling = (shades > margin) & (shades < mask.white - margin)
    if is_middling.sum() > mask.values.size / 2:
        return False

    # Noise leaves a run of values, so an area whose value stands alone is a class.
    plateaus = np.unique(shades[lowest == highest]).astype(np.int32)
    stand_alone = ~np.isin(plateaus - 1, distinct) & ~np.isin(plateaus + 1, distinct)
    if stand_alone.any() and not mask.is_jpeg:
        return False
    # A mask that was ever a JPEG has noise all over its black and white, so only the other shades tell.
    if mask.is_jpeg or np.sum(distinct > mask.white - margin) >= _MANY_SHADES // 2:
        return bool(np.sum(is_middling & (highest - lowest <= _ROUNDING)) <= is_middling.sum() / 4)
    is_sloped = np.mean((lowest < shades) & (shades < highest)) >= 0.5
    is_rough = len(distinct) >= _MANY_SHADES and np.mean(lowest == highest) < 0.25
    return bool(is_sloped or is_rough)


def _among_neighbours(pick: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Returns the least or the greatest value in the 3 x 3 pixels around each pixel."""
    padded = np.pad(values, 1, mode="edge")
    rows = pick(pick(padded[:-2], padded[1:-1]), padded[2:])
    return np.asarray(pick(pick(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:]))
