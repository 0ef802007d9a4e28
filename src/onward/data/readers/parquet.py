"""Parquet files, and the columns that a partitioned dataset keeps in the names of its folders."""

import collections
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from onward.data.dividing import read_divided
from onward.data.readers import FileOptions
from onward.data.readers.arrow_tables import Fields, as_column, as_field
from onward.data.readers.tables import Table
from onward.data.sources import Source
from onward.errors import UsageError

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_ROWS_AT_ONCE = 1024


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads the files as one table. With nested columns and no `target`, each column is a field as it is."""
    files = list(filter(_holds_data, files))
    if not files:
        raise UsageError(f"{path} holds no Parquet files. Correct the path.", key)
    contents = read_divided(Path.read_bytes, files, key)
    parts = [_parse(content, file, key) for file, content in zip(files, contents, strict=True)]
    table = _join(parts, path, key)
    partitions = _partition_columns(path, files, [len(part) for part in parts])
    partitions = {name: texts for name, texts in partitions.items() if name not in table.column_names}
    for name, texts in partitions.items():
        table = table.append_column(name, texts)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]

    def as_table() -> Table:
        columns = {name: as_column(table[name], lambda row: f"in row {row} of {path.name}") for name in names}
        return Table(columns, options, key, path.name, partitions=list(partitions))

    if options.target or not any(pa.types.is_nested(table[name].type) for name in names):
        return as_table()
    fields = {name: as_field(_typed(table[name]) if name in partitions else table[name]) for name in names}
    return Fields(fields, as_table, key, path.name, recorded=[file.stat().st_size for file in files])


def read_rows(path: Path, file: Path, key: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of one of the files that `path` stands for, and holds only a few in memory."""
    if not _holds_data(file):
        return
    partitions = {name: texts[0].as_py() for name, texts in _partition_columns(path, [file], [1]).items()}
    try:
        with pyarrow.parquet.ParquetFile(file, page_checksum_verification=True) as opened:
            for batch in opened.iter_batches(_ROWS_AT_ONCE):
                yield from (partitions | row for row in batch.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{file} can't be read as Parquet: {error}. Write it again.", key) from None


def _holds_data(file: Path) -> bool:
    """Spark and Dask leave files such as _SUCCESS and _metadata beside the data."""
    return not re.fullmatch(r"_[A-Za-z]\w*", file.name)


def _parse(content: bytes, file: Path, key: str) -> Any:
    try:
        with pyarrow.parquet.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as opened:
            table = opened.read()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{file} can't be read as Parquet: {error}. Write it again.", key) from None
    for name, count in collections.Counter(table.column_names).items():
        if count > 1:
            raise UsageError(f"{file} has two columns named {name!r}. Rename one.", key)
    return table


def _join(parts: list[Any], path: Path, key: str) -> Any:
    """Joins the files' tables. A column that has text in one file and numbers in another becomes text."""
    types: dict[str, set[Any]] = {}
    for part in parts:
        for field in part.schema:
            types.setdefault(field.name, set()).add(field.type)
    mixed = {name for name, found in types.items() if len(found) > 1 and any(map(_is_text, found))}
    try:
        if mixed:
            parts = [_with_text(part, mixed) for part in parts]
        return pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        problem = f"the files of {path} can't be read as one table: {error}."
        raise UsageError(f"{problem} Write them again with the same column types.", key) from None


def _is_text(kind: Any) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _with_text(table: Any, names: set[str]) -> Any:
    fields = [field.with_type(pa.large_string()) if field.name in names else field for field in table.schema]
    return table.cast(pa.schema(fields))


def _partition_columns(path: Path, files: list[Path], lengths: list[int]) -> dict[str, Any]:
    """Returns a column for each folder below `path` that is named like `kind=star`."""
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    values: dict[str, list[str | None]] = {}
    for index, file in enumerate(files):
        for folder in file.parent.relative_to(root).parts:
            name, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
            if not is_partition or not name:
                continue
            if name not in values:
                values[name] = [None] * len(files)
            values[name][index] = None if value == _NO_VALUE else value
    file_of_row = np.repeat(np.arange(len(files)), lengths)
    return {name: pa.array(texts, pa.large_string()).take(file_of_row) for name, texts in values.items()}


def _typed(texts: Any) -> Any:
    """Reads a partition column as whole numbers if it can be, as the library that wrote it would."""
    try:
        return texts.cast(pa.int64())
    except pa.ArrowInvalid:
        return texts
