"""One row of a text dataset, and the kinds of value that it can hold."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onward.errors import brief

STRINGS = "strings"
CHATS = "chats"
OTHER = "other"

_CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


class RowError(Exception):
    """A row can't be used. The message is a sentence that lacks its subject, the data's name."""


class Row(NamedTuple):
    """One row's values by column, and its place for a message, such as "on line 3 of chats.jsonl"."""

    values: Mapping[str, Any]
    place: str

    def error(self, problem: str, repair: str) -> RowError:
        return RowError(f"has {problem} {self.place}. {repair}")

    def text(self, column: str) -> str:
        """Returns a value as text. One that is missing is empty."""
        value = self.values.get(column)
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return ""
        if isinstance(value, list | tuple | dict | bytes | np.ndarray):
            raise self.error(f"{brief(value)} as {column!r}", "That column needs one text or number per row.")
        return self.checked(json.dumps(value) if isinstance(value, bool) else str(value))

    def checked(self, text: str) -> str:
        """Refuses half of a surrogate pair, which JSON can spell and no tokenizer can read."""
        try:
            text.encode()
        except UnicodeError as error:
            broken = text[error.start]  # type: ignore[attr-defined]
            raise self.error(f"the invalid character {broken!a}", "Remove it.") from None
        return text


def kind_of(value: object) -> str:
    """Tells whether a value is one of `STRINGS`, one of `CHATS` or something `OTHER`."""
    if isinstance(value, str):
        return CHATS if _CHAT_IN_A_CELL.match(value) else STRINGS
    is_list = isinstance(value, list | tuple | np.ndarray)
    return CHATS if is_list and all(isinstance(item, Mapping) for item in value) else OTHER  # type: ignore[attr-defined]
