"""Takes arrays off the devices, so that they can be written while training goes on."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.checkpoint.draft import Draft, Written, reporting_failure
from onward.checkpoint.fingerprint import Digests, digest_shard, region
from onward.checkpoint.format import MODEL, STEP
from onward.checkpoint.manifest import describe_file
from onward.checkpoint.orbax_store import join_parts, own_folder, start_writing
from onward.engine.sharding import Placement
from onward.utils.distributed import ProcessGroup, whole
from onward.utils.files import sync
from onward.utils.mailbox import Mailbox
from onward.utils.trees import Arrays

_COPYING_THREADS = 4


class Snapshot(ABC):
    """Arrays that are safe from later updates, on their way into one folder.

    Every process calls `write_own`. The leader then commits what `finishing` yields. Both may run on any
    thread.
    """

    def __init__(self, subject: str) -> None:
        self._subject = subject

    @abstractmethod
    def write_own(self) -> None:
        """Writes what is this process's to write, even if it isn't the leader."""

    @contextlib.contextmanager
    def finishing(self, given_up: threading.Event) -> Iterator[tuple[Draft, Written]]:
        """Yields the draft once all its arrays are on the disk, and clears away whatever isn't committed.

        Args:
            given_up: Ends the wait for other processes.

        Raises:
            CheckpointError: The folder could not be written.
        """
        with reporting_failure(self._subject):
            draft = self._draft()
            try:
                yield draft, self._finish(draft, given_up)
            finally:
                draft.tidy()

    @abstractmethod
    def _draft(self) -> Draft: ...

    @abstractmethod
    def _finish(self, draft: Draft, given_up: threading.Event) -> Written: ...


class WholeSnapshot(Snapshot):
    """The leader has all of each array, and writes alone. The other processes have nothing.

    Args:
        subject: What messages call the folder.
        folder: The folder.
        arrays: The arrays on the host.
        shardings: How those arrays were split that no process held in full.
    """

    def __init__(
        self,
        subject: str,
        folder: Path,
        arrays: Mapping[str, np.ndarray],
        shardings: Mapping[str, jax.sharding.Sharding],
    ) -> None:
        super().__init__(subject)
        self._folder = folder
        self._arrays = arrays
        self._shardings = shardings

    def write_own(self) -> None:
        """There is nothing to write before the leader finishes."""

    def _draft(self) -> Draft:
        return Draft(self._folder)

    def _finish(self, draft: Draft, given_up: threading.Event) -> Written:
        draft.create()
        start_writing(draft.store, _numbered(self._arrays))()
        join_parts(draft.store)
        model = {name: self._for_fingerprint(name) for name in self._arrays if name.startswith(MODEL)}
        step = int(self._arrays.get(STEP, 0))
        return Written(step, _forms(self._arrays), _secure(draft.store, draft.store), _by_own_name(model))

    def _for_fingerprint(self, name: str) -> np.ndarray | Digests:
        """A run has the same fingerprint whether or not its processes share a disk."""
        array = self._arrays[name]
        if name not in self._shardings:
            return array
        indices = self._shardings[name].devices_indices_map(array.shape).values()
        regions = {region(index, array.shape): index for index in indices}
        shards = {name: digest_shard(array[index]) for name, index in regions.items()}
        return Digests(array.dtype, array.shape, shards)


class ShardedSnapshot(Snapshot):
    """Each process writes its own shards to a disk that all share, and leaves the leader a receipt.

    Args:
        subject: What messages call the folder.
        store: The draft's store, by this process's path to it.
        arrays: The arrays on the devices.
        group: The processes.
        mailbox: Where the receipts go.
        draft: In the leader, the draft that it has created.
    """

    def __init__(
        self,
        subject: str,
        store: Path,
        arrays: Arrays,
        group: ProcessGroup,
        mailbox: Mailbox,
        draft: Draft | None,
    ) -> None:
        super().__init__(subject)
        self._store = store
        self._group = group
        self._mailbox = mailbox
        self._created = draft
        self._forms = _forms(arrays)
        self._step = int(arrays.get(STEP, 0))
        with reporting_failure(subject):
            self._wait_until_written = start_writing(store, _numbered(arrays))
        # JAX keeps the host's copy of a shard, so these take no more memory than Orbax has taken.
        self._model: dict[str, np.ndarray | Digests] = {}
        self._own_shards: dict[str, dict[str, np.ndarray]] = {}
        for name, array in arrays.items():
            if not name.startswith(MODEL):
                continue
            if _is_split(array):
                self._model[name] = Digests(array.dtype, array.shape, {})
                self._own_shards[name] = _shards_to_write(array)
            elif group.is_leader:
                self._model[name] = np.asarray(array.addressable_shards[0].data if array.size else array)

    def write_own(self) -> None:
        with reporting_failure(self._subject):
            self._wait_until_written()
            files = _secure(own_folder(self._store, self._group.index), self._store)
            digests = {
                name: {place: digest_shard(shard) for place, shard in shards.items()}
                for name, shards in self._own_shards.items()
            }
            self._own_shards = {}
            self._mailbox.post(str(self._group.index), {"files": files, "digests": digests})

    def _draft(self) -> Draft:
        assert self._created is not None
        return self._created

    def _finish(self, draft: Draft, given_up: threading.Event) -> Written:
        processes = range(self._group.size)
        receipts = self._mailbox.collect([str(process) for process in processes], given_up)
        self._mailbox.close()
        join_parts(draft.store)
        files = _secure(draft.store, draft.store, {own_folder(draft.store, each) for each in processes})
        model = dict(self._model)
        for receipt in receipts:
            files |= receipt["files"]
        for name, array in self._model.items():
            if isinstance(array, Digests):
                shards = [receipt["digests"][name] for receipt in receipts]
                model[name] = array._replace(shards={key: own[key] for own in shards for key in own})
        return Written(self._step, self._forms, files, _by_own_name(model))


def take_snapshot(
    subject: str, folder: Path, arrays: Arrays, placement: Placement, buffers: dict[str, np.ndarray]
) -> Snapshot:
    """Copies arrays to the host. Every process of a group calls it.

    Args:
        subject: What messages call the folder.
        folder: Where the arrays are to be written, by this process's own path.
        arrays: The arrays by name.
        placement: Where they are.
        buffers: On one CPU device the copies are made in these, which are allocated if there are none.
    """
    group = placement.group
    if group.size == 1:
        return WholeSnapshot(subject, folder, _copy_to_host(arrays, placement, buffers), {})
    draft = None

    def create() -> str:
        nonlocal draft
        with reporting_failure(subject):
            draft = Draft(folder)
            draft.create()
        return os.path.relpath(draft.store, folder.parent)

    store = folder.parent / group.from_leader(create)
    mailbox = Mailbox.open(store, group)
    if mailbox:
        with group.in_step():
            return ShardedSnapshot(subject, store, arrays, group, mailbox, draft)
    shardings = {name: array.sharding for name, array in arrays.items() if _is_split(array)}
    return WholeSnapshot(subject, folder, _gather_in_leader(arrays, group), shardings)


def _copy_to_host(
    arrays: Arrays, placement: Placement, buffers: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    if placement.platform != "cpu" or placement.mesh.size > 1:
        return jax.device_get(arrays)  # type: ignore[no-any-return]
    # Views would cost more: XLA would then copy their buffers itself, on one thread and into new pages.
    if not buffers:
        buffers.update({name: np.empty(array.shape, array.dtype) for name, array in arrays.items()})
    with ThreadPoolExecutor(_COPYING_THREADS) as pool:
        list(pool.map(lambda name: np.copyto(buffers[name], np.asarray(arrays[name])), arrays))
    return buffers


def _gather_in_leader(arrays: Arrays, group: ProcessGroup) -> dict[str, np.ndarray]:
    gathered = {}
    for name, array in arrays.items():  # One at a time, since each is whole on every device.
        with group.in_step():
            array = whole(array).block_until_ready()
        if group.is_leader:
            gathered[name] = np.array(array)
    return gathered


def _is_split(array: jax.Array) -> bool:
    return bool(array.size) and not array.is_fully_replicated


def _shards_to_write(array: jax.Array) -> dict[str, np.ndarray]:
    """Of the devices that hold the same shard, Orbax takes it from the first."""
    first_copies = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    return {region(shard.index, array.shape): np.asarray(shard.data) for shard in first_copies}


def _numbered(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Orbax gives some characters in names a meaning, and refuses empty arrays."""
    return {str(number): array for number, array in enumerate(arrays.values()) if array.size}


def _forms(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {"dtype": str(array.dtype), "shape": list(array.shape)} for name, array in arrays.items()}


def _by_own_name(model: Mapping[str, np.ndarray | Digests]) -> dict[str, np.ndarray | Digests]:
    return {name.removeprefix(MODEL): array for name, array in model.items()}


def _secure(folder: Path, store: Path, skip: Collection[Path] = ()) -> dict[str, dict[str, Any]]:
    """Syncs a folder to the disk, and returns its files' checksums by their paths in the store."""
    if not folder.is_dir():
        return {}
    files = {}
    for entry in folder.iterdir():
        if entry.is_file():
            sync(entry)
            files[entry.relative_to(store).as_posix()] = describe_file(entry)
        elif entry not in skip:
            files |= _secure(entry, store)
    sync(folder)
    return files
