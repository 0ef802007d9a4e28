"""Files below an fsspec URL."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, OnwardError, UsageError
from onward.utils.extras import require

# An object appears whole or not at all, and has no folder. Making one might even create a bucket.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}


class Unreachable(CheckpointError):
    """It may be over in a moment."""


class Store:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self._fsspec = require("fsspec", "files", "a mirror", key)
        try:
            kind = self._fsspec.get_filesystem_class(self._fsspec.core.split_protocol(url)[0])
        except (ImportError, ValueError) as error:
            repair = "Write it like s3://bucket/run, gs://bucket/run or a folder's path."
            repair = repair if isinstance(error, ValueError) else "Do so with pip."
            raise UsageError(f"{url} can't be opened. {str(error).rstrip('.')}. {repair}", key) from None
        protocols = {kind.protocol} if isinstance(kind.protocol, str) else {*kind.protocol}
        self._has_folders = not _OBJECT_STORES & protocols
        self.local_path = (
            Path(self._fsspec.core.strip_protocol(url)).resolve() if "file" in protocols else None
        )
        self._opened: tuple[Any, str] | None = None

    def read(self, name: str) -> bytes | None:
        with self._at(name) as (system, path), contextlib.suppress(FileNotFoundError):
            return bytes(system.cat_file(path))
        return None

    def names(self, folder: str = "") -> list[str]:
        """What is directly in `folder`."""
        with self._at(folder) as (system, path), contextlib.suppress(FileNotFoundError):
            listed = (name.rstrip("/") for name in system.ls(path, detail=False))
            return [posixpath.basename(name) for name in listed if name != path]
        return []

    def files(self, folder: str) -> list[str]:
        """Every file below `folder`, by its path from there."""
        with self._at(folder) as (system, path):
            return [posixpath.relpath(name, path) for name in system.find(path)]

    def get(self, name: str, file: Path) -> bool:
        """False if there is no such file."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._at(name) as (system, path), contextlib.suppress(FileNotFoundError):
            system.get_file(path, str(file))
            return True
        return False

    def put(self, file: Path, name: str, moved: Callable[[], None] = lambda: None) -> None:
        """`name` is what it was before, or all of `file`. `moved` is called whenever bytes have gone."""
        progress = self._fsspec.callbacks.Callback(hooks={"moved": lambda *_, **__: moved()})
        with self._at(name) as (system, path):
            if not self._has_folders:
                system.put_file(str(file), path, callback=progress)
            else:
                system.makedirs(posixpath.dirname(path), exist_ok=True)
                system.put_file(str(file), f"{path}.partial", callback=progress)
                system.mv(f"{path}.partial", path)
        moved()

    def remove(self, name: str) -> None:
        with self._at(name) as (system, path), contextlib.suppress(FileNotFoundError):
            system.rm(path, recursive=True)

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            # Without caches, since another machine may have written since.
            self._opened = self._opened or self._fsspec.core.url_to_fs(
                self.url, skip_instance_cache=True, use_listings_cache=False
            )
            yield self._opened[0], posixpath.join(self._opened[1], name).rstrip("/")
        except OnwardError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise Unreachable(f"The mirror {self.url} can't be reached ({cause}).") from None
