"""Settles how a table writes its numbers and dates: by an option, by its cells, or as in training."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.data.readers.amounts import is_currency
from onward.data.readers.cells import MISSING, Column, ColumnError
from onward.data.readers.dates import Dates
from onward.data.readers.table_options import TableOptions
from onward.data.sources import Encoding

Rule = dict[str, Any]

AMBIGUOUS = "?"  # It takes the place of a decimal mark that may be a point or a comma.

_POINT_CURRENCIES = ("$", "£", "¥", "₹")  # Where these are spent, the decimal mark is a point.
_REGIONS = {"EU", "EMEA", "APAC", "LATAM"}
_ONLY_MISSING = {"nan", "nat", "<na>", "#n/a", "\\n"}
_WORDS = {"Na", "Nan", "Nat"}  # Sodium and two names. No program spells a missing value like this.


class Notation:
    """The decimal marks and date orders of one table.

    Args:
        columns: The table's columns.
        options: What the user has said.
        delimiter: What separates the cells, if the table is a CSV file.
        encoding: What was learned from the training data, if this table is read with that.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        options: TableOptions,
        delimiter: str | None,
        encoding: Encoding | None = None,
    ) -> None:
        self._columns = columns
        self._options = options
        self._delimiter = delimiter
        self._encoding = encoding or {}

    @functools.cached_property
    def _all_marks(self) -> set[str]:
        return set().union(*(column.cells.decimal_marks for column in self._columns.values()))

    @functools.cached_property
    def _is_like_training(self) -> bool:
        """Whether nothing suggests that this table was saved in another locale than the training data."""
        delimiters = {self._delimiter, self._encoding.get("delimiter")} - {None}
        if len(delimiters) > 1 and len(self._columns) > 1:
            return False
        saved = {rule["name"].lower(): rule.get("decimal") for rule in self._encoding.get("inputs", ())}
        for name, column in self._columns.items():
            mark = saved.get(name.lower())
            if mark and column.cells.decimal_marks - {mark}:
                return False
        return True

    def decimal(self, column: Column, saved: str | None = None, unit: str = "") -> str | None:
        """Returns a column's decimal mark, None if nothing tells and it hardly matters, or `AMBIGUOUS`.

        Args:
            column: The column, without any units.
            saved: The mark of this column in the training data.
            unit: The unit of its amounts.
        """
        own_marks = column.cells.decimal_marks
        if self._options.decimal:
            return self._options.decimal
        if saved and not own_marks and self._is_like_training:
            return saved
        marks = own_marks or self._all_marks
        if len(marks) == 1:
            return next(iter(marks))
        has_comma = column.cells.first_number_with(",") is not None
        if is_currency(unit) and not own_marks and (has_comma or column.cells.first_number_with(".")):
            return "." if unit in _POINT_CURRENCIES else AMBIGUOUS
        if not has_comma:
            return None
        if marks or self._delimiter not in (None, ",", ";"):
            return AMBIGUOUS
        return "," if self._delimiter == ";" else "."

    def format_2_decimal(self, column: Column) -> str:
        """Returns the mark that encodings of format 2 are read with. They looked for one only in CSV."""
        if self._delimiter is None:
            return "."
        return self.decimal(column) or "."

    def date_order(self, name: str, dates: Dates, rule: Rule | None = None) -> str | None:
        """Returns the order of day, month and year in a column, or None if that is plain from each cell."""
        if self._options.date_order:
            return self._options.date_order
        if not dates.open_rows.any():
            return None
        if rule and rule["order"] and rule["dotted"] == dates.is_dotted:
            return str(rule["order"])
        orders = dates.possible_orders()
        if len(orders) > 1:
            orders = [order for order in orders if order in self._proven_orders] or orders
        readings = np.array([dates.seconds(order) for order in orders])
        differs = readings.max(0) > readings.min(0)
        if differs.any():
            raise ColumnError(
                f"has dates in {name!r} whose order of day and month is ambiguous, such as "
                f"{dates.column.shown(differs.argmax())}. Set `date_order` to {' or '.join(orders)}."
            )
        return orders[0] if len(orders) == 1 else None

    @functools.cached_property
    def _proven_orders(self) -> set[str]:
        """The orders that the table's columns of dates leave no doubt about."""
        proven = set()
        for column in self._columns.values():
            dates = Dates.of(column)
            if not dates.open_rows.any() or dates.is_dotted:
                continue
            orders = dates.possible_orders()
            if len(orders) == 1 and (np.isfinite(dates.seconds(orders[0])) | column.missing).all():
                proven.add(orders[0])
        return proven


def ambiguous_decimal(name: str, column: Column) -> ColumnError:
    """Makes the error for a column whose decimal mark is in doubt."""
    example = column.cells.first_number_with(",") or column.cells.first_number_with(".")
    return ColumnError(
        f"has the value {example!r} in {name!r}, whose decimal mark is ambiguous. "
        "Write all numbers in the same style, or set the `decimal` option."
    )


def given_markers(given: list[str] | None) -> frozenset[str]:
    """Returns the `missing` option's texts in the form that cells are compared with."""
    return frozenset(marker.strip().lower() for marker in given or ())


def number_markers(given: list[str] | None) -> frozenset[str]:
    """Returns what counts as missing among numbers or dates, where `NA` can't be a value."""
    return MISSING | given_markers(given)


def category_markers(column: Column, given: list[str] | None, is_target: bool) -> frozenset[str]:
    """Returns what counts as missing among categories. A spelling that looks like the others is a value."""
    if given is not None:
        return given_markers(given) | {""}
    if not column.missing.any():
        return MISSING
    spelt = {text for text in column.distinct_names(column.missing) if text.lower() not in column.nulls}
    spelt.discard("")
    if not spelt or column.cells.is_typed:
        return MISSING
    others = column.distinct_names(~column.missing)
    kept = {text.lower() for text in spelt if _belongs_with(text, others)}
    if is_target and len(spelt) == 1 and len(others) == 1 and column.missing.sum() > 1:
        kept |= {spelt.pop().lower()} - _ONLY_MISSING  # Nobody trains on one class.
    return MISSING - kept


def _belongs_with(text: str, others: set[str]) -> bool:
    if not others:
        return False
    if text in _WORDS:
        return True
    if text in ("-", "?"):
        has_plus = text == "-" and "+" in others
        return has_plus or not any(map(str.isalnum, "".join(others)))
    if text == "NA" and all(other.isalpha() and other.isupper() for other in others):  # Such as Namibia.
        return all(len(other) == 2 for other in others) or bool(others & _REGIONS)
    return False
