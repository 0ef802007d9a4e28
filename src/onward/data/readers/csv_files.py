"""A CSV as people save it. Python's reader splits it; this finds its delimiter, header and decimals."""

import collections
import csv
import io
import itertools
import re
from pathlib import Path

from onward.data.readers import FileOptions
from onward.data.readers.cells import Column, decimal_marks, is_number, tidy
from onward.data.readers.files import only_file, read_whole
from onward.data.readers.tables import Table
from onward.errors import UsageError
from onward.utils.files import decode

DELIMITERS = ",;\t|"
_ROWS_SAMPLED = 200
_CHARACTERS_SAMPLED = 2**20
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_Rows = dict[int, list[str]]  # Each row's cells, by the number of the line that it starts on.


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Table:
    """Reads one CSV file as a table."""
    file = only_file(path.name, files, key, "CSV files")
    notes: list[str] = []
    table = Table(_read_columns(file, options, key, notes), options, key, path.name)
    table.notes = notes + table.notes
    return table


def _read_columns(path: Path, options: FileOptions, key: str, notes: list[str]) -> dict[str, Column]:
    text, delimiter = _read_text(path, options.delimiter, key)
    rows = _split(text, delimiter, path, key)
    if not rows:
        raise UsageError(f"{path} is empty. It needs a header, and a row for each example.", key)
    header_line = _find_header(rows, options.target or [])
    if header_line != min(rows):
        notes.append(f"the header is on line {header_line}, so the lines above it are skipped")
    header = [tidy(cell) for cell in rows[header_line]]
    if all(not name or is_number(name, ".") for name in header) and not options.target:
        raise UsageError(f"{path} begins with numbers. Add a header line that names the columns.", key)

    # Files that were joined end to end repeat their header.
    lines = [line for line, cells in rows.items() if line > header_line and cells != rows[header_line]]
    body = [rows[line] for line in lines]
    width = max(index + 1 for index, name in enumerate(header) if name)
    for line, cells in zip(lines, body, strict=True):
        if len(cells) < width or any(map(str.strip, cells[width:])):
            problem = f"{path}, line {line}, has {len(cells)} cells, but the header has {width}."
            repair = f"Fix or remove that line, and quote any cell that contains a {delimiter!r}."
            raise UsageError(f"{problem} {repair}", key)

    columns = {}
    for index, name in enumerate(header[:width]):
        if name in columns:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.", key)
        texts = (cells[index] for cells in body)
        column = Column.of_texts(texts, lambda row: f"on line {lines[row]} of {path.name}")
        if name:
            columns[name] = column
        elif not column.missing.all():
            notes.append(f"column {index + 1} has no name, so it is skipped")
    _settle_decimals(columns, options.decimal, delimiter, path, key)
    return columns


def _read_text(path: Path, delimiter: str | None, key: str) -> tuple[str, str]:
    """Returns the file's text, and its delimiter: the given one, the declared one, or the likeliest."""
    content = read_whole(path, key)
    if content.startswith(_SPREADSHEET_STARTS):
        raise UsageError(f"{path} is a spreadsheet or an archive, not a CSV file. Save it as CSV.", key)
    text = decode(content, str(path)).rstrip("\x1a\0")
    # Excel may declare the delimiter in a first line. Its line break stays, so that lines keep their numbers.
    declared = re.match(r'"?sep=(.)"?(?=\n)', text)
    if declared:
        return text[declared.end() :], delimiter or declared[1]
    return text, delimiter or max(DELIMITERS, key=lambda each: _regularity(text, each))


def _reader(text: str, delimiter: str) -> "csv.Reader":  # type: ignore[name-defined]
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> tuple[int, bool, int]:
    """Ranks a delimiter, above all by how many of the first rows it splits into the same number of cells."""
    try:
        sample = itertools.islice(_reader(text[:_CHARACTERS_SAMPLED], delimiter), _ROWS_SAMPLED)
        widths = [len(row) for row in sample if row]
    except csv.Error:
        return 0, False, 0
    counts = collections.Counter(width for width in widths if width > 1)
    count, width = max(((count, width) for width, count in counts.items()), default=(0, 0))
    majority = count if 2 * count >= len(widths) else 0
    # Decimal commas can split a file evenly too, but no other delimiter is in every row by chance.
    beats_comma = count > 0 and delimiter != ","
    return majority, beats_comma, width


def _split(text: str, delimiter: str, path: Path, key: str) -> _Rows:
    """Returns the rows that hold anything."""
    reader = _reader(text, delimiter)
    rows: _Rows = {}
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}, can't be read: {error}. Check its quotes.", key) from None
    if rows and text.count('"') % 2 == 1 and "\n" in rows[max(rows)][-1]:
        raise UsageError(f"{path}, line {max(rows)}, opens a quote that is never closed. Close it.", key)
    return rows


def _find_header(rows: _Rows, targets: list[str]) -> int:
    """Returns the line of the first row that names the targets, or else that is as full as the table."""
    filled = {}
    for line in itertools.islice(rows, _ROWS_SAMPLED):
        filled[line] = [tidy(cell).lower() for cell in rows[line] if tidy(cell)]
    most = max(len(cells) for cells in filled.values())
    enough = min(most, max(2, most // 2 + 1))
    full_lines = [line for line, cells in filled.items() if len(cells) >= enough]
    for line in full_lines:
        if all(name.lower() in filled[line] for name in targets):
            return line
    return full_lines[0]


def _settle_decimals(
    columns: dict[str, Column], given: str | None, delimiter: str, path: Path, key: str
) -> None:
    """Sets each column's decimal mark by its own cells, or else by the other columns or the delimiter."""
    own_marks = {name: decimal_marks(column.distinct) for name, column in columns.items()}
    all_marks = set().union(*own_marks.values())
    for name, column in columns.items():
        marks = {given} if given else own_marks[name] or all_marks
        if len(marks) == 1:
            [column.decimal] = marks
            continue
        with_comma = [cell for cell in column.distinct if "," in cell and is_number(cell, ",")]
        if with_comma and (marks or delimiter not in ",;"):
            raise UsageError(
                f"in {path}, the column {name!r} has the value {with_comma[0]!r}, whose decimal mark is "
                "ambiguous. Write all numbers in the same style, or set the `decimal` option.",
                key,
            )
        if with_comma and delimiter == ";":
            column.decimal = ","
