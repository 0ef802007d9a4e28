"""A column of labels, given as texts: classes, or numbers to regress on. An empty text is a missing label."""

import decimal
import math
import re

import numpy as np

from onward.data.readers.cells import MISSING, tidy
from onward.data.text.rows import RowError
from onward.errors import brief, listing

_FEW_CLASSES = 20
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)


def _name(label: str) -> str:
    """Spells a class in one way, so that `3` and `3.0`, or `True` and `true`, are the same."""
    label = tidy(label)
    if _NUMBER.fullmatch(label) and float(label).is_integer():
        return str(int(decimal.Decimal(label)))
    return label.lower() if label.lower() in ("true", "false") else label


def _are_numbers(names: set[str]) -> bool:
    known = [name for name in names if name.lower() not in MISSING]
    return bool(known) and all(map(_NUMBER.fullmatch, known))


def find_classes(labels: list[str], column: str) -> list[str] | None:
    """Returns the names of the classes in order, or None if the labels have fractions."""
    names = set(map(_name, set(labels))) - {""}
    if not names:
        raise RowError(f"has no row with a value for {column!r}. Check the column.")
    if _are_numbers(names):
        classes = sorted(filter(_NUMBER.fullmatch, names), key=float)
        if not all(float(name).is_integer() for name in classes):
            return None
        repair = "Whole numbers are classes. For regression, scale them so that they have fractions."
    else:
        classes = sorted(names)
        repair = f"To train a model to write them, remove `target` and set `text: [PROMPT, {column}]`."
    if len(classes) > max(_FEW_CLASSES, 0.9 * len(labels)):
        problem = f"has {len(classes):,} different values of {column!r} in {len(labels):,} rows"
        raise RowError(f"{problem}, which are too many to be classes. {repair}")
    return classes


def read_labels(labels: list[str], classes: list[str] | None, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns `y`, and which rows have a label. The `y` of the others is 0."""
    numbers = {name: number for number, name in enumerate(classes or ())}
    # Among words, `NA` may be a class. Among numbers, it is a gap.
    gaps = MISSING if classes is None or _are_numbers(set(classes)) else {""}
    values: dict[str, float] = {}
    for label in dict.fromkeys(labels):
        name = _name(label)
        if name.lower() in gaps:
            values[label] = math.nan
        elif classes is None and _NUMBER.fullmatch(name):
            values[label] = float(name)
        elif name in numbers:
            values[label] = numbers[name]
        else:
            expected = f"one of the training data's classes ({listing(classes)})" if classes else "a number"
            raise RowError(
                f"has {brief(label)} as {column!r} in row {labels.index(label)}, which isn't {expected}. "
                "Correct or remove that row."
            )
    y = np.array([values[label] for label in labels])
    return np.nan_to_num(y).astype(np.int32 if classes else np.float32), ~np.isnan(y)
