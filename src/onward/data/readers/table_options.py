"""The formats of tables, and the options of their readers. `load_data` describes the options."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from onward.settings import Settings, as_list


def _as_names(value: object) -> object:
    names = as_list(value)
    if not isinstance(names, list):
        return names
    # YAML reads a column named 2024 as a number.
    return [str(name) if type(name) is int else name for name in names]


_Names = Annotated[list[str], BeforeValidator(_as_names)]


class TableOptions(Settings):
    """The options that every table takes."""

    target: _Names | None = None
    id: str | None = None
    drop: _Names | None = None
    categories: _Names | None = None


class CsvOptions(TableOptions):
    """The options that a CSV file takes."""

    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None


# Each entry has the pattern, the reader and the options of a `Format`.
TABLE_FORMATS = {
    "csv": (r"\.(csv|tsv)(\.gz)?$", "csv_files:read", tuple(CsvOptions.model_fields)),
    "parquet": (r"\.(parquet|pq)$", "parquet:read", tuple(TableOptions.model_fields)),
}
