"""The formats of tables, and the options of their readers. `load_data` describes the options."""

import codecs
import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from onward.errors import UsageError
from onward.settings import Count, Settings, as_list, describe

DELIMITERS = ",;\t|"  # Those that are detected.


def _as_names(value: object) -> object:
    names = as_list(value)
    if not isinstance(names, list):
        return names
    # YAML reads a column named 2024, or a missing value spelt -99.9, as a number.
    return [str(name) if type(name) in (int, float) else name for name in names]


def _check_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)  # This also refuses codecs such as base64, which make no text.
    except LookupError:
        raise ValueError(
            f"{name!r} is not a text encoding that Python knows. Use a name such as cp1251 or shift_jis."
        ) from None
    return name


def _check_weight(name: object) -> object:
    if name is None or name is False or (isinstance(name, str) and name):
        return name
    raise UsageError(f"expected the name of the column of sample weights, but got {describe(name)}.")


_Names = Annotated[list[str], BeforeValidator(_as_names)]


class TableOptions(Settings):
    """The options that every table takes."""

    target: _Names | None = None
    id: str | None = None
    weight: Annotated[Any, AfterValidator(_check_weight)] = None
    drop: _Names | None = None
    categories: _Names | None = None
    missing: _Names | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None


class TextOptions(TableOptions):
    """The options that a table in a text file takes."""

    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None


class CsvOptions(TextOptions):
    """The options that a CSV file takes."""

    columns: Annotated[_Names, Field(min_length=1)] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quotes: bool | None = None
    footer: bool | None = None


def _as_text(place: object) -> object:
    return os.fspath(place) if isinstance(place, os.PathLike) else place


class TokenizerOptions(Settings):
    """The options that make a table's rows text for a tokenizer."""

    tokenizer: Annotated[str, Field(min_length=1), BeforeValidator(_as_text)] | None = None
    text: Annotated[_Names, Field(min_length=1, max_length=2)] | None = None
    max_length: Count | None = None
    trust_remote_code: bool | None = None

    @property
    def is_for_text(self) -> bool:
        return any(getattr(self, name) is not None for name in TOKENIZER_OPTIONS)


TOKENIZER_OPTIONS = tuple(TokenizerOptions.model_fields)

# Each entry has the pattern, the reader and the options of a `Format`.
TABLE_FORMATS = {
    "csv": (r"\.(csv|tsv|data)(\.gz)?$", "csv_files:read", tuple(CsvOptions.model_fields)),
    "parquet": (r"\.(parquet|pq)$", "parquet:read", tuple(TableOptions.model_fields)),
    "jsonl": (r"\.(jsonl|ndjson)(\.gz)?$", "json_lines:read", tuple(TextOptions.model_fields)),
}
