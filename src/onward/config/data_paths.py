"""Moves a config's relative data paths under `data.dir`, which is known only once every file is read."""

import os
import posixpath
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
