"""Writes and reads one checkpoint: a folder with a manifest and a store of arrays."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.frozen import NAME_LENGTH, check_store, damage_to, find_store
from onward.checkpoint.manifest import MANIFEST_NAME, Manifest, describe_file
from onward.checkpoint.orbax_store import read_arrays, write_arrays
from onward.errors import CheckpointError, UsageError, listing
from onward.optim.schedule_free import evaluation_weights, find_iterates
from onward.utils.files import (
    DISK_REPAIR,
    appearing,
    check_storable,
    discard,
    remove_atomically,
    sync,
    sync_tree,
)

MODEL = "model/"
OPTIMIZER = "optimizer/"


def write_checkpoint(
    folder: Path,
    arrays: Mapping[str, np.ndarray],
    progress: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
    frozen: str | None = None,
) -> None:
    """Saves a checkpoint. At every moment `folder` is what it was before, or the whole new checkpoint.

    Args:
        folder: Where to save it. It may hold an earlier checkpoint, which is replaced.
        arrays: The training state by name, with `counters/step` among it.
        progress: What `fit` needs in order to resume, as JSON.
        data: How inputs are read, as JSON.
        frozen: The name of the frozen store that has the model's other arrays.

    Raises:
        CheckpointError: It could not be written.
    """
    check_storable(folder)
    with _reporting_failure(f"the checkpoint {folder}"):
        if folder.is_dir():
            _fill(folder, arrays, progress, data, frozen)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with appearing(folder) as scratch:
                scratch.mkdir()
                _fill(scratch, arrays, progress, data, frozen)


def frozen_name(arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the name of the frozen store that holds exactly these arrays."""
    return fingerprint(arrays)[:NAME_LENGTH]


def write_frozen(store: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves a frozen store, unless it is there and intact. `store` must end in the arrays' `frozen_name`.

    Raises:
        CheckpointError: It could not be written.
    """
    with _reporting_failure(f"the frozen weights {store}"):
        if damage_to(store) is None:
            return
        if store.exists():
            remove_atomically(store)
        store.parent.mkdir(exist_ok=True)
        sync(store.parent.parent)
        with appearing(store) as scratch:
            scratch.mkdir()
            _fill(scratch, arrays, progress=None, data=None, frozen=None)


@contextlib.contextmanager
def _reporting_failure(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax's storage layer raises ValueError and bare Exception too.
        code = os_error_code(error)
        cause = error if code is None else f"{os.strerror(code)}. {DISK_REPAIR}"
        raise CheckpointError(f"Could not save {subject}: {cause}") from error


def os_error_code(error: Exception) -> int | None:
    """Returns the `errno` behind a failed save, if there is one.

    Orbax's storage layer, TensorStore, gives it only in the text of its error, in a form that it doesn't
    promise. No other code reads that text, and `tests/runs/test_orbax_errors.py` fails when it changes.
    """
    found = re.search(r"(?:os_error_code='|\[Errno )(\d+)['\]]", str(error))
    return int(found[1]) if found else None


def _fill(
    folder: Path,
    arrays: Mapping[str, np.ndarray],
    progress: dict[str, Any] | None,
    data: dict[str, Any] | None,
    frozen: str | None,
) -> None:
    """Writes a new store beside any old one. Replacing the manifest then switches from one to the other."""
    store = folder / ("arrays-b" if _store_in_use(folder) == "arrays-a" else "arrays-a")
    _discard_unused_stores(folder)
    try:
        # Arrays are numbered, as Orbax gives some characters in names a meaning. It also refuses empty ones.
        write_arrays(store, {str(i): array for i, array in enumerate(arrays.values()) if array.size})
        sync_tree(store)
        sync(folder)
        files = sorted(path for path in store.rglob("*") if path.is_file())
        Manifest(
            step=int(arrays.get("counters/step", 0)),  # A frozen store has no step.
            fingerprint=fingerprint(arrays, frozen),
            store=store.name,
            arrays={name: _form(array) for name, array in arrays.items()},
            files={path.relative_to(folder).as_posix(): describe_file(path) for path in files},
            progress=progress,
            data=data,
            frozen=frozen,
        ).write(folder)
    finally:
        _discard_unused_stores(folder)


def _store_in_use(folder: Path) -> str | None:
    """Returns the store that the manifest names, or None if there is no readable manifest."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / MANIFEST_NAME).read_bytes())["checkpoint"]["store"])
    return None


def _discard_unused_stores(folder: Path) -> None:
    in_use = _store_in_use(folder)
    for store in list(folder.glob("arrays-[ab]*")):
        if store.name != in_use:
            discard(store)


def read_checkpoint(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
    """Returns a checkpoint's arrays by name, frozen ones included, after checking each file's checksum.

    Args:
        folder: The checkpoint.
        wanted: Tells by an array's name whether to read it.

    Raises:
        CheckpointError: The checkpoint is damaged, or its frozen store is damaged or missing.
    """
    check_storable(folder)
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    arrays = {}
    if manifest.frozen:
        store = find_store(folder, manifest.frozen)
        arrays = _read_listed(store, check_store(store), wanted)
    return arrays | _read_listed(folder, manifest, wanted)


def _read_listed(folder: Path, manifest: Manifest, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".

    keys = {name: str(i) for i, name in enumerate(manifest.arrays) if wanted(name)}
    arrays = {key: np.empty(**manifest.arrays[name]) for name, key in keys.items()}
    stored = {key: array for key, array in arrays.items() if array.size}  # Empty arrays were never stored.
    arrays |= read_arrays(folder / manifest.store, stored)
    return {name: np.asarray(arrays[key]) for name, key in keys.items()}


def read_trained(folder: Path, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Like `read_checkpoint`, but without the optimizer, and with the weights that are meant for evaluation.

    They differ from the saved weights only if the optimizer is schedule-free.
    """
    names = {
        name.removeprefix(OPTIMIZER) for name in Manifest.read(folder).arrays if name.startswith(OPTIMIZER)
    }
    needed = {OPTIMIZER + name for pair in find_iterates(names).values() for name in pair}
    arrays = read_checkpoint(
        folder, lambda name: name in needed or (wanted(name) and not name.startswith(OPTIMIZER))
    )
    optimizer = dict.fromkeys(names) | {name.removeprefix(OPTIMIZER): arrays.pop(name) for name in needed}
    model = {name.removeprefix(MODEL): array for name, array in arrays.items() if name.startswith(MODEL)}
    return arrays | {MODEL + name: np.asarray(x) for name, x in evaluation_weights(model, optimizer).items()}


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


def fingerprint(arrays: Mapping[str, np.ndarray], frozen: str | None = None) -> str:
    """Returns a SHA-256 of the name, type, shape and bytes of each model array, in order of name.

    The name of a `frozen` store, which is such a hash itself, stands for the arrays that it holds.
    """
    digest = hashlib.sha256(f"frozen {frozen}\n".encode() if frozen else b"")
    for name in sorted(name for name in arrays if name.startswith(MODEL)):
        array = arrays[name]
        digest.update(f"{name.removeprefix(MODEL)} {array.dtype} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _form(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape)}
