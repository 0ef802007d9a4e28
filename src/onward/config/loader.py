"""One checked config from a file, the files that it extends, and overrides."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.config.document import MAX_DEPTH, parse_yaml, read_document
from onward.config.interpolation import without_interpolation
from onward.config.paths import (
    FILE_KEYS,
    RateTable,
    ShortForm,
    absolute,
    anchor,
    data_path,
    outside_phases,
    under_data_dir,
)
from onward.config.schema import Config
from onward.config.values import children, map_texts
from onward.data.settings import Split, Workers
from onward.engine.settings import L2, LoraSettings, Precision, Sharding
from onward.errors import UsageError
from onward.optim.settings import Clip, ScheduleSettings, TargetedDropout
from onward.settings import Settings, describe
from onward.train.settings import GenerateSettings

MAX_FILES = 64

_OVERRIDE = re.compile(r"([\w-]+(?:\.[\w-]+)*)=(.*)", re.DOTALL)

# These blocks have short forms, which must be spelt out before a key can be added to them.
_BLOCKS: dict[tuple[str, ...], type[Settings]] = {
    ("data", "split"): Split,
    ("data", "workers"): Workers,
    ("l2",): L2,
    ("lora",): LoraSettings,
    ("generate",): GenerateSettings,
    ("sharding",): Sharding,
    ("precision",): Precision,
    ("targeted_dropout",): TargetedDropout,
    ("optimizer", "schedule"): ScheduleSettings,
    ("optimizer", "clip"): Clip,
}


@dataclass
class Draft:
    """A config's values before they are checked, and where each was set.

    Attributes:
        name: What messages call the config, where no line is known.
        values: The merged values.
        origins: For each dotted key, the file and line that last set it, or "command line".
        files: The files that were read, each after those that it extends.
    """

    name: str
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)

    def check(self) -> Config:
        """Returns the checked config, or raises a `UsageError` that names the file and line."""
        self.values = under_data_dir(self.values)
        with self.blaming():
            return Config.parse(self.values)

    @contextlib.contextmanager
    def blaming(self, under_data: Collection[str] = ()) -> Iterator[None]:
        """Adds the file and line to any `UsageError` within the block that names a key.

        Args:
            under_data: The keys of `data` that an error may name without the leading `data.`.
        """
        try:
            yield
        except UsageError as error:
            if not error.key:
                raise
            key = f"data.{error.key}" if error.key.partition(".")[0] in under_data else error.key
            located = UsageError(f"{self._origin_of(key)}: {key}: {error.problem}")
            raise located.with_traceback(error.__traceback__) from None

    def _origin_of(self, key: str) -> str:
        """Returns where `key` was set, or else the nearest block around it."""
        while key not in self.origins and "." in key:
            key = key.rpartition(".")[0]
        return self.origins.get(key, self.name)

    def override(self, overrides: Sequence[str]) -> None:
        """Applies each `key.path=value`. The value is YAML, and a path in it is relative to here."""
        origin = "command line"
        seen = set()
        for override in overrides:
            match = _OVERRIDE.fullmatch(override)
            if not match or match[1].count(".") >= MAX_DEPTH:
                repair = "Write key=value, in quotes if it has a space: optimizer.lr=1e-3 'duration=5 epochs'"
                raise UsageError(f"{override!r} isn't an override. {repair}")
            key, text = match.groups()
            if key in seen:
                raise UsageError(f"{origin}: {key}: given twice. Remove one.")
            seen.add(key)
            self.assign(key, parse_yaml(text, f"{origin}: {key}").values, None, origin)

    def assign(self, key: str, value: object, base: Path | None, origin: str) -> None:
        """Merges one value into the config.

        Args:
            key: Its dotted key.
            value: The value.
            base: The folder that its relative paths start from. None is the working folder.
            origin: Where it was written, for error messages.
        """
        path = tuple(key.split("."))
        folder = base or Path.cwd()
        value = without_interpolation(value, key, folder, lambda _: origin)
        is_file = path[0] == "data" and path[-1] in FILE_KEYS and "use" not in _get(self.values, path[:-1])
        if is_file and isinstance(value, str):
            value = data_path(value, folder)
        else:
            value = anchor(value, folder, self._as_written(path))
        if base is None:  # A file that is here is meant, wherever the other data is.
            value = map_texts(lambda _, text: str(text) if os.path.exists(text) else text, value)
        with self.blaming():
            new_keys = [".".join(path[:n]) for n in range(1, len(path)) if not _get(self.values, path[:n])]
            self.origins |= dict.fromkeys([*new_keys, *_keys_in(value, key)], origin)
            self.values = _assign(self.values, path, value)

    def _as_written(self, path: tuple[str, ...]) -> tuple[str, ...]:
        """A data function's argument that is called `mix` holds no datasets."""
        for place, name in enumerate(path):
            if name == "mix" and "use" in _get(self.values, path[:place]):
                return (*path[:place], "arguments", *path[place:])
        return path


def _keys_in(value: object, key: str) -> Iterator[str]:
    yield key
    for name, item in children(value):
        yield from _keys_in(item, f"{key}.{name}")


def split_arguments(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Sorts a command's arguments into config files and overrides. A folder stands for its `config.yaml`."""
    configs: list[Path] = []
    overrides: list[str] = []
    for argument in arguments:
        # A stray word after an override is taken for a broken one.
        is_stray_word = bool(overrides) and argument.isalpha()
        if os.path.isdir(argument):
            configs.append(Path(argument, "config.yaml"))
        elif not os.path.exists(argument) and (_OVERRIDE.fullmatch(argument) or is_stray_word):
            overrides.append(argument)
        else:
            configs.append(Path(argument))
    return configs, overrides


def read_config(path: Path) -> Draft:
    """Reads a config file, merged over the files that it extends."""
    draft = Draft(str(path))
    _include(draft, path, str(path), chain={})
    return draft


def read_stored_config(path: Path) -> Draft:
    """Reads a run's own config. It extends no other, and any `${` in it is text."""
    document = read_document(path, str(path), expected="`key: value` lines")
    origins = {key: f"{path}, line {line}" for key, line in document.lines.items()}
    values = anchor(document.values, path.absolute().parent)
    return Draft(str(path), values, origins, [Path(os.path.realpath(path))])


def _include(draft: Draft, path: Path, shown: str, chain: dict[Path, str]) -> None:
    """Lays the files that `path` extends, and then `path` itself, over the draft."""
    resolved = Path(os.path.realpath(path))
    if resolved in chain:
        cycle = " -> ".join([*chain.values(), shown])
        raise UsageError(f"{draft.name}: extends: these files form a cycle: {cycle}. Remove one `extends`.")
    if resolved in draft.files:
        return  # A base that two parents share must not undo what the first one changed.
    if len(chain) + len(draft.files) >= MAX_FILES:
        raise UsageError(
            f"{draft.name}: extends: more than {MAX_FILES} files are included, which is the limit for a "
            "config. Merge some of them."
        )
    document = read_document(path, shown, expected="`key: value` lines")
    base = path.absolute().parent
    origins = {key: f"{shown}, line {line}" for key, line in document.lines.items()}
    values = without_interpolation(document.values, "", base, lambda key: origins.get(key, shown))

    parents = values.pop("extends", None) or []
    if not isinstance(parents, list):
        parents = [parents]
    for parent in parents:
        where = f"{shown}, line {document.lines.get('extends', 1)}: extends"
        if not isinstance(parent, str):
            problem = f"expected a file's path or a list of them, but got {describe(parent)}."
            raise UsageError(f"{where}: {problem}")
        parent_path = Path(absolute(parent, base))
        if not os.path.isfile(parent_path):
            raise UsageError(f"{where}: {parent_path} doesn't exist. Give its path relative to {shown}.")
        _include(draft, parent_path, os.path.relpath(parent_path), chain | {resolved: shown})

    draft.files.append(resolved)
    draft.values = _merge(draft.values, anchor(values, base))
    draft.origins |= origins


def _merge(old: object, new: object, path: tuple[str, ...] = ()) -> Any:
    """Mappings merge, and anything else replaces. Arguments belong to their code, and leave with it."""
    old = _spelt_out(old, path)
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    replaces = isinstance(new, RateTable) or (isinstance(new, ShortForm) and ("use" in old or "mix" in old))
    changes_code = "use" in new and new["use"] != old.get("use")
    if replaces or changes_code:
        return dict(new)
    return old | {name: _merge(old.get(name), value, (*path, name)) for name, value in new.items()}


def _spelt_out(value: object, path: tuple[str, ...]) -> object:
    """Returns a short form, such as `schedule: cosine`, as the block that it stands for."""
    path = outside_phases(path)
    if path not in _BLOCKS:
        return value
    return _BLOCKS[path].expand(value) if value else None


def _get(values: object, path: tuple[str, ...]) -> Any:
    for name in path:
        values = values.get(name, {}) if isinstance(values, dict) else {}
    return values or {}


def _assign(values: object, path: tuple[str, ...], value: object, depth: int = 0) -> Any:
    """Returns a copy of `values`, which stands at `path[:depth]`, with `value` merged in at `path`."""
    if depth == len(path):
        return _merge(values, value, path)
    key = ".".join(path)
    name = path[depth]
    values = _spelt_out(values, path[:depth])
    if isinstance(values, list):
        if not name.isdecimal() or int(name) >= len(values):
            raise UsageError(
                f"{name!r} isn't a valid index for a list of length {len(values)}. Indices start at 0.", key
            )
        items = list(values)
        items[int(name)] = _assign(items[int(name)], path, value, depth + 1)
        return items
    if values is not None and not isinstance(values, dict):
        raise UsageError(f"{describe(values)} has no key {name!r}. Override the whole value.", key)
    block = values or {}
    entry = int(name) if name.isdecimal() and int(name) in block else name
    return block | {entry: _assign(block.get(entry), path, value, depth + 1)}
