"""Finds runs and opens them for reading, whether they are named by a folder or by a mirror."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, UsageError
from onward.logs.formatting import natural_order
from onward.runs.folder import RunFolder, choose_step, is_checkpoint
from onward.runs.mirror.index import INDEX_NAME, Index, Mirror
from onward.runs.record import RECORD_NAME
from onward.utils.files import discard, reporting_disk_errors

Place = str | os.PathLike[str]

MAX_RUNS = 2000

_SEARCH_DEPTH = 4
_ANY_RUN = RunFolder("")  # It gives the names of a run's files.


class NoRun(UsageError):
    """A mirror holds no run, though it may hold one later."""


def is_mirror(place: Place) -> bool:
    """Tells whether `place` is a URL, or a folder that holds a mirror."""
    return "://" in str(place) or (Path(place).expanduser() / INDEX_NAME).is_file()


def status_at(place: Place) -> dict[str, Any]:
    """Returns the status of the run in a folder or at a mirror. See `RunFolder.status`."""
    if not is_mirror(place):
        return RunFolder(place).status()
    _, _, status = _open_mirror(place)
    return status


def find_checkpoint(path: Place, which: str | int = "latest") -> Path:
    """Returns `path` if it is a checkpoint itself, or else the checkpoint `which` of the run at `path`.

    One that was left in the run's mirror is downloaded into the folder.
    """
    run = RunFolder(path)
    if is_checkpoint(run.path):
        if which != "latest":
            raise UsageError(
                f"{run.path} is a single checkpoint, so {which!r} can't be chosen from it. Give the run "
                "folder instead."
            )
        return run.path
    checkpoint = run.find(which)
    download_if_left(run, int(checkpoint.name))
    return checkpoint


def download_if_left(run: RunFolder, step: int) -> None:
    """Downloads the checkpoint of `step`, if it was left in the mirror that the run was fetched from.

    Raises:
        Unreachable: That mirror can't be reached.
        CheckpointError: It no longer has the checkpoint.
    """
    record = run.record()
    if run.checkpoint(step).exists() or step not in record.in_mirror:
        return
    mirror = Mirror(str(record.fetched_from))
    index = mirror.index()
    if index is None or index.run != record.id or str(step) not in index.checkpoints:
        raise CheckpointError(
            f"The checkpoint at step {step:,} was left in the mirror {mirror.url}, which no longer has it. "
            "Restore the mirror, or choose another checkpoint."
        )
    with reporting_disk_errors(run.path, UsageError):
        _fetch_checkpoint(mirror, index, step, run)


@contextlib.contextmanager
def run_at(place: Place, which: str | int) -> Iterator[tuple[RunFolder, Path]]:
    """Yields a run and its checkpoint `which`: `latest`, `best` or a step.

    Of a mirror, only the record, the config, the code and that checkpoint are fetched, into a folder that is
    deleted afterwards.
    """
    if not is_mirror(place):
        run = RunFolder(place)
        run.record()  # It refuses a folder that isn't a run.
        yield run, find_checkpoint(run.path, which)
        return
    mirror, index, status = _open_mirror(place)
    step = choose_step(place, which, status["checkpoints"], lambda: status["best"])
    needed = [_ANY_RUN.config.name, _ANY_RUN.source.name, _ANY_RUN.earlier.name]
    with mirror.borrowed(index, RECORD_NAME, *needed) as run:
        yield run, _fetch_checkpoint(mirror, index, step, run)


@contextlib.contextmanager
def checkpoint_beside(opened: Path, place: Place, step: int) -> Iterator[Path]:
    """Yields another checkpoint of the mirror at `place`, while `run_at` is yielding the one at `opened`.

    It is fetched into the same folder, so that the frozen weights aren't downloaded again.
    """
    run = RunFolder(opened.parent.parent)
    mirror, index, status = _open_mirror(place)
    choose_step(place, step, status["checkpoints"], lambda: None)  # It refuses a step that is gone.
    try:
        yield _fetch_checkpoint(mirror, index, step, run)
    finally:
        if run.checkpoint(step) != opened:
            discard(run.checkpoint(step))


def _fetch_checkpoint(mirror: Mirror, index: Index, step: int, run: RunFolder) -> Path:
    mirror.fetch_checkpoint(index, step, run)
    if not is_checkpoint(run.checkpoint(step)):
        raise CheckpointError(
            f"The checkpoint at step {step:,} is missing from the mirror {mirror.url}. Choose another "
            "checkpoint."
        )
    return run.checkpoint(step)


@contextlib.contextmanager
def logs_at(place: Place) -> Iterator[RunFolder]:
    """Yields a folder with a run's record and metrics. Of a mirror, only those are fetched, and not kept."""
    if not is_mirror(place):
        yield RunFolder(place)
        return
    mirror, index, _ = _open_mirror(place)
    with mirror.borrowed(index, RECORD_NAME, _ANY_RUN.metrics.name) as run:
        yield run


@contextlib.contextmanager
def checkpoint_at(place: Place, which: str | int) -> Iterator[Path]:
    """Yields the checkpoint `which` of a run or a mirror. `place` may also be what `Trainer.save` wrote."""
    if not is_mirror(place):
        yield find_checkpoint(place, which)
        return
    with run_at(place, which) as (_, checkpoint):
        yield checkpoint


def _open_mirror(place: Place) -> tuple[Mirror, Index, dict[str, Any]]:
    """Returns a mirror, its index, and the status of its run."""
    mirror = Mirror(str(place))
    index = mirror.index()
    if index is None or index.status is None:
        raise NoRun(
            f"{mirror.url} holds no mirrored run. Give the URL that the run has as its checkpoint.mirror."
        )
    status: dict[str, Any] = index.status | {"in_mirror": []}  # Up to run format 3, a status lacks that key.
    # No lock reaches here, so a run that has long been silent is taken for killed.
    if status["state"] == "running" and index.is_silent:
        killed = {"state": "interrupted", "reason": "killed, or cut off from its mirror"}
        return mirror, index, status | killed
    return mirror, index, status


def is_run(place: str) -> bool:
    """Tells whether `place` is a run's folder or a mirror. Any URL counts as one."""
    return is_mirror(place) or (Path(place).expanduser() / RECORD_NAME).is_file()


def find_runs(places: Sequence[str]) -> list[str]:
    """Lists each run once that is at one of these places, or up to four folders below one.

    Raises:
        UsageError: A place holds no run, or there are more than `MAX_RUNS`.
    """
    found: dict[str, str] = {}
    for place in places:
        if is_run(place):
            runs = [place]
        else:
            runs = sorted(_runs_below(Path(place).expanduser(), _SEARCH_DEPTH), key=natural_order)
        if not runs:
            RunFolder(place).record()  # It explains what is there instead.
        for run in runs:
            found.setdefault(run if "://" in run else os.path.realpath(run), run)
    if len(found) > MAX_RUNS:
        problem = f"There are {len(found):,} runs, and the limit is {MAX_RUNS:,}."
        raise UsageError(f"{problem} Give a folder with fewer runs.")
    return list(found.values())


def short_names(runs: Sequence[str]) -> list[str]:
    """Returns the runs' paths without the folders that all of them lie in."""
    places = [run if "://" in run else os.path.abspath(run) for run in runs]
    paths = [place.rstrip("/").split("/") for place in places]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return ["/".join(path) for path in paths]


def _runs_below(folder: Path, depth: int) -> Iterator[str]:
    try:
        entries = [entry for entry in os.scandir(folder) if entry.is_dir()]
    except OSError:
        return
    for entry in entries:
        if entry.name.startswith(".") or not os.access(entry, os.X_OK):
            continue
        if is_run(entry.path):
            yield entry.path
        elif depth > 1:
            yield from _runs_below(Path(entry), depth - 1)
