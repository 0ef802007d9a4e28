"""Finds runs and opens them for reading, whether they are named by a folder or by a mirror."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, UsageError
from onward.logs.formatting import natural_order
from onward.runs.folder import RunFolder, choose_step, find_checkpoint, is_checkpoint
from onward.runs.mirror.index import INDEX_NAME, Index, Mirror
from onward.runs.record import RECORD_NAME

Place = str | os.PathLike[str]

_ANY_RUN = RunFolder("")


class NoRun(UsageError):
    """There may be one later."""


def is_mirror(place: Place) -> bool:
    return "://" in str(place) or (Path(place).expanduser() / INDEX_NAME).is_file()


def status_at(place: Place) -> dict[str, Any]:
    return _read(Mirror(str(place)))[1] if is_mirror(place) else RunFolder(place).status()


@contextlib.contextmanager
def run_at(place: Place, which: str | int) -> Iterator[tuple[RunFolder, Path]]:
    """The run and one of its checkpoints. Of a mirror, only those and the code are fetched, and not kept."""
    if not is_mirror(place):
        run = RunFolder(place)
        run.record()
        yield run, run.find(which)
        return
    index, status = _read(mirror := Mirror(str(place)))
    step = choose_step(place, which, status["checkpoints"], lambda: status["best"])
    with mirror.borrowed(index, RECORD_NAME, _ANY_RUN.config.name, _ANY_RUN.source.name) as run:
        mirror.fetch_checkpoint(index, step, run)
        if not is_checkpoint(run.checkpoint(step)):
            raise CheckpointError(f"The mirror {place} has lost step {step:,}. Choose another checkpoint.")
        yield run, run.checkpoint(step)


@contextlib.contextmanager
def logs_at(place: Place) -> Iterator[RunFolder]:
    """Of a mirror, only the record and the metrics are fetched."""
    if not is_mirror(place):
        yield RunFolder(place)
        return
    index, _ = _read(mirror := Mirror(str(place)))
    with mirror.borrowed(index, RECORD_NAME, _ANY_RUN.metrics.name) as run:
        yield run


@contextlib.contextmanager
def checkpoint_at(place: Place, which: str | int) -> Iterator[Path]:
    """`place` may also be what `Trainer.save` wrote."""
    if not is_mirror(place):
        yield find_checkpoint(place, which)
        return
    with run_at(place, which) as (_, checkpoint):
        yield checkpoint


def _read(mirror: Mirror) -> tuple[Index, dict[str, Any]]:
    if (index := mirror.index()) is None or (status := index.current_status()) is None:
        raise NoRun(f"{mirror.url} holds no mirrored run. Give the URL that is the run's checkpoint.mirror.")
    return index, status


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
