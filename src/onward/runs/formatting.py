"""Numbers and names as people read them."""

import re
from collections.abc import Mapping, Sequence


def format_metrics(metrics: Mapping[str, float]) -> str:
    shown = {name: value for name, value in metrics.items() if name not in ("step", "epoch")}
    return "  ".join(
        f"{name} {format_value(value)}" for name, value in shown.items() if not name.startswith("perf/")
    )


def format_value(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def format_seconds(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}" if hours else f"{minutes}:{whole_seconds:02}"


def format_facts(facts: Mapping[str, str]) -> str:
    width = max(map(len, facts))
    below = "\n" + " " * (width + 2)
    return "\n".join(f"{name:<{width}}  " + value.replace("\n", below) for name, value in facts.items())


def format_table(rows: Sequence[Mapping[str, float]]) -> str:
    columns = [[name, *(format_value(row[name]) for row in rows)] for name in rows[0]]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line) for line in zip(*padded, strict=True))


def printable(text: str) -> str:
    """Spells out control characters, so that a name from the user can't command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
