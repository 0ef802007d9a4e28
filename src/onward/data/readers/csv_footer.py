"""Tells the notes and totals under a table from its last rows."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from onward.data.readers.amounts import split_amounts
from onward.data.readers.cells import MISSING, Column, tidy
from onward.data.readers.csv_layout import Layout, looks_numeric

MOST_FOOTER_ROWS = 100

_NOTE = re.compile(
    r"[#*†©] ?\w.*\s|#\s|\(\d+ rows?\b|(sources?|notes?|quelle|fuente|fonte)\s?:|[-=_`]{3}", re.I
)
_TOTAL = re.compile(
    r"(grand |overall )?(totals?|totale|totaal|sum|summe|gesamt|insgesamt|average|mean|all|"
    r"合計|合计|итого):?",
    re.I,
)
_ROWS_SAMPLED = 20
_CHARACTERS_READ = 200
_TOLERANCE = 0.01  # The rows above a total may be rounded.


class LastRow(NamedTuple):
    """One of the last rows of a file.

    Attributes:
        cells: Its cells, as many as it has.
        fits: Whether that is as many as the header has.
        is_apart: Whether a blank line is somewhere above it, among the last rows.
    """

    cells: list[str]
    fits: bool
    is_apart: bool


def count_footer_rows(last_rows: Iterable[LastRow], table: Any, layout: Layout) -> int:
    """Returns how many of a PyArrow table's last rows, given from the bottom up, are no data."""
    numeric = [_is_numeric(index, layout.sample) for index in range(len(layout.names))]
    count = 0
    for row in last_rows:
        above = table[: len(table) - count - 1]
        if not _is_note(row, numeric) and not _is_total(row, above, numeric):
            break
        count += 1
    return count


def _is_numeric(index: int, sample: list[list[str]]) -> bool:
    cells = [tidy(row[index]) for row in sample[:_ROWS_SAMPLED] if len(row) > index]
    known = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(map(looks_numeric, known)) > len(known)


def _is_note(row: LastRow, numeric: list[bool]) -> bool:
    first, *rest = (tidy(cell[:_CHARACTERS_READ]) for cell in row.cells)
    is_marked = bool(_NOTE.match(first))
    is_prose = is_marked or bool(re.search(r"[^\W\d]{2}.*\s\S|\w:$", first))
    if len(numeric) == 1:
        return is_marked and numeric[0]
    if not row.fits:
        # A row that was cut short, or that has a stray delimiter, still has its numbers in place.
        has_numbers = any(
            is_meant and looks_numeric(cell) for is_meant, cell in zip(numeric, row.cells, strict=False)
        )
        is_alone = not rest and not looks_numeric(first)
        return (
            is_marked
            or (is_alone and (is_prose or row.is_apart))
            or (is_prose and row.is_apart and not has_numbers)
        )
    if not is_prose or any(map(looks_numeric, rest)):
        return False
    if not any(rest):
        return is_marked or numeric[0] or row.is_apart or ": " in first
    has_misplaced_text = any(
        is_meant and cell.lower() not in MISSING
        for is_meant, cell in zip(numeric, [first, *rest], strict=False)
    )
    return has_misplaced_text and (is_marked or row.is_apart)


def _is_total(row: LastRow, above: Any, numeric: list[bool]) -> bool:
    """Tells whether a row is labelled as a total, and either adds up or has its label among numbers."""
    cells = [tidy(cell) for cell in row.cells]
    label = next(index for index, cell in enumerate(row.cells) if cell.strip())
    if not row.fits or not _TOTAL.fullmatch(cells[label]) or len(above) < 2:
        return False
    if numeric[label]:
        return True
    if cells[label] in Column.of_texts(above[label], str).cells.texts():
        return False  # It is one of the column's categories.
    for index in np.flatnonzero(numeric).tolist():
        column = split_amounts(Column.of_texts(above[index], str)).bare
        total = split_amounts(Column.of_values([cells[index]], str)).bare
        for decimal in ".,":
            values = np.nan_to_num(column.read_with(decimal).numbers())
            expected = [values.mean() if cells[label].lower().startswith(("av", "me")) else values.sum()]
            if values.any() and np.isclose(expected, total.read_with(decimal).numbers(), _TOLERANCE).all():
                return True
    return False
