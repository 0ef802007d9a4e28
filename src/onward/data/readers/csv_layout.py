"""Finds a CSV file's delimiter, header and use of quotes, from a sample of its first rows."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward.data.readers import FileOptions
from onward.data.readers.cells import MISSING, is_number, tidy
from onward.data.readers.table_options import DELIMITERS
from onward.data.readers.table_rules import is_named_like_an_id
from onward.data.readers.text_files import MAX_COLUMNS
from onward.errors import UsageError

_ROWS_SAMPLED = 200
_CHARACTERS_SAMPLED = 2**20
_FEWEST_LINES = 10
_MOST_LINES = 5000

_Rows = dict[int, list[str]]  # Each row's cells, by the number of the line that it starts on.


@dataclass
class Layout:
    """How a CSV file is laid out.

    Attributes:
        delimiter: What separates the cells.
        quotes: Whether quotes enclose cells.
        names: The name of each column. It is empty for a column that is skipped.
        first_line: The number of the line after the header.
        usual_cells: How many cells most rows have, counting empty ones at the end.
        sample: The first rows under the header.
        notes: What was skipped.
    """

    delimiter: str
    quotes: bool
    names: list[str]
    first_line: int
    usual_cells: int
    sample: list[list[str]]
    notes: list[str]


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their line breaks, without copying the whole text."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def split_rows(lines: Iterator[str] | list[str], delimiter: str, quotes: bool = True) -> "csv.Reader":  # type: ignore[name-defined]
    """Splits a few lines into cells. Unlike PyArrow, it lets each row have its own number of them."""
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]


def find_layout(
    text: str, path: Path, options: FileOptions, optional: list[str], key: str, is_prose: bool = False
) -> Layout:
    """Finds out how a file is laid out.

    Args:
        text: The file's text.
        path: The file.
        options: What the user has said.
        optional: Those of `options.columns` that the file may lack.
        key: The argument or config key that errors are blamed on.
        is_prose: Whether the cells are free text, in which punctuation and line breaks are usual.
    """
    lines = _first_lines(text)
    # Excel may declare the delimiter in a first line.
    declared = re.fullmatch(r'"?sep=(.)"?\n', lines[0]) if lines else None
    if declared:
        lines[0] = "\n"
    delimiter = options.delimiter or (declared[1] if declared else _likeliest_delimiter(lines))
    if (
        is_prose
        and not (options.delimiter or options.columns or declared)
        and _has_one_column(lines, options)
    ):
        delimiter = "\t" if ".tsv" in path.name.lower() else ","
    if any(line.count(delimiter) >= MAX_COLUMNS for line in lines) and delimiter != " ":
        raise UsageError(f"{path} has over {MAX_COLUMNS:,} columns. Save it as a NumPy file instead.", key)
    quotes = options.quotes
    if quotes is None:
        quotes = _quotes_enclose(text, lines, delimiter, path, key, is_prose)
    rows = _sample(lines, delimiter, quotes)
    if not rows:
        raise UsageError(f"{path} is empty. It needs a header, and a row for each example.", key)

    notes: list[str] = []
    if options.columns:
        names, first_line = _name_columns(rows, options.columns, optional, notes)
    else:
        names, first_line = _read_header(rows, options.target or [], notes)
        if all(not name or is_number(name, ".") for name in names) and not options.target:
            problem = f"{path} begins with numbers."
            raise UsageError(f"{problem} Add a header line, or name the columns with `columns`.", key)
    body = {line: cells for line, cells in rows.items() if line >= first_line}
    if not options.columns and _has_row_names(names, body, lines, delimiter):
        names = ["", *names]
    while names and not names[-1]:
        names.pop()
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            raise UsageError(f"{path} has two columns named {name!r}. Rename one.", key)
    usual_cells = max(len(names), _usual_length(list(body.values())))
    return Layout(delimiter, quotes, names, first_line, usual_cells, list(body.values()), notes)


def _has_one_column(lines: list[str], options: FileOptions) -> bool:
    """Tells whether the first line is a single name. The punctuation below it is then no delimiter."""
    name = tidy(lines[0]).strip('"') if lines else ""
    return not options.target and (name.isidentifier() or [name] == options.text)


def _first_lines(text: str) -> list[str]:
    lines: list[str] = []
    size = 0
    for line in lines_of(text):
        lines.append(line)
        size += len(line)
        if len(lines) == _MOST_LINES or (size > _CHARACTERS_SAMPLED and len(lines) >= _FEWEST_LINES):
            break
    return lines


def _sample(lines: list[str], delimiter: str, quotes: bool) -> _Rows:
    """Returns the first rows that hold anything."""
    reader = split_rows(lines, delimiter, quotes)
    rows: _Rows = {}
    line = 1
    with contextlib.suppress(csv.Error):  # A very long cell ends the sample.
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line] = cells if quotes else [re.sub(r'^"([^"]*)"$', r"\1", cell) for cell in cells]
            if len(rows) == _ROWS_SAMPLED:
                break
            line = reader.line_num + 1
    return rows


def _usual_length(rows: list[list[str]]) -> int:
    counts = collections.Counter(map(len, rows))
    return max(counts, key=lambda length: (counts[length], length), default=0)


def _likeliest_delimiter(lines: list[str]) -> str:
    return max(DELIMITERS, key=lambda delimiter: _regularity(lines, delimiter))


def _regularity(lines: list[str], delimiter: str) -> tuple[int, bool, int]:
    """Ranks a delimiter, above all by how many of the first rows it splits into the same number of cells."""
    widths = []
    with contextlib.suppress(csv.Error):
        for row in itertools.islice(split_rows(lines, delimiter), _ROWS_SAMPLED):
            if row:
                widths.append(len(row))
    counts = collections.Counter(width for width in widths if width > 1)
    count, width = max(((count, width) for width, count in counts.items()), default=(0, 0))
    majority = count if 2 * count >= len(widths) else 0
    # Decimal commas can split a file evenly too, but no other delimiter is in every row by chance.
    beats_comma = count > 0 and delimiter != ","
    return majority, beats_comma, width


def _quotes_enclose(
    text: str, lines: list[str], delimiter: str, path: Path, key: str, is_prose: bool
) -> bool:
    """Tells whether quotes enclose cells. They don't if a quoted cell would swallow whole rows."""
    if '"' not in text:
        return True
    width = _usual_length(list(_sample(lines, delimiter, quotes=False).values()))
    # This finds each cell that opens a quote and doesn't close it on that line.
    spanning = rf'"(?<![^{re.escape(delimiter)}\n]")(?:[^"\n]++|"")*+(?:\n|\Z)(?:[^"]++|"")*+(?P<close>"?)'
    for match in re.finditer(spanning, text):
        start = text.rfind("\n", 0, match.start()) + 1
        if text.count('"', start, match.start()) % 2 == 1:
            continue  # The quote closes a cell that ends with a delimiter.
        end = text.find("\n", match.end())
        spanned = list(filter(str.strip, text[start : None if end < 0 else end].split("\n", _ROWS_SAMPLED)))
        are_rows = all(line.count(delimiter) == width - 1 for line in spanned[:2])
        if are_rows and delimiter == "\t" and (width > 1 or not is_prose):
            return False  # Many programs write tab-separated files without any quoting.
        is_unclosed = not match["close"] and text.count('"') % 2 == 1
        are_all_rows = all(line.count(delimiter) == width - 1 for line in spanned[:_ROWS_SAMPLED])
        # In a narrow table, an address on two lines can look like two rows.
        is_doubtful = match["close"] and are_all_rows and width > 1 and width * len(spanned) > 4
        if not is_unclosed and (is_prose or not is_doubtful):
            continue
        line = text.count("\n", 0, start) + 1
        problem = f"{path}, line {line}, opens a quote that"
        repair = "If quotes are ordinary characters in this file, set `quotes: false`."
        if is_unclosed:
            raise UsageError(f"{problem} is never closed. Close it. {repair}", key)
        problem += " joins several rows into one cell."
        raise UsageError(f"{problem} {repair} If that cell is meant, set `quotes: true`.", key)
    return True


def _read_header(rows: _Rows, targets: list[str], notes: list[str]) -> tuple[list[str], int]:
    """Returns the header's names, and the number of the next line."""
    line = _find_header(rows, targets)
    if line != min(rows):
        notes.append(f"the header is on line {line}, so the lines above it are skipped")
    return [tidy(cell) for cell in rows[line]], _line_after(rows, line)


def _line_after(rows: _Rows, line: int) -> int:
    return line + 1 + sum(cell.count("\n") for cell in rows[line])


def _find_header(rows: _Rows, targets: list[str]) -> int:
    """Returns the line of the first row that names the targets, or else that is as full as the table."""
    filled = {line: [tidy(cell).lower() for cell in cells if tidy(cell)] for line, cells in rows.items()}
    most = max(len(cells) for cells in filled.values())
    enough = min(most, max(2, most // 2 + 1))
    full_lines = [line for line, cells in filled.items() if len(cells) >= enough]
    for line in full_lines:
        if all(name.lower() in filled[line] for name in targets):
            return line
    return full_lines[0]


def _name_columns(
    rows: _Rows, given: list[str], optional: list[str], notes: list[str]
) -> tuple[list[str], int]:
    """Returns the names for a file that needs no header, and the number of its first line of data."""
    length = _usual_length(list(rows.values()))
    names = [tidy(name) for name in given]
    if length == len(names) - len(optional):
        names = [name for name in names if name not in optional]
    # A title has one cell, whereas a row that merely lacks some must be reported.
    line, *later = [line for line, cells in rows.items() if len(cells) > 1 or length == 1]
    if line != min(rows):
        notes.append(f"the first row is on line {line}, so the lines above it are skipped")
    first = [tidy(cell) for cell in rows[line]]
    if sorted(map(str.lower, first)) == sorted(map(str.lower, names)):
        return first, _line_after(rows, line)
    has_only_words = not any(looks_numeric(cell) or cell.lower() in MISSING for cell in first)
    if has_only_words and later and any(map(looks_numeric, rows[later[0]])):
        notes.append(f"line {line} looks like a header, so it is skipped and the names in `columns` are used")
        return names, _line_after(rows, line)
    return names, line


def looks_numeric(cell: str) -> bool:
    """Tells whether a cell has digits and no words, as a number, an amount or a date does."""
    return bool(re.fullmatch(r"\W*+\d(?:[\W\d]|(?<=\d)[eET](?=[-+\d]))*+", cell))


def _has_row_names(names: list[str], body: _Rows, lines: list[str], delimiter: str) -> bool:
    """Tells whether each row starts with a name that the header has no cell for, as R writes it."""
    longer = {line: cells for line, cells in body.items() if len(cells) == len(names) + 1}
    if 2 * len(longer) <= len(body) or not any(cells[-1].strip() for cells in longer.values()):
        return False
    row_names = [cells[0] for cells in longer.values()]
    if len(set(row_names)) < len(row_names):
        return False
    # Unquoted decimal commas make every row too long as well.
    are_quoted = all(lines[line - 1].startswith('"') for line in (1, *longer))
    count_rows = row_names == [str(number + 1) for number in range(len(row_names))]
    return delimiter != "," or are_quoted or (count_rows and not is_named_like_an_id(names[0]))
