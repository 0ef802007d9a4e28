"""The runs that some arguments name: each is a run, a mirror, or a folder with runs below it."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from onward.errors import UsageError
from onward.runs.folder import RunFolder
from onward.runs.formatting import natural_order
from onward.runs.locating import is_mirror
from onward.runs.record import RECORD_NAME

MAX_RUNS = 2000
_DEPTH = 4


def is_run(place: str) -> bool:
    return is_mirror(place) or (Path(place).expanduser() / RECORD_NAME).is_file()


def find_runs(places: Sequence[str]) -> list[str]:
    found: dict[str, str] = {}
    for place in places:
        below = (
            [place] if is_run(place) else sorted(_below(Path(place).expanduser(), _DEPTH), key=natural_order)
        )
        if not below:
            RunFolder(place).record()  # It explains what is there instead.
        for run in below:
            found.setdefault(run if "://" in run else os.path.realpath(run), run)
    if len(found) > MAX_RUNS:
        raise UsageError(
            f"There are {len(found):,} runs, and the limit is {MAX_RUNS:,}. Name a folder with fewer."
        )
    return list(found.values())


def short_names(runs: Sequence[str]) -> list[str]:
    """Without the folders that all of them lie in."""
    paths = [(run if "://" in run else os.path.abspath(run)).rstrip("/").split("/") for run in runs]
    folders = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[shared:]) for path in paths]


def _below(folder: Path, depth: int) -> Iterator[str]:
    try:
        entries = [
            entry.path for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith(".")
        ]
    except OSError:
        return
    for entry in entries:
        if os.access(entry, os.X_OK):
            yield from [entry] if is_run(entry) else _below(Path(entry), depth - 1) if depth > 1 else []
