"""Keeps what was computed from a text file in the cache folder, as arrays that are memory-mapped."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from onward.data.fields import Ragged
from onward.utils.files import appearing, cache_folder, discard, one_at_a_time, sync_tree

Arrays = dict[str, np.ndarray]  # Each has one axis.

_INDEX = "index.json"


def remembered(name: str | None, make_chunks: Callable[[], Iterable[Arrays]]) -> Arrays:
    """Returns the chunks joined end to end. They are made only if the cache has nothing under `name`.

    Without a name, or if the cache can't be written, the arrays are held in memory.
    """
    if name:
        folder = cache_folder() / "text" / name
        with contextlib.suppress(OSError):
            return _open(folder) or _make(folder, make_chunks)
    chunks = list(make_chunks())
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}


def _open(folder: Path) -> Arrays:
    """Returns nothing if a file is missing or has lost its end."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        return {key: _map(folder / key, dtype, size) for key, (dtype, size) in index.items()}
    except (OSError, ValueError):
        return {}


def _map(file: Path, dtype: str, size: int) -> np.ndarray:
    if size == 0:  # An empty file can't be mapped.
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(file, dtype, "r", shape=(size,)))


def _make(folder: Path, make_chunks: Callable[[], Iterable[Arrays]]) -> Arrays:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with one_at_a_time(folder.with_suffix(".lock")):  # Runs that start together tokenize once.
        if not _open(folder):
            discard(folder)
            with appearing(folder) as scratch:
                _write(scratch, make_chunks())
        return _open(folder)


def _write(folder: Path, chunks: Iterable[Arrays]) -> None:
    folder.mkdir()
    index: dict[str, tuple[str, int]] = {}
    for chunk in chunks:
        for key, values in chunk.items():
            with (folder / key).open("ab") as file:
                file.write(values.tobytes())
            _, size = index.get(key, ("", 0))
            index[key] = values.dtype.str, size + len(values)
    (folder / _INDEX).write_text(json.dumps(index))
    sync_tree(folder)


def from_rows(name: str, rows: Sequence[Sequence[int] | np.ndarray], dtype: type) -> Arrays:
    """Returns rows of different lengths as arrays, which `to_rows` reads."""
    values = np.concatenate([np.asarray(row, dtype) for row in rows])
    return {name: values, f"{name}_lengths": np.array([len(row) for row in rows], np.int64)}


def from_texts(name: str, texts: Sequence[str]) -> Arrays:
    """Returns texts as rows of bytes, which `to_texts` reads."""
    rows = [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]
    return from_rows(name, rows, np.uint8)


def to_rows(arrays: Arrays, name: str) -> Ragged:
    return Ragged(arrays[name], arrays[f"{name}_lengths"])


def to_texts(rows: Ragged) -> list[str]:
    return [row.tobytes().decode() for row in rows.rows()]
