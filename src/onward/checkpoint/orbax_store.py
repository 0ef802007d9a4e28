"""Named arrays to and from a folder, through Orbax."""

import contextlib
import glob
import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_SECONDS_TO_DIE_DOWN = 0.3
_UNMERGED = "ocdbt.process_0"
_MERGED = "manifest.ocdbt"


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays into a new folder, without waiting for any other process."""
    with _without_wildcards(folder.absolute()) as path:
        _in_own_thread(_write, path, dict(arrays))


def read_arrays(folder: Path, templates: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reads the arrays that `templates` names, each with the shape and type of its template."""
    if not templates:
        return {}
    with _as_merged(folder.absolute()) as merged, _without_wildcards(merged) as path:
        return dict(_in_own_thread(_read, path, dict(templates)))


@contextlib.contextmanager
def _without_wildcards(folder: Path) -> Iterator[Path]:
    """Yields another path to `folder` if its own has `[`, `*` or `?`, which Orbax reads as a pattern."""
    if glob.escape(str(folder)) == str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="onward-") as temporary:
        link = Path(temporary, "checkpoint")
        link.symlink_to(folder.parent)
        yield link / folder.name


@contextlib.contextmanager
def _as_merged(folder: Path) -> Iterator[Path]:
    """Yields a view of a store that lacks its index, as run format 2 wrote them under a path with brackets.

    Orbax builds the index by merging those of its processes. There is only one, so that one can stand in.
    """
    own_indices = folder.glob(f"**/{_UNMERGED}/{_MERGED}")
    if all((index.parent.parent / _MERGED).exists() for index in own_indices):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="onward-") as temporary:
        view = Path(temporary, folder.name)
        for file in filter(Path.is_file, folder.rglob("*")):
            link = view.joinpath(*(part for part in file.relative_to(folder).parts if part != _UNMERGED))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        yield view


def _write(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    with _orbax() as ocp:
        process = _place_in_group()
        if process is not None:
            _write_alone(folder, arrays, process)
            return
        context = ocp.Context()
        context.memory.deepcopy_host_arrays = False  # A snapshot never changes.
        context.array.saving.use_compression = False  # Trained weights hardly shrink.
        with context:
            ocp.save(folder, arrays)


def _write_alone(folder: Path, arrays: dict[str, np.ndarray], process: int) -> None:
    """Saves from one process of a group through Orbax's older interface, whose files v1's `load` reads.

    The v1 `save` waits for every process, whichever are named as active.
    """
    import orbax.checkpoint as ocp

    if process != 0:  # Orbax would leave the arrays out, and report success.
        repair = "Train on the devices of all processes, or start this process without jax.distributed."
        raise RuntimeError(f"in a jax.distributed run, only process 0 can save. {repair}")
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, use_compression=False, use_zarr3=True
    )
    ocp.Checkpointer(handler, multiprocessing_options=alone).save(folder, arrays)


def _place_in_group() -> int | None:
    import jax

    return jax.process_index() if jax.distributed.is_initialized() else None


def _read(folder: Path, templates: dict[str, np.ndarray]) -> Any:
    with _orbax() as ocp:
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        process = _place_in_group()
        if process is not None:
            context.multiprocessing.primary_host = process
            context.multiprocessing.active_processes = {process}
        with context:
            return ocp.load(folder, templates)


def _in_own_thread(function: Callable[..., Any], *arguments: object) -> Any:
    # Orbax clears its thread's asyncio event loop, which on the main thread is the user's.
    with ThreadPoolExecutor(1, thread_name_prefix="onward-orbax") as thread:
        return thread.submit(function, *arguments).result()


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return not any("orbax" in Path(frame.filename).parts for frame in frames)


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Keeps Orbax from changing the user's logging, and from burying an error under its echoes."""
    placeholder = logging.NullHandler()
    report = sys.unraisablehook

    def without_echoes(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    # Orbax logs through absl, which configures the root logger whenever that has no handler. The user's
    # own `logging.basicConfig` would then do nothing.
    logging.root.addHandler(placeholder)
    sys.unraisablehook = without_echoes
    try:
        from orbax.checkpoint import v1

        yield v1
    except Exception:
        # The other failed writes are logged whenever they are collected, which may be much later.
        logging.getLogger("asyncio").addFilter(_is_not_from_orbax)
        time.sleep(_SECONDS_TO_DIE_DOWN)  # The first write to fail is raised while the others are under way.
        raise
    finally:
        if sys.unraisablehook is without_echoes:
            sys.unraisablehook = report
        logging.root.removeHandler(placeholder)
