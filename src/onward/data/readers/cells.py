"""A table's column, and its cells as numbers or as categories."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-"])
_TRUTHS = {"true": 1.0, "false": 0.0}
_SEPARATORS = " '\u2019\xa0\u202f"  # These separate thousands, as does the mark that isn't the decimal one.
_LONGEST_SHOWN = 60


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SEPARATORS}]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


# For each decimal mark: what a number looks like, and how to respell it for Python's `float`.
_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TRANSLATIONS = {
    ".": str.maketrans("\u2212", "-", _SEPARATORS + ","),
    ",": str.maketrans("\u2212,", "-.", _SEPARATORS + "."),
}


def tidy(text: str) -> str:
    """Strips spaces and invisible marks from a cell, and spells its accents in one way."""
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text).strip("\ufeff\u200b")


def is_number(text: str, decimal: str) -> bool:
    """Tells whether `text` is a number that is written with this decimal mark."""
    return bool(_GRAMMARS[decimal].fullmatch(text))


def _parse(text: str, decimal: str) -> float:
    if _GRAMMARS[decimal].fullmatch(text):
        return float(text.translate(_TRANSLATIONS[decimal]))
    return _TRUTHS.get(text.lower(), np.nan)


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Returns the decimal marks that some cell needs in order to be a number. `1,234` needs neither."""
    marks: set[str] = set()
    for text in texts:
        if "," in text or "." in text:
            fitting = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
            if len(fitting) == 1:
                marks.update(fitting)
    return marks


def _number_name(text: str, number: float) -> str:
    if re.fullmatch(r"-?\d{15,}", text):  # An id may have more digits than a float.
        return text
    if text.lower() in _TRUTHS or np.isnan(number):
        return text.lower()
    return f"{number:.15g}"


@dataclass
class Column:
    """A column of a table. It holds each distinct cell once, so that each is parsed once.

    Attributes:
        distinct: The distinct cells: texts, or numbers if the file gave them a type.
        codes: For each row, its cell's index in `distinct`.
        where: Describes a row for a message, such as "on line 3 of birds.csv".
        decimal: The decimal mark of the numbers among the texts.
    """

    distinct: np.ndarray
    codes: np.ndarray
    where: Callable[[int], str]
    decimal: str = "."

    @classmethod
    def of_texts(cls, cells: Iterable[str], where: Callable[[int], str]) -> "Column":
        """Makes a column from one text for each row."""
        code_of: dict[str, int] = {}
        codes = np.array([code_of.setdefault(cell, len(code_of)) for cell in cells], np.int64)
        return cls(np.array([tidy(cell) for cell in code_of], object), codes, where)

    @classmethod
    def of_values(cls, cells: Iterable[object], where: Callable[[int], str]) -> "Column":
        """Makes a column from an array of numbers. Any other values are read as text."""
        if not isinstance(cells, np.ndarray) or cells.dtype.kind not in "iuf":
            return cls.of_texts(("" if cell is None else str(cell) for cell in cells), where)
        numbers = cells.astype(np.float64) if cells.dtype.kind == "f" else cells
        distinct, codes = np.unique(numbers, return_inverse=True)
        return cls(distinct, codes, where)

    @property
    def is_typed(self) -> bool:
        """Whether the cells came as numbers, and not as text."""
        return self.distinct.dtype.kind != "O"

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """For each row, whether its cell is missing."""
        if self.is_typed:
            return np.asarray(np.isnan(self.distinct)[self.codes])
        return np.array([cell.lower() in _MISSING for cell in self.distinct], bool).take(self.codes)

    @functools.cached_property
    def _distinct_numbers(self) -> np.ndarray:
        if self.is_typed:
            return self.distinct.astype(np.float64)
        return np.array([_parse(cell, self.decimal) for cell in self.distinct], np.float64)

    def numbers(self) -> np.ndarray:
        """Returns each row's number, or NaN where its cell is missing or is no number."""
        return self._distinct_numbers.take(self.codes)

    def names(self, numeric: bool) -> np.ndarray:
        """Returns each row's cell as a category's name. With `numeric`, `3`, `3.0` and `3,0` are one name."""
        names = [str(cell) for cell in self.distinct]
        if numeric or self.is_typed:
            names = list(map(_number_name, names, self._distinct_numbers))
        return np.array(names, object).take(self.codes)

    def shown(self, row: int) -> str:
        """Describes a cell and its place for a message."""
        text = str(self.distinct[self.codes[row]])
        return f"{text[:_LONGEST_SHOWN]!r} {self.where(row)}"

    def take(self, rows: np.ndarray) -> "Column":
        """Returns a column of these rows. Its messages still name their places in the file."""
        return Column(self.distinct, self.codes[rows], lambda row: self.where(int(rows[row])), self.decimal)
