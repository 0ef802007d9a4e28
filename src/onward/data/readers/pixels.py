"""One picture or mask as an array, however it was saved."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onward.errors import UsageError
from onward.utils.extras import require


@contextlib.contextmanager
def _opened(file: Any, name: str, key: str) -> Iterator[Any]:
    """Upright, as a viewer would show it."""
    images, operations = (
        require(f"PIL.{part}", "files", "reading images", key) for part in ("Image", "ImageOps")
    )
    try:
        with images.open(file) as image:
            yield operations.exif_transpose(image)
    except UsageError:
        raise
    except Exception as error:  # Pillow's decoders raise all sorts.
        raise UsageError(f"{name} can't be read as an image: {error}. Replace or remove it.", key) from None


def read_picture(
    file: Any, name: str, key: str, size: Sequence[int] | None, channels: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """Bytes in the shape (height, width, channels), and the size that it had."""
    from PIL import Image

    with _opened(file, name, key) as image:
        if image.mode == "F":
            raise UsageError(f"{name} holds floats, whose range isn't known. Save it with 8 or 16 bits.", key)
        if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image, original = image.convert("RGB" if channels == 3 else "L"), image.size[::-1]
        image = image.resize(tuple(size[::-1]), Image.Resampling.BILINEAR) if size else image
        return np.atleast_3d(np.array(image)), original


def read_mask(file: Any, key: str) -> np.ndarray:
    """A palette's indices, or the grey values."""
    with _opened(file, str(file), key) as image:
        values = np.asarray(image.convert("RGB") if len(image.getbands()) > 1 else image)
    if str(file).lower().endswith((".jpg", ".jpeg")):  # It has blurred all but black and white.
        return np.where(np.atleast_3d(values).mean(-1) > 127, 255, 0).astype(np.int32)
    if values.ndim == 3 and (values != values[..., :1]).any():
        raise UsageError(
            f"{file} is a mask in colours. Save it with a palette, or with classes as greys.", key
        )
    return (values[..., 0] if values.ndim == 3 else values).astype(np.int32)


def resized_mask(mask: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Each pixel takes the label nearest to its centre."""
    for axis, length in enumerate(size or ()):
        mask = mask.take(((np.arange(length) + 0.5) * mask.shape[axis] / length).astype(int), axis)
    return mask
