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
from onward.utils.files import DISK_REPAIR, appearing, check_storable, discard, sync, sync_tree

MODEL = "model/"


def write_checkpoint(
    folder: Path,
    arrays: Mapping[str, np.ndarray],
    progress: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
) -> None:
    """At every moment `folder` is what it was before, or the whole new checkpoint."""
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
        code = re.search(r"os_error_code='(\d+)'|\[Errno (\d+)\]", str(error))
        cause = f"{os.strerror(int(code[1] or code[2]))}. {DISK_REPAIR}" if code else error
        raise CheckpointError(f"Could not save the checkpoint {folder}: {cause}") from error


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
        # Numbered, as Orbax gives some characters in names a meaning. It also refuses empty arrays.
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
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / MANIFEST_NAME).read_bytes())["checkpoint"]["store"])
    return None


def _discard_unused_stores(folder: Path) -> None:
    in_use = _store_in_use(folder)
    for store in list(folder.glob("arrays-[ab]*")):
        if store.name != in_use:
            discard(store)


def read_checkpoint(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
    """The wanted arrays by name, after checking every file against its checksum."""
    import ml_dtypes  # noqa: F401  Teaches NumPy names such as "bfloat16".

    check_storable(folder)
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    forms = {name: (tuple(form["shape"]), np.dtype(form["dtype"])) for name, form in manifest.arrays.items()}
    keys = {name: str(i) for i, name in enumerate(forms) if wanted(name)}
    stored = read_arrays(folder / manifest.store, {k: forms[n] for n, k in keys.items() if all(forms[n][0])})
    return {
        name: np.asarray(stored[key]) if key in stored else np.empty(*forms[name])
        for name, key in keys.items()
    }


def check_structure(folder: Path, saved: Mapping[str, Any], current: Mapping[str, Any], repair: str) -> None:
    """Refuses a checkpoint whose arrays differ from the trainer's in name, shape or type."""

    def show(arrays: Mapping[str, Any], name: str) -> str:
        return f"{arrays[name].dtype}{list(arrays[name].shape)}" if name in arrays else "absent"

    names = sorted({*saved, *current}, key=lambda name: (not name.startswith(MODEL), name))
    clashes = [
        f"{name} is {show(saved, name)} there and {show(current, name)} here"
        for name in names
        if show(saved, name) != show(current, name)
    ]
    if clashes:
        raise UsageError(f"The checkpoint {folder} doesn't fit this trainer: {listing(clashes, 3)}. {repair}")


def fingerprint(arrays: Mapping[str, np.ndarray]) -> str:
    """SHA-256 over the model's arrays: the name, type, shape and bytes of each, in order of name."""
    digest = hashlib.sha256()
    for name in sorted(name for name in arrays if name.startswith(MODEL)):
        array = arrays[name]
        digest.update(f"{name.removeprefix(MODEL)} {array.dtype} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _form(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape)}
