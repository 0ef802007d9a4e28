"""Finds and checks the frozen weights that the checkpoints of a run share.

They are in a *frozen store*: a folder with the layout of a checkpoint, which is named after its arrays.
The checkpoint `RUN/checkpoints/<step>` names its store in its manifest, and finds it in `RUN/frozen/`.
"""

import re
from pathlib import Path

from onward.checkpoint.manifest import Manifest
from onward.errors import CheckpointError

FOLDER_NAME = "frozen"
NAME_LENGTH = 32  # A store's name is the start of its fingerprint.
NAME_PATTERN = f"[0-9a-f]{{{NAME_LENGTH}}}"
MIN_BYTES = 4096  # Frozen arrays that are smaller than this in all stay in each checkpoint.


def is_store(path: Path) -> bool:
    """Tells whether a path is that of a frozen store, and not of a file that a callback wrote."""
    return path.parent.name == FOLDER_NAME and bool(re.fullmatch(NAME_PATTERN, path.name))


def store_name(checkpoint: Path) -> str | None:
    """Returns the name of a checkpoint's store, or None if it has none or its manifest is damaged."""
    try:
        return Manifest.parse(checkpoint).frozen
    except CheckpointError:
        return None


def stores_folder(checkpoint: Path) -> Path:
    """Returns the folder of the stores, for a checkpoint in a run folder."""
    return checkpoint.absolute().parent.parent / FOLDER_NAME


def store_path(checkpoint: Path, name: str) -> Path:
    """Returns where the store `name` is for a checkpoint in a run folder."""
    return stores_folder(checkpoint) / name


def find_store(checkpoint: Path, name: str) -> Path:
    """Returns the store of a checkpoint, which may be given by a link, or raises a `CheckpointError`."""
    for store in (store_path(checkpoint, name), store_path(checkpoint.resolve(), name)):
        if store.is_dir():
            return store
    raise CheckpointError(
        f"The checkpoint {checkpoint} needs its run's frozen weights, {FOLDER_NAME}/{name}, but "
        f"{store_path(checkpoint, name)} is missing. If you copied the checkpoint out of its run folder, "
        "copy the whole run folder instead. To make a copy that stands alone, use Trainer.restore and then "
        "Trainer.save, or `onward export RUN --what weights`. If the run itself has lost that folder, "
        "restore it from a copy, or resume the run, which tries to repair it."
    )


def check_store(store: Path, contents: bool = True, process: int = 0, processes: int = 1) -> None:
    """Checks the size of each of a store's files, and with `contents` its checksum too.

    Of several `processes`, each checks only its own share of the files.

    Raises:
        CheckpointError: The store is missing or damaged.
    """
    if not store.is_dir():
        raise _damaged(store, "that folder is missing")
    manifest = Manifest.parse(store, _damaged)
    manifest.share(process, processes).verify(store, contents, _damaged)
    if manifest.fingerprint[:NAME_LENGTH] != store.name:
        raise _damaged(store, "the folder holds other weights than its name says")


def damage_to(store: Path, contents: bool = True) -> str | None:
    """Returns what `check_store` finds wrong with a store, or None if it is intact."""
    try:
        check_store(store, contents)
    except CheckpointError as error:
        return str(error)
    return None


def _damaged(store: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"The frozen weights that the run's checkpoints share, {store}, are damaged: {how}."
    )
