"""Tables from CSV files, Parquet files and pandas frames."""

import functools
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.readers import csv_files
from onward.data.readers.cells import Column
from onward.data.readers.tables import Table
from onward.data.settings import FileOptions
from onward.data.sources import ArraySource, Source
from onward.errors import UsageError, listing
from onward.utils.extras import require


def read(kind: str, files: list[Path], options: FileOptions, key: str, label: str) -> Source:
    notes: list[str] = []
    if kind == "parquet":
        source = _read_parquet(files, options, key, label)
    elif len(files) == 1:
        source = Table(csv_files.read_columns(files[0], options, key, notes), options, key, label)
    else:
        raise UsageError(
            f"{label} holds {len(files)} CSV files: {listing(f.name for f in files)}. Name one.", key
        )
    source.notes[:0] = notes
    source.checksum = source.checksum or f"{zlib.crc32(repr([f.stat().st_size for f in files]).encode()):08x}"
    return source


def _read_parquet(files: list[Path], options: FileOptions, key: str, label: str) -> Source:
    arrow, parquet = (
        require(name, "files", "reading Parquet", key) for name in ("pyarrow", "pyarrow.parquet")
    )
    parts = []
    for file in files:
        try:
            parts.append(parquet.ParquetFile(file, page_checksum_verification=True).read())
            table = arrow.concat_tables(parts, promote_options="permissive")
        except (arrow.ArrowException, OSError) as error:
            raise UsageError(
                f"{file} can't be read as a part of this table: {error}. Write it again.", key
            ) from None
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    if options.target is None and any(arrow.types.is_nested(table[name].type) for name in names):
        return ArraySource({name: _as_field(table[name], arrow) for name in names}, key, label)
    where = functools.partial("in row {1} of {0}".format, label)

    def cells(column: Any) -> Any:
        is_numeric = arrow.types.is_integer(column.type) or arrow.types.is_floating(column.type)
        return column.to_numpy() if is_numeric else _texts(column.to_pylist())

    return Table({name: Column.of(cells(table[name]), where) for name in names}, options, key, label)


def _as_field(column: Any, arrow: Any) -> Any:
    if arrow.types.is_struct(column.type):
        return {
            part.name: _as_field(rows, arrow)
            for part, rows in zip(column.type, column.flatten(), strict=True)
        }
    is_deep = arrow.types.is_nested(column.type) and arrow.types.is_nested(column.type.value_type)
    return column.to_pylist() if is_deep else column.to_numpy()


def frame_columns(frame: Any) -> dict[str, Column]:
    where: Callable[[int], str] = "in row {} of the frame".format
    arrays = {str(name): np.asarray(frame[name].to_numpy()) for name in frame.columns}
    return {
        n: Column.of(cells if cells.dtype.kind in "iuf" else _texts(cells), where)
        for n, cells in arrays.items()
    }


def _texts(cells: Iterable[Any]) -> Iterable[str]:
    return ("" if cell is None else str(cell) for cell in cells)
