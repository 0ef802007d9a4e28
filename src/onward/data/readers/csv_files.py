"""A CSV as people save it. Python's reader splits it; this finds its delimiter, header and decimals."""

import collections
import csv
import io
import itertools
import re
from pathlib import Path

from onward.data.readers.cells import Column, decimal_marks, is_number, tidy
from onward.data.readers.compression import read_whole
from onward.data.settings import FileOptions
from onward.errors import UsageError
from onward.utils.files import decode

DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 200

Line = tuple[int, list[str]]


def read_columns(path: Path, options: FileOptions, key: str, notes: list[str]) -> dict[str, Column]:
    content = read_whole(path, key)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet or an archive, whatever its name. Save it as CSV.", key)
    text = decode(content, str(path)).rstrip("\x1a\0")
    hint = re.match(r'"?sep=(.)"?\n', text)  # Excel's own.
    text = text[hint.end() - 1 :] if hint else text
    delimiter = options.delimiter or (
        hint[1] if hint else max(DELIMITERS, key=lambda each: _regularity(text, each))
    )
    lines = _split(text, delimiter, path, key)
    if not lines:
        raise UsageError(f"{path} is empty. It needs a header, and a row for each example.", key)
    start = _find_header(lines, options)
    header = [tidy(cell) for cell in lines[start][1]]
    body = [line for line in lines[start + 1 :] if line[1] != lines[start][1]]
    notes += [f"the header is on line {lines[start][0]}, and what is above it is left out"] * bool(start)
    if all(not name or is_number(name, ".") for name in header) and not options.target:
        raise UsageError(f"{path} begins with numbers. Add a header line that names the columns.", key)
    width = max(place + 1 for place, name in enumerate(header) if name)
    for number, cells in body:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            problem = f"{path}, line {number}, has {len(cells)} cells, but the header has {width}."
            raise UsageError(
                f"{problem} Mend or remove that line, and quote cells that hold a {delimiter!r}.", key
            )

    numbers, columns = [number for number, _ in body], {}
    for place, name in enumerate(header[:width]):
        column = Column.of(
            (cells[place] for _, cells in body), lambda row: f"on line {numbers[row]} of {path.name}"
        )
        if name in columns:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.", key)
        if name:
            columns[name] = column
        elif not column.missing.all():
            notes.append(f"column {place + 1} has no name, and is left out")
    _settle_decimals(columns, options.decimal, delimiter, path, key)
    return columns


def _reader(text: str, delimiter: str, strict: bool) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _regularity(text: str, delimiter: str) -> tuple[int, bool, int]:
    """How many of the first rows split into the same number of cells."""
    try:
        rows = list(itertools.islice(_reader(text[: 2**20], delimiter, strict=False), _ROWS_SAMPLED))
    except csv.Error:
        return 0, False, 0
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    width, count = max(widths.items(), key=lambda pair: pair[::-1], default=(0, 0))
    # Decimal commas can split a file evenly too, but no other delimiter is in every row by chance.
    return count * (2 * count >= sum(map(bool, rows))), count > 0 and delimiter != ",", width


def _split(text: str, delimiter: str, path: Path, key: str) -> list[Line]:
    """The rows that hold anything, each with the line that it starts on."""
    reader, lines, number = _reader(text, delimiter, strict=False), [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                lines.append((number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}, can't be read: {error}. Check its quotes.", key) from None
    if lines and text.count('"') % 2 and "\n" in lines[-1][1][-1]:
        raise UsageError(f"{path}, line {lines[-1][0]}, opens a quote that is never closed. Close it.", key)
    return lines


def _find_header(lines: list[Line], options: FileOptions) -> int:
    """The first row that names the target, or else the first that is as full as the table."""
    rows = [[tidy(cell).lower() for cell in cells] for _, cells in lines[:_ROWS_SAMPLED]]
    filled = [sum(map(bool, row)) for row in rows]
    full = [
        place for place, count in enumerate(filled) if count >= min(max(filled), max(2, max(filled) // 2 + 1))
    ]
    targets = {name.lower() for name in options.target or ()}
    return next((place for place in full if targets and targets <= set(rows[place])), full[0])


def _settle_decimals(
    columns: dict[str, Column], given: str | None, delimiter: str, path: Path, key: str
) -> None:
    """By a column's own cells, then by the other columns', and then by the delimiter."""
    marks = {name: decimal_marks(column.distinct) for name, column in columns.items()}
    anywhere = set().union(*marks.values())
    for name, column in columns.items():
        evidence = {given} if given else marks[name] or anywhere
        if len(evidence) == 1:
            (column.decimal,) = evidence
        elif commas := [cell for cell in column.distinct if "," in cell and is_number(cell, ",")]:
            if evidence or delimiter not in ",;":
                problem = f"in {path}, {name!r} has {commas[0]!r}, and its decimal mark isn't clear."
                raise UsageError(f"{problem} Write the numbers one way, or give the reader `decimal`.", key)
            column.decimal = "," if delimiter == ";" else "."
