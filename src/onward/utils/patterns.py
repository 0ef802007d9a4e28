"""Globs over `/`-joined paths: how settings name weights and submodules."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Annotated

import pydantic

from onward.errors import UsageError, listing, nearest
from onward.settings import as_list

Patterns = Annotated[list[str], pydantic.BeforeValidator(as_list)]


def matches(pattern: str, name: str) -> bool:
    """`*` also crosses a `/`, and a pattern that names a module covers everything in it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")


def select(patterns: Iterable[str], names: Collection[str], key: str, kind: str = "weight") -> set[str]:
    """The names that any of the patterns matches. A pattern that matches none is an error."""
    selected = set()
    for pattern in patterns:
        if not (found := {name for name in names if matches(pattern, name)}):
            raise no_match(pattern, names, key, kind)
        selected |= found
    return selected


def no_match(pattern: str, names: Collection[str], key: str, kind: str) -> UsageError:
    if not names:
        return UsageError(f"{pattern!r} matches no {kind}: there is none. Remove the setting.", key)
    near = nearest(pattern.strip("*").replace(".", "/"), sorted({*names, *modules_of(names)}))
    guess = f" Did you mean {near!r}?" if near else ""
    return UsageError(f"{pattern!r} matches no {kind}.{guess} There are: {listing(names, 20)}.", key)


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def is_within(name: str, module: str) -> bool:
    return not module or name.startswith(f"{module}/")


def modules_of(names: Iterable[str]) -> list[str]:
    """Every path that leads to one of the names, outer ones first."""
    return list(dict.fromkeys(name[:i] for name in names for i, mark in enumerate(name) if mark == "/"))
