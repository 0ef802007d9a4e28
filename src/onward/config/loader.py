"""One checked config from a file, the files that it extends, and overrides."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.config.document import MAX_DEPTH, parse_yaml, read_document
from onward.config.paths import FILE_KEYS, DataPath, RateTable, ShortForm, absolute, anchor, under_data_dir
from onward.config.schema import Config
from onward.config.values import map_texts
from onward.data.settings import Split, Workers
from onward.engine.settings import L2, Precision, Sharding
from onward.errors import UsageError
from onward.optim.settings import Clip, ScheduleSettings, TargetedDropout
from onward.settings import Settings, describe

MAX_FILES = 64

_OVERRIDE = re.compile(r"([\w-]+(?:\.[\w-]+)*)=(.*)", re.DOTALL)

_BLOCKS: dict[tuple[str, ...], type[Settings]] = {
    ("data", "split"): Split,
    ("data", "workers"): Workers,
    ("l2",): L2,
    ("sharding",): Sharding,
    ("precision",): Precision,
    ("targeted_dropout",): TargetedDropout,
    ("optimizer", "schedule"): ScheduleSettings,
    ("optimizer", "clip"): Clip,
}


@dataclass
class Draft:
    """Values not yet checked, and where each key was last set."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def check(self) -> Config:
        self.values = under_data_dir(self.values)
        with self.blaming():
            return Config.parse(self.values)

    @contextlib.contextmanager
    def blaming(self, under_data: Collection[str] = ()) -> Iterator[None]:
        """Adds the file and line to any error that names a key, which may leave out a leading `data.`."""
        try:
            yield
        except UsageError as error:
            if not error.key:
                raise
            key = f"data.{error.key}" if error.key.partition(".")[0] in under_data else error.key
            parts = key.split(".")
            enclosing = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
            origin = next((self.origins[name] for name in enclosing if name in self.origins), self.name)
            raise UsageError(f"{origin}: {key}: {error.problem}").with_traceback(
                error.__traceback__
            ) from None

    def override(self, overrides: Sequence[str]) -> None:
        """Applies each `key.path=value`. The value is YAML, and a path in it is relative to here."""
        seen = set()
        for override in overrides:
            match, origin = _OVERRIDE.fullmatch(override), "command line"
            if not match or match[1].count(".") >= MAX_DEPTH:
                repair = "Write key=value, in quotes if it has a space: optimizer.lr=1e-3 'duration=5 epochs'"
                raise UsageError(f"{override!r} isn't an override. {repair}")
            key = match[1]
            if key in seen:
                raise UsageError(f"{origin}: {key}: given twice. Remove one.")
            seen.add(key)
            self.assign(key, parse_yaml(match[2], f"{origin}: {key}").values, None, origin)

    def assign(self, key: str, value: Any, base: Path | None, origin: str) -> None:
        """Paths in `value` are relative to `base`, or to the working folder."""
        path, folder = tuple(key.split(".")), base or Path.cwd()
        is_file = path[0] == "data" and path[-1] in FILE_KEYS and "use" not in _get(self.values, path[:-1])
        if is_file and isinstance(value, str):
            value = DataPath.of(absolute(value, folder), value)
        else:
            value = anchor(value, folder, path)
        if base is None:  # A file that is here is meant, wherever the other data is.
            value = map_texts(lambda _, text: str(text) if os.path.exists(text) else text, value)
        with self.blaming():
            new_keys = [".".join(path[:n]) for n in range(1, len(path)) if not _get(self.values, path[:n])]
            self.origins |= dict.fromkeys([*new_keys, *_keys_in(value, key)], origin)
            self.values = _assign(self.values, path, value, key)


def _keys_in(value: Any, key: str) -> Iterator[str]:
    yield key
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys_in(item, f"{key}.{name}")


def split_arguments(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Tells config files from overrides. A stray word after an override is taken for a broken one."""
    configs: list[Path] = []
    overrides: list[str] = []
    for argument in arguments:
        if not os.path.exists(argument) and (
            _OVERRIDE.fullmatch(argument) or (overrides and argument.isalpha())
        ):
            overrides.append(argument)
        else:
            configs.append(Path(argument, "config.yaml") if os.path.isdir(argument) else Path(argument))
    return configs, overrides


def read_config(path: Path) -> Draft:
    draft = Draft(str(path))
    _include(draft, path, str(path), chain={})
    return draft


def _include(draft: Draft, path: Path, shown: str, chain: dict[Path, str]) -> None:
    """Lays the files that `path` extends, and then `path` itself, over the draft."""
    resolved, base = Path(os.path.realpath(path)), path.absolute().parent
    if resolved in chain:
        cycle = " -> ".join([*chain.values(), shown])
        raise UsageError(f"{draft.name}: extends: these files form a cycle: {cycle}. Remove one `extends`.")
    if resolved in draft.files:
        return  # A base that two parents share must not undo what the first one changed.
    if len(chain) + len(draft.files) >= MAX_FILES:
        raise UsageError(f"{draft.name}: extends: more than {MAX_FILES} files, a config's limit. Merge some.")
    document = read_document(path, shown)
    values = {} if document.values is None else document.values
    if not isinstance(values, dict):
        raise UsageError(f"{shown}: expected `key: value` lines, but got {describe(values)}.")

    parents = values.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        where = f"{shown}, line {document.lines.get('extends', 1)}: extends"
        if not isinstance(parent, str):
            raise UsageError(
                f"{where}: expected a file's path or a list of them, but got {describe(parent)}."
            )
        parent_path = Path(absolute(parent, base))
        if not os.path.isfile(parent_path):
            raise UsageError(f"{where}: {parent_path} doesn't exist. Give its path relative to {shown}.")
        _include(draft, parent_path, os.path.relpath(parent_path), chain | {resolved: shown})

    draft.files.append(resolved)
    draft.values = _merge(draft.values, anchor(values, base))
    draft.origins |= {key: f"{shown}, line {line}" for key, line in document.lines.items()}


def _merge(old: Any, new: Any, path: tuple[Any, ...] = ()) -> Any:
    """Mappings merge, and anything else replaces. Arguments belong to their code, and leave with it."""
    old = _spelt_out(old, path)
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    replaces = isinstance(new, RateTable) or (isinstance(new, ShortForm) and "use" in old)
    if replaces or new.get("use", old.get("use")) != old.get("use"):
        return dict(new)
    return old | {name: _merge(old.get(name), value, (*path, name)) for name, value in new.items()}


def _spelt_out(value: Any, path: tuple[Any, ...]) -> Any:
    """`schedule: cosine` as the block that it stands for, so that a key can be added to it."""
    if path not in _BLOCKS:
        return value
    return _BLOCKS[path].expand(value) if value else None


def _get(values: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        values = values.get(name, {}) if isinstance(values, dict) else {}
    return values or {}


def _assign(values: Any, path: tuple[str, ...], value: Any, key: str) -> Any:
    if not path:
        return _merge(values, value, tuple(key.split(".")))
    name, rest = path[0], path[1:]
    values = _spelt_out(values, tuple(key.split("."))[: -len(path)])
    if isinstance(values, list):
        if not name.isdecimal() or int(name) >= len(values):
            raise UsageError(f"{name!r} isn't a position in a list of {len(values)}. Count from 0.", key)
        return [_assign(item, rest, value, key) if i == int(name) else item for i, item in enumerate(values)]
    if values is not None and not isinstance(values, dict):
        raise UsageError(f"{describe(values)} has no key {name!r}. Override the whole value.", key)
    values = values or {}
    found: Any = int(name) if name.isdecimal() and int(name) in values else name
    return values | {found: _assign(values.get(found), rest, value, key)}
