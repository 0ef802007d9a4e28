"""Refuses `${...}`, which other tools fill in, so that it is never taken for text by mistake."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.config.values import children
from onward.errors import UsageError

REPAIR = (
    "Onward doesn't fill in ${...}. Write the value itself, or reuse one with a YAML anchor, as in "
    "`seed: &seed 3` and `tag: *seed`. To use an environment variable, pass it on the command line, as in "
    'key="$VARIABLE". If you mean these very characters, write \\${ instead.'
)

_INTERPOLATION = re.compile(r"(?<!\\)\$\{[^}]*\}")


def without_interpolation(values: object, key: str, base: Path, origin_of: Callable[[str], str]) -> Any:
    """Returns `values` with each escaped `\\${` as plain text.

    Args:
        values: What the user wrote.
        key: The dotted key that they were written under, or "" for a whole config.
        base: The folder that their paths start from. The name of a file that exists is left as it is.
        origin_of: Returns where a dotted key was written, for the error.

    Raises:
        UsageError: A value has a `${...}` in it.
    """
    for path, text in _texts_and_keys(values, (key,) if key else ()):
        found = _INTERPOLATION.search(text)
        if found and not os.path.exists(base / text):
            name = ".".join(path)
            raise UsageError(f"{origin_of(name)}: {name}: it contains {found[0]}. {REPAIR}")
    return _unescaped(values)


def _texts_and_keys(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str):
        yield path, value
    for name, item in children(value):
        yield (*path, str(name)), str(name)
        yield from _texts_and_keys(item, (*path, str(name)))


def _unescaped(value: object) -> Any:
    if isinstance(value, dict):
        return type(value)({_unescaped(name): _unescaped(item) for name, item in value.items()})
    if isinstance(value, list):
        return list(map(_unescaped, value))
    return value.replace("\\${", "${") if isinstance(value, str) else value
