"""What Onward raises. Each message says what is wrong, with the values, and how to repair it."""

import difflib
from collections.abc import Iterable


class OnwardError(Exception):
    """A failure that its message explains in full, so the command line prints no traceback."""

    exit_code = 1


class UsageError(OnwardError, ValueError):
    """A bad argument, config or data set."""

    exit_code = 2

    def __init__(self, problem: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.problem = problem
        # The dotted name of the setting at fault, from which a config finds the file and line.
        self.key = key


class CheckpointError(OnwardError):
    """A checkpoint is damaged, or a run's files could not be written."""


class NonFiniteError(OnwardError):
    """Training met a loss or gradient that is NaN or infinite. The weights are those from before it."""


class Interrupted(SystemExit):
    """A signal or the time limit ended `fit`. Uncaught, it ends the program with the right exit code."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code
        self.reason = reason


def nearest(name: object, choices: Iterable[str]) -> str | None:
    """The choice that `name` is most likely a misspelling of."""
    matches = difflib.get_close_matches(str(name).lower(), list(choices), n=1, cutoff=0.65)
    return matches[0] if matches else None


def suggest(name: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them when none is near."""
    choices = list(choices)
    if match := nearest(name, choices):
        return f"Did you mean {match!r}?"
    return f"Choose from: {listing(choices, limit=20)}." if choices else "Remove it."


def listing(items: Iterable[object], limit: int = 8) -> str:
    """`a, b, c and 4 more`."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def sizes_near(size: int, parts: int) -> str:
    """`96 or 104`: the nearest sizes that divide into `parts`."""
    below = size - size % parts
    return " or ".join(str(each) for each in (below, below + parts) if each)


def brief(value: object, limit: int = 60) -> str:
    """A `repr` short enough for a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."
