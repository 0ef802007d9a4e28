"""JSON Lines files, with one object for each example.

Python parses them, because PyArrow's reader refuses a key that has both numbers and text, such as "NA".
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from onward.data.readers import FileOptions
from onward.data.readers.arrow_tables import Fields, as_field
from onward.data.readers.cells import Column, Where, tidy
from onward.data.readers.csv_layout import lines_of
from onward.data.readers.tables import Table
from onward.data.readers.text_files import MAX_CELLS, MAX_COLUMNS
from onward.data.readers.text_tables import Parsed, TextFiles
from onward.data.sources import Source
from onward.errors import UsageError, brief


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads the files as one table. With lists and no `target`, each key is a field as it is."""
    if not files:
        raise UsageError(f"{path} holds no JSON Lines files. Correct the path.", key)
    return TextFiles(files, _parse, options, key, path.name).open()


def _parse(files: TextFiles) -> Parsed | Source:
    values: dict[str, list[Any]] = {}
    places: list[tuple[Path, int]] = []
    for file, text in zip(files.files, files.texts(), strict=True):
        for line, record in read_rows(lines_of(text), file, files.key):
            for name, value in _flatten(record):
                column = values.get(name) or values.setdefault(name, [])
                if len(column) != len(places):
                    _fill(column, len(places), name, file, files.key)
                column.append(value)
            places.append((file, line))
            if len(values) > MAX_COLUMNS or len(values) * len(places) > MAX_CELLS:
                problem = f"{file} has over {MAX_COLUMNS:,} different keys, or over {MAX_CELLS:,} values."
                raise UsageError(f"{problem} Save it as NumPy files instead.", files.key)
    for name in list(values):
        values[name] += [None] * (len(places) - len(values[name]))
        # An inner object that is null leaves its keys missing, and is no column itself.
        is_empty = all(value is None for value in values[name])
        if is_empty and any(other.startswith(f"{name}.") for other in values):
            del values[name]

    def where(row: int) -> str:
        return f"on line {places[row][1]} of {places[row][0].name}"

    try:
        columns = {tidy(name): _as_column(column, where) for name, column in values.items()}
        if files.options.target is None and any(column.has_lists for column in columns.values()):
            fields = {name: as_field(pa.chunked_array([pa.array(rows)])) for name, rows in values.items()}
            return Fields(
                fields, lambda: Table(columns, files.options, files.key, files.label), files.key, files.label
            )
    except (pa.ArrowException, UnicodeError, OverflowError) as error:
        problem = f"{files.label} has values that don't fit together: {error}."
        raise UsageError(f"{problem} Give each key one type of value on every line.", files.key) from None
    return Parsed(columns)


def read_rows(lines: Iterable[str], file: Path, key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object with the number of its line."""
    for line, text in enumerate(lines, start=1):
        content = text.strip().removeprefix("\ufeff")  # Files that were joined keep their marks.
        if not content:
            continue
        repair = "Write one JSON object on each line."
        try:
            record = json.loads(content)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UsageError(f"{file}, line {line}, is not valid JSON: {reason}. {repair}", key) from None
        if not isinstance(record, dict):
            raise UsageError(f"{file}, line {line}, holds {brief(record)}. {repair}", key)
        yield line, record


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values, with names such as `address.town` for those of inner objects."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _fill(column: list[Any], length: int, name: str, file: Path, key: str) -> None:
    if len(column) > length:
        raise UsageError(f"{file} has two keys named {name!r} in one object. Rename one.", key)
    column += [None] * (length - len(column))


def _as_column(values: list[Any], where: Where) -> Column:
    # JSON's numbers have a decimal point whatever its texts have. Whole ones stay text, to keep every digit.
    kinds = set(map(type, values))
    if float in kinds and kinds <= {float, int, type(None)}:
        return Column.of_values(np.array(values, np.float64), where)
    return Column.of_values(values, where)
