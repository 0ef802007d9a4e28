"""Dates and times in a column, and the features that they become."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onward.data.readers.cells import Column, Texts, matches, to_numpy

DAY = 86_400
CYCLES = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}  # In seconds.

# `calendar` has these names too, but in the language of the machine.
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|"
    "oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?\p{Zs}?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone_sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_ANY_TIME = rf"(?:(?:t|,? +| at ){_TIME})?"

# In these two, the groups are named as if the day came first.
_SLASHED = rf"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]{_YEAR}{_ANY_TIME}"
_DOTTED = rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{_YEAR}{_ANY_TIME}"
_LAYOUTS = (
    rf"(?P<year>\d{{4}})[-/.年](?P<month>\d\d?|{_NAME})[-/.月](?P<day>\d\d?)日?{_ANY_TIME}",
    _SLASHED,
    _DOTTED,
    rf"{_WEEKDAY}{_DAY}\.?[-/ ]?(?P<month>{_NAME})\.?,?[-/ ]?{_YEAR}{_ANY_TIME}",
    rf"{_WEEKDAY}(?P<month>{_NAME})\.?[-/ ]{_DAY},?[-/ ]{_YEAR}{_ANY_TIME}",
    r"(?P<year>[12]\d{3})[-/](?P<month>\d\d)",
    rf"(?P<month>\d\d?|{_NAME})[-/ ](?P<year>(?:19|20)\d\d)",
    _TIME,
)
_DEFAULTS = {"year": 1970, "month": 1, "day": 1}
_CENTURY_PIVOT = 69  # As in POSIX, 68 is 2068 and 69 is 1969.


@dataclasses.dataclass
class Dates:
    """The parts of each cell of a column, before the order of day and month is known.

    Attributes:
        column: The column.
        layouts: For each cell, its index in `_LAYOUTS`, or -1 if it is not written like a date.
        parts: Each cell's `year`, `month` and `day`, and its `time` in seconds from midnight UTC.
    """

    column: Column
    layouts: np.ndarray
    parts: dict[str, np.ndarray]

    @classmethod
    def of(cls, column: Column) -> "Dates":
        """Splits each cell that is written like a date or a time."""
        count = len(column.cells)
        dates = cls(column, np.full(count, -1), {name: np.zeros(count) for name in (*_DEFAULTS, "time")})
        if column.cells.is_typed or dates._read_as_iso():
            return dates
        for index, layout in enumerate(_LAYOUTS):
            pattern = f"(?i)^{layout}$"
            fits = matches(column.cells.values, pattern) & (dates.layouts < 0)
            if not fits.any():
                continue
            groups = pc.extract_regex(column.cells.values.filter(fits), pattern)
            dates.layouts[fits] = index
            for name, default in _DEFAULTS.items():
                dates.parts[name][fits] = _group(groups, name, default)
            dates.parts["time"][fits] = _time_of(groups)
        return dates

    def _read_as_iso(self) -> bool:
        """Takes the fast path, if every cell is missing or is an ISO timestamp without a time zone."""
        cells = self.column.cells
        known = ~cells.are_missing
        texts = cells.values.filter(known)
        try:
            texts[:1].cast(pa.timestamp("us"))  # PyArrow is slow to fail on a long column of text.
            stamps = to_numpy(texts.cast(pa.timestamp("us")))
        except pa.ArrowInvalid:
            return False
        days = stamps.astype("datetime64[D]")
        months = stamps.astype("datetime64[M]")
        self.layouts[known] = 0
        self.parts["year"][known] = 1970 + months.astype(np.int64) // 12
        self.parts["month"][known] = 1 + months.astype(np.int64) % 12
        self.parts["day"][known] = 1 + (days - months).astype(np.int64)
        self.parts["time"][known] = (stamps - days) / np.timedelta64(1, "s")
        return True

    def _rows_in(self, *layouts: str) -> np.ndarray:
        is_in = np.isin(self.layouts, [_LAYOUTS.index(layout) for layout in layouts])
        return np.asarray(is_in.take(self.column.codes) & ~self.column.missing)

    @property
    def open_rows(self) -> np.ndarray:
        """For each row, whether its date depends on the order of day and month."""
        return self._rows_in(_SLASHED, _DOTTED)

    @property
    def is_dotted(self) -> bool:
        """Whether the dates are written as 31.01.2024, in which the day comes first by custom."""
        return bool(self._rows_in(_DOTTED).any())

    @property
    def are_full(self) -> bool:
        """Whether any cell has a day, a month and a year. Less than that may well be a code."""
        return bool(self._rows_in(*_LAYOUTS[:5]).any())

    @property
    def are_times(self) -> bool:
        """Whether the cells have only a time of day."""
        return bool((self._rows_in(_TIME) | self.column.missing).all())

    def possible_orders(self) -> list[str]:
        """Returns the orders that make the most cells valid dates."""
        orders = ["dmy", "mdy", "ymd"]
        if not self.open_rows.any():
            return orders
        counts = {order: np.isfinite(self.seconds(order)).sum() for order in orders}
        best = [order for order in orders if counts[order] == max(counts.values())]
        has_dashes = "-" in self.column.text(int(self.open_rows.argmax()))[:3]
        if len(best) > 1 and "ymd" in best and not has_dashes:
            best.remove("ymd")  # Few people write 24/01/31.
        if self.is_dotted and "dmy" in best:
            return ["dmy"]
        return best

    def seconds(self, order: str | None) -> np.ndarray:
        """Returns each row's seconds since 1970 in UTC, or NaN where its cell is no valid date."""
        year, month, day = (self.parts[name].astype(np.int64) for name in _DEFAULTS)
        is_open = np.isin(self.layouts, [_LAYOUTS.index(_SLASHED), _LAYOUTS.index(_DOTTED)])
        if order == "mdy":
            month, day = np.where(is_open, [day, month], [month, day])
        elif order == "ymd":
            year, day = np.where(is_open, [day, year], [year, day])
        year = np.select([year < _CENTURY_PIVOT, year < 100], [year + 2000, year + 1900], year)
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
        is_valid = (self.layouts >= 0) & (month >= 1) & (month <= 12) & (days.astype(months.dtype) == months)
        seconds = np.where(is_valid, days.astype(np.int64) * DAY + self.parts["time"], np.nan)
        return seconds.take(self.column.codes)


def _lower_group(groups: Texts, name: str) -> Texts:
    if groups.type.get_field_index(name) < 0:
        return pa.repeat("", len(groups))
    return pc.utf8_lower(groups.field(name))


def _group(groups: Texts, name: str, default: int = 0) -> np.ndarray:
    """Returns a group of the regular expression as numbers, also where it is a month's name."""
    found = _lower_group(groups, name).dictionary_encode()
    numbers = []
    for text in found.dictionary.to_pylist():
        numbers.append(_MONTHS.index(text[:3]) + 1 if text.isalpha() else float(text or default))
    return np.array(numbers, np.float64).take(to_numpy(found.indices))


def _time_of(groups: Texts) -> np.ndarray:
    hours = _group(groups, "hour")
    half = _lower_group(groups, "half")
    hours = np.select([matches(half, "am"), matches(half, "pm")], [hours % 12, hours % 12 + 12], hours)
    seconds = 3600 * hours + 60 * _group(groups, "minute") + _group(groups, "second")
    zone = 3600 * _group(groups, "zone_hours") + 60 * _group(groups, "zone_minutes")
    zone = np.where(matches(_lower_group(groups, "zone_sign"), "-"), -zone, zone)
    return np.where(seconds <= DAY, seconds - zone, np.nan)


def cycle_features(seconds: np.ndarray, cycles: list[str]) -> list[np.ndarray]:
    """Returns a sine and a cosine for each cycle, so that December is next to January."""
    features = []
    for cycle in cycles:
        angle = 2 * np.pi * (seconds % CYCLES[cycle]) / CYCLES[cycle]
        features += [np.sin(angle), np.cos(angle)]
    return features
