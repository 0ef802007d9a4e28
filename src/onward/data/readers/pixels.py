"""Decodes an image into 8-bit pixels, and finds the range that deeper pixels are scaled from."""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from onward.data.checksums import combine, spread
from onward.data.readers import FileOptions
from onward.data.sources import Encoding
from onward.errors import UsageError
from onward.utils.extras import require

STRETCH = "stretch"
WHITE = 255
WHITE_IN_16_BITS = 65535

# These limits keep a survey of the images to a few seconds. Each image is checked again when it is read.
_MOST_SURVEYED = 5000
_LEAST_SURVEYED = 64
_MOST_PIXELS_SURVEYED = 200_000_000

_FULL_RANGE = [0, WHITE_IN_16_BITS]
_FEW_LEVELS = 32  # Of the 256. An image that is squeezed into fewer has lost much of its detail.
_MOST_CLIPPED = 0.01  # A sensor has a few hot pixels.


class ImageFile(NamedTuple):
    """An image's path or content, and how messages refer to it."""

    file: Path | IO[bytes]
    name: str


def pillow(key: str, module: str = "Image") -> Any:
    return require(f"PIL.{module}", "files", "reading images", key)


@contextlib.contextmanager
def open_image(source: ImageFile, key: str) -> Iterator[Any]:
    """Opens an image with Pillow, which reads only its header until the pixels are asked for."""
    try:
        with pillow(key).open(source.file) as image:
            yield image
    except UsageError:
        raise
    except Exception as error:  # Pillow's decoders raise all sorts.
        problem = f"{source.name} can't be read as an image: {error}."
        raise UsageError(f"{problem} Replace or remove it.", key) from None


def upright(image: Any, key: str) -> Any:
    """Turns an image as a viewer would show it."""
    return pillow(key, "ImageOps").exif_transpose(image)


def resized(image: Any, size: Sequence[int], how: str, resampling: int, key: str) -> Any:
    """Stretches an image to a height and width, crops its centre to their ratio, or pads it with zeros."""
    height, width = size
    if how == STRETCH:
        return image.resize((width, height), resampling)
    operations = pillow(key, "ImageOps")
    resize = operations.fit if how == "crop" else operations.pad
    return resize(image, (width, height), resampling)


def with_given_size(encoding: Encoding, options: FileOptions, key: str) -> Encoding:
    """Returns the encoding with a dataset's own `size`, `resize` and `channels`, where it has them."""
    encoding = encoding | options.model_dump(include={"size", "resize", "channels"}, exclude_none=True)
    if options.resize and not encoding["size"]:
        problem = "this option says how images are brought to `size`, which isn't set."
        raise UsageError(f"{problem} Add it, as in `size: [224, 224]`.", f"{key}.resize".lstrip("."))
    return encoding


def with_resizing(checksum: str, options: FileOptions) -> str:
    """Adds `resize` to a checksum. Unlike another `size`, it would change no shape that a resume checks."""
    return checksum if options.resize in (None, STRETCH) else combine([checksum, options.resize])


def to_survey(files: Sequence[Path], key: str) -> list[ImageFile]:
    """Returns all the files if they are quick to decode, and otherwise a sample that is spread over them."""
    if not files:
        return []
    with open_image(ImageFile(files[0], str(files[0])), key) as image:
        affordable = _MOST_PIXELS_SURVEYED // (image.width * image.height)
    most = min(_MOST_SURVEYED, max(_LEAST_SURVEYED, affordable))
    return [ImageFile(files[index], str(files[index])) for index in spread(len(files), most)]


def _is_deep_colour(image: Any) -> bool:
    """Pillow keeps only the upper byte of 16-bit colours. Its plan for decoding them tells that it will."""
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile)


def learn_pixel_range(images: Iterable[ImageFile], given: list[float] | None, key: str) -> Encoding:
    """Returns the part of an encoding that says which 16-bit values become black and white.

    Raises:
        UsageError: The images are in 16-bit colour, and their upper 8 bits have too little detail.
    """
    if given:
        return given_pixel_range(given)
    ends = []
    bulks = []
    in_colour = None
    were_bytes = True
    for source in images:
        with open_image(source, key) as image:
            if image.mode.startswith("I"):
                values = np.asarray(image)
                were_bytes = were_bytes and _were_bytes(values)
            elif _is_deep_colour(image):
                in_colour = source.name
                values = _widened(image)
            else:
                continue
        ends += [int(values.min()), int(values.max())]
        dark, bright = np.percentile(values.ravel()[:: 1 + values.size // 10_000], [2, 98])
        bulks.append(float(bright - dark))
    if not ends:
        return {"pixel_range": None, "pixel_range_is": "learned"}
    if in_colour:
        _check_colour_detail(in_colour, max(ends) - min(ends), key)
    low, high = _FULL_RANGE if in_colour or were_bytes else _range_around(min(ends), max(ends))
    bulk = statistics.median(bulks)
    is_dim = not were_bytes and bulk * WHITE / (high - low) < _FEW_LEVELS < bulk
    return {"pixel_range": [low, high], "pixel_range_is": "learned", "is_dim": is_dim}


def _were_bytes(values: np.ndarray) -> bool:
    """Whether these are the pixels of an 8-bit image that was saved with 16 bits."""
    return values.min() >= 0 and not (values % (WHITE_IN_16_BITS // WHITE)).any()


def _widened(image: Any) -> np.ndarray:
    return np.asarray(image.convert("RGB"), np.uint16) * (WHITE_IN_16_BITS // WHITE)


def _range_around(low: int, high: int) -> list[int]:
    """Returns a sensor's range, such as 0 to 4095, if the values fill a fair part of it."""
    white = max(WHITE, 2 ** high.bit_length() - 1)
    if low >= 0 and (white == WHITE or low == high or high - low >= white // 4):
        return [0, white]
    margin = 1 + (high - low) // 8  # Later images may go a little further.
    return [low - margin, high + margin]


def _check_colour_detail(name: str, span: int, key: str) -> None:
    if span * WHITE / WHITE_IN_16_BITS < _FEW_LEVELS:
        raise UsageError(
            f"{name} is a 16-bit colour image that uses a narrow range. Only the upper 8 bits of such an "
            "image can be read, which would lose most of its detail. Scale the images to 8 bits, or set "
            f"`pixel_range` to {_FULL_RANGE} to read them as they are.",
            key,
        )


def pixel_range_notes(encoding: Encoding) -> list[str]:
    """Returns what the user should know about a range that was learned."""
    if not encoding.get("pixel_range") or encoding["pixel_range_is"] == "given":
        return []
    low, high = encoding["pixel_range"]
    scaled = f"16-bit values from {low} to {high} are scaled to 0 to 255"
    if encoding["is_dim"]:
        return [f"{scaled}, which leaves most images few gray levels. Set `pixel_range` to a narrower range"]
    return [] if [low, high] == _FULL_RANGE else [f"{scaled}. Set `pixel_range` to choose another range"]


@dataclasses.dataclass(frozen=True)
class ImageDecoder:
    """Decodes images, however they were saved.

    Attributes:
        key: The argument or config key that errors are blamed on.
        size: The height and width to resize each image to, if any.
        resize: How to resize it: `stretch`, `crop` or `pad`.
        channels: 3 for RGB, or 1 for grey.
        pixel_range: The values that become black and white in an image of more than 8 bits. It is None if no
            such image was found among the training data.
        is_given: Whether the user chose that range.
        is_learned: Whether it was learned, so that each image must be checked against it.
    """

    key: str
    size: Sequence[int] | None
    resize: str
    channels: int
    pixel_range: Sequence[float] | None
    is_given: bool
    is_learned: bool

    @classmethod
    def of(cls, encoding: Encoding, key: str) -> "ImageDecoder":
        # A run of format 2 has no range of either origin, and clips every image to 16 bits.
        origin = encoding.get("pixel_range_is")
        return cls(
            key,
            encoding["size"],
            encoding.get("resize", STRETCH),
            encoding["channels"] or 3,
            encoding.get("pixel_range"),
            is_given=origin == "given",
            is_learned=origin == "learned",
        )

    def __call__(self, source: ImageFile) -> tuple[np.ndarray, tuple[int, int]]:
        """Returns the bytes in the shape (height, width, channels), and the height and width that it had."""
        images = pillow(self.key)
        with open_image(source, self.key) as image:
            is_deep_colour = _is_deep_colour(image)
            image = upright(image, self.key)
            original_size = (image.height, image.width)
            if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip at 255.
                image = images.fromarray(self._to_bytes(np.asarray(image), source.name))
            if image.has_transparency_data:
                image = images.alpha_composite(images.new("RGBA", image.size, "white"), image.convert("RGBA"))
            if is_deep_colour:
                image = images.fromarray(self._to_bytes(_widened(image), source.name))
            image = image.convert("RGB" if self.channels == 3 else "L")
            if self.size:
                image = resized(image, self.size, self.resize, images.Resampling.BILINEAR, self.key)
            return np.atleast_3d(np.array(image)), original_size

    def _to_bytes(self, values: np.ndarray, name: str) -> np.ndarray:
        low, high = self.pixel_range or _FULL_RANGE
        if values.dtype.kind == "f":
            self._check_floats(values, name)
        elif self.is_learned:
            self._check_range(values, name)
        scaled = (values.astype(np.float64).clip(low, high) - low) / ((high - low) / WHITE)
        return np.asarray(scaled.round(), np.uint8)

    def _check_floats(self, values: np.ndarray, name: str) -> None:
        if np.isnan(values).any():
            raise UsageError(f"{name} has pixels that are NaN. Replace them with numbers.", self.key)
        if not self.is_given:
            raise UsageError(
                f"{name} has floating-point pixels, whose range is unknown. Set `pixel_range` to the values "
                "of black and white, such as [0, 1], or save it as an 8-bit or 16-bit image.",
                self.key,
            )

    def _check_range(self, values: np.ndarray, name: str) -> None:
        low, high = self.pixel_range or _FULL_RANGE
        darkest = int(values.min())
        brightest = int(values.max())
        problem = f"{name} has 16-bit values from {darkest} to {brightest}"
        repair = "Set `pixel_range` to the values that should become black and white."
        if np.mean((values < low) | (values > high)) > _MOST_CLIPPED:
            learned = f"the range that was learned from the training data is {low} to {high}"
            raise UsageError(f"{problem}, but {learned}. {repair}", self.key)
        levels = (brightest - darkest) * WHITE / WHITE_IN_16_BITS
        has_lost_bits = values.ndim == 3 or not _were_bytes(values)  # Colours have lost their lower byte.
        if not self.pixel_range and 0 < levels < _FEW_LEVELS and has_lost_bits:
            cause = "no range was learned from the training data, and the full range would lose its detail"
            raise UsageError(f"{problem}, but {cause}. {repair}", self.key)


def given_pixel_range(pixel_range: list[float] | None) -> Encoding:
    """Returns what takes the place of the learned range, if a dataset has the option."""
    return {"pixel_range": pixel_range, "pixel_range_is": "given"} if pixel_range else {}
