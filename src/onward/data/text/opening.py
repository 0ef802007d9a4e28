"""Opens files, frames and lists as text: when the user says so, or when the training data was text."""

import contextlib
from collections.abc import Mapping
from typing import Any

from onward.data.readers import FORMATS, FileOptions, Format, check_options
from onward.data.readers.table_options import TOKENIZER_OPTIONS
from onward.data.readers.text_files import GUESS_NOTE
from onward.data.sources import Encoding, Source
from onward.data.text.forms import spelling
from onward.data.text.records import (
    FILE_OPTIONS,
    TextPlace,
    items_of_frame,
    records_of_files,
    records_of_items,
)
from onward.data.text.source import Texts
from onward.errors import UsageError

_OPTIONS = (*TOKENIZER_OPTIONS, "target", "id")


def _file_options(place: TextPlace) -> list[str]:
    return [name for name in FILE_OPTIONS if name in FORMATS[place.format].options]


def _check_options(options: FileOptions, file_options: list[str], label: str, key: str) -> None:
    check_options(Format("", "", (*_OPTIONS, *file_options)), options, f"the text in {label}", key)


def read_files(place: TextPlace, options: FileOptions, key: str, training: Encoding | None = None) -> Source:
    """Opens JSON Lines, Parquet or CSV files. Where they need them, they get the training file's options."""
    label = place.path.name
    _check_options(options, _file_options(place), label, key)
    saved = training["options"] if training else {}
    borrowed = {name: saved[name] for name in _file_options(place) if name in saved}
    borrowed = {name: value for name, value in borrowed.items() if getattr(options, name) is None}
    if training and borrowed:
        with contextlib.suppress(UsageError):
            records = records_of_files(place, options, key)
            if GUESS_NOTE not in records.notes:
                borrowed.pop("encoding", None)
            if spelling(training["columns"][0], records.kinds):
                borrowed.pop("columns", None)
                borrowed.pop("delimiter", None)
    options = options.model_copy(update=borrowed)
    return Texts(records_of_files(place, options, key), options, key, label)


def read_items(data: Any, options: FileOptions, key: str, training: Encoding | None = None) -> Source:
    """Opens a pandas DataFrame, or a sequence of strings, chats or dicts."""
    is_frame = hasattr(data, "columns")
    label = "the DataFrame" if is_frame else "the data"
    _check_options(options, [], label, key)
    if not is_frame and (isinstance(data, Mapping) or not hasattr(data, "__len__")):
        raise UsageError(f"expected a path, a DataFrame or a list, but got a {type(data).__name__}.", key)
    items = items_of_frame(data) if is_frame else [_as_row(item, training) for item in data]
    return Texts(records_of_items(items, key), options, key, label)


def _as_row(item: Any, training: Encoding | None) -> Mapping[str, Any]:
    if isinstance(item, Mapping):
        return item
    if training is None:
        return {"text": item}
    columns = training["columns"]
    is_pair = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
    if is_pair and len(columns) == 2:
        return dict(zip(columns, item, strict=True))
    return {columns[0]: item}
