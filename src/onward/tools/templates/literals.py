"""Spells values for the generated YAML and Python, so that the user's text always stays text."""

import math
import re

import numpy as np

_PLAIN_TEXT = re.compile(r"[A-Za-z_/][\w./-]*|model\.py:\w+", re.ASCII)
_YAML_WORDS = re.compile(r"true|false|null|yes|no|on|off|[_\d.]+", re.IGNORECASE)
_LINE_WIDTH = 80
_SIGNIFICANT_DIGITS = 3


def quoted(text: str) -> str:
    """Returns `text` in double quotes, with escapes that mean the same in YAML and in Python."""
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    characters = (each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
    return f'"{"".join(characters)}"'


def as_yaml(value: object) -> str:
    """Spells a text, a number, or a list or dict of them, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if not isinstance(value, str):
        return str(value)
    value = value.replace("${", "\\${")  # A config would refuse it as an interpolation.
    is_plain = _PLAIN_TEXT.fullmatch(value) and not _YAML_WORDS.fullmatch(value)
    return value if is_plain else quoted(value)


def as_python(value: object) -> str:
    """Spells a text, a number or a list of them. A long list takes several lines."""
    if not isinstance(value, list):
        return quoted(value) if isinstance(value, str) else repr(value)
    lines = [""]
    for item in map(as_python, value):
        if lines[-1] and len(lines[-1] + item) > _LINE_WIDTH:
            lines.append("")
        lines[-1] += f"{item}, "
    if len(lines) == 1:
        return f"[{lines[0].removesuffix(', ')}]"
    return "[\n" + "".join(f"    {line.rstrip()}\n" for line in lines) + "]"


def scale_of(values: np.ndarray) -> dict[str, str]:
    """Returns Python code for the `mean` and `std` of each column of `values`, rounded to be readable."""
    means = []
    stds = []
    for column in values.reshape(len(values), -1).T:
        std = float(column.std(dtype=np.float64)) if column.min() < column.max() else 1.0
        decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(std))
        means.append(round(float(column.mean(dtype=np.float64)), decimals))
        stds.append(round(std, decimals))
    if len(means) == 1:
        return {"mean": as_python(means[0]), "std": as_python(stds[0])}
    return {"mean": f"np.array({as_python(means)})", "std": f"np.array({as_python(stds)})"}
