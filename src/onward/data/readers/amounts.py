"""Amounts such as `$1,200`, `12%` and `(3.50)`, as numbers and units."""

import dataclasses
import weakref
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onward.data.readers.cells import SPACES_IN_NUMBERS, Cells, Column, Texts, matches, to_numpy

_CODES = "USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|BRL|MXN|ZAR|KRW|TRY|SGD|HKD"
_ROUBLE = "\u0440\u0443\u0431"
_CURRENCY = rf"[A-Z]{{1,2}}\$|\p{{Sc}}|{_CODES}|(?:kr|Rs|Fr|{_ROUBLE})\.?|zł|Kč|円|元"
_MEASURE = r"[\p{L}°][\p{L}/²³]{0,7}"
_SIGN = "[-+\u2212(]?"
_SPACE = r"\p{Zs}*"
_AMOUNT = (
    rf"^{_SIGN}{_SPACE}(?P<before>{_CURRENCY})?{_SPACE}{_SIGN}"
    rf"(?P<number>[.,]?\d(?:[\d.,{SPACES_IN_NUMBERS}]*\d)?)"
    rf"[-)]?{_SPACE}(?P<after>{_CURRENCY}|[%‰]|{_MEASURE})?{_SPACE}[-)]?$"
)
_NEGATIVE = "^[^-\u2212()]*(?:[-\u2212]|\\([^-\u2212()]*\\))[^-\u2212()]*$"
_SCALES = {"k": "e3", "K": "e3", "m": "e6", "M": "e6", "B": "e9", "bn": "e9"}
_SAME_UNIT = {"USD": "$", "US$": "$", "$USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "￥": "¥", "INR": "₹"}

# Splitting is slow, and is needed both to learn a rule and to apply it.
_SPLITS: weakref.WeakKeyDictionary[Cells, tuple[Cells, np.ndarray]] = weakref.WeakKeyDictionary()


class Amounts(NamedTuple):
    """A column whose amounts are split into numbers and units.

    Attributes:
        bare: The column without its units. A cell that is no amount is unchanged.
        units: For each row, its unit, or an empty text.
    """

    bare: Column
    units: np.ndarray


def split_amounts(column: Column) -> Amounts:
    """Splits each amount. A number in parentheses, or with a minus sign after it, is negative."""
    if column.cells not in _SPLITS:
        _SPLITS[column.cells] = _split(column.cells.values)
    bare, units = _SPLITS[column.cells]
    return Amounts(dataclasses.replace(column, cells=bare), units.take(column.codes))


def _split(texts: Texts) -> tuple[Cells, np.ndarray]:
    is_negative = matches(texts, _NEGATIVE)
    is_amount = matches(texts, _AMOUNT) & (is_negative | ~matches(texts, "[-\u2212()]"))
    parts = pc.extract_regex(texts.filter(is_amount), _AMOUNT)
    nothing = pa.scalar("", texts.type)
    signs = pc.if_else(is_negative[is_amount], pa.scalar("-", texts.type), nothing)
    # After a currency, K is a thousand. Elsewhere it may be a kelvin.
    before = parts.field("before")
    scales = pc.index_in(parts.field("after"), pa.array(list(_SCALES), texts.type))
    is_scaled = pc.and_(pc.is_valid(scales), pc.not_equal(before, nothing))
    exponents = pc.if_else(is_scaled, pa.array(list(_SCALES.values()), texts.type).take(scales), nothing)
    after = pc.if_else(is_scaled, nothing, parts.field("after"))
    numbers = pc.binary_join_element_wise(signs, parts.field("number"), exponents, nothing)
    bare = pc.replace_with_mask(texts, pa.array(is_amount), numbers)

    found = pc.binary_join_element_wise(before, after, nothing)
    found = found.dictionary_encode()
    names = [_SAME_UNIT.get(unit, unit) for unit in found.dictionary.to_pylist()]
    units = np.full(len(texts), "", object)
    units[is_amount] = np.array(names, object)[to_numpy(found.indices)]
    return Cells(bare), units


def is_currency(unit: str) -> bool:
    """Tells whether a unit is a currency, perhaps with both a sign and a code as in `$5 CAD`."""
    return bool(matches(pa.array([unit]), rf"^(?:{_CURRENCY})(?:{_CODES})?$")[0])


def is_percentage(unit: str) -> bool:
    """Tells whether a unit makes its number a fraction."""
    return unit in ("%", "‰")
