"""PyArrow's typed columns, as a table's columns or as fields."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from onward.data.readers.cells import Column, Where, to_numpy
from onward.data.sources import ArraySource, Encoding, FileArrays, Source


def as_column(values: Any, where: Where) -> Column:
    """Makes a table's column from a chunked array. What is not a number is read as text."""
    kind = values.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return Column.of_values(values.to_numpy(), where)
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
        values = values.cast(kind)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Column.of_texts(values, where)
    if not pa.types.is_boolean(kind) and not pa.types.is_temporal(kind):
        return Column.of_values(values.to_pylist(), where)
    # Python is slow to spell a value, so it gets each one once.
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct = Column.of_values(encoded.dictionary.to_pylist(), where)
    return dataclasses.replace(distinct, codes=distinct.codes.take(to_numpy(encoded.indices)))


def as_field(values: Any) -> Any:
    """Makes a field from a chunked array, or a dict of fields from one of structs."""
    if pa.types.is_struct(values.type):
        parts = zip(values.type, values.flatten(), strict=True)
        return {part.name: as_field(rows) for part, rows in parts}
    is_deep = pa.types.is_nested(values.type) and pa.types.is_nested(values.type.value_type)
    return values.to_pylist() if is_deep else values.to_numpy()


class Fields(FileArrays):
    """A file that has lists. Each column is a field, unless the trainer was trained on a table.

    Args:
        fields: The columns as fields.
        as_table: Returns the same columns as a table.
        key: The argument or config key that the data was passed as.
        label: The name that messages use for the data.
        recorded: What format 2 took the checksum of.
    """

    def __init__(
        self, fields: Any, as_table: Callable[[], Source], key: str, label: str, recorded: object = None
    ) -> None:
        super().__init__(fields, key, label, recorded=recorded)
        self._as_table = as_table

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        text = None if "x" in self._fields else self.reread_as_text(encoding, labelled)
        if text:
            return text
        if encoding and encoding["reader"] == "table":
            return self._as_table().named(self.key).encoded(encoding, labelled)
        # Data loader workers get the result, and have no use for the table.
        arrays = ArraySource(self._fields, self.key, self.label)
        arrays.notes = self.notes
        return arrays
