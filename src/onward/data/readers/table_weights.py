"""A table's column of sample weights."""

import re

import numpy as np

from onward.data.readers.cells import Column, ColumnError
from onward.data.readers.notation import AMBIGUOUS, Notation, Rule, ambiguous_decimal, number_markers

_WEIGHT_NAME = re.compile(r"(?i)((sample|sampling|row|instance|example|case|survey|loss)[ _.-]?)?weights?")


def read_weights(name: str, column: Column, notation: Notation, missing: list[str] | None) -> np.ndarray:
    """Returns each row's weight. Anything but a number of 0 or more is refused."""
    decimal = notation.decimal(column)
    if decimal == AMBIGUOUS:
        raise ambiguous_decimal(name, column)
    column = column.read_with(decimal, number_markers(missing))
    weights = column.numbers()
    faults = {
        "a missing weight": column.missing,
        "a weight that is not a number": np.isnan(weights),
        "a negative weight": weights < 0,
        "a weight that is too large": weights > np.finfo(np.float32).max,
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ColumnError(
                f"has {fault} in {name!r}: {column.shown(rows.argmax())}. Give each row a weight, 0 or more."
            )
    if not weights.any():
        raise ColumnError(f"has only zeros in its weight column {name!r}. Give some rows a greater weight.")
    return weights.astype(np.float32)


def notes_on_weights(inputs: list[Rule]) -> list[str]:
    """Returns a note on each feature of numbers that is named like a sample weight."""
    return [
        f"{rule['name']} is used as a feature. If it holds sample weights, set `weight: {rule['name']}`. "
        "If not, `weight: false` turns this notice off"
        for rule in inputs
        if rule.get("unit") == "" and _WEIGHT_NAME.fullmatch(rule["name"])
    ]
