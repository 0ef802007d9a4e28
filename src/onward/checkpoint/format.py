"""Writes and reads one checkpoint: a folder with a manifest and a store of arrays."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onward.checkpoint.manifest import MANIFEST_NAME, Manifest, describe_file
from onward.checkpoint.orbax_store import read_arrays, write_arrays
from onward.errors import CheckpointError, UsageError, listing
from onward.optim.schedule_free import evaluation_weights, find_iterates
from onward.utils.files import DISK_REPAIR, appearing, check_storable, discard, sync, sync_tree

MODEL = "model/"
OPTIMIZER = "optimizer/"


def write_checkpoint(
    folder: Path,
    arrays: Mapping[str, np.ndarray],
    progress: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
) -> None:
    """Saves a checkpoint. At every moment `folder` is what it was before, or the whole new checkpoint.

    Args:
        folder: Where to save it. It may hold an earlier checkpoint, which is replaced.
        arrays: The training state by name, with `counters/step` among it.
        progress: What `fit` needs in order to resume, as JSON.
        data: How inputs are read, as JSON.

    Raises:
        CheckpointError: It could not be written.
    """
    check_storable(folder)
    try:
        if folder.is_dir():
            _fill(folder, arrays, progress, data)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with appearing(folder) as scratch:
                scratch.mkdir()
                _fill(scratch, arrays, progress, data)
    except Exception as error:  # Orbax's storage layer raises ValueError and bare Exception too.
        code = os_error_code(error)
        cause = error if code is None else f"{os.strerror(code)}. {DISK_REPAIR}"
        raise CheckpointError(f"Could not save the checkpoint {folder}: {cause}") from error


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
            step=int(arrays["counters/step"]),
            fingerprint=fingerprint(arrays),
            store=store.name,
            arrays={name: _form(array) for name, array in arrays.items()},
            files={path.relative_to(folder).as_posix(): describe_file(path) for path in files},
            progress=progress,
            data=data,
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
    """Returns a checkpoint's arrays by name, after checking every file against its checksum.

    Args:
        folder: The checkpoint.
        wanted: Tells by an array's name whether to read it.

    Raises:
        CheckpointError: The checkpoint is damaged.
    """
    import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".

    check_storable(folder)
    manifest = Manifest.read(folder)
    manifest.verify(folder)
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


def fingerprint(arrays: Mapping[str, np.ndarray]) -> str:
    """Returns a SHA-256 of the name, type, shape and bytes of each model array, in order of name."""
    digest = hashlib.sha256()
    for name in sorted(name for name in arrays if name.startswith(MODEL)):
        array = arrays[name]
        digest.update(f"{name.removeprefix(MODEL)} {array.dtype} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _form(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape)}
