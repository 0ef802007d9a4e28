"""Lengths and periods, written as `500 steps`, `10 epochs` or `5 minutes`."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic

from onward.errors import UsageError, nearest
from onward.settings import describe

Unit = Literal["step", "epoch", "second"]

# By the word for it: what a unit counts, and how many of those it is.
_UNITS: dict[str, tuple[Unit, int]] = {
    "step": ("step", 1),
    "epoch": ("epoch", 1),
    "second": ("second", 1),
    "minute": ("second", 60),
    "hour": ("second", 3600),
    "day": ("second", 86400),
}
_ABBREVIATIONS = {"": "step", "s": "second", "sec": "second", "min": "minute", "h": "hour"}
_EXAMPLES = {"step": "'500 steps'", "epoch": "'10 epochs'", "second": "'5 minutes'"}
_FORM = re.compile(r"(-?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")


@dataclass(frozen=True)
class Span:
    """An amount of training. `word` is the unit as it was written, in the singular."""

    amount: float
    word: str

    @property
    def seconds(self) -> float | None:
        """The length in seconds, or None if it counts steps or epochs."""
        unit, factor = _UNITS[self.word]
        return self.amount * factor if unit == "second" else None

    def steps(self, steps_per_epoch: int) -> int:
        """Returns the length in steps. A fraction of an epoch goes to the nearest step, and at least one."""
        steps_per_unit = {"step": 1, "epoch": steps_per_epoch}
        return max(1, round(self.amount * steps_per_unit[self.word]))

    def __str__(self) -> str:
        plural = "" if self.amount == 1 else "s"
        return f"{self.amount:.15g} {self.word}{plural}"


@dataclass(frozen=True)
class Horizon:
    """What `fit` knows of a run's length. In the user's own loop, both fields are None."""

    steps_per_epoch: int | None = None
    total_steps: int | None = None

    def steps(self, span: Span | None, key: str) -> int:
        """Returns a span's length in steps, or 0 without a span.

        Raises:
            UsageError: If the span counts epochs of unknown length. The error names the setting `key`.
        """
        if span is None:
            return 0
        if span.word == "epoch" and self.steps_per_epoch is None:
            raise UsageError(
                "this setting is given in epochs, but only `fit` knows the length of an epoch. "
                "With Trainer.step, give it in steps.",
                key,
            )
        return span.steps(self.steps_per_epoch or 1)


def parse_span(value: object, *units: Unit) -> Span:
    """Reads a span such as `10 epochs`. A bare number counts steps.

    Raises:
        UsageError: If `value` isn't a positive amount of one of the `units`.
    """
    repair = f"Write it like {' or '.join(_EXAMPLES[unit] for unit in units)}."
    readable = isinstance(value, str | numbers.Real | Span)
    match = _FORM.fullmatch(str(value).strip().lower()) if readable else None
    if not match:
        raise UsageError(f"expected a number and a unit, but got {describe(value)}. {repair}")
    amount = float(match[1])
    written = match[2]
    singular = written if written == "s" else written.removesuffix("s")
    word = _ABBREVIATIONS.get(singular, singular)
    if word not in _UNITS:
        near = nearest(word, _UNITS)
        hint = f"Did you mean {near}s?" if near else repair
        raise UsageError(f"{value!r} has an unknown unit. {hint}")
    if _UNITS[word][0] not in units:
        raise UsageError(f"{value!r} is in {word}s, which this setting doesn't accept. {repair}")
    if not 0 < amount < math.inf or (word == "step" and amount % 1):
        kind = "whole number" if word == "step" else "number"
        raise UsageError(f"{value!r} isn't a positive {kind}. {repair}")
    return Span(amount, word)


def _reader(*units: Unit) -> pydantic.PlainValidator:
    return pydantic.PlainValidator(lambda value: parse_span(value, *units))


def _zero_as_none(value: object) -> object:
    return None if re.fullmatch(r"0(\.0*)?( *(step|epoch)s?)?", str(value)) else value


_AS_TEXT = pydantic.PlainSerializer(str)

# Whatever is logged follows steps and never the clock, so that every run of a config logs the same rows.
Period = Annotated[Span, _reader("step", "epoch"), _AS_TEXT]
PeriodOrZero = Annotated[Period | None, pydantic.BeforeValidator(_zero_as_none)]
PeriodOrTime = Annotated[Span, _reader("step", "epoch", "second"), _AS_TEXT]
Time = Annotated[Span, _reader("second"), _AS_TEXT]
