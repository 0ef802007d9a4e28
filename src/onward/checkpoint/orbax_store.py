"""Named arrays to and from a folder, through Orbax."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_SECONDS_TO_DIE_DOWN = 0.3


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    def write() -> None:
        with _orbax() as ocp:
            if (process := _place_in_group()) is not None:
                _write_alone(folder, arrays, process)
                return
            context = ocp.Context()
            context.memory.deepcopy_host_arrays = False  # A snapshot never changes.
            context.array.saving.use_compression = False  # Trained weights hardly shrink.
            with context:
                ocp.save(folder.absolute(), dict(arrays))

    _apart(write)


def _write_alone(folder: Path, arrays: Mapping[str, np.ndarray], process: int) -> None:
    """Orbax's v1 `save` waits for every process, whichever are named as active. Its `load` reads this."""
    import orbax.checkpoint as ocp

    if process:  # Orbax would leave the arrays out, and report success.
        repair = "Train on the whole group's devices, or start this process without jax.distributed."
        raise RuntimeError(f"of a jax.distributed group, only process 0 can save. {repair}")
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, use_compression=False, use_zarr3=True
    )
    ocp.Checkpointer(handler, multiprocessing_options=alone).save(folder.absolute(), dict(arrays))


def _place_in_group() -> int | None:
    import jax

    return jax.process_index() if jax.distributed.is_initialized() else None


def read_arrays(folder: Path, wanted: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> dict[str, Any]:
    def read() -> Any:
        with _orbax() as ocp:
            context = ocp.Context()
            context.pytree.loading.partial_load = True
            if (process := _place_in_group()) is not None:
                context.multiprocessing.primary_host, context.multiprocessing.active_processes = (
                    process,
                    {process},
                )
            with context:
                return ocp.load(folder.absolute(), {key: np.empty(*form) for key, form in wanted.items()})

    return dict(_apart(read)) if wanted else {}


def _apart(work: Any) -> Any:
    # Orbax clears its thread's asyncio event loop, which on the main thread is the user's.
    with ThreadPoolExecutor(1, thread_name_prefix="onward-orbax") as thread:
        return thread.submit(work).result()


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Keeps Orbax from changing the user's logging, and from burying an error under its echoes."""
    placeholder, report = logging.NullHandler(), sys.unraisablehook

    def without_echoes(unraisable: Any) -> None:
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
        time.sleep(_SECONDS_TO_DIE_DOWN)  # The first write to fail is raised while the others are under way.
        raise
    finally:
        if sys.unraisablehook is without_echoes:
            sys.unraisablehook = report
        logging.root.removeHandler(placeholder)
