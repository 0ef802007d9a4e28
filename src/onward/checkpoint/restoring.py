"""Reads a checkpoint onto the devices. Each process of a group reads only its own shards."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.checkpoint.format import (
    OPTIMIZER,
    SavedArray,
    check_structure,
    for_evaluation,
    list_arrays,
    verify_checkpoint,
)
from onward.checkpoint.manifest import MANIFEST_NAME, Manifest
from onward.checkpoint.orbax_store import Index
from onward.checkpoint.progress import Progress
from onward.data.schema import Schema
from onward.engine.precision import SCALE_COUNTERS
from onward.engine.sharding import Placement
from onward.engine.state import TrainState
from onward.errors import CheckpointError, UsageError
from onward.optim.ema import EMA_WEIGHT
from onward.utils.distributed import ProcessGroup
from onward.utils.trees import Arrays

_EMA_WEIGHT = f"counters/{EMA_WEIGHT}"


class OpenCheckpoint:
    """A checkpoint that has passed every check, and is ready to be loaded. Every process makes one.

    Args:
        folder: The checkpoint, by this process's own path. Without a shared disk, only the leader's counts.
        like: A state with the arrays that are expected.
        placement: Where the arrays go.
        renamed: Today's name for each array that an earlier version of Onward saved under another.
        repair: What to advise if the checkpoint has other arrays.
        skip: Arrays whose names begin with one of these aren't read. Without the optimizer's, the weights are
            those for evaluation.

    Attributes:
        step: The number of updates before the save.
        schema: How inputs are read.
        progress: What `fit` needs in order to resume, if `fit` saved it.
        frozen_name: The name of its frozen store, if it has one.
        frozen_arrays: The names of the arrays in that store.

    Raises:
        CheckpointError: The checkpoint is damaged.
        UsageError: The disk refuses to read it, or its arrays differ from those of `like`.
    """

    def __init__(
        self,
        folder: Path,
        like: TrainState,
        placement: Placement,
        renamed: Mapping[str, str],
        repair: str,
        skip: tuple[str, ...] = (),
    ) -> None:
        self._placement = placement
        group = placement.group
        self._is_relayed = group.size > 1 and not group.shares(folder / MANIFEST_NAME)
        saved: dict[str, SavedArray] = {}

        def verify(process: int, processes: int) -> None:
            with _reporting_read_errors(folder):
                verify_checkpoint(folder, process, processes)
                saved.update(list_arrays(folder))

        if self._is_relayed:
            group.from_leader(lambda: verify(0, 1))
        else:
            group.in_each(lambda: verify(group.index, group.size))
        facts = group.from_leader(lambda: _describe(folder, saved))
        self.step: int = facts["step"]
        self.schema = Schema.from_json(facts["schema"])
        self.progress = Progress.from_json(facts["progress"]) if facts["progress"] else None
        self.frozen_name: str | None = facts["frozen_name"]
        self.frozen_arrays: set[str] = set(facts["frozen_arrays"])

        if self._is_relayed:
            saved = _relayed(saved, group)
        if OPTIMIZER in skip:
            saved = for_evaluation(saved)
        saved = {name: array for name, array in saved.items() if not name.startswith(skip)}
        self._like = _with_ema_weight(like, is_saved=_EMA_WEIGHT in saved)
        expected = self._like.flatten()
        self._arrays = _migrated(saved, expected, renamed)
        check_structure(folder, self._arrays, expected, repair)

    def read(self, name: str) -> np.ndarray:
        """Returns one array on the host, by its name in the checkpoint."""
        return self._arrays[name].read()

    def load(self) -> TrainState:
        """Returns the saved state on the devices.

        It frees the arrays of `like` first, because a device that can hold the state may not hold two.

        Raises:
            CheckpointError: The files have changed since they were checked, or the disk has failed.
        """
        old = self._like.flatten()
        # A trained state must outlast a read that fails. The host of a single process has room for that.
        is_kept_meanwhile = self._like.step > 0 and self._placement.group.size == 1
        outcome = "The trainer is unchanged."
        try:
            on_host = {name: self.read(name) for name in self._arrays if is_kept_meanwhile}
            outcome = "The trainer has lost its weights, so restore it again or build a new one."
            self._like.free()
            arrays: Arrays = {}
            for name, saved in self._arrays.items():
                read: Callable[[Any], Any] = saved.read
                if is_kept_meanwhile:
                    read = on_host.pop(name).__getitem__
                elif self._is_relayed:  # The processes must all ask the leader for the same parts.
                    read = saved.read().__getitem__
                arrays[name] = _place(saved, getattr(old[name], "sharding", self._placement.whole), read)
        except CheckpointError as error:
            raise CheckpointError(f"{error} {outcome}") from error
        return self._like.unflatten(arrays)


def _place(saved: SavedArray, sharding: jax.sharding.Sharding, read: Callable[[Any], Any]) -> jax.Array:
    array = jax.make_array_from_callback(saved.shape, sharding, read, saved.dtype)
    array.block_until_ready()  # Otherwise the host's copies could pile up.
    return array


@contextlib.contextmanager
def _reporting_read_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # It may well be whole, so it must not be set aside as damaged.
        problem = f"Could not read {error.filename or folder}: {error.strerror or error}."
        raise UsageError(f"{problem} Check the disk and the permissions, and try again.") from error


def _describe(folder: Path, saved: Mapping[str, SavedArray]) -> dict[str, Any]:
    with _reporting_read_errors(folder):
        manifest = Manifest.parse(folder)
    return {
        "step": manifest.step,
        "schema": manifest.data,
        "progress": manifest.progress,
        "frozen_name": manifest.frozen,
        "frozen_arrays": list(saved.keys() - manifest.arrays.keys()),
    }


def _relayed(saved: Mapping[str, SavedArray], group: ProcessGroup) -> dict[str, SavedArray]:
    """Gives every process the arrays that only the leader can read. It sends each whole when it is read."""

    def relay(name: str, dtype: str, shape: list[int]) -> SavedArray:
        def source(index: Index) -> np.ndarray:
            array = saved[name].read() if group.is_leader else np.empty(shape, dtype)
            return group.leaders_array(array)[index]

        return SavedArray(tuple(shape), np.dtype(dtype), source)

    forms = group.from_leader(lambda: [(name, str(each.dtype), each.shape) for name, each in saved.items()])
    return {name: relay(name, dtype, shape) for name, dtype, shape in forms}


def _migrated(
    saved: Mapping[str, SavedArray], expected: Arrays, renamed: Mapping[str, str]
) -> dict[str, SavedArray]:
    """A checkpoint's arrays, rid of the differences from today's state that are none of substance."""
    arrays = {}
    for name, array in saved.items():
        if name not in expected:
            name = renamed.get(name, name)
        elif name.startswith("ema/"):  # Onward 0.1 averaged in the weights' own type.
            array = dataclasses.replace(array, dtype=expected[name].dtype)
        arrays[name] = array
    if _EMA_WEIGHT not in expected:  # The EMA itself wasn't read, or is refused by its own arrays.
        arrays.pop(_EMA_WEIGHT, None)
    for counter, initial in SCALE_COUNTERS.items():  # They come and go with float16.
        name = f"counters/{counter}"
        if name in expected:
            value = np.array(initial)
            arrays.setdefault(name, SavedArray(value.shape, value.dtype, value.__getitem__))
        else:
            arrays.pop(name, None)
    return arrays


def _with_ema_weight(state: TrainState, is_saved: bool) -> TrainState:
    """Gives the state the counter that debiases its EMA only if the checkpoint has it. Format 2 doesn't."""
    counters: dict[str, Any] = {name: each for name, each in state.counters.items() if name != EMA_WEIGHT}
    if is_saved and state.ema:
        counters[EMA_WEIGHT] = np.zeros((), np.float32)
    return state.replace(counters=counters)
