"""A table's column, and its cells as numbers or as categories."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-"])

_TRUTHS = {"true": 1.0, "false": 0.0}
_SEPARATORS = " '\u2019\xa0\u202f"  # Of thousands, beside the mark that isn't the decimal one.


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SEPARATORS}]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TRANSLATIONS = {
    decimal: str.maketrans({**dict.fromkeys(_SEPARATORS + thousands), decimal: ".", "\u2212": "-"})
    for decimal, thousands in (".,", ",.")
}


def tidy(text: str) -> str:
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text).strip("\ufeff\u200b")


def parse(text: str, decimal: str) -> float:
    """NaN if it is no number."""
    if _GRAMMARS[decimal].fullmatch(text):
        return float(text.translate(_TRANSLATIONS[decimal]))
    return _TRUTHS.get(text.lower(), np.nan)


def is_number(text: str, decimal: str) -> bool:
    return bool(_GRAMMARS[decimal].fullmatch(text))


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some cell needs. `1,234` needs neither."""
    marks: set[str] = set()
    for text in texts:
        if "," in text or "." in text:
            fits = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
            marks.update(fits if len(fits) == 1 else ())
    return marks


def _number_name(text: str, number: float) -> str:
    if re.fullmatch(r"-?\d{15,}", text):  # An id may have more digits than a float.
        return text
    return text.lower() if text.lower() in _TRUTHS or np.isnan(number) else f"{number:.15g}"


@dataclass
class Column:
    """Each distinct cell once, and each row's place among them."""

    distinct: np.ndarray  # Text, or float64.
    codes: np.ndarray
    where: Callable[[int], str]  # A row, as a message names it.
    decimal: str = "."

    @classmethod
    def of(cls, cells: np.ndarray | Iterable[str], where: Callable[[int], str]) -> "Column":
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cls(
                *np.unique(
                    cells.astype(np.float64) if cells.dtype.kind in "bf" else cells, return_inverse=True
                ),
                where,
            )
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.int64)
        return cls(np.array([tidy(cell) for cell in places], object), codes, where)

    @property
    def is_typed(self) -> bool:
        return self.distinct.dtype.kind != "O"

    @functools.cached_property
    def missing(self) -> np.ndarray:
        if self.is_typed:
            return np.isnan(self.distinct)[self.codes]  # type: ignore[no-any-return]
        return np.array([cell.lower() in MISSING for cell in self.distinct], bool)[self.codes]  # type: ignore[no-any-return]

    @functools.cached_property
    def _numbers(self) -> np.ndarray:
        if self.is_typed:
            return self.distinct.astype(np.float64)
        return np.array([parse(cell, self.decimal) for cell in self.distinct], np.float64)

    def numbers(self) -> np.ndarray:
        """NaN where a cell is missing or is no number."""
        return self._numbers[self.codes]  # type: ignore[no-any-return]

    def names(self, numeric: bool) -> np.ndarray:
        """With `numeric`, `3`, `3.0` and `3,0` are one name."""
        names = [str(cell) for cell in self.distinct]
        if numeric or self.is_typed:
            pairs = zip(names, self._numbers, strict=True)
            names = [_number_name(name, number) for name, number in pairs]
        return np.array(names, object)[self.codes]  # type: ignore[no-any-return]

    def shown(self, row: int) -> str:
        return f"{str(self.distinct[self.codes[row]])[:60]!r} {self.where(row)}"

    def take(self, rows: np.ndarray) -> "Column":
        return Column(self.distinct, self.codes[rows], lambda row: self.where(int(rows[row])), self.decimal)
