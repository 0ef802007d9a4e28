"""Turns written arrays into a checkpoint or a frozen store, in one step that a kill can't leave half done."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onward.checkpoint import frozen
from onward.checkpoint.fingerprint import Digests, fingerprint
from onward.checkpoint.manifest import MANIFEST_NAME, Manifest
from onward.errors import CheckpointError
from onward.utils.files import DISK_REPAIR, discard, remove_atomically, scratch_path, sync


class Written(NamedTuple):
    """What a manifest needs to know of the arrays in a store.

    Attributes:
        step: The number of updates before the save. A frozen store has 0.
        arrays: Each array's `dtype` and `shape`, by name.
        files: Each file's `size` and `sha256`, by its path in the store.
        model: The model's arrays by their own names, for the fingerprint.
    """

    step: int
    arrays: dict[str, dict[str, Any]]
    files: dict[str, dict[str, Any]]
    model: Mapping[str, np.ndarray | Digests]


class Draft:
    """A folder that is being written. Until it is committed, the folder is what it was before.

    A new folder is made under a scratch name, and is then renamed. In a folder that exists, a new store goes
    beside the old one, and replacing the manifest switches from one to the other.

    Args:
        folder: The checkpoint. Making the draft writes nothing yet.

    Attributes:
        store: Where the arrays go.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._place = folder if folder.is_dir() else scratch_path(folder)
        self.store = self._place / ("arrays-b" if _store_in_use(folder) == "arrays-a" else "arrays-a")

    def create(self) -> None:
        """Makes an empty store."""
        self.tidy()
        if not self._folder.parent.is_dir():
            self._folder.parent.mkdir(parents=True)
            sync(self._folder.parent.parent)
        self.store.mkdir(parents=True)

    def commit(
        self,
        written: Written,
        progress: dict[str, Any] | None,
        data: dict[str, Any] | None,
        frozen_name: str | None,
    ) -> None:
        """Makes it the checkpoint. The arguments after `written` are the `Manifest`'s fields."""
        self._seal(written, fingerprint(written.model, frozen_name), progress, data, frozen_name)
        if self._place != self._folder:
            self._rename(self._folder)

    def commit_frozen(self, written: Written, only_as: str | None = None) -> str:
        """Makes it the frozen store that is named after its arrays, unless that is there and intact.

        Args:
            written: The store's content.
            only_as: If the arrays have another name than this, nothing is committed.

        Returns:
            The name.
        """
        checksum = fingerprint(written.model)
        store = self._folder.with_name(checksum[: frozen.NAME_LENGTH])
        if only_as in (None, store.name) and frozen.damage_to(store):
            self._seal(written, checksum, progress=None, data=None, frozen_name=None)
            if store.exists():
                remove_atomically(store)
            self._rename(store)
        return store.name

    def tidy(self) -> None:
        """Deletes what isn't part of the checkpoint: an earlier store after a commit, or else the new one."""
        if self._place != self._folder:
            discard(self._place)
            return
        in_use = _store_in_use(self._folder)
        for store in list(self._folder.glob("arrays-[ab]*")):
            if store.name != in_use:
                discard(store)

    def _seal(
        self,
        written: Written,
        checksum: str,
        progress: dict[str, Any] | None,
        data: dict[str, Any] | None,
        frozen_name: str | None,
    ) -> None:
        sync(self._place)
        Manifest(
            step=written.step,
            fingerprint=checksum,
            store=self.store.name,
            arrays=written.arrays,
            files={f"{self.store.name}/{name}": written.files[name] for name in sorted(written.files)},
            progress=progress,
            data=data,
            frozen=frozen_name,
        ).write(self._place)

    def _rename(self, folder: Path) -> None:
        self._place.replace(folder)
        sync(folder.parent)


def _store_in_use(folder: Path) -> str | None:
    """Returns the store that the manifest names, or None if there is no readable manifest."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / MANIFEST_NAME).read_bytes())["checkpoint"]["store"])
    return None


@contextlib.contextmanager
def reporting_failure(subject: str) -> Iterator[None]:
    """Turns whatever goes wrong in a save into a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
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
