"""A table's column, and its cells as numbers or as categories."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "-"])
SPACES_IN_NUMBERS = " '\u2019\xa0\u202f"  # These separate thousands, as does the mark that isn't the decimal.

_TRUTHS = {"true": 1.0, "false": 0.0}
_LONGEST_SHOWN = 60
_CELLS_TRIED = 100
_CELLS_SAMPLED = 2**16

Texts = Any  # A PyArrow array of strings. PyArrow has no type annotations.
Where = Callable[[int], str]


def _grammar(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}{SPACES_IN_NUMBERS}]\d{{3}})+)"
    sign = "[-+\u2212]?"
    return rf"^{sign}(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?$"


_THOUSANDS = {".": ",", ",": "."}
_GRAMMARS = {decimal: _grammar(decimal, thousands) for decimal, thousands in _THOUSANDS.items()}


def tidy(text: str) -> str:
    """Strips spaces and invisible marks from a cell, and spells its accents in one way."""
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text).strip("\ufeff\u200b")


def is_number(text: str, decimal: str) -> bool:
    """Tells whether `text` is a number that is written with this decimal mark."""
    return bool(re.fullmatch(_GRAMMARS[decimal], text, re.ASCII))


def to_numpy(array: Any) -> np.ndarray:
    """Converts a PyArrow array, copying it if need be."""
    return np.asarray(array.to_numpy(zero_copy_only=False))


def matches(texts: Texts, pattern: str) -> np.ndarray:
    """For each text, tells whether the regular expression is found in it."""
    return to_numpy(pc.match_substring_regex(texts, pattern))


class Cells:
    """The values of a column, most of them only once, so that few have to be parsed.

    Attributes:
        values: Tidy texts, or a NumPy array of numbers if the file gave them a type.
        is_typed: Whether they are numbers.
    """

    def __init__(self, values: Any) -> None:
        self.values = values
        self.is_typed = isinstance(values, np.ndarray)
        self._numbers: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.values)

    def texts(self) -> list[str]:
        """Returns each cell as text."""
        if self.is_typed:
            return [str(value) for value in self.values]
        return list(self.values.to_pylist())

    def text(self, index: int) -> str:
        """Returns one cell as text."""
        return str(self.values[index])

    def are_among(self, spellings: Collection[str]) -> np.ndarray:
        """For each cell, tells whether it is one of these texts, which are in lower case."""
        if self.is_typed:
            return np.zeros(len(self), bool)
        are_ascii = all(map(str.isascii, spellings))
        lower = pc.ascii_lower(self.values) if are_ascii else pc.utf8_lower(self.values)
        return to_numpy(pc.is_in(lower, pa.array(list(spellings), self.values.type)))

    @functools.cached_property
    def are_missing(self) -> np.ndarray:
        """For each cell, whether it is NaN or has a usual spelling of a missing value."""
        return np.isnan(self.values) if self.is_typed else self.are_among(MISSING)

    @functools.cached_property
    def _plain_numbers(self) -> np.ndarray | None:
        """The numbers, if each cell is missing or written as a program would. This is the fast path."""
        if self.is_typed:
            return np.asarray(self.values, np.float64)
        known = pc.if_else(self.are_missing, None, self.values) if self.are_missing.any() else self.values
        try:
            known[:_CELLS_TRIED].cast(pa.float64())  # PyArrow is slow to fail on a long column of text.
            numbers = to_numpy(known.cast(pa.float64()))
        except pa.ArrowInvalid:
            return None
        return numbers if (np.isfinite(numbers) | self.are_missing).all() else None

    def numbers(self, decimal: str) -> np.ndarray:
        """Returns each cell's number, or NaN where it is none."""
        if self.is_typed or (decimal == "." and self._plain_numbers is not None):
            return np.asarray(self._plain_numbers)
        if decimal not in self._numbers:
            self._numbers[decimal] = self._parse(decimal)
        return self._numbers[decimal]

    def _parse(self, decimal: str) -> np.ndarray:
        fits = matches(self.values, _GRAMMARS[decimal])
        texts = self.values.filter(fits)
        for separator in SPACES_IN_NUMBERS + _THOUSANDS[decimal]:
            texts = pc.replace_substring(texts, separator, "")
        texts = pc.replace_substring(texts, ",", ".")
        texts = pc.replace_substring(texts, "\u2212", "-")
        numbers = np.full(len(self), np.nan)
        numbers[fits] = to_numpy(texts.cast(pa.float64()))
        truths = np.flatnonzero(self.are_among(_TRUTHS))
        numbers[truths] = [_TRUTHS[self.text(index).lower()] for index in truths.tolist()]
        return numbers

    @functools.cached_property
    def decimal_marks(self) -> set[str]:
        """The decimal marks that some cell needs in order to be a number. `1,234` needs neither."""
        if self.is_typed:
            return set()
        if self._plain_numbers is not None:
            # These have no commas. The shortcuts matter in a table with thousands of columns.
            if not pc.match_substring(self.values, ".").true_count:
                return set()
            first_cells = self.values[:_CELLS_TRIED].to_pylist()
            if any(is_number(text, ".") and not is_number(text, ",") for text in first_cells):
                return {"."}
        texts = self.values.filter(matches(self.values, "[.,]"))
        with_point = matches(texts, _GRAMMARS["."])
        with_comma = matches(texts, _GRAMMARS[","])
        marks = set()
        if (with_point & ~with_comma).any():
            marks.add(".")
        if (with_comma & ~with_point).any():
            marks.add(",")
        return marks

    def first_number_with(self, mark: str) -> str | None:
        """Returns the first cell that is a number whose decimal mark may be `mark`."""
        if self.is_typed or (mark == "," and self._plain_numbers is not None):
            return None
        texts = self.values.filter(pc.match_substring(self.values, mark))
        texts = texts.filter(matches(texts, _GRAMMARS[mark]))
        return str(texts[0]) if len(texts) else None


def _number_name(text: str, number: float) -> str:
    if re.fullmatch(r"-?\d{15,}", text):  # An id may have more digits than a float.
        return text
    if text.lower() in _TRUTHS or np.isnan(number):
        return text.lower()
    return f"{number:.15g}"


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a table.

    Attributes:
        cells: Its values.
        codes: For each row, its value's index in `cells`.
        where: Describes a row for a message, such as "on line 3 of birds.csv".
        decimal: The decimal mark of the numbers among the texts.
        markers: The texts that count as missing, in lower case.
        nulls: The texts that stand for a DataFrame's own missing values, which always count as missing.
        has_lists: Whether the cells were lists or objects before they became text.
    """

    cells: Cells
    codes: np.ndarray
    where: Where
    decimal: str = "."
    markers: frozenset[str] = MISSING
    nulls: frozenset[str] = frozenset()
    has_lists: bool = False

    @classmethod
    def of_texts(cls, texts: Texts, where: Where) -> "Column":
        """Makes a column from a PyArrow array, or a chunked one, with a text or a null for each row."""
        texts = texts.fill_null("").cast(pa.large_string())
        if isinstance(texts, pa.ChunkedArray):
            texts = texts.combine_chunks()
        sample = texts[:_CELLS_SAMPLED]
        if len(texts) > len(sample) and len(sample.unique()) > len(sample) // 2:
            codes = np.arange(len(texts), dtype=np.int32)  # Looking for repeats would take long, in vain.
        else:
            encoded = texts.dictionary_encode()
            texts = encoded.dictionary
            codes = to_numpy(encoded.indices)
        texts = pc.utf8_trim_whitespace(texts)
        is_foreign = pc.invert(pc.string_is_ascii(texts))
        if is_foreign.true_count:
            tidied = [tidy(text) for text in texts.filter(is_foreign).to_pylist()]
            texts = pc.replace_with_mask(texts, is_foreign, pa.array(tidied, texts.type))
        return cls(Cells(texts), codes, where)

    @classmethod
    def of_values(cls, values: Iterable[object], where: Where) -> "Column":
        """Makes a column from an array of numbers. Any other values are read as text."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            numbers = values.astype(np.float64 if values.dtype.kind == "f" else values.dtype)
            return cls(Cells(numbers), np.arange(len(numbers), dtype=np.int32), where)
        texts = []
        nulls = set()
        has_lists = False
        for value in values:
            text = "" if value is None else str(value)
            texts.append(text)
            if not isinstance(value, str):
                has_lists = has_lists or isinstance(value, list | dict | np.ndarray)
                if text.lower() in MISSING:
                    nulls.add(text.lower())
        column = cls.of_texts(pa.array(texts, pa.large_string()), where)
        return dataclasses.replace(column, nulls=frozenset(nulls), has_lists=has_lists)

    @classmethod
    def joined(cls, columns: list["Column"]) -> "Column":
        """Makes one column of the rows of several. Its messages still name their places in the files."""
        starts = np.cumsum([0, *map(len, columns)])

        def where(row: int) -> str:
            number = int(np.searchsorted(starts, row, side="right")) - 1
            return columns[number].where(row - int(starts[number]))

        values = [column.cells.values.take(column.codes) for column in columns]
        if all(column.cells.is_typed for column in columns):
            return cls.of_values(np.concatenate(values), where)
        texts = pa.chunked_array([pa.array(each).cast(pa.large_string()) for each in values])
        nulls = frozenset().union(*(column.nulls for column in columns))
        has_lists = any(column.has_lists for column in columns)
        return dataclasses.replace(cls.of_texts(texts, where), nulls=nulls, has_lists=has_lists)

    def __len__(self) -> int:
        return len(self.codes)

    def read_with(self, decimal: str | None = None, markers: Iterable[str] | None = None) -> "Column":
        """Returns the same column with another decimal mark, or other spellings of a missing value."""
        chosen = self.markers if markers is None else frozenset(markers)
        return dataclasses.replace(self, decimal=decimal or self.decimal, markers=chosen)

    @functools.cached_property
    def missing(self) -> np.ndarray:
        """For each row, whether its cell is missing."""
        if self.markers == MISSING and not self.cells.are_missing.any():
            return np.zeros(len(self), bool)
        if self.markers == MISSING:
            return self.cells.are_missing.take(self.codes)
        if self.cells.is_typed:
            are_missing = self.cells.are_missing
        else:
            are_missing = self.cells.are_among(self.markers | self.nulls)
        numbers = [float(marker) for marker in self.markers if re.fullmatch(r"-?\d+(\.\d+)?", marker)]
        if numbers:
            # A file may store -99.9 in single precision.
            numbers += np.array(numbers, np.float32).tolist()
            are_missing = are_missing | np.isin(self.cells.numbers(self.decimal), numbers)
        return are_missing.take(self.codes)

    def numbers(self) -> np.ndarray:
        """Returns each row's number, or NaN where its cell is no number."""
        return self.cells.numbers(self.decimal).take(self.codes)

    def cell_names(self, numeric: bool) -> list[str]:
        """Returns each of `cells` as a category's name. With `numeric`, `3`, `3.0` and `3,0` are one name."""
        names = self.cells.texts()
        if numeric or self.cells.is_typed:
            return list(map(_number_name, names, self.cells.numbers(self.decimal).tolist()))
        return names

    def names(self, numeric: bool) -> np.ndarray:
        """Returns each row's cell as a category's name."""
        return np.array(self.cell_names(numeric), object).take(self.codes)

    def distinct_names(self, rows: np.ndarray, numeric: bool = False) -> set[str]:
        """Returns the names of the categories in these rows, which may be given as a mask."""
        is_used = np.zeros(len(self.cells), bool)
        is_used[self.codes[rows]] = True
        if self.cells.is_typed:
            cells = Cells(np.unique(self.cells.values[is_used]))
        else:
            cells = Cells(self.cells.values.filter(is_used))
        return set(dataclasses.replace(self, cells=cells).cell_names(numeric))

    def text(self, row: int) -> str:
        """Returns one row's cell as text."""
        return self.cells.text(int(self.codes[row]))

    def shown(self, row: int | np.integer) -> str:
        """Describes a cell and its place for a message."""
        return f"{self.text(int(row))[:_LONGEST_SHOWN]!r} {self.where(int(row))}"

    def take(self, rows: np.ndarray) -> "Column":
        """Returns a column of these rows. Its messages still name their places in the file."""
        return dataclasses.replace(self, codes=self.codes[rows], where=lambda row: self.where(int(rows[row])))


class ColumnError(Exception):
    """A column can't be encoded. The message is a sentence that lacks its subject, the table's name."""
