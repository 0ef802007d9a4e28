"""Arrays that are meant to be looked at."""

import colorsys
import io
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError, brief

_CHANNELS = (1, 3, 4)
_MAX_COLUMNS = 8
_GAP = 2  # The pixels between two images on a sheet.
_GAP_GREY = 128
_MIN_SIDE = 96  # Smaller images are enlarged.
_MAX_UINT8_CLASSES = 32  # As a grey image, a mask with lower values would be black.
_GOLDEN_RATIO = 0.618034  # Hues this far apart stay distinct, however many there are.
_SATURATION = 0.7


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Images:
    """A batch of images to log. `onward.images` returns it.

    Attributes:
        pixels: The images, as an array of shape `(count, height, width, channels)`.
    """

    pixels: jax.Array | np.ndarray


def images(pixels: ArrayLike, limit: int = 8) -> Images:
    """Marks an array as images, so that Onward logs it as images instead of averaging it as a metric.

    Return the result from a callback, or in the metrics dict of your loss function.

    Args:
        pixels: One image or a batch of images. The channel axis is optional. If present, it comes last and
            has length 1, 3 or 4. Floats are expected between 0 and 1, and are rescaled to that range if any
            fall outside it. `uint8` values range from 0 to 255. A single channel of other integers, or of
            `uint8` values that are all below 32, is treated as class labels, and each class gets its own
            colour.
        limit: The maximum number of images to show from a batch.

    Returns:
        An object that holds the first `limit` images. Its `pixels` attribute has the shape
        `(count, height, width, channels)`.

    Raises:
        UsageError: If `pixels` is not a numeric array in the shape of images, or `limit` is below 1.

    Examples:
        >>> import numpy as np, onward
        >>> def loss(model, batch):
        ...     logits = model(batch["x"])
        ...     return (logits - batch["y"]) ** 2, {"masks": onward.images(logits > 0)}
        >>> onward.images(np.zeros((32, 28, 28)), limit=4).pixels.shape
        (4, 28, 28, 1)
    """
    if isinstance(pixels, jax.Array):
        pixels = jax.lax.stop_gradient(pixels)
    else:
        pixels = np.asarray(pixels)
        if pixels.dtype.kind in "OSU":  # These are objects, bytes and text.
            raise UsageError(f"onward.images needs an array of numbers, but got {brief(pixels.tolist())}.")
    if not isinstance(limit, int) or limit < 1:
        raise UsageError(f"onward.images needs a limit of 1 or more, but got {brief(limit)}.")
    has_channels = pixels.ndim > 3 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    batch = pixels if has_channels else pixels[..., None]
    if batch.ndim == 3:
        batch = batch[None]
    if batch.ndim != 4 or batch.shape[3] not in _CHANNELS or not batch.size:
        raise UsageError(
            f"onward.images got an array of shape {pixels.shape}. "
            "Pass (count, height, width) or (count, height, width, channels), with 1, 3 or 4 channels last."
        )
    return Images(batch[:limit])


def to_png(pictures: Images) -> bytes:
    """Returns a PNG file with all the images in a grid. Small ones are enlarged."""
    from PIL import Image

    tiles = _as_uint8(np.asarray(pictures.pixels))
    zoom = max(1, _MIN_SIDE // max(tiles.shape[1:3]))
    tiles = tiles.repeat(zoom, axis=1).repeat(zoom, axis=2)
    columns = min(len(tiles), _MAX_COLUMNS)
    rows = math.ceil(len(tiles) / columns)
    padding = [(0, rows * columns - len(tiles)), (0, _GAP), (0, _GAP), (0, 0)]
    tiles = np.pad(tiles, padding, constant_values=_GAP_GREY)
    _, height, width, channels = tiles.shape
    sheet = tiles.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    sheet = sheet.reshape(rows * height, columns * width, channels)[:-_GAP, :-_GAP]
    file = io.BytesIO()
    Image.fromarray(sheet[..., 0] if channels == 1 else sheet).save(file, "PNG")
    return file.getvalue()


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
    is_mask = pixels.shape[3] == 1 and pixels.max() < _MAX_UINT8_CLASSES
    if pixels.dtype == np.uint8 and not is_mask:
        return pixels
    if jnp.issubdtype(pixels.dtype, np.integer) and pixels.shape[3] == 1:
        labels, indices = np.unique(pixels[..., 0], return_inverse=True)
        palette = np.array([_colour_of(label) for label in labels.tolist()])
        pixels = palette[indices.reshape(pixels.shape[:3])]
    if np.iscomplexobj(pixels):
        pixels = np.abs(pixels)
    values = pixels.astype(np.float64)
    finite = np.isfinite(values)
    low = values.min(where=finite, initial=np.inf)
    high = values.max(where=finite, initial=-np.inf)
    if low < 0 or high > 1:
        values = (values - low) / ((high - low) or 1)
    return np.round(np.where(finite, values, 0) * 255).astype(np.uint8)


def _colour_of(label: int) -> tuple[float, float, float]:
    brightness = 0.0 if label == 0 else 1.0  # The background is black.
    return colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, _SATURATION, brightness)
