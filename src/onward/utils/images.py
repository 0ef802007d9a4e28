"""Arrays that are meant to be looked at."""

import colorsys
import io
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onward.errors import UsageError, brief

_CHANNELS = (1, 3, 4)
_ACROSS, _GAP, _LEAST_SIDE = 8, 2, 96
_MOST_CLASSES_IN_BYTES = 32  # As a grey picture, such a mask would be black.
_GOLDEN = 0.618034  # Hues this far apart stay distinct, however many there are.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Images:
    pixels: Any  # (count, height, width, channels)


def images(pixels: Any, limit: int = 8) -> Images:
    """Marks an array as pictures. Return it from a callback, or among a loss's metrics.

    >>> def loss(model, batch):
    ...     logits = model(batch["x"])
    ...     return (logits - batch["y"]) ** 2, {"masks": images(logits > 0)}

    Args:
        pixels: One picture or a batch, with a last axis of 1, 3 or 4 channels or without one. Floats
            count from 0 to 1, and are stretched to that if they go beyond. `uint8` counts to 255.
            Other integers without channels, or `uint8` below 32, are classes, and each gets a colour.
        limit: How many of a batch are shown.
    """
    if isinstance(pixels, jax.Array):
        pixels = jax.lax.stop_gradient(pixels)
    elif (pixels := np.asarray(pixels)).dtype.kind in "OSU":
        raise UsageError(f"onward.images needs an array of numbers, but got {brief(pixels.tolist())}.")
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"onward.images needs a limit of 1 or more, but got {brief(limit)}.")
    batch = (
        pixels
        if pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
        else pixels[..., None]
    )
    batch = batch[None] if batch.ndim == 3 else batch
    if batch.ndim != 4 or batch.shape[3] not in _CHANNELS or not batch.size:
        forms = "(count, height, width) or (count, height, width, channels), with 1, 3 or 4 channels last"
        raise UsageError(f"onward.images got the shape {pixels.shape}. Give it {forms}.")
    return Images(batch[:limit])


def to_png(pictures: Images) -> bytes:
    """One sheet of them all, with small ones enlarged."""
    from PIL import Image

    tiles = _as_bytes(np.asarray(pictures.pixels))
    zoom = max(1, _LEAST_SIDE // max(tiles.shape[1:3]))
    tiles = tiles.repeat(zoom, 1).repeat(zoom, 2)
    across = min(len(tiles), _ACROSS)
    down = math.ceil(len(tiles) / across)
    gaps = [(0, down * across - len(tiles)), (0, _GAP), (0, _GAP), (0, 0)]
    tiles = np.pad(tiles, gaps, constant_values=128)
    _, height, width, channels = tiles.shape
    sheet = tiles.reshape(down, across, height, width, channels).swapaxes(1, 2)
    sheet = sheet.reshape(down * height, across * width, channels)[:-_GAP, :-_GAP]
    file = io.BytesIO()
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(file, "PNG")
    return file.getvalue()


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    is_mask = pixels.shape[3] == 1 and pixels.max() < _MOST_CLASSES_IN_BYTES
    if pixels.dtype == np.uint8 and not is_mask:
        return pixels
    if jnp.issubdtype(pixels.dtype, np.integer) and pixels.shape[3] == 1:
        classes, places = np.unique(pixels[..., 0], return_inverse=True)
        colours = [
            colorsys.hsv_to_rgb(each * _GOLDEN % 1, 0.7, float(each != 0)) for each in classes.tolist()
        ]
        pixels = np.array(colours)[places.reshape(pixels.shape[:3])]
    values = (np.abs(pixels) if pixels.dtype.kind == "c" else pixels).astype(np.float64)
    finite = np.isfinite(values)
    least, most = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    if least < 0 or most > 1:
        values = (values - least) / ((most - least) or 1)
    return np.round(np.where(finite, values, 0) * 255).astype(np.uint8)
