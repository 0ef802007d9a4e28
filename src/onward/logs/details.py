"""What a step logs besides its row of numbers. Each is plain data, so that a checkpoint can hold it."""

import base64
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["number", "histogram", "image", "text"]


class Detail(NamedTuple):
    """A histogram's value has `least`, `most`, `total`, `squares`, and the `counts` of its equal bins."""

    kind: Kind
    value: Any

    @classmethod
    def of_png(cls, content: bytes) -> "Detail":
        return cls("image", base64.b64encode(content).decode())

    @property
    def png(self) -> bytes:
        return base64.b64decode(self.value)

    @property
    def edges(self) -> list[float]:
        least, most, bins = self.value["least"], self.value["most"], len(self.value["counts"])
        return [least + (most - least) * place / bins for place in range(bins + 1)]


Details = Mapping[str, Detail]
