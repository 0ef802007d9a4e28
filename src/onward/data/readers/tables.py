"""A table as `x` and `y`: numbers standardised and categories one-hot, as the training rows decide."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from onward.data.checksums import format_2_checksum_of
from onward.data.readers import FORMATS, FileOptions, check_options
from onward.data.readers.cells import Column
from onward.data.sampler import Indices
from onward.data.sources import ID, ArraySource, Encoding, Source
from onward.errors import listing, suggest

MAX_CATEGORIES = 10_000

_FEW_CATEGORIES = 50  # This many different texts are never taken for an id or for free text.
_MOSTLY = 0.5  # A column with a greater share of numbers is taken to be meant as numbers.
_DATE_OR_AMOUNT = re.compile(
    r"[-(]?[$€£¥]\s?-?[\d.,\s]+\)?|-?[\d.,\s]+[%$€£¥]|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
)


def read_frame(frame: Any, options: FileOptions, key: str) -> Source:
    """Reads a pandas DataFrame as a table. It takes the options of a Parquet file."""
    check_options(FORMATS["parquet"], options, "a DataFrame", key)
    columns = {}
    for name in frame.columns:
        cells = np.asarray(frame[name].to_numpy())
        columns[str(name)] = Column.of_values(cells, "in row {} of the DataFrame".format)
    return Table(columns, options, key, "the DataFrame")


class Table(Source):
    """A table's cells as they were read, without the rows that lack a target. `encoded` gives the arrays.

    Its encoding has a rule for each input and target, with the column's `name`. A rule for numbers has their
    `mean` and `std`, whether they are `whole`, and whether gaps are `flagged` in a column of their own. A
    rule for categories has the `categories`, and whether their names are `numeric`.
    """

    def __init__(self, columns: dict[str, Column], options: FileOptions, key: str, label: str) -> None:
        size = max((len(column.codes) for column in columns.values()), default=0)
        super().__init__(size, key, label)
        self._columns = columns
        self._options = options
        if options.target:
            self._keep_labelled(options.target)

    def checksum(self) -> str | None:
        return self.format_2_checksum()

    def format_2_checksum(self) -> str | None:
        cells = [(name, self._columns[name].names(numeric=True).tolist()) for name in sorted(self._columns)]
        return format_2_checksum_of(repr(cells).encode())

    def _keep_labelled(self, targets: list[str]) -> None:
        unlabelled = np.any([self._column(name).missing for name in targets], axis=0)
        if unlabelled.all():
            raise self.error(f"has no row with a value for {listing(targets)}. Check the column.")
        if unlabelled.any():
            self.notes.append(f"skipped {unlabelled.sum():,} rows with no {listing(targets)}")
            kept = np.flatnonzero(~unlabelled)
            self._columns = {name: column.take(kept) for name, column in self._columns.items()}
            self.size = len(kept)

    def _own_name(self, name: str) -> str:
        """Returns the table's spelling of a column's name, which may differ in case."""
        if name in self._columns:
            return name
        for own in self._columns:
            if own.lower() == name.lower().strip():
                return own
        raise self.error(f"has no column {name!r}. {suggest(name, self._columns)}")

    def _column(self, name: str) -> Column:
        return self._columns[self._own_name(name)]

    @property
    def cells(self) -> dict[str, Column]:
        """The columns by name, in the order of the file."""
        return self._columns

    def rule_for(self, name: str, rows: Indices | None = None, is_category: bool = False) -> dict[str, Any]:
        """Returns the rule that `fit` learns for one column, or raises the error with which it is refused."""
        rows = np.arange(len(self)) if rows is None else rows
        return self._fit_column(self._own_name(name), rows, is_category)

    def field(self, name: str) -> np.ndarray:
        return self._column(name).names(numeric=False)

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        training_rows = rows()
        targets = [self._own_name(name) for name in self._options.target or ()]
        dropped = [self._own_name(name) for name in self._options.drop or ()]
        categories = [self._own_name(name) for name in self._options.categories or ()]
        usual_ids = (name for name in self._columns if name.lower() == ID and name not in categories)
        id_column = self._own_name(self._options.id) if self._options.id else next(usual_ids, None)
        inputs = [name for name in sorted(self._columns) if name not in (*targets, *dropped, id_column)]
        if not inputs:
            raise self.error("has no column left for `x`. Check its delimiter, `target` and `drop`.")
        # A rare class may be in none of the training rows, so the target's come from all of them.
        target_rules = [self._fit_column(name, np.arange(len(self)), name in categories) for name in targets]
        if len(targets) > 1 and any("categories" in rule for rule in target_rules):
            raise self.error(
                "has several target columns, and not all of them are numeric. "
                "Set `target` to a single column, or to numeric columns only."
            )
        return {
            "reader": "table",
            "inputs": [self._fit_column(name, training_rows, name in categories) for name in inputs],
            "targets": target_rules,
            "classes": target_rules[0].get("categories") if targets else None,
            "id": id_column,
        }

    def _fit_column(self, name: str, rows: Indices, is_category: bool) -> dict[str, Any]:
        """Returns the rule for a column, as learnt from these rows."""
        column = self._columns[name]
        known_rows = rows[~column.missing[rows]]
        is_number = np.isfinite(column.numbers()[~column.missing])
        is_mostly_numbers = is_number.all() or is_number.mean() > _MOSTLY
        is_target = name.lower() in map(str.lower, self._options.target or ())
        is_truth = not column.is_typed and {cell.lower() for cell in column.distinct} >= {"true", "false"}
        if is_mostly_numbers and not is_category and not (is_target and is_truth):
            values = self._numbers(name)[known_rows] if len(known_rows) else np.zeros(1)
            return {
                "name": name,
                "mean": float(values.mean()),
                "std": float(values.std()) if values.min() < values.max() else 1.0,
                "whole": bool((values % 1 == 0).all() and abs(values).max() <= np.iinfo(np.int32).max),
                "flagged": len(known_rows) < len(rows),
            }

        numeric = bool(is_number.all())
        found = sorted(set(column.names(numeric)[known_rows]), key=_numbers_first)
        repair = "List the column under `drop`, `id` or `categories`, or convert it to numbers."
        if not is_category and found and all(map(_DATE_OR_AMOUNT.fullmatch, found)):
            raise self.error(
                f"has dates, or amounts with a currency or percent sign, in {name!r}, such as "
                f"{column.shown(known_rows[0])}. {repair}"
            )
        is_like_an_id = not is_category and len(found) > max(_FEW_CATEGORIES, len(known_rows) // 2)
        if is_like_an_id or len(found) > MAX_CATEGORIES:
            raise self.error(
                f"has {len(found):,} different text values in {name!r}, which looks like an id or free text. "
                f"{repair} A column can have at most {MAX_CATEGORIES:,} categories."
            )
        return {"name": name, "categories": found, "numeric": numeric}

    def _numbers(self, name: str) -> np.ndarray:
        """Returns a column's numbers, with NaN in its gaps. Any other text is refused."""
        column = self._column(name)
        numbers = column.numbers()
        is_wrong = ~np.isfinite(numbers) & ~column.missing
        if is_wrong.any():
            repair = (
                "Fix the cell or leave it empty, or list the column under `categories` in the training data."
            )
            raise self.error(f"has numbers in {name!r}, but also {column.shown(is_wrong.argmax())}. {repair}")
        return numbers

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "table":
            return self.encoded(self.own_encoding(), labelled)
        targets = [rule["name"] for rule in encoding["targets"]]
        given = self._options.target
        if given and [name.lower() for name in given] != [name.lower() for name in targets]:
            raise self.error(
                f"has the target {listing(given)}, but the training data's target is "
                f"{listing(targets) or 'not set'}. To use a different target, create a new Trainer."
            )
        if labelled and targets and not given:
            # Only now is it known which rows lack a target, and so must be left out.
            table = Table(self._columns, FileOptions(target=targets), self.key, self.label)
            table.notes = self.notes + table.notes
            return table.encoded(encoding)

        fields = {}
        if labelled and targets:
            labels = [self._encode_target(rule) for rule in encoding["targets"]]
            fields["y"] = labels[0] if len(labels) == 1 else np.stack(labels, 1).astype(np.float32)
        gaps: list[str] = []
        novelties: list[str] = []
        inputs = [self._encode_input(rule, gaps, novelties) for rule in encoding["inputs"]]
        fields["x"] = np.hstack(inputs, dtype=np.float32)
        if encoding["id"] and encoding["id"].lower() in map(str.lower, self._columns):
            fields[ID] = self.field(encoding["id"]).astype(str)

        source = ArraySource(fields, self.key, self.label)
        source.notes = list(self.notes)
        if gaps:
            source.notes.append(
                "missing numbers are filled with the training mean, and missing categories are encoded as "
                f"all zeros: {listing(gaps)}"
            )
        if novelties:
            source.notes.append(
                f"categories that weren't in the training data are encoded as all zeros: {listing(novelties)}"
            )
        for rule in (*encoding["targets"], *encoding["inputs"]):
            if "categories" in rule and not rule["numeric"]:
                source.notes += _note_lookalikes(rule["name"], rule["categories"])
        return source

    def _encode_input(self, rule: dict[str, Any], gaps: list[str], novelties: list[str]) -> np.ndarray:
        """Returns a column's part of `x`, and adds any missing cells and new categories to the two lists."""
        name = rule["name"]
        column = self._column(name)
        if column.missing.any():
            gaps.append(f"{column.missing.sum():,} in {name}")
        if "categories" not in rule:
            standardised = np.where(column.missing, 0, (self._numbers(name) - rule["mean"]) / rule["std"])
            return np.stack([standardised, column.missing] if rule["flagged"] else [standardised], 1)
        indices = _category_indices(column, rule)
        is_new = (indices < 0) & ~column.missing
        if is_new.any():
            novelties.append(f"{is_new.sum():,} in {name}, such as {column.shown(is_new.argmax())}")
        return np.asarray(indices[:, None] == np.arange(len(rule["categories"])))

    def _encode_target(self, rule: dict[str, Any]) -> np.ndarray:
        if "categories" not in rule:
            numbers = self._numbers(rule["name"])
            are_whole = rule["whole"] and (numbers % 1 == 0).all()
            return numbers.astype(np.int32 if are_whole else np.float32)
        column = self._column(rule["name"])
        labels = _category_indices(column, rule)
        if (labels < 0).any():
            row = int(np.argmax(labels < 0))
            problem = f"has {column.shown(row)}, which is not one of the training data's classes."
            raise self.error(f"{problem} {suggest(column.distinct[column.codes[row]], rule['categories'])}")
        return labels


def _category_indices(column: Column, rule: dict[str, Any]) -> np.ndarray:
    """Returns each row's index among the rule's categories, or -1 where it is in none."""
    indices = {name: index for index, name in enumerate(rule["categories"])}
    return np.array([indices.get(name, -1) for name in column.names(rule["numeric"])], np.int32)


def _note_lookalikes(column_name: str, categories: list[str]) -> list[str]:
    """Returns a note on the first two categories that differ only in case, spacing, width or a full stop."""
    seen: dict[str, str] = {}
    for name in categories:
        simplified = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".\0")
        if simplified in seen:
            return [
                f"{seen[simplified]!r} and {name!r} in {column_name} look alike, but count as two categories"
            ]
        seen[simplified] = name
    return []


def _numbers_first(name: str) -> tuple[float, str]:
    number = float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf
    return number, name
