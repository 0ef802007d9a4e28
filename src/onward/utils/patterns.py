"""Globs over `/`-joined paths: how settings name weights and submodules."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Annotated

import pydantic

from onward.errors import UsageError, listing, nearest
from onward.settings import as_list

Patterns = Annotated[list[str], pydantic.BeforeValidator(as_list)]
Aliases = Mapping[str, str]  # For each further path to a tied array or a shared module, the name it goes by.


def matches(pattern: str, name: str) -> bool:
    """Returns whether a glob matches a name.

    `*` also crosses a `/`, and a pattern that names a module covers everything in it.
    """
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('/')}/*")


def matching(pattern: str, names: Collection[str], aliases: Aliases | None = None) -> set[str]:
    """Returns the names that a glob matches, directly or by one of their aliases."""
    found = {name for name in names if matches(pattern, name)}
    return found | {
        name for alias, name in (aliases or {}).items() if name in names and matches(pattern, alias)
    }


def select(
    patterns: Iterable[str],
    names: Collection[str],
    key: str,
    kind: str = "weight",
    aliases: Aliases | None = None,
) -> set[str]:
    """Returns the names that any of the patterns matches.

    Args:
        patterns: The globs.
        names: The names to choose from.
        key: The setting that the patterns come from, for the error message.
        kind: What the names stand for, for the error message.
        aliases: The further names of what is tied.

    Raises:
        UsageError: If a pattern matches no name.
    """
    selected = set()
    for pattern in patterns:
        found = matching(pattern, names, aliases)
        if not found:
            raise no_match(pattern, names, key, kind)
        selected |= found
    return selected


def no_match(pattern: str, names: Collection[str], key: str, kind: str) -> UsageError:
    """Returns the error for a pattern that matches none of the names, with a guess at what was meant."""
    if not names:
        return UsageError(f"{pattern!r} matches no {kind}, because there are none. Remove the setting.", key)
    near = nearest(pattern.strip("*").replace(".", "/"), sorted({*names, *modules_of(names)}))
    guess = f" Did you mean {near!r}?" if near else ""
    return UsageError(f"{pattern!r} matches no {kind}.{guess} Available names: {listing(names, 20)}.", key)


def parent_of(name: str) -> str:
    """Returns `encoder/dense` for `encoder/dense/kernel`."""
    return name.rpartition("/")[0]


def leaf_name(name: str) -> str:
    """Returns `kernel` for `encoder/dense/kernel`."""
    return name.rpartition("/")[2]


def is_within(name: str, module: str) -> bool:
    """Returns whether `name` lies below the path `module`. Everything lies below the empty path."""
    return not module or name.startswith(f"{module}/")


def modules_of(names: Iterable[str]) -> list[str]:
    """Returns every path that leads to one of the names, outer ones first."""
    paths = []
    for name in names:
        paths += [name[:end] for end, character in enumerate(name) if character == "/"]
    return list(dict.fromkeys(paths))
