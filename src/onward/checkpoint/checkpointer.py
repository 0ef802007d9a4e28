"""Moves a trainer's state between the devices and a checkpoint's folder."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward.checkpoint import frozen
from onward.checkpoint.format import MODEL
from onward.checkpoint.progress import Progress
from onward.checkpoint.restoring import OpenCheckpoint
from onward.checkpoint.snapshots import Snapshot, take_snapshot
from onward.data.schema import Schema
from onward.engine.sharding import Placement
from onward.engine.state import TrainState
from onward.errors import OnwardError
from onward.utils.files import check_storable, reporting_disk_errors
from onward.utils.trees import Arrays, as_raw


class Checkpoint(NamedTuple):
    """All that a checkpoint holds."""

    state: TrainState
    schema: Schema | None
    progress: Progress | None = None  # `Trainer.save` keeps none.


class _Save(NamedTuple):
    """The two stages of a save. Every process does the first, and the leader then does the second."""

    write_own: Callable[[], None]
    commit: Callable[[], None]


class Checkpointer:
    """Saves and restores checkpoints.

    In a group, every process makes the same calls, except for `check`, `abandon` and `close`.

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
        # These are events, because `Thread.join` takes a thread for ended if Ctrl-C interrupts it.
        self._has_written_own = threading.Event()
        self._has_written_own.set()
        self._idle = threading.Event()
        self._idle.set()
        self._given_up = threading.Event()

    def save(self, folder: Path, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint that stands alone. It replaces any that is in `folder` in one step."""
        save = self._begin(folder, checkpoint, shared={})
        self._group.in_each(save.write_own)
        self._group.from_leader(save.commit)

    def save_async(
        self, folder: Path, checkpoint: Checkpoint, around: contextlib.AbstractContextManager[None]
    ) -> None:
        """Copies the state to the host, and writes it on another thread. The leader commits it in `around`.

        This is for a run's checkpoints, which share one copy of the frozen arrays. See `frozen.py`.
        Call `wait` before each.
        """
        assert self._idle.is_set()
        save = self._begin(folder, checkpoint, _shared_arrays(checkpoint.state))

        def run() -> None:
            try:
                save.write_own()
                self._has_written_own.set()
                if self._group.is_leader:
                    with around:
                        save.commit()
            except Exception as failure:
                self._failure = failure
            finally:
                self._has_written_own.set()
                self._idle.set()

        self._has_written_own.clear()
        self._idle.clear()
        # It is a daemon, so that a second Ctrl-C needn't wait. Being cut short does a save no harm.
        threading.Thread(target=run, name="onward-save", daemon=True).start()

    def wait(self) -> None:
        """Waits for the save that is being written, and raises the error of one that failed."""

        def finish_stage(stage: threading.Event) -> None:
            stage.wait()
            self.check()

        try:
            # The processes meet here, so the leader never waits for the part of one that has died.
            self._group.in_each(lambda: finish_stage(self._has_written_own))
        except OnwardError:
            self.abandon()
            raise
        self._group.in_each(lambda: finish_stage(self._idle))

    def abandon(self) -> None:
        """Waits for the save that is being written, unless that needs a part from another process."""
        self._given_up.set()
        self._idle.wait()

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting."""
        if self._failure:
            raise self._failure

    def close(self, then: Callable[[], None]) -> None:
        """Frees its memory and calls `then`, once no save is being written. It doesn't wait for that."""

        def release() -> None:
            self.abandon()
            self._copies = {}
            then()

        if self._idle.is_set():
            release()
        else:
            threading.Thread(target=release, daemon=True).start()

    def open(self, folder: Path, like: TrainState, repair: str, skip: tuple[str, ...] = ()) -> OpenCheckpoint:
        """Checks a checkpoint, and changes nothing yet. See `OpenCheckpoint` for the arguments and errors."""
        opened = OpenCheckpoint(folder, like, self._placement, self._renamed, repair, skip)
        # After an accepted change, other arrays may be frozen than those that the store has.
        is_same_split = opened.frozen_arrays == _shared_arrays(like).keys()
        self._frozen_name = opened.frozen_name if is_same_split else None
        return opened

    def rewrite_frozen(self, store: Path, state: TrainState) -> bool:
        """Writes a frozen store again if `state` has the very same arrays, and tells whether it has."""
        arrays = _shared_arrays(state)
        if not arrays:
            return False
        snapshot = self._snapshot_frozen(store.parent, arrays)

        def commit() -> bool:
            with snapshot.finishing(self._given_up) as (draft, written):
                return draft.commit_frozen(written, only_as=store.name) == store.name

        self._group.in_each(snapshot.write_own)
        return bool(self._group.from_leader(commit))

    def _begin(self, folder: Path, checkpoint: Checkpoint, shared: Arrays) -> _Save:
        """Makes a checkpoint safe from later updates.

        The `shared` arrays go into a frozen store. They are left on the devices if that is written already.
        """
        check_storable(folder)
        stores = frozen.stores_folder(folder)
        new_store = None
        if shared and not self._group.from_leader(lambda: self._has_store(stores)):
            new_store = self._snapshot_frozen(stores, shared)
        arrays = {name: array for name, array in checkpoint.state.flatten().items() if name not in shared}
        snapshot = take_snapshot(f"the checkpoint {folder}", folder, arrays, self._placement, self._copies)
        progress = checkpoint.progress.to_json() if checkpoint.progress else None
        schema = checkpoint.schema.to_json() if checkpoint.schema else None
        has_store = bool(shared)

        def write_own() -> None:
            if new_store:
                new_store.write_own()
            snapshot.write_own()

        def commit() -> None:
            if new_store:
                with new_store.finishing(self._given_up) as (draft, written):
                    self._frozen_name = draft.commit_frozen(written)
            with snapshot.finishing(self._given_up) as (draft, written):
                draft.commit(written, progress, schema, self._frozen_name if has_store else None)

        return _Save(write_own, commit)

    def _snapshot_frozen(self, stores: Path, arrays: Arrays) -> Snapshot:
        # A store's name is known only once every process has hashed its shards.
        return take_snapshot(
            f"the frozen weights in {stores}", stores / "unnamed", arrays, self._placement, {}
        )

    def _has_store(self, stores: Path) -> bool:
        """Looks at each save, since a store that someone has deleted would spoil all checkpoints to come."""
        if self._frozen_name is None:
            return False
        with reporting_disk_errors(stores):
            return frozen.damage_to(stores / self._frozen_name, contents=False) is None


def _shared_arrays(state: TrainState) -> Arrays:
    """The arrays that belong in a frozen store, under the names that they have in a checkpoint."""
    arrays = {MODEL + name: as_raw(array) for name, array in state.frozen.items()}
    size = sum(array.nbytes for array in arrays.values())
    return arrays if size >= frozen.MIN_BYTES else {}
