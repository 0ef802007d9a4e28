"""What a search chooses from: ranges such as `1e-4..1e-1:log`, and choices with commas between them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onward.errors import UsageError
from onward.tools.sweep import REPEAT_KEYS, Trial, combine, split_overrides

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})(:log)?( +[a-z]+)?", re.ASCII)
_LIKE_A_RANGE = re.compile(r"-?\.?\d[\d.eE+-]*\.\.[^/]*")
_EXAMPLES = "0.0..0.5, 32..256 or 1e-4..1e-1:log"
_DIGITS = 3  # Rounded values make short folder names, and don't depend on a machine's last bit.
_LARGEST = 1e15  # Optuna keeps whole numbers as floats.


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. They are whole if both ends are."""

    low: float
    high: float
    log: bool
    unit: str  # What follows the number, as in `5 epochs`.

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def spell(self, value: float) -> str:
        """Returns a number from the range as an override's value, rounded to a few digits."""
        if self.is_whole:
            return f"{value}{self.unit}"
        # A narrow range such as 0.999..0.9999 needs the digits that its ends share, too.
        shared = math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))
        rounded = float(f"{value:.{_DIGITS + max(0, round(shared))}g}")
        return f"{float(min(max(rounded, self.low), self.high))}{self.unit}"


def looks_like_a_range(text: str) -> bool:
    """Whether a value begins with a number and two dots."""
    return _LIKE_A_RANGE.fullmatch(text.strip()) is not None


def parse_range(key: str, text: str) -> Range:
    """Reads a range, or raises a `UsageError` that shows how to write one."""
    match = _RANGE.fullmatch(text.strip())
    if not match:
        raise UsageError(f"{key}={text}: this isn't a range. Write it like {_EXAMPLES}.")
    if max(abs(float(end)) for end in match.group(1, 2)) > _LARGEST:
        raise UsageError(f"{key}={text}: a range must lie between -{_LARGEST:g} and {_LARGEST:g}.")
    low, high = (int(end) if end.lstrip("-").isdecimal() else float(end) for end in match.group(1, 2))
    found = Range(low, high, log=bool(match[3]), unit=match[4] or "")
    if low >= high:
        raise UsageError(f"{key}={text}: the first number must be less than the second.")
    if found.log and low <= 0:
        raise UsageError(
            f"{key}={text}: a logarithmic range must lie above 0. Raise its start, or remove :log."
        )
    if found.is_whole and (low, high) == (0, 1):
        repair = "Write 0.0..1.0 for all the numbers between them, or 0,1 for those two."
        raise UsageError(f"{key}={text}: this range has only the whole numbers 0 and 1. {repair}")
    return found


@dataclass(frozen=True)
class Space:
    """The overrides of a search.

    Attributes:
        fixed: The overrides that every trial has.
        searched: By key, a range or the choices.
        repeats: Each combination of seed and fold that a trial is trained with. There is at least one.
    """

    fixed: list[str]
    searched: dict[str, Range | list[str]]
    repeats: list[dict[str, str]]

    @classmethod
    def parse(cls, overrides: Sequence[str]) -> "Space":
        """Sorts a command's overrides.

        Raises:
            UsageError: A range is malformed, a key is repeated, or nothing is left to search.
        """
        singles, lists = split_overrides(overrides)
        fixed = []
        searched: dict[str, Range | list[str]] = {}
        for key, values in lists.items():
            if any(map(looks_like_a_range, values)):
                raise UsageError(f"{key}: give either one range, or choices with commas between them.")
            if key not in REPEAT_KEYS:
                searched[key] = values
        for override in singles:
            key, _, text = override.partition("=")
            if key in REPEAT_KEYS or not looks_like_a_range(text):
                fixed.append(override)
            elif key in searched:
                raise UsageError(f"{key}: given twice. Remove one.")
            else:
                searched[key] = parse_range(key, text)
        if not searched:
            repair = (
                "Give a key a range or several choices, as in optimizer.lr=1e-4..1e-1:log. "
                "To sweep over seeds or folds alone, remove --trials."
            )
            raise UsageError(f"There is nothing to search. {repair}")
        repeats = combine({key: values for key, values in lists.items() if key in REPEAT_KEYS})
        # The keys are sorted, so that their order in the command changes no trial.
        return cls(fixed, dict(sorted(searched.items())), repeats)

    def runs_of(self, settings: Mapping[str, str]) -> list[Trial]:
        """Returns a run of these settings for each seed and fold."""
        return [Trial.of(self.fixed, {**settings, **repeat}) for repeat in self.repeats]

    def corners(self) -> list[Trial]:
        """Returns a few runs that hold every choice, seed and fold, and both ends of every range."""
        values = {
            key: [each.spell(each.low), each.spell(each.high)] if isinstance(each, Range) else each
            for key, each in self.searched.items()
        }
        first = {key: each[0] for key, each in values.items()}
        others = [first | {key: value} for key, each in values.items() for value in each[1:]]
        return self.runs_of(first) + [self.runs_of(settings)[0] for settings in others]
