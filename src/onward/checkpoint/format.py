"""Reads one checkpoint, which is a folder with a manifest and a store of arrays. It needs no JAX."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.frozen import check_store, find_store
from onward.checkpoint.manifest import Manifest
from onward.checkpoint.orbax_store import ArrayReader, Index
from onward.errors import UsageError, listing
from onward.optim.schedule_free import evaluation_weight, find_iterates
from onward.utils.files import check_storable

MODEL = "model/"
OPTIMIZER = "optimizer/"
STEP = "counters/step"


@dataclass(frozen=True)
class SavedArray:
    """An array on the disk, of which any part can be read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    source: Callable[[Index], np.ndarray]

    def read(self, index: Index = ()) -> np.ndarray:
        """Returns a part of the array, or by default all of it."""
        if 0 in self.shape:  # Empty arrays are never stored.
            return np.empty(self.shape, self.dtype)[index]
        return np.asarray(self.source(index), self.dtype)


def verify_checkpoint(folder: Path, process: int = 0, processes: int = 1) -> None:
    """Checks a checkpoint and its frozen store against their checksums, or one process's share of them.

    Raises:
        CheckpointError: The checkpoint is damaged, or its frozen store is damaged or missing.
    """
    check_storable(folder)
    manifest = Manifest.parse(folder)
    manifest.share(process, processes).verify(folder)
    if manifest.frozen:
        check_store(find_store(folder, manifest.frozen), process=process, processes=processes)


def list_arrays(folder: Path) -> dict[str, SavedArray]:
    """Returns the arrays of a verified checkpoint, frozen ones included, without reading any."""
    import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".

    manifest = Manifest.parse(folder)
    arrays = list_arrays(find_store(folder, manifest.frozen)) if manifest.frozen else {}
    reader = ArrayReader(folder / manifest.store)
    for number, (name, form) in enumerate(manifest.arrays.items()):
        source = functools.partial(reader.read, str(number))
        arrays[name] = SavedArray(tuple(form["shape"]), np.dtype(form["dtype"]), source)
    return arrays


def for_evaluation(arrays: Mapping[str, SavedArray]) -> dict[str, SavedArray]:
    """Leaves the optimizer's arrays out, and gives the weights that are meant for evaluation.

    They differ from the saved weights only if the optimizer is schedule-free.
    """
    kept = {name: array for name, array in arrays.items() if not name.startswith(OPTIMIZER)}
    optimizer = {name.removeprefix(OPTIMIZER): array for name, array in arrays.items() if name not in kept}
    for name, (z_name, b1_name) in find_iterates(optimizer).items():
        y = arrays[MODEL + name]
        source = functools.partial(_read_evaluation_weight, y, optimizer[z_name], optimizer[b1_name])
        kept[MODEL + name] = SavedArray(y.shape, y.dtype, source)
    return kept


def _read_evaluation_weight(y: SavedArray, z: SavedArray, b1: SavedArray, index: Index) -> np.ndarray:
    return np.asarray(evaluation_weight(y.read(index), z.read(index), b1.read()))


def check_structure(folder: Path, saved: Mapping[str, Any], current: Mapping[str, Any], repair: str) -> None:
    """Refuses a checkpoint whose arrays differ from the trainer's in name, shape or type.

    Args:
        folder: The checkpoint, for the message.
        saved: Its arrays by name.
        current: The trainer's arrays by name.
        repair: The advice that ends the message.
    """

    def show(arrays: Mapping[str, Any], name: str) -> str:
        return f"{arrays[name].dtype}{list(arrays[name].shape)}" if name in arrays else "absent"

    names = sorted({*saved, *current}, key=lambda name: (not name.startswith(MODEL), name))
    clashes = [
        f"{name} is {show(saved, name)} in the checkpoint but {show(current, name)} in the trainer"
        for name in names
        if show(saved, name) != show(current, name)
    ]
    if clashes:
        raise UsageError(
            f"The checkpoint {folder} doesn't match this trainer: {listing(clashes, 3)}. {repair}"
        )
