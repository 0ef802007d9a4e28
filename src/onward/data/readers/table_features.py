"""Applies a column's rule to its cells. A rule without `missing` is from a run of format 2."""

import unicodedata

import numpy as np
import pyarrow as pa

from onward.data.readers.amounts import is_percentage, split_amounts
from onward.data.readers.cells import MISSING, Cells, Column, ColumnError
from onward.data.readers.dates import Dates, cycle_features
from onward.data.readers.notation import AMBIGUOUS, Notation, Rule, ambiguous_decimal, given_markers
from onward.errors import listing, suggest

MAX_FEATURE_VALUES = 2**33

_CELL_REPAIR = (
    "Fix the cell or leave it empty. In the training data, you can also list the value under `missing`, or "
    "the column under `categories` or `drop`."
)


def as_in_training(column: Column, rule: Rule, notation: Notation, missing: list[str] | None) -> Column:
    """Returns the column with the decimal mark and the missing values that `rule` is applied with."""
    if "missing" in rule:
        decimal = notation.decimal(column, rule.get("decimal"))
    else:
        decimal = notation.format_2_decimal(column)
    is_text = "cycles" in rule or ("categories" in rule and not rule["numeric"])
    if decimal == AMBIGUOUS and not is_text and not rule.get("unit"):
        raise ambiguous_decimal(rule["name"], column)
    markers = given_markers(missing).union(rule.get("missing", MISSING))
    return column.read_with("." if decimal == AMBIGUOUS else decimal, markers)


def read_numbers(column: Column, rule: Rule, notation: Notation) -> tuple[np.ndarray, str | None]:
    """Returns a column's numbers with NaN in its gaps, and their decimal mark. Other text is refused."""
    name = rule["name"]
    unit = rule.get("unit", "")
    bare = column
    numbers = column.numbers()
    known = ~column.missing
    if "unit" in rule and not column.cells.is_typed and (unit or not np.isfinite(numbers[known]).all()):
        bare, units = split_amounts(column)
        _check_units(column, rule, np.where(known, units, unit))
    decimal = notation.decimal(bare, rule.get("decimal"), unit)
    if bare is not column:
        if decimal == AMBIGUOUS:
            raise ambiguous_decimal(name, bare)
        # Splitting doesn't know every way to write a number, such as 1e-3, but it leaves those as they are.
        numbers = bare.read_with(decimal or ".").numbers()
    is_wrong = ~np.isfinite(numbers) & known
    if is_wrong.any():
        problem = f"has numbers in {name!r}, but also {column.shown(is_wrong.argmax())}."
        raise ColumnError(f"{problem} {_CELL_REPAIR}")
    numbers[column.missing] = np.nan
    return numbers, decimal


def _check_units(column: Column, rule: Rule, units: np.ndarray) -> None:
    name = rule["name"]
    unit = rule["unit"]
    is_other = (units != unit) & (units != "")
    if is_other.any() and not unit:
        raise ColumnError(
            f"has numbers in {name!r}, but also {column.shown(is_other.argmax())}. {_CELL_REPAIR}"
        )
    if is_percentage(unit) and (units == unit)[~column.missing].any():
        # Beside 12%, a bare 0.5 may mean 0.5% or 50%.
        is_other |= (units == "") & (np.nan_to_num(column.numbers()) != 0)
    if is_other.any():
        raise ColumnError(
            f"has amounts in {unit} in {name!r}, but also {column.shown(is_other.argmax())}. Convert the "
            "column to one unit, or list it under `categories` or `drop` in the training data."
        )


def read_dates(dates: Dates, rule: Rule, notation: Notation) -> np.ndarray:
    """Returns a column's seconds since 1970, with NaN in its gaps. Other text is refused."""
    column = dates.column
    order = notation.date_order(rule["name"], dates, rule)
    seconds = dates.seconds(order)
    is_wrong = np.isnan(seconds) & ~column.missing
    if is_wrong.any():
        row = is_wrong.argmax()
        problem = f"has dates in {rule['name']!r}, but also {column.shown(row)}"
        if dates.open_rows[row]:
            raise ColumnError(
                f"{problem}, which is no date in the order {order}. Fix the cell, or set `date_order`."
            )
        raise ColumnError(f"{problem}. {_CELL_REPAIR}")
    return np.where(column.missing, np.nan, seconds)


def _count_features(rule: Rule) -> int:
    """Returns how many features of `x` a column becomes."""
    if "categories" in rule:
        return len(rule["categories"])
    return 1 + 2 * len(rule.get("cycles", ())) + int(rule["flagged"])


def read_values(column: Column, rule: Rule, notation: Notation) -> np.ndarray:
    """Returns a column's numbers, or the seconds of its dates, with NaN in its gaps."""
    if "cycles" in rule:
        return read_dates(Dates.of(column), rule, notation)
    return read_numbers(column, rule, notation)[0]


def _number_features(column: Column, rule: Rule, notation: Notation) -> list[np.ndarray]:
    """Returns the features of a column of numbers or of dates."""
    values = read_values(column, rule, notation)
    features = [(values - rule["mean"]) / rule["std"], *cycle_features(values, rule.get("cycles", []))]
    for feature in features:
        feature[column.missing] = 0
    return [*features, column.missing] if rule["flagged"] else features


def _category_indices(column: Column, rule: Rule) -> np.ndarray:
    """Returns each row's index among the rule's categories, or -1 where it is in none."""
    known = {name: index for index, name in enumerate(rule["categories"])}
    if column.cells.is_typed:
        values, codes = np.unique(column.cells.values, return_inverse=True)
        column = Column(Cells(values), codes.take(column.codes), column.where, markers=column.markers)
    names = column.cell_names(rule["numeric"])
    indices = np.array([known.get(name, -1) for name in names], np.int32)
    if "missing" not in rule:
        return indices.take(column.codes)
    if (indices < 0).any():
        indices = np.where(indices < 0, _indices_by_value(column, rule), indices)
    return np.where(column.missing, np.int32(-1), indices.take(column.codes))


def _indices_by_value(column: Column, rule: Rule) -> np.ndarray:
    """Matches cells that another program has retyped: 01 saved as 1 or 1.0, and true as 1 or TRUE."""
    values = Cells(pa.array(rule["categories"], pa.large_string())).numbers(".").tolist()
    known: dict[float, int] = {}
    for index, value in enumerate(values):
        if abs(value) < 2**53:  # Beyond that, different codes are the same float.
            known[value] = -1 if value in known else index
    return np.array(
        [known.get(value, -1) for value in column.cells.numbers(column.decimal).tolist()], np.int32
    )


def are_whole(numbers: np.ndarray) -> bool:
    """Tells whether no number has a fraction."""
    return bool((np.floor(numbers) == numbers).all())


def fit_int32(numbers: np.ndarray) -> bool:
    """Tells whether 32-bit integers can hold the numbers."""
    return are_whole(numbers) and bool(abs(numbers).max() <= np.iinfo(np.int32).max)


def read_labels(column: Column, rule: Rule, notation: Notation) -> np.ndarray:
    """Returns a target column as class numbers, whole numbers or floats."""
    if "categories" not in rule:
        numbers, _ = read_numbers(column, rule, notation)
        return numbers.astype(np.int32 if rule["whole"] and fit_int32(numbers) else np.float32)
    labels = _category_indices(column, rule)
    if (labels < 0).any():
        row = int(np.argmax(labels < 0))
        problem = f"has {column.shown(row)}, which is not one of the training data's classes."
        raise ColumnError(f"{problem} {suggest(column.text(row), rule['categories'])}")
    return labels


def encode_inputs(inputs: list[tuple[Column, Rule]], notation: Notation, notes: list[str]) -> np.ndarray:
    """Returns `x`, and adds notes on missing cells and new categories."""
    rows = len(inputs[0][0])
    width = sum(_count_features(rule) for _, rule in inputs)
    if rows * width > MAX_FEATURE_VALUES:
        widest = max((rule for _, rule in inputs), key=_count_features)
        raise ColumnError(
            f"would become {rows:,} rows of {width:,} features, which is over {MAX_FEATURE_VALUES // 2**28} "
            f"GiB. Use fewer rows, or list wide columns such as {widest['name']!r} under `drop`."
        )
    x = np.zeros((rows, width), np.float32)
    gaps = []
    novelties = []
    start = 0
    for column, rule in inputs:
        name = rule["name"]
        if column.missing.any():
            gaps.append(f"{column.missing.sum():,} in {name}")
        if "categories" in rule:
            indices = _category_indices(column, rule)
            known_rows = np.flatnonzero(indices >= 0)
            x[known_rows, start + indices[known_rows]] = 1
            is_new = (indices < 0) & ~column.missing
            if is_new.any():
                novelties.append(f"{is_new.sum():,} in {name}, such as {column.shown(is_new.argmax())}")
        else:
            for offset, feature in enumerate(_number_features(column, rule, notation)):
                x[:, start + offset] = feature
            notes += _note_bare_percentages(column, rule)
        start += _count_features(rule)
    if gaps:
        notes.append(
            "missing numbers are filled with the training mean, and missing categories are encoded as "
            f"all zeros: {listing(gaps)}"
        )
    if novelties:
        notes.append(
            f"categories that weren't in the training data are encoded as all zeros: {listing(novelties)}"
        )
    return x


def _note_bare_percentages(column: Column, rule: Rule) -> list[str]:
    unit = rule.get("unit", "")
    if not is_percentage(unit):
        return []
    is_bare = (np.nan_to_num(column.numbers()) != 0) & ~column.missing
    if not is_bare.any():
        return []
    return [
        f"{rule['name']} has percentages, so {column.shown(is_bare.argmax())} is read as that many {unit}"
    ]


def category_notes(rule: Rule, missing: list[str] | None) -> list[str]:
    """Returns notes on a rule's text categories that may be typing mistakes or missing values."""
    if "categories" not in rule or rule["numeric"]:
        return []
    return _note_lookalikes(rule["name"], rule["categories"]) + _note_kept_markers(rule, missing)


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


def _note_kept_markers(rule: Rule, missing: list[str] | None) -> list[str]:
    kept = [name for name in rule["categories"] if name.lower() in MISSING]
    if not kept or missing is not None or len(rule["missing"]) < len(MISSING) - len(kept):
        return []
    return [f"{kept[0]!r} in {rule['name']} counts as a category. If it is not, list it under `missing`"]
