"""`metrics.jsonl`, and the history that it holds."""

import json
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Row = dict[str, float]


class MetricsFile:
    """Appends rows, after dropping those from `first_step` on: a resumed run will write them again."""

    def __init__(self, path: Path, first_step: int) -> None:
        self.path = path
        # Unbuffered, so that each row is in the file as soon as it is written.
        self._file = path.open("a+b", buffering=0)
        size = path.stat().st_size
        if size > 0:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = _end_of_rows_before(content, first_step)
            if end < size:
                self._file.truncate(end)

    def write(self, row: Mapping[str, object]) -> None:
        """Appends `row` as one line of JSON."""
        line = (to_json(row) + "\n").encode()
        while line:  # A nearly full disk takes part of a line without complaint.
            written = self._file.write(line)
            line = line[written:]

    def close(self) -> None:
        self._file.close()


def _end_of_rows_before(content: mmap.mmap, step: int) -> int:
    """Returns an offset. It searches from the end, so the time it takes doesn't grow with the run."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        row = _parse(content[start:end])
        if row and row["step"] < step:
            break
        end = start
    return end


def _parse(line: bytes) -> Row | None:
    """Returns a line's row, with NaN for null, or None for a torn line."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        return None
    return {name: math.nan if value is None else value for name, value in row.items()}


def read_rows(path: Path) -> list[Row]:
    """Returns the rows of a metrics file, without any torn lines."""
    with path.open("rb") as file:
        return [row for row in map(_parse, file) if row]


def merge_by_step(rows: Iterable[Row]) -> list[Row]:
    """Returns one row for each step, in which later values replace earlier ones."""
    merged: dict[float, Row] = {}
    for row in rows:
        merged.setdefault(row["step"], {}).update(row)
    return list(merged.values())


def to_json(values: Mapping[str, object] | Sequence[object], indent: int | None = None) -> str:
    """Returns strict JSON, in which NaN and infinity become null, and arrays become lists."""

    def finite(value: object) -> object:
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
