"""`metrics.jsonl`, and the history that it holds."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, float]


class MetricsFile:
    """Appends rows, after dropping those from `first_step` on: a resumed run will write them again."""

    def __init__(self, path: Path, first_step: int) -> None:
        self.path = path
        # Unbuffered, so that each row is in the file as soon as it is written.
        self._file = path.open("a+b", buffering=0)
        if size := path.stat().st_size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = _end_of_rows_before(content, first_step)
            if end < size:
                self._file.truncate(end)

    def write(self, row: Mapping[str, Any]) -> None:
        line = (to_json(row) + "\n").encode()
        while line:  # A nearly full disk takes part of a line without complaint.
            line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()


def _end_of_rows_before(content: mmap.mmap, step: int) -> int:
    """Searches from the end, so the time it takes doesn't grow with the run."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        row = _parse(content[start:end])
        if row and row["step"] < step:
            break
        end = start
    return end


def _parse(line: bytes) -> Row | None:
    """None for a torn line."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        return None
    return {name: math.nan if value is None else value for name, value in row.items()}


def read_rows(path: Path) -> list[Row]:
    with path.open("rb") as file:
        return [row for line in file if (row := _parse(line))]


def merge_by_step(rows: Iterable[Row]) -> list[Row]:
    merged: dict[float, Row] = {}
    for row in rows:
        merged.setdefault(row["step"], {}).update(row)
    return list(merged.values())


def to_json(values: Mapping[str, Any] | Sequence[Mapping[str, Any]], indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: finite(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(finite, value))
        if hasattr(value, "tolist"):
            return finite(value.tolist())
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(values), indent=indent)
