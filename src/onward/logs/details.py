"""What a step logs besides its row of numbers. Each is plain data, so that a checkpoint can hold it."""

import base64
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["number", "histogram", "image", "text"]


class Detail(NamedTuple):
    """One logged number, histogram, image or text.

    An image's `value` is a PNG file in base64. A histogram's has `least`, `most`, `total`, `squares`, and the
    `counts` of its equal bins.
    """

    kind: Kind
    value: Any

    @classmethod
    def of_png(cls, content: bytes) -> "Detail":
        """Returns the image whose PNG file is `content`."""
        return cls("image", base64.b64encode(content).decode())

    @property
    def png(self) -> bytes:
        """An image's PNG file."""
        return base64.b64decode(self.value)

    @property
    def edges(self) -> list[float]:
        """The edges of a histogram's bins."""
        least = self.value["least"]
        span = self.value["most"] - least
        bins = len(self.value["counts"])
        return [least + span * index / bins for index in range(bins + 1)]


Details = Mapping[str, Detail]
