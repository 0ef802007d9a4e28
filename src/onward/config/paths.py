"""Makes a config's paths absolute, and spells out its short forms, while it is known whose they are."""

import os
import posixpath
from pathlib import Path
from typing import Any

from onward.config.values import map_texts

FILE_KEYS = ("path", "labels", "masks")


class DataPath(str):
    """An absolute path that remembers how it was written."""

    written: str

    @classmethod
    def of(cls, absolute: str, written: str) -> str:
        if "://" in written or os.path.isabs(os.path.expanduser(written)):
            return absolute
        path = cls(absolute)
        path.written = written.replace("\\", "/")
        return path


def under_data_dir(values: dict[str, Any]) -> dict[str, Any]:
    data = values.get("data")
    if isinstance(data, dict) and isinstance(folder := data.get("dir"), str):
        moved = {"train": _moved(data["train"], folder)} if "train" in data else {}
        if isinstance(data.get("eval"), dict):
            moved["eval"] = {name: _moved(block, folder) for name, block in data["eval"].items()}
        values = values | {"data": data | moved}
    return map_texts(lambda _, text: str(text), values)  # type: ignore[no-any-return]


def _moved(block: Any, folder: str) -> Any:
    is_code = isinstance(block, dict) and "use" in block

    def move(key: object, text: str) -> str:
        written = getattr(text, "written", text)
        there = (
            posixpath.join(folder, written) if "://" in folder else os.path.normpath(f"{folder}/{written}")
        )
        if not is_code:
            return there if isinstance(text, DataPath) else text
        is_relative = key != "use" and not os.path.isabs(written)
        return there if is_relative and looks_like_a_path(written) and os.path.exists(there) else text

    return map_texts(move, block)


def looks_like_a_path(text: str) -> bool:
    """Nothing says which of a function's arguments are paths, so one counts if it looks it and exists."""
    return ("." in text or "/" in text) and any(map(str.isalnum, text)) and "\0" not in text


_CODE_KEYS = {
    ("model",),
    ("loss",),
    ("predict",),
    ("state",),
    ("context",),
    ("data", "preprocess"),
    ("data", "transform"),
}

# Patterns and names hold `/` and `.`, and are no paths even if such a file exists.
_NAME_KEYS = [
    *[(key,) for key in ("freeze", "train_only", "recompute", "l2", "precision", "targeted_dropout")],
    ("sharding",),
    ("compiler_options",),
    ("data", "ragged"),
    ("data", "split"),
    ("optimizer", "no_decay"),
    ("warm_start", "rename"),
    ("warm_start", "skip"),
]


class RateTable(dict[Any, Any]):
    """Rates by epoch. They make one schedule, so another table's entries don't mix in."""


class ShortForm(dict[str, Any]):
    """A file or an optimizer given by its bare name. It takes the place of code, and is no argument to it."""


def split_reference(reference: str) -> tuple[Path | str, str]:
    """`file.py:name` or `package.module:name`, as a path or a module's name, and the name inside it."""
    home, _, name = reference.rpartition(":")
    return (Path(home) if home.endswith(".py") else home), name


def anchor(value: Any, base: Path, path: tuple[str, ...] = ()) -> Any:
    """`value`, which stands at `path` in a file in the folder `base`."""
    if any(path[: len(key)] == key for key in _NAME_KEYS):
        return value
    if path == ("optimizer", "lr") and isinstance(value, dict) and all(str(n).isdecimal() for n in value):
        return RateTable(value)
    if path in {("warm_start", "source"), ("data", "dir"), ("checkpoint", "mirror")} and isinstance(
        value, str
    ):
        return absolute(value, base)
    if path == ("warm_start",) and isinstance(value, str):
        value = {"source": value}
    is_data = path == ("data", "train") or (len(path) == 3 and path[:2] == ("data", "eval"))
    is_code = path in _CODE_KEYS or (len(path) == 2 and path[0] == "callbacks")
    if isinstance(value, str) and path[-1:] != ("use",):
        if is_code or ((is_data or path == ("optimizer",)) and _names_code(value)):
            value = {"use": value}
        elif is_data:
            return ShortForm(path=DataPath.of(absolute(value, base), value))
        elif path == ("optimizer",):
            return ShortForm(name=value)
        elif path in {("checkpoint", "best"), ("early_stopping",)}:
            value = {"metric": value}
    if isinstance(value, dict):
        anchored = {name: anchor(item, base, (*path, str(name))) for name, item in value.items()}
        if is_data and "use" not in value and "path" in value:  # Its other options name columns, not files.
            return {
                n: DataPath.of(absolute(v, base), v) if n in FILE_KEYS and isinstance(v, str) else v
                for n, v in value.items()
            }
        return anchored
    if isinstance(value, list):
        return [anchor(item, base, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, str) and path[-1:] == ("use",):
        home, name = split_reference(value)
        return f"{absolute(str(home), base)}:{name}" if isinstance(home, Path) else value
    if isinstance(value, str) and path[-1:] != ("metric",) and _is_path(value, base):
        return DataPath.of(absolute(value, base), value)
    return value


def absolute(text: str, base: Path) -> str:
    if "://" in text:
        return text
    path = base / os.path.expanduser(text)  # Path.expanduser raises on an unknown user.
    if "\\" in text and not os.path.lexists(path):  # Written on Windows.
        path = base / text.replace("\\", "/")
    # Dropping `x/..` is wrong where x is a link.
    return os.path.realpath(path) if ".." in path.parts else os.path.normpath(path)


def _names_code(text: str) -> bool:
    home, name = split_reference(text)
    return (
        bool(home)
        and all(part.isidentifier() for part in name.split("."))
        and not name.endswith((".npz", ".npy"))
    )


def _is_path(text: str, base: Path) -> bool:
    return looks_like_a_path(text) and os.path.exists(base / text)  # Path.exists raises on long text.
