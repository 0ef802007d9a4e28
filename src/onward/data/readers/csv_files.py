"""A CSV file as people save it. PyArrow parses it, and this skips the rows that are no data."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onward.data.readers import FileOptions
from onward.data.readers.cells import Column, tidy, to_numpy
from onward.data.readers.csv_footer import MOST_FOOTER_ROWS, LastRow, count_footer_rows
from onward.data.readers.csv_layout import Layout, find_layout, lines_of, split_rows
from onward.data.readers.files import only_file
from onward.data.readers.text_files import GUESS_NOTE, MAX_CELLS, MAX_LINE_BYTES
from onward.data.readers.text_tables import Parsed, TextFiles
from onward.data.sources import Source
from onward.errors import UsageError, brief

_STAND_IN = "\x1f"  # PyArrow takes only an ASCII character as a delimiter.
_MOST_UNEVEN_ROWS = 2_000_000  # Each is split by Python.
_ROWS_AT_ONCE = 1024


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads one CSV file as a table."""
    file = only_file(path.name, files, key, "CSV files")
    return TextFiles([file], _parse, options, key, path.name).open()


def read_rows(
    path: Path, options: FileOptions, key: str, notes: list[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row of free text with the number of its line. No cell is tidied, or taken for a footer."""
    files = TextFiles([path], _parse, options, key, path.name, optional=options.target or [])
    layout, body = _read_body(path, files, is_prose=True)
    _remove_blanks_and_headers(body, layout, options)
    if body.misfits:
        raise _misfit_error(body.misfits, layout, files)
    notes += layout.notes
    if files.is_guess:
        notes.append(GUESS_NOTE)
    rows = (row for batch in body.table.to_batches(_ROWS_AT_ONCE) for row in batch.to_pylist())
    for line, row in zip(body.lines.tolist(), rows, strict=True):
        yield line, {name: cell for name, cell in zip(layout.names, row.values(), strict=True) if name}


@dataclass
class _Body:
    """The rows under the header.

    Attributes:
        table: A PyArrow table of texts, with a column for each of the layout's names.
        lines: The line that each row starts on.
        misfits: By line, the cells of the rows that have too few or too many.
    """

    table: Any
    lines: np.ndarray
    misfits: dict[int, list[str]]

    def keep(self, is_kept: np.ndarray) -> None:
        if not is_kept.all():
            self.table = self.table.filter(is_kept)
            self.lines = self.lines[is_kept]


def _parse(files: TextFiles) -> Parsed:
    [path] = files.files
    layout, body = _read_body(path, files)
    notes = layout.notes
    after_blanks = _remove_blanks_and_headers(body, layout, files.options)
    footer_notes = [] if files.options.footer is False else _remove_footer(body, layout, after_blanks)
    notes += footer_notes
    if body.misfits:
        raise _misfit_error(body.misfits, layout, files)

    lines = body.lines
    texts = body.table.columns
    del body  # Each column's texts are freed as soon as it is made.
    columns = {}
    for index, name in enumerate(layout.names):
        column = Column.of_texts(texts.pop(0), lambda row: f"on line {lines[row]} of {path.name}")
        if name:
            columns[name] = column
        elif not column.missing.all():
            notes.append(f"column {index + 1} has no name, so it is skipped")
    pa.default_memory_pool().release_unused()
    return Parsed(
        columns, notes, layout.delimiter, has_bare_quotes=not layout.quotes, has_footer=bool(footer_notes)
    )


def _remove_blanks_and_headers(body: _Body, layout: Layout, options: FileOptions) -> np.ndarray:
    """Returns the lines that followed a blank one."""
    is_blank = _rows_equal_to(body, [""] * len(layout.names)) & ~np.isin(body.lines, list(body.misfits))
    after_blanks = body.lines[1:][is_blank[:-1]]
    # Files that were joined end to end repeat their header.
    is_header = _rows_equal_to(body, layout.names) if not options.columns else False
    body.keep(~(is_blank | is_header))
    return np.asarray(after_blanks)


def _read_body(path: Path, files: TextFiles, is_prose: bool = False) -> tuple[Layout, _Body]:
    [text] = files.texts()
    layout = find_layout(text, path, files.options, files.optional, files.key, is_prose)
    # A text may begin with a space. It belongs to the delimiter only if the first line has one there too.
    keeps_spaces = is_prose and f"{layout.delimiter} " not in next(lines_of(text))
    if text.count("\n") * layout.usual_cells > MAX_CELLS:
        raise UsageError(f"{path} has over {MAX_CELLS:,} cells. Save it as NumPy files instead.", files.key)
    text = text[sum(map(len, itertools.islice(lines_of(text), layout.first_line - 1))) :]
    has_quotes = '"' in text
    if layout.delimiter == " " or (has_quotes and layout.quotes and ' "' in text and not keeps_spaces):
        text = _without_leading_spaces(text, layout.delimiter)
    content = text.encode(errors="replace")
    del text
    table, uneven = _split(content or b"\n", layout, files)
    del content
    body = _join(table, uneven, layout, has_quotes)
    if has_quotes and not layout.quotes:
        unquoted = [pc.replace_substring_regex(texts, r'^"([^"]*)"$', r"\1") for texts in body.table.columns]
        body.table = pa.table(unquoted, body.table.column_names)
    return layout, body


def _without_leading_spaces(text: str, delimiter: str) -> str:
    """Removes the spaces at the start of each cell, which PyArrow has no option for."""
    start = rf"(?<![^{re.escape(delimiter)}\n])"
    # A quoted cell is matched too, so that what is inside it stays as it is.
    return re.sub(rf'{start}(?: *+("(?:[^"]++|"")*+")| ++)', r"\1", text)


def _split(content: bytes, layout: Layout, files: TextFiles) -> tuple[Any, dict[int, list[str]]]:
    """Returns a table of the rows that have the usual number of cells, and the other rows by their index."""
    uneven: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        uneven[row.number - 1] = row.text
        return "skip" if len(uneven) <= _MOST_UNEVEN_ROWS else "error"

    names = [str(index) for index in range(layout.usual_cells)]
    delimiter = layout.delimiter if layout.delimiter.isascii() else _STAND_IN
    if delimiter != layout.delimiter:
        content = content.replace(layout.delimiter.encode(), delimiter.encode())
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            # With threads, PyArrow doesn't know the number of a row.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_LINE_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if layout.quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        if delimiter != layout.delimiter:  # A quoted cell may hold the delimiter.
            table = pa.table(
                [pc.replace_substring(texts, delimiter, layout.delimiter) for texts in table.columns], names
            )
        lines = [text.replace(delimiter, layout.delimiter) + "\n" for text in uneven.values()]
        rows = split_rows(lines, layout.delimiter, layout.quotes)
        return table, dict(zip(uneven, rows, strict=True))
    except (ValueError, csv.Error) as error:
        problem = f"{files.files[0]} can't be read: {brief(str(error), 200)}."
        raise UsageError(f"{problem} Check its quotes and its delimiter.", files.key) from None


def _join(table: Any, uneven: dict[int, list[str]], layout: Layout, has_quotes: bool) -> _Body:
    """Puts the uneven rows back in their places. A row may end with any number of empty cells."""
    width = len(layout.names)
    is_uneven = np.zeros(len(table) + len(uneven), bool)
    is_uneven[list(uneven)] = True
    even_rows = np.flatnonzero(~is_uneven)
    line_breaks = np.zeros(len(is_uneven), np.int32)
    if has_quotes:
        for texts in table.columns:
            line_breaks[even_rows] += to_numpy(pc.count_substring(texts, "\n"))
        line_breaks[is_uneven] = ["".join(cells).count("\n") for cells in uneven.values()]
    lines = layout.first_line + np.arange(len(is_uneven)) + np.cumsum(line_breaks) - line_breaks

    misfits = {}
    for row, cells in uneven.items():
        if any(map(str.strip, cells[width:] if len(cells) >= width else cells)):
            misfits[int(lines[row])] = cells
    for texts in table.columns[width:]:
        overfull = np.flatnonzero(to_numpy(pc.not_equal(pc.utf8_trim_whitespace(texts), "")))
        for row in overfull[: MOST_FOOTER_ROWS + 1].tolist():
            misfits[int(lines[even_rows[row]])] = _cells_of(table, row)

    table = table.select(range(width))
    if uneven:
        padded = [(cells + [""] * width)[:width] for cells in uneven.values()]
        others = pa.table(list(map(list, zip(*padded, strict=True))), schema=table.schema)
        order = np.argsort(np.concatenate([even_rows, np.flatnonzero(is_uneven)]))
        table = pa.concat_tables([table, others]).take(order)
    return _Body(table, lines, misfits)


def _cells_of(table: Any, row: int) -> list[str]:
    return [texts[row].as_py() for texts in table.columns]


def _rows_equal_to(body: _Body, cells: list[str]) -> np.ndarray:
    """For each row, tells whether it has these cells, apart from spaces and a byte-order mark."""
    candidates = np.arange(len(body.table))
    for texts, cell in zip(body.table.columns, cells, strict=True):
        if len(candidates) < len(texts):
            texts = texts.take(candidates)
        trimmed = pc.utf8_trim_whitespace(pc.utf8_ltrim(texts, "\ufeff"))
        candidates = candidates[to_numpy(pc.equal(trimmed, cell))]
        if len(candidates) == 0:
            break
    is_equal = np.zeros(len(body.table), bool)
    is_equal[candidates] = True
    return is_equal


def _remove_footer(body: _Body, layout: Layout, after_blanks: np.ndarray) -> list[str]:
    """Removes the notes and totals under the table, and returns a note if there were any."""
    count = count_footer_rows(_last_rows(body, after_blanks), body.table, layout)
    if count == 0:
        return []
    end = len(body.table) - count
    first_line = body.lines[end]
    start = next(filter(None, map(tidy, _cells_of(body.table, end))), "")
    body.table = body.table[:end]
    body.lines = body.lines[:end]
    body.misfits = {line: cells for line, cells in body.misfits.items() if line < first_line}
    return [
        f"a footer that starts with {brief(start)} on line {first_line} is skipped. If it is data, set "
        "`footer: false`"
    ]


def _last_rows(body: _Body, after_blanks: np.ndarray) -> Iterator[LastRow]:
    """Yields the rows that may be a footer, from the last one upward."""
    start = max(1, len(body.table) - MOST_FOOTER_ROWS)
    last_lines = body.lines[start:]
    # A footer is one block under a gap, or several. Where every row has a gap above it, a gap says nothing.
    has_few_gaps = len(after_blanks) < max(2, len(body.lines) // 2)
    is_under_gap = np.cumsum(np.isin(last_lines, after_blanks)) > 0
    for row in reversed(range(start, len(body.table))):
        line = int(body.lines[row])
        cells = body.misfits.get(line) or _cells_of(body.table, row)
        yield LastRow(cells, line not in body.misfits, has_few_gaps and bool(is_under_gap[row - start]))


def _misfit_error(misfits: dict[int, list[str]], layout: Layout, files: TextFiles) -> UsageError:
    line = min(misfits)
    names = "`columns`" if files.options.columns else "the header"
    problem = (
        f"{files.files[0]}, line {line}, has {len(misfits[line])} cells, but {names} has {len(layout.names)}."
    )
    repair = f"Fix or remove that line, and quote any cell that contains a {layout.delimiter!r}."
    return UsageError(f"{problem} {repair}", files.key)
