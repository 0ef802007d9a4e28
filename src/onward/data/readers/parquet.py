"""Parquet files, through PyArrow."""

from pathlib import Path
from types import ModuleType
from typing import Any

from onward.data.readers import FileOptions
from onward.data.readers.cells import Column
from onward.data.readers.tables import Table
from onward.data.sources import FileArrays, Source
from onward.errors import UsageError
from onward.utils.extras import require


def read(path: Path, files: list[Path], options: FileOptions, key: str) -> Source:
    """Reads the files as one table. With nested columns and no `target`, each column is a field as it is."""
    arrow = require("pyarrow", "files", "reading Parquet", key)
    parquet = require("pyarrow.parquet", "files", "reading Parquet", key)
    parts = []
    for file in files:
        try:
            parts.append(parquet.ParquetFile(file, page_checksum_verification=True).read())
            table = arrow.concat_tables(parts, promote_options="permissive")
        except (arrow.ArrowException, OSError) as error:
            problem = f"{file} can't be read as a part of this table: {error}."
            raise UsageError(f"{problem} Write it again.", key) from None
    names = [name for name in table.column_names if not name.startswith("__index_level_")]

    if options.target is None and any(arrow.types.is_nested(table[name].type) for name in names):
        fields = {name: _as_field(table[name], arrow) for name in names}
        return FileArrays(fields, key, path.name, recorded=[file.stat().st_size for file in files])
    columns = {}
    for name in names:
        is_numeric = arrow.types.is_integer(table[name].type) or arrow.types.is_floating(table[name].type)
        cells = table[name].to_numpy() if is_numeric else table[name].to_pylist()
        columns[name] = Column.of_values(cells, lambda row: f"in row {row} of {path.name}")
    return Table(columns, options, key, path.name)


def _as_field(column: Any, arrow: ModuleType) -> Any:
    if arrow.types.is_struct(column.type):
        parts = zip(column.type, column.flatten(), strict=True)
        return {part.name: _as_field(rows, arrow) for part, rows in parts}
    is_deep = arrow.types.is_nested(column.type) and arrow.types.is_nested(column.type.value_type)
    return column.to_pylist() if is_deep else column.to_numpy()
