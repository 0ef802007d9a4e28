"""Tokenized text as a model gets it. Data loader workers get this, and need no tokenizer."""

from collections.abc import Collection
from typing import Any

import numpy as np

from onward.data.fields import Ragged
from onward.data.sampler import Indices
from onward.data.sources import Lengths, Source
from onward.data.text.cache import to_texts


class Tokens(Source):
    """Fields that may be memory-mapped.

    Args:
        fields: The fields of numbers.
        texts: The fields of text, as rows of bytes.
        has_targets: For each example, whether it has anything to learn. None means that all do.
        key: The argument or config key that the data was passed as.
        label: The name that messages use for the data.
    """

    def __init__(
        self,
        fields: dict[str, Ragged | np.ndarray],
        texts: dict[str, Ragged],
        has_targets: np.ndarray | None,
        key: str,
        label: str,
    ) -> None:
        super().__init__(len(fields["x"]), key, label)
        self._fields = fields
        self._texts = texts
        self._has_targets = has_targets

    def columns(self, indices: Indices) -> Any:
        texts = {name: np.array(to_texts(rows[indices])) for name, rows in self._texts.items()}
        return {name: rows[indices] for name, rows in self._fields.items()} | texts

    def lengths(self, also: Collection[str]) -> Lengths | None:
        return {name: rows.lengths for name, rows in self._fields.items() if isinstance(rows, Ragged)}

    def has_targets(self) -> np.ndarray | None:
        return self._has_targets
