"""Learns a rule for each column from the training rows. `Table` describes the rules."""

import re

import numpy as np

from onward.data.readers.amounts import is_currency, is_percentage, split_amounts
from onward.data.readers.cells import MISSING, Column, ColumnError
from onward.data.readers.dates import DAY, Dates
from onward.data.readers.notation import (
    AMBIGUOUS,
    Notation,
    Rule,
    ambiguous_decimal,
    category_markers,
    number_markers,
)
from onward.data.readers.table_features import are_whole, fit_int32, read_dates, read_numbers
from onward.data.sampler import Indices

MAX_CATEGORIES = 10_000

_FEW_CATEGORIES = 50  # This many different texts are never taken for free text.
_ROWS_TO_TELL_AN_ID = 20  # Fewer rows may all differ by chance.
_MOSTLY = 0.5  # A column with a greater share of numbers, or of dates, is taken to be meant as such.
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|index)$|^id[\W_]|^unnamed: 0|^row.?n)|[a-z]I[dD]$")


class FreeTextError(ColumnError):
    """A column has too many different texts to be categories."""


class ColumnFitter:
    """Learns the rule for one column.

    Args:
        name: The column's name.
        column: Its cells, in all rows. They all tell what kind of column it is.
        rows: The rows that means and categories are learned from.
        notation: How the table is written.
        missing: The `missing` option.
        is_target: Whether it is a target. Its markers are then settled, since they have decided the rows.
    """

    def __init__(
        self,
        name: str,
        column: Column,
        rows: Indices,
        notation: Notation,
        missing: list[str] | None,
        is_target: bool,
    ) -> None:
        self._name = name
        self._rows = rows
        self._notation = notation
        self._missing = missing
        self._decimal = notation.decimal(column)
        mark = "." if self._decimal == AMBIGUOUS else self._decimal
        self._is_target = is_target
        self._column = column.read_with(mark, None if is_target else number_markers(missing))
        self._known = ~self._column.missing
        self._is_number = np.isfinite(self._column.numbers())

    def _is_most(self, holds: np.ndarray) -> bool:
        return bool(holds[self._known].all() or holds[self._known].mean() > _MOSTLY)

    def input_rule(self) -> Rule:
        """Returns the rule for a column of `x`."""
        return self._number_rule() or self._date_rule() or self._text_rule()

    def time_rule(self) -> Rule:
        """Returns the rule for a column that orders the rows by time."""
        rule = self._number_rule() or self._date_rule()
        if rule is None:
            is_date = Dates.of(self._column).layouts.take(self._column.codes) >= 0
            example = self._column.shown((self._known & ~is_date).argmax())
            raise ColumnError(
                f"can't be split by time, because {self._name!r} has values that aren't dates or numbers, "
                f"such as {example}. Write them like 2024-01-31, or choose another column."
            )
        return rule

    def target_rule(self) -> Rule:
        """Returns the rule for a column of `y`."""
        cells = self._column.cells
        is_truth = cells.are_among(["true"]).any() and cells.are_among(["false"]).any()
        if is_truth:
            return self._text_rule()
        rule = self._number_rule()
        dates = None if rule else Dates.of(self._column)
        if dates and dates.are_full and self._is_most(dates.layouts.take(self._column.codes) >= 0):
            example = self._column.shown(self._known.argmax())
            raise ColumnError(
                f"has dates in the target {self._name!r}, such as {example}. "
                "Convert them to numbers, or list the column under `categories`."
            )
        return rule or self._text_rule()

    def _number_rule(self) -> Rule | None:
        unit = self._unit()
        if unit is None:
            return None
        rule: Rule = {"name": self._name, "unit": unit, "missing": sorted(self._column.markers)}
        numbers, rule["decimal"] = read_numbers(self._column, rule, self._notation)
        values = self._training_values(numbers)
        return rule | self._statistics(values) | {"whole": fit_int32(values)}

    def _unit(self) -> str | None:
        """Returns the unit of a column of numbers, which may be empty, or None for any other column."""
        if self._is_number[self._known].all() or self._column.cells.is_typed:
            if self._decimal == AMBIGUOUS:
                raise ambiguous_decimal(self._name, self._column)
            return ""
        bare, units = split_amounts(self._column)
        is_amount = np.isfinite(bare.read_with(".").numbers()) | np.isfinite(bare.read_with(",").numbers())
        found = list(dict.fromkeys(units[is_amount & self._known]))
        signs = [unit for unit in found if is_currency(unit) or is_percentage(unit)]
        is_bare = is_amount & (units == "")
        if not self._is_most(self._is_number) and self._mixes_few_values(is_amount):
            return None
        if signs and self._is_most(is_amount):
            return str(signs[0])
        if self._is_most(is_bare):
            return None if self._holds_codes(is_bare) else ""
        # A few values such as "36 months" and "60 months" do well as categories.
        is_measure = len(found) == 1 and self._is_most(is_amount)
        if is_measure and len(self._column.distinct_names(self._known)) > _FEW_CATEGORIES:
            return str(found[0])
        return None

    def _mixes_few_values(self, is_parsed: np.ndarray) -> bool:
        """Tells whether a few values recur and some are words, as in `5%`, `10%` and `other`."""
        if is_parsed[self._known].all() or not self._is_most(is_parsed):
            return False
        count = len(self._column.distinct_names(self._known))
        return count <= min(_FEW_CATEGORIES, int(self._known.sum()) // 2)

    def _holds_codes(self, is_number: np.ndarray) -> bool:
        """Tells codes such as 113803 and PC 17599 from numbers with a few mistyped cells."""
        if not are_whole(self._column.numbers()[self._is_number]):
            return False
        odd = self._column.distinct_names(self._known & ~is_number)
        codes = [text for text in odd if re.match(r"[^\W\d].*\d$|\d+[A-Z]$", text)]
        return len(codes) > max(1, len(odd) // 2)

    def _date_rule(self) -> Rule | None:
        dates = Dates.of(self._column)
        if not (dates.layouts >= 0).any():
            return None
        is_valid = np.isfinite(dates.seconds(dates.possible_orders()[0]))
        if not is_valid[self._known].all() and not (dates.are_full and self._is_most(is_valid)):
            return None
        if self._mixes_few_values(is_valid):
            return None
        if dates.are_times and len(self._column.distinct_names(self._known)) <= _FEW_CATEGORIES:
            return None
        rule: Rule = {"name": self._name, "missing": sorted(self._column.markers), "dotted": dates.is_dotted}
        rule["order"] = self._notation.date_order(self._name, dates)
        rule["cycles"] = ["day"] if dates.are_times else ["year", "week"]
        values = self._training_values(read_dates(dates, rule, self._notation))
        if not dates.are_times and len(np.unique(values % DAY)) > 1:
            rule["cycles"].append("day")
        statistics = self._statistics(values)
        if values.min() == values.max():
            statistics["std"] = 365.0 * DAY  # In seconds, any other date would be a huge number.
        return rule | statistics

    def _training_values(self, numbers: np.ndarray) -> np.ndarray:
        known_rows = self._rows[self._known[self._rows]]
        return numbers[known_rows] if len(known_rows) else np.zeros(1)

    def _statistics(self, values: np.ndarray) -> Rule:
        return {
            "mean": float(values.mean()),
            "std": float(values.std()) if values.min() < values.max() else 1.0,
            "flagged": not self._known[self._rows].all(),
        }

    def _text_rule(self) -> Rule:
        rule = self._categories()
        count = len(rule["categories"])
        if count > min(MAX_CATEGORIES, max(_FEW_CATEGORIES, self._known[self._rows].sum() // 2)):
            if self._column.has_lists:
                raise ColumnError(
                    f"has lists in {self._name!r}. List the column under `drop`, or give each element a "
                    "column of its own. To get each column as a field, leave out `target`."
                )
            repair = "List the column under `drop`, `id` or `categories`, or convert it to numbers."
            if self._is_target:
                repair = "If they are classes, list the column under `categories`."
            if count > MAX_CATEGORIES:
                repair = f"A column can have at most {MAX_CATEGORIES:,} categories. Group the rare values."
            problem = f"has {count:,} different text values in {self._name!r}"
            raise FreeTextError(f"{problem}, which looks like an id or free text. {repair}")
        return rule

    def category_rule(self) -> Rule:
        """Returns the rule for a column that is listed under `categories`."""
        rule = self._categories()
        if len(rule["categories"]) > MAX_CATEGORIES:
            raise ColumnError(
                f"has {len(rule['categories']):,} different values in {self._name!r}, but a column can have "
                f"at most {MAX_CATEGORIES:,} categories. Group the rare values, or list it under `drop`."
            )
        return rule

    def _categories(self) -> Rule:
        column = self._column
        if not self._is_target:
            usual = column.read_with(markers=MISSING)
            column = column.read_with(markers=category_markers(usual, self._missing, is_target=False))
        known = ~column.missing
        numeric = bool(self._is_number[known].all()) and not _differ_in_zeros(column)
        found = column.distinct_names(self._rows[known[self._rows]], numeric)
        categories = list(found)
        if len(categories) <= MAX_CATEGORIES:  # Any more are only counted.
            categories.sort(key=_numbers_first)
        return {
            "name": self._name,
            "categories": categories,
            "numeric": numeric,
            "missing": sorted(column.markers),
            "decimal": None if self._decimal == AMBIGUOUS else self._decimal,
        }

    def is_text_id(self, rule: Rule) -> bool:
        """Tells whether a column has no text twice, in enough rows or under a name that suggests an id."""
        if "categories" not in rule or self._column.has_lists:
            return False
        is_telling = len(self._rows) >= _ROWS_TO_TELL_AN_ID or is_named_like_an_id(self._name)
        return is_telling and len(rule["categories"]) == len(self._rows)

    def is_numeric_id(self, rule: Rule) -> bool:
        """Tells whether a column of whole numbers is named like an id, or counts the rows."""
        if rule.get("unit") != "" or not self._known.all():
            return False
        numbers = self._column.numbers()
        if not are_whole(numbers):
            return False
        if is_named_like_an_id(self._name):
            return True
        if len(numbers) < _ROWS_TO_TELL_AN_ID:
            return False
        is_dense = np.ptp(numbers) < 2 * len(numbers)
        has_one_length = numbers.min() >= 10**5 and len(str(numbers.min())) == len(str(numbers.max()))
        return bool(is_dense or has_one_length) and len(np.unique(numbers)) == len(numbers)


def is_named_like_an_id(name: str) -> bool:
    """Tells names such as `user_id` and `PassengerId` from names such as `humid`."""
    return bool(_ID_NAME.search(name))


def _differ_in_zeros(column: Column) -> bool:
    """Tells whether a column has two codes such as 07 and 7, which would be one number."""
    codes = [text for text in column.cells.texts() if text.isdecimal()] if not column.cells.is_typed else []
    return len({code.lstrip("0") for code in codes}) < len(set(codes))


def _numbers_first(name: str) -> tuple[float, str]:
    number = float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf
    return number, name


def natural_order(names: list[str]) -> list[str]:
    """Sorts column names, with the numbers in them by value: `pixel2` comes before `pixel10`."""

    def key(name: str) -> tuple[list[tuple[str, float]], str]:
        if re.fullmatch(r"-\d+(\.\d+)?", name):
            return [("0", float(name))], name
        # A dotted number is a decimal, such as a wavelength.
        number = r"(\d+\.\d+)" if re.fullmatch(r"\D*\d+\.\d+\D*", name) and not are_indices else r"(\d+)"
        pieces = [*re.split(number, name), None]
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        # The added digit keeps a number's place among the letters and signs.
        return [(f"{text}0", float(digits)) if digits else (str(text), 0.0) for text, digits in pairs], name

    # As decimals, `cell1.10` and `cell1.1` would be equal.
    are_indices = any(re.search(r"\d\.\d+0$", name) and name[:-1] in names for name in names)
    return sorted(names, key=key)
