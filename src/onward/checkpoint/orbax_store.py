"""Named arrays to and from a folder, in Orbax's layout.

Each process writes its own shards into a database of its own, and one index then joins these. The processes
never wait for each other here. Orbax's checkpointers do, so only its handler is used.
"""

import asyncio
import contextlib
import functools
import glob
import logging
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.manifest import OWN_DATABASE
from onward.errors import CheckpointError

Index = tuple[slice, ...]

# Files this small are uploaded side by side, each in one request, and a reader fetches little that it
# doesn't need.
_FILE_BYTES = 2**25
_SECONDS_TO_DIE_DOWN = 0.3
_INDEX = "manifest.ocdbt"
_TENSORSTORE_STATUS = re.compile(r"[A-Z_]+: ")  # Its errors begin with one, such as "OUT_OF_RANGE: ".


def start_writing(folder: Path, arrays: Mapping[str, Any]) -> Callable[[], None]:
    """Starts to write this process's part of some arrays into a folder that exists.

    Of a JAX array, each shard is written by one process that holds it. The shards have been copied to the
    host when this returns. NumPy's arrays are for process 0, and must not change until they are written.

    Returns:
        A function that waits until the part is written.
    """
    import jax

    if jax.process_index() != 0 and any(isinstance(array, np.ndarray) for array in arrays.values()):
        repair = "Train on the devices of all processes, or start this process without jax.distributed."
        raise RuntimeError(f"in a jax.distributed run, only process 0 can save. {repair}")
    with contextlib.ExitStack() as stack:
        ocp = stack.enter_context(_orbax())
        arguments = ocp.args.PyTreeSave(dict(arrays), ocdbt_target_data_file_size=_FILE_BYTES)
        saving = _handler(ocp).async_save(_as_orbax_path(folder), args=arguments)
        futures = _in_own_thread(asyncio.run, saving)
        quiet = stack.pop_all()

    def wait() -> None:
        with quiet:
            for future in futures:
                future.result()

    return wait


def join_parts(folder: Path) -> None:
    """Makes the index of what all processes have written."""
    with _orbax() as ocp, _without_wildcards(folder.absolute()) as path:
        _in_own_thread(_handler(ocp).finalize, _as_orbax_path(path))


def own_folder(folder: Path, process: int) -> Path:
    """Returns where a process writes its shards. It isn't made by one that has none."""
    return folder / f"{OWN_DATABASE}{process}"


class ArrayReader:
    """Reads any part of the arrays in a folder, however they were sharded when they were written.

    It calls TensorStore itself, because Orbax would start JAX's backend, and so take a GPU's memory.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, key: str, index: Index) -> np.ndarray:
        """Returns a part of an array, or raises a `CheckpointError`."""
        import tensorstore

        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        try:
            array = tensorstore.open(spec, kvstore=self._database / f"{key}/", read=True).result()
            return np.asarray(array[index].read().result())
        except ValueError as error:  # TensorStore raises it for every kind of failure.
            cause = str(error).partition(" [")[0]
            problem = f"Could not read {self._folder.parent}, which may have been deleted meanwhile"
            raise CheckpointError(f"{problem} ({cause}).") from error

    @functools.cached_property
    def _database(self) -> Any:
        import tensorstore

        # Up to run format 3, the arrays were one folder further down.
        first = next(self._folder.glob(f"**/{OWN_DATABASE}*"), own_folder(self._folder, 0))
        # Run format 2 wrote no index under a path with brackets, but also had only one database.
        folder = first.parent if (first.parent / _INDEX).exists() else first
        files = {"driver": "file", "path": f"{folder.resolve()}/"}
        # The cache is for the index, which each array would otherwise read again.
        cache = {"total_bytes_limit": _FILE_BYTES}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": files, "cache_pool": cache}).result()


def _handler(ocp: Any) -> Any:
    import jax

    # An array that every process holds in full is small beside the rest, so one process writes all of it.
    shards = ocp.type_handlers.ArrayHandler(use_replica_parallel=False, enable_write_sharding_file=False)
    host_arrays = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    handlers = ocp.type_handlers.create_type_handler_registry((jax.Array, shards), (np.ndarray, host_arrays))
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        use_compression=False,  # Trained weights hardly shrink.
        type_handler_registry=handlers,
        enable_pinned_host_transfer=False,  # JAX keeps its ordinary copy, which the fingerprint needs too.
    )


def _as_orbax_path(folder: Path) -> Any:
    from etils import epath

    return epath.Path(folder.absolute())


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


def _in_own_thread(function: Callable[..., Any], *arguments: object) -> Any:
    # Orbax clears its thread's asyncio event loop, which on the main thread is the user's.
    with ThreadPoolExecutor(1, thread_name_prefix="onward-orbax") as thread:
        return thread.submit(function, *arguments).result()


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    if not record.exc_info:
        return True
    _, error, stack = record.exc_info
    if stack is None:  # A write that nobody waited for was never raised, so only its text can tell.
        return not _TENSORSTORE_STATUS.match(str(error))
    return not any("orbax" in Path(frame.filename).parts for frame in traceback.extract_tb(stack))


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
        import orbax.checkpoint

        yield orbax.checkpoint
    except Exception:
        # The other failed writes are logged whenever they are collected, which may be much later.
        logging.getLogger("asyncio").addFilter(_is_not_from_orbax)
        time.sleep(_SECONDS_TO_DIE_DOWN)  # The first write to fail is raised while the others are under way.
        raise
    finally:
        if sys.unraisablehook is without_echoes:
            sys.unraisablehook = report
        logging.root.removeHandler(placeholder)
