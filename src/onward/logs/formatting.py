"""Numbers and names as people read them."""

import re
from collections.abc import Mapping, Sequence

_SI_PREFIXES = ("", "k", "M", "G", "T", "P")


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Returns names and values on one line, without the step, the epoch and the `perf/` figures."""
    names = [name for name in metrics if name not in ("step", "epoch") and not name.startswith("perf/")]
    return "  ".join(f"{name} {format_value(metrics[name])}" for name in names)


def format_value(value: float) -> str:
    """Returns four significant digits, or the whole number from ten thousand up to a billion."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def format_seconds(seconds: float) -> str:
    """Returns a duration as `2:05` or `1:02:05`."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}" if hours else f"{minutes}:{whole_seconds:02}"


def format_facts(facts: Mapping[str, str]) -> str:
    """Returns names and their values in two columns. A value may have several lines."""
    width = max(map(len, facts))
    below = "\n" + " " * (width + 2)
    return "\n".join(f"{name:<{width}}  " + value.replace("\n", below) for name, value in facts.items())


def format_amount(amount: float, unit: str) -> str:
    """Returns an amount with an SI prefix, such as `1.5 GFLOP` or `24 MB`."""
    amount = float(f"{amount:.3g}")
    for power in range(len(_SI_PREFIXES)):
        if amount < 1000 ** (power + 1):
            break
    return f"{amount / 1000**power:.3g} {_SI_PREFIXES[power]}{unit}"


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns aligned columns, with numbers to the right and text to the left. A row may lack a column."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        cells = [" ".join(text.splitlines()) for text in (name, *map(_cell, values))]
        pad = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return format_value(value)
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def natural_order(name: str) -> str:
    """Returns a sort key that puts `layers/2` before `layers/10`, and `0.01` before `0.1`."""
    return re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(12), name)


def printable(text: str) -> str:
    """Spells out control characters, so that a name from the user can't command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
