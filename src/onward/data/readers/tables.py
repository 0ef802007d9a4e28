"""A table as `x` and `y`: numbers standardised and categories one-hot, as the training rows decide."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from onward.data.checksums import checksum_array, combine, format_2_checksum_of
from onward.data.readers import FORMATS, FileOptions, check_options
from onward.data.readers.cells import MISSING, Column, ColumnError, matches, tidy
from onward.data.readers.notation import AMBIGUOUS, Notation, Rule, category_markers, number_markers
from onward.data.readers.table_features import (
    as_in_training,
    category_notes,
    encode_inputs,
    read_labels,
    read_values,
)
from onward.data.readers.table_options import TableOptions
from onward.data.readers.table_rules import ColumnFitter, FreeTextError, is_named_like_an_id, natural_order
from onward.data.readers.table_weights import notes_on_weights, read_weights
from onward.data.sampler import Indices
from onward.data.sources import ID, SAMPLE_WEIGHT, ArraySource, Encoding, Origin, Source
from onward.errors import UsageError, listing, nearest, suggest

# These may also be a version such as 1.2.10, or a season such as 2009-10.
_DOUBTFUL_DATE = re.compile(r"\d\d?\.\d\d?\.\d\d|\d{4}[-/]\d\d")
_LONGEST_ID = 200  # An array of ids gives each row the room of the longest.


def read_frame(frame: Any, options: FileOptions, key: str) -> Source:
    """Reads a pandas DataFrame as a table. It takes the options of a Parquet file."""
    check_options(FORMATS["parquet"], options, "a DataFrame", key)
    columns = {}
    for name in frame.columns:
        values = np.asarray(frame[name].to_numpy())
        if values.ndim > 1:
            raise UsageError(f"the DataFrame has two columns named {name!r}. Rename one.", key)
        columns[str(name)] = Column.of_values(values, "in row {} of the DataFrame".format)
    return Table(columns, options, key, "the DataFrame")


def read_times(values: np.ndarray, name: str, source: Source) -> np.ndarray:
    """Reads a field of texts or date objects as a table's column of dates would be read."""
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    column = Column.of_values(values, "in example {}".format)
    return Table({name: column}, FileOptions(), source.key, source.label).times(name)


class Table(Source):
    """A table's cells as they were read, without the rows that lack a target. `encoded` gives the arrays.

    Its encoding has a rule for each input and target, with the column's `name`, the texts that count as
    `missing`, and the `decimal` mark if there was a sign of one.

    - A rule for numbers has their `mean` and `std`, their `unit`, whether they are `whole`, and whether gaps
      are `flagged` in a feature of their own.
    - A rule for dates has `mean`, `std` and `flagged` for their seconds since 1970, the `cycles` that become
      features, and the `order` of day and month, which holds for dates that are `dotted` or not, like these.
    - A rule for categories has the `categories`, and whether their names are `numeric`.

    The encoding names the `weight` column, if there is one.

    Runs of format 2 have no dates, and none of `missing`, `decimal` and `unit`.

    Args:
        columns: The columns by name.
        options: What the user has said about reading them.
        key: The argument or config key that the data was passed as.
        label: The name that messages use for the data.
        delimiter: What separated the cells, if they are from a CSV file.
        partitions: The columns that come from the names of folders.
    """

    def __init__(
        self,
        columns: dict[str, Column],
        options: FileOptions,
        key: str,
        label: str,
        delimiter: str | None = None,
        partitions: Collection[str] = (),
    ) -> None:
        super().__init__(max(map(len, columns.values()), default=0), key, label)
        self._columns = columns
        self._all_rows = columns  # The training data may disagree about which rows lack a target.
        self._options = options
        self._delimiter = delimiter
        self._partitions = partitions
        self._notation = Notation(columns, options, delimiter)
        self._fitted: Encoding | None = None
        self._row_notes: list[str] = []
        if options.target:
            targets = {name: self._as_target(name) for name in options.target}
            self._columns, self._row_notes = self._labelled_rows(targets)
            self.size = len(self._column(options.target[0]))
            self.notes += self._row_notes

    def _with_decimal(self, column: Column) -> Column:
        """Returns the column with its decimal mark, unless that is ambiguous."""
        decimal = self._notation.decimal(column)
        return column.read_with(None if decimal == AMBIGUOUS else decimal)

    def _as_target(self, name: str) -> Column:
        """Returns a target column with what counts as missing in it."""
        column = self._all_rows[self._own_name(name)]
        numeric = self._with_decimal(column).read_with(markers=number_markers(self._options.missing))
        markers = category_markers(column, self._options.missing, is_target=True)
        if markers == numeric.markers:
            return numeric
        is_listed = self._own_name(name) in map(self._find, self._options.categories or ())
        return numeric if _is_mostly_numeric(column) and not is_listed else numeric.read_with(markers=markers)

    def _labelled_rows(self, targets: dict[str, Column]) -> tuple[dict[str, Column], list[str]]:
        """Returns the columns without the rows that lack a target, and a note on those."""
        unlabelled = np.any([column.missing for column in targets.values()], axis=0)
        if not unlabelled.any():
            return self._all_rows, []
        spelt = set().union(*(_spelt_missing(column) for column in targets.values()))
        hint = ""
        if spelt:
            hint = f". If {listing(map(repr, sorted(spelt)))} is not a missing value, set `missing: []`"
        if unlabelled.all():
            raise self.error(f"has no row with a value for {listing(targets)}. Check the column{hint}.")
        kept = np.flatnonzero(~unlabelled)
        columns = {name: column.take(kept) for name, column in self._all_rows.items()}
        return columns, [f"skipped {unlabelled.sum():,} rows with no {listing(targets)}{hint}"]

    def checksum(self) -> str | None:
        parts: list[str] = []
        for name in sorted(self._columns):
            parts += [name, *_checksums_of(self._with_decimal(self._columns[name]))]
        if self._options.weight:  # A resumed run keeps its encoding, so it must notice another column here.
            parts.append(self._options.weight.lower())
        return combine(parts)

    def format_2_checksum(self) -> str | None:
        cells = []
        for name in sorted(self._columns.keys() - self._partitions):
            column = self._columns[name]
            decimal = self._notation.format_2_decimal(column)
            names = column.read_with("." if decimal == AMBIGUOUS else decimal).names(numeric=True)
            cells.append((name, names.tolist()))
        return format_2_checksum_of(repr(cells).encode())

    def _find(self, name: str) -> str | None:
        """Returns the table's spelling of a column's name, which may differ in case."""
        if name in self._columns:
            return name
        wanted = tidy(name).lower()
        return next((own for own in self._columns if tidy(own).lower() == wanted), None)

    def _own_name(self, name: str) -> str:
        own = self._find(name)
        if own is None:
            raise self._no_column(name)
        return own

    def _no_column(self, name: str) -> UsageError:
        return self.error(f"has no column {name!r}. {suggest(name, self._columns)}")

    def _column(self, name: str) -> Column:
        return self._columns[self._own_name(name)]

    @property
    def cells(self) -> dict[str, Column]:
        """The columns by name, in the order of the file."""
        return self._columns

    def input_rule(self, name: str, rows: Indices) -> Rule:
        """Returns the rule that these rows teach for a column of `x`, or raises the error that refuses it."""
        column = self._column(name)
        with self._reporting():
            fitter = ColumnFitter(name, column, rows, self._notation, self._options.missing, is_target=False)
            return fitter.input_rule()

    def read_target(self, name: str, is_category: bool) -> tuple[Rule, np.ndarray]:
        """Returns a target's rule and its values, whatever the other columns hold."""
        with self._reporting():
            rule = self._fit_target(name, is_category)
            column = as_in_training(self._column(name), rule, self._notation, self._options.missing)
            return rule, read_labels(column, rule, self._notation)

    def field(self, name: str) -> np.ndarray:
        return self._column(name).names(numeric=False)

    def labels(self) -> np.ndarray:
        if not self._options.target:
            raise self.error("has no label to stratify by. Set `target`, or name a column as `stratify`.")
        categories = [self._own_name(name) for name in self._options.categories or ()]
        columns = []
        for name in map(self._own_name, self._options.target):
            rule, labels = self.read_target(name, name in categories)
            columns.append(np.array(rule["categories"])[labels] if "categories" in rule else labels)
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def times(self, name: str) -> np.ndarray:
        column = self._column(name)
        missing = self._options.missing
        with self._reporting():
            fitter = ColumnFitter(
                name, column, np.arange(len(self)), self._notation, missing, is_target=False
            )
            rule = fitter.time_rule()
            return read_values(as_in_training(column, rule, self._notation, missing), rule, self._notation)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except ColumnError as error:
            raise self.error(str(error)) from None

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        targets = [self._own_name(name) for name in self._options.target or ()]
        dropped = [self._own_name(name) for name in self._options.drop or ()]
        categories = [self._own_name(name) for name in self._options.categories or ()]
        usual_ids = (name for name in self._columns if name.lower() == ID and name not in categories)
        id_column = self._own_name(self._options.id) if self._options.id else next(usual_ids, None)
        weight = self._own_name(self._options.weight) if self._options.weight else None
        if weight in targets:
            raise self.error(f"has {weight!r} as both its `target` and its `weight`. Change one of them.")
        names = [name for name in self._columns if name not in (*targets, *dropped, id_column, weight)]
        if not names:
            raise self.error("has no column left for `x`. Check its delimiter, `target` and `drop`.")
        with self._reporting():
            target_rules = [self._fit_target(name, name in categories) for name in targets]
            input_rules, unused = self._fit_inputs(natural_order(names), rows(), categories)
        if len(targets) > 1 and any("categories" in rule for rule in target_rules):
            raise self.error(
                "has several target columns, and not all of them are numeric. "
                "Set `target` to a single column, or to numeric columns only."
            )
        self._fitted = {
            "reader": "table",
            "inputs": input_rules,
            "targets": target_rules,
            "classes": target_rules[0].get("categories") if targets else None,
            "id": self._choose_id(id_column, [name for name in names if name in unused]),
            "delimiter": self._delimiter,
        }
        if weight:
            self._fitted["weight"] = weight
        elif self._options.weight is None:
            for note in notes_on_weights(input_rules):
                self._note(note)
        return self._fitted

    def fit_together(self, origins: list[Origin]) -> Encoding | None:
        tables = [source for source, _ in origins if isinstance(source, Table)]
        if len(tables) < len(origins):
            return super().fit_together(origins)
        whole = self._joined_with(tables)
        starts = np.cumsum([0, *map(len, tables)])
        rows = np.concatenate([start + origin.rows() for start, origin in zip(starts, origins, strict=False)])
        encoding = whole.fit(lambda: rows)
        for note in whole.notes:
            self._note(note)
        shared = self.file_options()
        for table in tables:
            shared = {
                name: value for name, value in table.file_options().items() if shared.get(name) == value
            }
        return encoding | {"options": shared}

    def file_options(self) -> dict[str, Any]:
        """Returns the options that a later file may need in order to be parsed like this one."""
        return {}

    def _joined_with(self, tables: list["Table"]) -> "Table":
        """Returns one table with the rows of all of these."""
        option_names = TableOptions.model_fields.keys() - {"drop"}
        options = self._options.model_dump(include=option_names)
        names = self._kept_names()
        for table in tables:
            self.check_same_options(table, options, table._options.model_dump(include=option_names))
            differing = {name.lower() for name in names} ^ {name.lower() for name in table._kept_names()}
            if differing:
                raise self.error(
                    f"can't be mixed with {table.label}, because only one of them has the column "
                    f"{listing(map(repr, sorted(differing)))}. Add it to the other, or list it under `drop`."
                )
        columns = {name: Column.joined([table._column(name) for table in tables]) for name in names}
        label = f"the mix of {listing(table.label for table in tables)}"
        whole = Table(columns, FileOptions(**options), self.key, label, self._delimiter)
        if len(whole) != sum(map(len, tables)):
            raise whole.error(
                "disagrees about which targets are missing values. Set `missing` for each table."
            )
        return whole

    def _kept_names(self) -> list[str]:
        dropped = [self._own_name(name) for name in self._options.drop or ()]
        return [name for name in self._columns if name not in dropped]

    def _fit_target(self, name: str, is_category: bool) -> Rule:
        # A rare class may be in none of the training rows, so a target's come from all of them.
        column = self._columns[name].read_with(markers=self._as_target(name).markers)
        fitter = ColumnFitter(name, column, np.arange(len(self)), self._notation, None, is_target=True)
        return fitter.category_rule() if is_category else fitter.target_rule()

    def _fit_inputs(self, names: list[str], rows: Indices, listed: list[str]) -> tuple[list[Rule], list[str]]:
        """Returns the rules for `x`, and the names of the columns that look like ids or free text."""
        rules = {}
        free_texts: dict[str, FreeTextError] = {}
        ids = []
        for name in names:
            column = self._columns[name]
            fitter = ColumnFitter(name, column, rows, self._notation, self._options.missing, is_target=False)
            if name in listed:
                rules[name] = fitter.category_rule()
                continue
            try:
                rules[name] = fitter.input_rule()
            except FreeTextError as error:
                free_texts[name] = error
                continue
            example = column.text(int(column.missing.argmin()))
            if "cycles" in rules[name] and _DOUBTFUL_DATE.fullmatch(example):
                self._note(
                    f"{name} is read as dates, such as {example!r}. If not, list it under `categories`"
                )
            if fitter.is_text_id(rules[name]):
                ids.append(name)
            elif fitter.is_numeric_id(rules[name]):
                self._note(
                    f"{name} looks like an id, but it is used as a number in `x`. If it is an id, list it "
                    "under `id`, `drop` or `categories`"
                )
        if not rules:
            raise next(iter(free_texts.values()))
        if len(ids) == len(rules):
            ids = []  # There is nothing else to learn from.
        return [rule for name, rule in rules.items() if name not in ids], [*free_texts, *ids]

    def _choose_id(self, id_column: str | None, unused: list[str]) -> str | None:
        """Returns the id column, which by default is one of the text columns that `x` has no use for."""
        if id_column is None:
            candidates = [name for name in unused if _can_be_id(self._columns[name])]
            id_column = max(candidates, key=is_named_like_an_id, default=None)
            if id_column:
                self._note(
                    f"{id_column} looks like an id, so it is copied to the predictions and left out of `x`. "
                    "To use it as a feature, list it under `categories`"
                )
        left_out = [name for name in unused if name != id_column]
        if left_out:
            self._note(
                f"text columns with mostly different values are left out of `x`: {listing(left_out)}. To use "
                "such a column, list it under `categories` or convert it to numbers"
            )
        return id_column

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        text = self.reread_as_text(encoding, labelled)
        if text:
            return text
        if not encoding or encoding["reader"] != "table":
            return self.encoded(self.own_encoding(), labelled)
        targets = [rule["name"] for rule in encoding["targets"]]
        given = self._options.target
        if given and [name.lower() for name in given] != [name.lower() for name in targets]:
            raise self.error(
                f"has the target {listing(given)}, but the training data's target is "
                f"{listing(targets) or 'not set'}. To use a different target, create a new Trainer."
            )
        weight = self._options.weight
        if weight and tidy(weight).lower() != encoding.get("weight", "").lower():
            raise self.error(
                f"has the weight column {weight}, but the training data's is "
                f"{encoding.get('weight', 'not set')}. Remove `weight` here, or create a new Trainer."
            )
        with self._reporting():
            return self._encode(encoding, labelled)

    def _encode(self, encoding: Encoding, labelled: bool) -> Source:
        notation = Notation(self._all_rows, self._options, self._delimiter, encoding)
        columns = self._columns
        notes = list(self.notes)
        self._check_inputs([rule["name"] for rule in encoding["inputs"]])

        def column_for(rule: Rule, among: dict[str, Column]) -> Column:
            return as_in_training(among[self._own_name(rule["name"])], rule, notation, self._options.missing)

        fields = {}
        if labelled and encoding["targets"]:
            # Only now is it known which rows lack a target, and so must be left out.
            rules = encoding["targets"]
            targets = {rule["name"]: column_for(rule, self._all_rows) for rule in rules}
            columns, row_notes = self._labelled_rows(targets)
            if self._options.target and is_format_2(encoding):
                self._check_classes_of_format_2(targets)
            notes = [note for note in notes if note not in self._row_notes] + row_notes
            labels = [read_labels(column_for(rule, columns), rule, notation) for rule in rules]
            fields["y"] = labels[0] if len(labels) == 1 else np.stack(labels, 1).astype(np.float32)
        inputs = [(column_for(rule, columns), rule) for rule in encoding["inputs"]]
        fields["x"] = encode_inputs(inputs, notation, notes)
        if labelled and "weight" in encoding:
            fields[SAMPLE_WEIGHT] = self._weights(encoding["weight"], columns, notation)
        id_column = self._find(encoding["id"]) if encoding["id"] else None
        if id_column:
            fields[ID] = columns[id_column].names(numeric=False).astype(str)

        source = ArraySource(fields, self.key, self.label)
        source.notes = notes
        for rule in (*encoding["targets"], *encoding["inputs"]):
            source.notes += category_notes(rule, self._options.missing)
        return source

    def _weights(self, name: str, columns: dict[str, Column], notation: Notation) -> np.ndarray:
        """A table without the column gets ones, so that a loss finds the field in evaluation too."""
        if self._find(name) is None and not self._options.weight:
            return np.ones(max(map(len, columns.values())), np.float32)
        return read_weights(name, columns[self._own_name(name)], notation, self._options.missing)

    def _check_inputs(self, names: list[str]) -> None:
        """Refuses a table that lacks some of the training data's columns, but has others."""
        found = {self._find(name) for name in names}
        lacking = [name for name in names if self._find(name) is None]
        if not lacking or found == {None}:
            return
        # Another feature with a similar name is no misspelling of this one.
        match = nearest(lacking[0], self._columns.keys() - found)
        hint = f" Did you mean {match!r}?" if match else ""
        raise self.error(
            f"has no column {listing(map(repr, lacking))}, which the training data has.{hint} Add or rename "
            "it. Its cells may be empty."
        )

    def _check_classes_of_format_2(self, targets: dict[str, Column]) -> None:
        """Refuses a table that keeps rows which a run of format 2 skipped, since its split would differ."""
        for name, column in targets.items():
            is_kept = column.missing & ~self._as_target(name).missing
            if is_kept.any():
                raise self.error(
                    f"has the class {column.shown(is_kept.argmax())}, which this run took for a missing "
                    "value. To read it in that way, list it under `missing`. To learn it, start a new run."
                )


def is_format_2(encoding: Encoding) -> bool:
    """Tells whether a table's encoding was saved by a run of format 2 or earlier."""
    return encoding["reader"] == "table" and "delimiter" not in encoding


def _checksums_of(column: Column) -> list[str]:
    """Returns checksums of a column's numbers and of its other texts, whichever way each is spelt."""
    cells = column.cells
    numbers = cells.numbers(column.decimal) + 0.0  # This makes -0.0 equal to 0.0.
    is_long = abs(numbers) >= 2**53  # An id may have more digits than a float.
    is_text = (np.isnan(numbers) & ~cells.are_missing) | is_long
    numbers[np.isnan(numbers)] = np.nan  # There are many NaNs.
    parts = [checksum_array(numbers.take(column.codes))]
    rows = np.flatnonzero(is_text.take(column.codes))
    if len(rows):
        values = pa.array(cells.values) if cells.is_typed else cells.values
        texts = values.take(column.codes[rows]).cast(pa.large_string())
        _, offsets, content = texts.buffers()
        ends = np.frombuffer(offsets, np.int64, len(texts) + 1)
        for array in (rows, ends, np.frombuffer(content, np.uint8, ends[-1])):
            parts.append(checksum_array(array))
    return parts


def _is_mostly_numeric(column: Column) -> bool:
    if column.cells.is_typed:
        return True
    has_digits = matches(column.cells.values, r"^\W*\d[\W\d]*$").take(column.codes)
    return bool(2 * has_digits.sum() > (~column.missing).sum())


def _can_be_id(column: Column) -> bool:
    texts = column.distinct_names(~column.missing)
    return len(texts) > 0.9 * len(column) and max(map(len, texts)) <= _LONGEST_ID


def _spelt_missing(column: Column) -> set[str]:
    """Returns the texts, such as `NA`, that count as missing in a column of words."""
    if column.cells.is_typed or np.isfinite(column.numbers()).any():
        return set()
    texts = column.distinct_names(column.missing)
    return {text for text in texts if text.lower() in MISSING - column.nulls - {""}}
