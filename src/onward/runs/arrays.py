"""Named arrays to and from a folder, through Orbax."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    def write() -> None:
        with _orbax() as ocp:
            context = ocp.Context()
            context.memory.deepcopy_host_arrays = False  # A snapshot never changes.
            context.array.saving.use_compression = False  # Trained weights hardly shrink.
            with context:
                ocp.save(folder.absolute(), dict(arrays))

    _apart(write)


def read_arrays(folder: Path, wanted: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> dict[str, Any]:
    def read() -> Any:
        with _orbax() as ocp:
            context = ocp.Context()
            context.pytree.loading.partial_load = True
            with context:
                return ocp.load(folder.absolute(), {key: np.empty(*form) for key, form in wanted.items()})

    return dict(_apart(read)) if wanted else {}


def _apart(work: Any) -> Any:
    # Orbax clears its thread's asyncio event loop, which on the main thread is the user's.
    with ThreadPoolExecutor(1, thread_name_prefix="onward-orbax") as thread:
        return thread.submit(work).result()


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    # Orbax logs through absl, which configures the root logger whenever that has no handler. The user's
    # own `logging.basicConfig` would then do nothing.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from orbax.checkpoint import v1

        yield v1
    finally:
        logging.root.removeHandler(placeholder)
