"""Makes a config's paths absolute, and spells out its short forms, while it is known whose they are."""

import os
from pathlib import Path
from typing import Any

from onward.config.imports import split_reference
from onward.config.values import map_texts
from onward.data.readers import remote
from onward.data.settings import PREPROCESS
from onward.utils.hub import HUB

FILE_KEYS = ("path", "labels", "masks")

_PATH_KEYS = {("warm_start", "source"), ("data", "dir"), ("checkpoint", "mirror")}
_CODE_KEYS = {
    *[(key,) for key in ("model", "loss", "predict", "state", "context")],
    ("data", "preprocess"),
    ("data", "transform"),
}

# Patterns and names hold `/` and `.`, and are no paths even if such a file exists.
_NAME_KEYS = [
    *[(key,) for key in ("freeze", "train_only", "recompute", "l2", "precision", "targeted_dropout")],
    ("unfreeze",),
    ("lora",),
    ("sharding",),
    ("compiler_options",),
    ("data", "ragged"),
    ("data", "split"),
    ("optimizer", "no_decay"),
    ("warm_start", "rename"),
    ("warm_start", "skip"),
]

# Text in place of one of these blocks stands for this key of it.
_MAIN_KEYS = {
    ("warm_start",): "source",
    ("checkpoint", "best"): "metric",
    ("early_stopping",): "metric",
    ("plateau",): "metric",
}


class DataPath(str):
    """An absolute path that remembers the relative one it was written as, so that `data.dir` can move it."""

    written: str

    @classmethod
    def of(cls, absolute: str, written: str) -> str:
        """Returns `absolute`, as a `DataPath` if `written` is a relative path."""
        if "://" in written or os.path.isabs(os.path.expanduser(written)):
            return absolute
        path = cls(absolute)
        path.written = written.replace("\\", "/")
        return path


class RateTable(dict[Any, Any]):
    """Learning rates by epoch. They make one schedule, so another table's entries don't mix in."""


class ShortForm(dict[str, Any]):
    """A file, a model or an optimizer given by its bare name. It replaces code, and is no argument to it."""


def absolute(text: str, base: Path) -> str:
    """Returns the path `text`, which may be relative to `base`, as an absolute one. A URL stays as it is."""
    if "://" in text:
        return text
    path = base / os.path.expanduser(text)  # Path.expanduser raises on an unknown user.
    if "\\" in text and not os.path.lexists(path):  # It was written on Windows.
        path = base / text.replace("\\", "/")
    # Dropping `x/..` is wrong where x is a link.
    return os.path.realpath(path) if ".." in path.parts else os.path.normpath(path)


def data_path(text: str, base: Path) -> str:
    """Like `absolute`, for a path that `data.dir` may move later."""
    return DataPath.of(absolute(text, base), text)


def anchor(value: object, base: Path, path: tuple[str, ...] = ()) -> Any:
    """Returns `value` with its paths made absolute and its short forms spelt out.

    Args:
        value: A config, or a part of one.
        base: The folder that its relative paths start from.
        path: The keys that lead to `value` within the config.
    """
    path = outside_phases(path)
    if any(path[: len(key)] == key for key in _NAME_KEYS):
        return value
    if isinstance(value, str):
        return _anchor_text(value, base, path)
    if isinstance(value, list):
        return [anchor(item, base, (*path, str(index))) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if path == ("optimizer", "lr") and all(str(name).isdecimal() for name in value):
        return RateTable(value)
    if _is_data_set(path) and "use" not in value and "path" in value:
        # Its other options name columns, not files.
        files = [name for name in FILE_KEYS if isinstance(value.get(name), str)]
        anchored = {name: data_path(value[name], base) for name in files}
        if isinstance(value.get("tokenizer"), str):
            anchored["tokenizer"] = absolute(value["tokenizer"], base)
        if "mix" in value:
            anchored["mix"] = anchor(value["mix"], base, (*path, "mix"))
        return value | anchored
    if path == ("model",) and "use" not in value and _is_pretrained(value.get("source"), base):
        return value | {"source": absolute(value["source"], base)}
    if _is_data_set(path) and "use" in value:  # An argument that is called `mix` holds no datasets.
        return {name: anchor(item, base, (*path, "arguments", str(name))) for name, item in value.items()}
    return {name: anchor(item, base, (*path, str(name))) for name, item in value.items()}


def outside_phases(path: tuple[str, ...]) -> tuple[str, ...]:
    """A phase's `loss`, `optimizer` and `train_only` are written like the top-level keys of those names."""
    return path[2:] if path[:1] == ("phases",) and len(path) > 2 else path


def _anchor_text(text: str, base: Path, path: tuple[str, ...]) -> object:
    if path in _PATH_KEYS:
        return absolute(text, base)
    if path[-1:] == ("use",):
        home, name = split_reference(text)
        return f"{absolute(str(home), base)}:{name}" if isinstance(home, Path) else text
    if path == ("model",) and _is_pretrained(text, base):
        return ShortForm(source=absolute(text, base))
    if path[-1:] == ("tokenizer",) and _is_data_set(path[:-1]) and _is_pretrained(text, base):
        return absolute(text, base)
    is_code = path in _CODE_KEYS or (len(path) == 2 and path[0] == "callbacks")
    is_code = is_code or (_is_listed_transform(path) and text != PREPROCESS)
    may_be_code = _is_data_set(path) or path == ("optimizer",)
    if is_code or (may_be_code and _names_code(text)):
        return anchor({"use": text}, base, path)
    if _is_data_set(path):
        return ShortForm(path=data_path(text, base))
    if path == ("optimizer",):
        return ShortForm(name=text)
    if path in _MAIN_KEYS:
        return anchor({_MAIN_KEYS[path]: text}, base, path)
    # Path.exists would raise on long text.
    if path[-1:] != ("metric",) and _looks_like_a_path(text) and os.path.exists(base / text):
        return data_path(text, base)
    return text


def _is_pretrained(text: object, base: Path) -> bool:
    return isinstance(text, str) and (text.startswith(HUB) or os.path.isdir(absolute(text, base)))


def _is_data_set(path: tuple[str, ...]) -> bool:
    if path[-2:-1] == ("mix",) and _is_data_set(path[:-2]):
        return True
    return path == ("data", "train") or (len(path) == 3 and path[:2] == ("data", "eval"))


def _is_listed_transform(path: tuple[str, ...]) -> bool:
    return path[:-1] == ("data", "transform") and path[-1].isdecimal()


def _names_code(text: str) -> bool:
    home, name = split_reference(text)
    is_dotted_name = all(part.isidentifier() for part in name.split("."))
    return bool(home) and is_dotted_name and not name.endswith((".npz", ".npy"))


def _looks_like_a_path(text: str) -> bool:
    """Nothing says which of a function's arguments are paths, so one counts if it looks it and exists."""
    return ("." in text or "/" in text) and any(map(str.isalnum, text)) and "\0" not in text


def under_data_dir(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a config with its data's relative paths moved below `data.dir`, and no `DataPath` left."""
    data = values.get("data")
    if isinstance(data, dict) and isinstance(data.get("dir"), str):
        data = dict(data)
        if "train" in data:
            data["train"] = _moved(data["train"], data["dir"])
        if isinstance(data.get("eval"), dict):
            data["eval"] = {name: _moved(block, data["dir"]) for name, block in data["eval"].items()}
        values = values | {"data": data}
    return dict(map_texts(lambda _, text: str(text), values))


def _moved(data_set: object, folder: str) -> object:
    is_code = isinstance(data_set, dict) and "use" in data_set
    if isinstance(data_set, dict) and not is_code and isinstance(data_set.get("mix"), dict):
        return data_set | {"mix": {name: _moved(part, folder) for name, part in data_set["mix"].items()}}

    def move(key: object, text: str) -> str:
        written = text.written if isinstance(text, DataPath) else text
        moved = remote.join(folder, written)
        if "://" not in folder:
            moved = os.path.normpath(moved)
        if not is_code:
            return moved if isinstance(text, DataPath) else text
        is_relative = key != "use" and not os.path.isabs(written)
        return moved if is_relative and _looks_like_a_path(written) and os.path.exists(moved) else text

    return map_texts(move, data_set)
