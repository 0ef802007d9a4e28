"""Moves a trainer's state between the devices and a checkpoint's folder."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.checkpoint import frozen
from onward.checkpoint.format import (
    MODEL,
    OPTIMIZER,
    check_structure,
    frozen_name,
    read_checkpoint,
    read_trained,
    write_checkpoint,
    write_frozen,
)
from onward.checkpoint.manifest import Manifest
from onward.checkpoint.progress import Progress
from onward.data.schema import Schema
from onward.engine.precision import SCALE_COUNTERS
from onward.engine.sharding import Placement
from onward.engine.state import TrainState
from onward.errors import UsageError
from onward.optim.ema import EMA_WEIGHT
from onward.utils.distributed import whole
from onward.utils.files import reporting_disk_errors
from onward.utils.trees import Arrays, as_raw

_COPYING_THREADS = 4
_EMA_WEIGHT = f"counters/{EMA_WEIGHT}"


class Checkpoint(NamedTuple):
    """All that a checkpoint holds."""

    state: TrainState
    schema: Schema | None
    progress: Progress | None = None  # `Trainer.save` keeps none.


class Checkpointer:
    """Saves and restores checkpoints. In a group, every process calls it, and the leader alone has the disk.

    Args:
        placement: Where the state's arrays are.
        renamed: Today's name for each array that an earlier version of Onward saved under another.
    """

    def __init__(self, placement: Placement, renamed: Mapping[str, str]) -> None:
        self._placement = placement
        self._group = placement.group
        self._renamed = renamed
        self._copies: dict[str, np.ndarray] = {}  # One save is written at a time, so all share this memory.
        # The store that has the state's frozen arrays, once the leader knows. They never change in a `fit`.
        self._frozen_name: str | None = None
        self._failure: Exception | None = None
        # This is an event, because `Thread.join` takes a thread for ended if Ctrl-C interrupts it.
        self._idle = threading.Event()
        self._idle.set()

    def save(self, folder: Path, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint that stands alone. It replaces any that is in `folder` in one step."""
        self._group.from_leader(self._snapshot(folder, checkpoint, shared={}))

    def save_async(
        self, folder: Path, checkpoint: Checkpoint, around: contextlib.AbstractContextManager[None]
    ) -> None:
        """Copies the state to the host, and writes it on another thread, inside the context `around`.

        This is for a run's checkpoints, which share one copy of the frozen arrays. See `frozen.py`.

        The save before must end first. If that one failed, this raises its error: a later save would delete
        the checkpoints that the failed one was to replace.
        """
        self._group.from_leader(self.wait)
        write = self._snapshot(folder, checkpoint, _shared_arrays(checkpoint.state))

        def run() -> None:
            try:
                with around:
                    write()
            except Exception as failure:
                self._failure = failure
            finally:
                self._idle.set()

        if self._group.is_leader:
            self._idle.clear()
            # It is a daemon, so that a second Ctrl-C needn't wait. Being cut short does a save no harm.
            threading.Thread(target=run, name="onward-save", daemon=True).start()

    def wait(self, check: bool = True) -> None:
        """Waits for the save that is being written, and with `check` raises the error of one that failed."""
        self._idle.wait()
        if check:
            self.check()

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting."""
        if self._failure:
            raise self._failure

    def close(self, then: Callable[[], None]) -> None:
        """Frees its memory and calls `then`, once no save is being written. It doesn't wait for that."""

        def release() -> None:
            self._idle.wait()
            self._copies = {}
            then()

        if self._idle.is_set():
            release()
        else:
            threading.Thread(target=release, daemon=True).start()

    def restore(self, folder: Path, like: TrainState, repair: str, skip: tuple[str, ...] = ()) -> Checkpoint:
        """Reads a checkpoint onto the devices.

        Args:
            folder: The checkpoint.
            like: A state with the arrays that are expected. It is left as it is.
            repair: What to advise if the checkpoint has other arrays.
            skip: Arrays whose names begin with one of these aren't read. Without the optimizer's, the weights
                are those for evaluation.

        Raises:
            CheckpointError: The checkpoint is damaged.
            UsageError: The disk refuses to read it, or its arrays differ from those of `like`.
        """
        saved: dict[str, np.ndarray] = {}
        read_arrays = read_trained if OPTIMIZER in skip else read_checkpoint

        def read() -> dict[str, Any]:
            try:
                saved.update(read_arrays(folder, lambda name: not name.startswith(skip)))
                manifest = Manifest.read(folder)
                # After an accepted change, other arrays may be frozen than those that the store has.
                is_same_split = saved.keys() - manifest.arrays.keys() == _shared_arrays(like).keys()
                self._frozen_name = manifest.frozen if is_same_split else None
            except OSError as error:  # It may well be whole, so it must not be set aside as damaged.
                problem = f"Could not read {error.filename or folder}: {error.strerror or error}."
                raise UsageError(f"{problem} Check the disk and the permissions, and try again.") from error
            return {"schema": manifest.data, "progress": manifest.progress}

        host = self._group.from_leader(read)
        arrays = self._group.leaders_arrays(saved)
        like = _with_ema_weight(like, is_saved=_EMA_WEIGHT in arrays)
        expected = like.flatten()
        arrays = self._migrate(arrays, expected)
        check_structure(folder, arrays, expected, repair)
        state = self._placement.own(like.unflatten(arrays))
        progress = Progress.from_json(host["progress"]) if host["progress"] else None
        return Checkpoint(state, Schema.from_json(host["schema"]), progress)

    def rewrite_frozen(self, store: Path, state: TrainState) -> bool:
        """Writes a frozen store again if `state` has the very same arrays, and tells whether it has."""
        arrays = self._to_host(_shared_arrays(state), buffers={})

        def write() -> bool:
            if frozen_name(arrays) != store.name:
                return False
            write_frozen(store, arrays)
            return True

        return bool(self._group.from_leader(write))

    def _migrate(self, saved: Mapping[str, np.ndarray], expected: Arrays) -> dict[str, np.ndarray]:
        """A checkpoint's arrays, rid of the differences from today's state that are none of substance."""
        arrays = {}
        for name, array in saved.items():
            if name not in expected:
                name = self._renamed.get(name, name)
            elif name.startswith("ema/"):  # Onward 0.1 averaged in the weights' own type.
                array = array.astype(expected[name].dtype, copy=False)
            arrays[name] = array
        if _EMA_WEIGHT not in expected:  # The EMA itself wasn't read, or is refused by its own arrays.
            arrays.pop(_EMA_WEIGHT, None)
        for counter, initial in SCALE_COUNTERS.items():  # They come and go with float16.
            name = f"counters/{counter}"
            if name in expected:
                arrays.setdefault(name, np.asarray(initial))
            else:
                arrays.pop(name, None)
        return arrays

    def _snapshot(self, folder: Path, checkpoint: Checkpoint, shared: Arrays) -> Callable[[], None]:
        """Makes a checkpoint safe from later updates, and returns the function that writes it.

        The `shared` arrays go into a frozen store. They are left on the devices if that is written already.
        """
        own = {name: array for name, array in checkpoint.state.flatten().items() if name not in shared}
        arrays = self._to_host(own, self._copies)
        unsaved = {}
        if shared and not self._group.from_leader(lambda: self._has_store(folder)):
            unsaved = self._to_host(shared, buffers={})
        progress = checkpoint.progress.to_json() if checkpoint.progress else None
        schema = checkpoint.schema.to_json() if checkpoint.schema else None

        def write() -> None:
            if unsaved:
                self._frozen_name = frozen_name(unsaved)
                write_frozen(frozen.store_path(folder, self._frozen_name), unsaved)
            write_checkpoint(folder, arrays, progress, schema, self._frozen_name if shared else None)

        return write

    def _has_store(self, folder: Path) -> bool:
        """Looks at each save, since a store that someone has deleted would spoil all checkpoints to come."""
        if self._frozen_name is None:
            return False
        store = frozen.store_path(folder, self._frozen_name)
        with reporting_disk_errors(store):
            return frozen.damage_to(store, contents=False) is None

    def _to_host(self, arrays: Arrays, buffers: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """On one CPU device the copies are made in `buffers`, which are allocated there if it is empty."""
        if self._group.size > 1:
            gathered = {}
            for name, array in arrays.items():  # One at a time, since each is whole on every device.
                with self._group.in_step():
                    array = whole(array).block_until_ready()
                if self._group.is_leader:
                    gathered[name] = np.array(array)
            return gathered
        if self._placement.platform != "cpu" or self._placement.mesh.size > 1:
            return jax.device_get(arrays)  # type: ignore[no-any-return]
        # Views would cost more: XLA would then copy their buffers itself, on one thread and into new pages.
        if not buffers:
            buffers.update({name: np.empty(array.shape, array.dtype) for name, array in arrays.items()})
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            list(pool.map(lambda name: np.copyto(buffers[name], np.asarray(arrays[name])), arrays))
        return buffers


def _shared_arrays(state: TrainState) -> Arrays:
    """The arrays that belong in a frozen store, under the names that they have in a checkpoint."""
    arrays = {MODEL + name: as_raw(array) for name, array in state.frozen.items()}
    size = sum(array.nbytes for array in arrays.values())
    return arrays if size >= frozen.MIN_BYTES else {}


def _with_ema_weight(state: TrainState, is_saved: bool) -> TrainState:
    """Gives the state the counter that debiases its EMA only if the checkpoint has it. Format 2 doesn't."""
    counters: dict[str, Any] = {name: each for name, each in state.counters.items() if name != EMA_WEIGHT}
    if is_saved and state.ema:
        counters[EMA_WEIGHT] = np.zeros((), np.float32)
    return state.replace(counters=counters)
