"""Files below an fsspec URL."""

import contextlib
import glob
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, OnwardError, UsageError
from onward.runs.mirror.mounts import unmounted_drive
from onward.utils.extras import require

# An object appears whole or not at all, and has no folder. Making one might even create a bucket.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss", "memory"}
_STREAMS = 8


class Unreachable(CheckpointError):
    """The mirror can't be reached, which may be over in a moment."""


class Lost(CheckpointError):
    """The mirror lacks a file that was asked for."""


class Store:
    """The files below a URL, by their paths from there. Any method may raise `Unreachable`.

    Attributes:
        url: The URL, or a folder's path.
        local_path: The folder that it names, if that is on this machine.
        was_used: Whether the run has been mirrored here, so that `local_path` should exist.
        streams: How many files may be moved at once.
    """

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self._fsspec = require("fsspec", "files", "a mirror", key)
        try:
            protocol, _ = self._fsspec.core.split_protocol(url)
            system = self._fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            repair = "You can install it with pip."  # fsspec's own message names the package to install.
            if isinstance(error, ValueError):
                repair = "Write it like s3://bucket/run, gs://bucket/run or a folder's path."
            raise UsageError(f"{url} can't be opened. {str(error).rstrip('.')}. {repair}", key) from None
        protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        self._has_folders = protocols.isdisjoint(_OBJECT_STORES)
        self.local_path: Path | None = None
        if "file" in protocols:
            self.local_path = Path(self._fsspec.core.strip_protocol(url)).resolve()
        self.was_used = False
        # Other clients, such as those of FTP and SFTP, have one connection, which threads can't share.
        self.streams = _STREAMS if self.local_path or not self._has_folders else 1
        self._is_s3 = "s3" in protocols
        self._opened: tuple[Any, str] | None = None

    def read(self, name: str) -> bytes | None:
        """Returns a file's content, or None if there is no such file."""
        with self._at(name) as (system, path), contextlib.suppress(FileNotFoundError):
            return bytes(system.cat_file(path))
        return None

    def names(self, folder: str = "") -> list[str]:
        """Lists the files and folders that are directly in `folder`."""
        with self._at(folder) as (system, path), contextlib.suppress(FileNotFoundError):
            listed = (name.rstrip("/") for name in system.ls(path, detail=False))
            return [posixpath.basename(name) for name in listed if name != path]
        return []

    def files(self, folder: str) -> list[str]:
        """Lists every file below `folder`, by its path from there."""
        with self._at(folder) as (system, path):
            return [posixpath.relpath(name, path) for name in system.find(path)]

    def get(self, name: str, file: Path) -> None:
        """Downloads `name` to `file`, or raises `Lost` if there is no such file."""
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._at(name) as (system, path):
            try:
                system.get_file(path, str(file))
            except FileNotFoundError:
                raise Lost(f"{name} is missing from the mirror {self.url}. Restore it from a copy.") from None

    def put(self, file: Path, name: str, moved: Callable[[], None] = lambda: None) -> None:
        """Uploads `file`, and calls `moved` whenever bytes have gone.

        At every moment `name` is what it was before, or all of `file`.
        """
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
        """Deletes a file or a folder, if it is there."""
        with self._at(name) as (system, path), contextlib.suppress(FileNotFoundError):
            if self.local_path or (self._has_folders and glob.escape(path) == path):
                system.rm(path, recursive=True)
                return
            for file in system.find(path):  # `rm` would read the path as a pattern.
                system.rm_file(file)

    def abort_uploads(self) -> None:
        """Deletes the pieces of large files whose upload was killed. S3 hides them, and charges for them."""
        if not self._is_s3:
            return
        # Not everyone who may write to a bucket may do this.
        with contextlib.suppress(Unreachable), self._at("") as (system, path):
            bucket, prefix, _ = system.split_path(f"{path}/")
            prefix = posixpath.join(prefix, "")
            for upload in system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get(
                "Uploads", []
            ):
                system.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )

    def _check_mounted(self) -> None:
        """Writing to a drive that isn't mounted would succeed, on the disk beneath it."""
        if self.local_path is None:
            return
        drive = unmounted_drive(self.local_path)
        if drive:
            raise Unreachable(f"The mirror {self.url} can't be reached, because {drive} isn't mounted.")
        if self.was_used and not self.local_path.is_dir():
            raise Unreachable(
                f"The mirror {self.url} has disappeared. Mount its drive, or create that folder to upload "
                "the run again."
            )

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        """Yields the file system and the path of `name` in it, and turns their errors into `Unreachable`."""
        try:
            self._check_mounted()
            if self._opened is None:  # Caches are off, since another machine may write at any time.
                self._opened = self._fsspec.core.url_to_fs(
                    self.url, skip_instance_cache=True, use_listings_cache=False
                )
            system, root = self._opened
            yield system, posixpath.join(root, name).rstrip("/")
        except OnwardError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            raise Unreachable(f"The mirror {self.url} can't be reached ({cause}).") from None
