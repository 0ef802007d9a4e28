"""A run's copy at a URL.

`mirror.json` is written last, and whatever it doesn't list doesn't count. The folder of a checkpoint or a
frozen store is named after its content and is never changed, so an upload that is cut short spoils nothing.
"""

import contextlib
import dataclasses
import json
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from onward.checkpoint import frozen
from onward.checkpoint.manifest import FORMAT, MANIFEST_NAME, check_format
from onward.errors import CheckpointError, UsageError, listing
from onward.runs.environment import digest
from onward.runs.folder import IGNORABLE, RunFolder
from onward.runs.mirror.store import Lost, Store
from onward.runs.mirror.transfers import in_parallel
from onward.runs.record import RECORD_NAME
from onward.utils.files import appearing, discard, remove_atomically, sync_tree
from onward.version import __version__

INDEX_NAME = "mirror.json"
SECONDS_BETWEEN_SIGNS_OF_LIFE = 60
_SIGNS_MISSED = 5
_CHECKPOINT_FOLDER = re.compile(r"\d+-[0-9a-f]{16}")
_FROZEN_FOLDER = re.compile(frozen.NAME_PATTERN + "-[0-9a-f]{16}")


@dataclass(frozen=True)
class Index:
    """What `mirror.json` holds.

    Attributes:
        run: The id in the run's `run.json`.
        writer: The start that may write. An earlier one that is still alive finds itself replaced.
        files: The run's files, apart from those of its checkpoints.
        checksums: The SHA-256 of each of those files, so that a later start doesn't send it again.
        checkpoints: The folder of each step's checkpoint.
        frozen: The folder of each step's frozen store, if it has one. It starts with the store's name.
        status: The run's status at the last upload.
        written: When the index was written, in seconds since the epoch.
        format: The version of the mirror's layout.
        onward: The version of Onward that wrote it.
    """

    run: str | None
    writer: str
    files: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    checkpoints: dict[str, str] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)
    status: dict[str, Any] | None = None
    written: float = 0.0
    format: int = FORMAT
    onward: str = __version__

    @property
    def latest(self) -> int:
        """The step of the latest checkpoint, or -1 if there is none."""
        return max(map(int, self.checkpoints), default=-1)

    @property
    def is_silent(self) -> bool:
        """Whether the writer has missed several of its signs of life."""
        return time.time() - self.written > _SIGNS_MISSED * SECONDS_BETWEEN_SIGNS_OF_LIFE


def folder_name(folder: Path) -> str:
    """Names a checkpoint or a frozen store at the mirror after its own name and its files."""
    manifest = (folder / MANIFEST_NAME).read_bytes()
    return f"{folder.name}-{digest(manifest)[:16]}"


class Mirror:
    """Reads and replaces a mirror's index, and fetches what it lists. A bad URL is blamed on `key`."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = url
        self.store = Store(url, key)

    def index(self) -> Index | None:
        """Reads the index, if there is one. A damaged one raises a `CheckpointError`."""
        content = self.store.read(INDEX_NAME)
        if content is None:
            return None
        try:
            values = json.loads(content)
            check_format(values, f"{self.url}/{INDEX_NAME}")
            index = Index(**values)
            for name in map(PurePosixPath, [*index.files, *index.checkpoints, *index.checkpoints.values()]):
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{name} points outside the run folder")
            for folder in dict(index.frozen).values():
                if not _FROZEN_FOLDER.fullmatch(folder):
                    raise ValueError(f"{folder} isn't the name of a folder of frozen weights")
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            repair = "Restore it from a copy, or choose another mirror."
            raise CheckpointError(f"{self.url}/{INDEX_NAME} is damaged ({error}). {repair}") from None
        return index

    def check_vacant(self) -> None:
        """Raises a `UsageError` if a place that has no index holds anyone's files."""
        names = sorted(set(self.store.names()) - IGNORABLE - {f"{INDEX_NAME}.partial"})
        if names:
            problem = f"{self.url} isn't an Onward mirror, and isn't empty: it holds {listing(names, 3)}."
            raise UsageError(f"{problem} Give each run a URL of its own.", "checkpoint.mirror")

    def commit(self, index: Index, before: Index | None) -> Index:
        """Writes `index`, deletes the files that only `before` listed, and returns the index as written."""
        index = dataclasses.replace(index, written=time.time(), format=FORMAT, onward=__version__)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, INDEX_NAME)
            file.write_text(json.dumps(vars(index), indent=2))
            self.store.put(file, INDEX_NAME)
        if before:
            for name in set(before.files) - set(index.files):
                self.store.remove(name)
        return index

    def sweep(self, index: Index) -> None:
        """Deletes the checkpoints and frozen stores that `index` lacks: retired ones, and partial uploads."""
        kinds = [
            ("checkpoints", _CHECKPOINT_FOLDER, index.checkpoints),
            (frozen.FOLDER_NAME, _FROZEN_FOLDER, index.frozen),
        ]
        for parent, pattern, kept in kinds:
            for name in set(self.store.names(parent)) - set(kept.values()):
                if pattern.fullmatch(name):
                    self.store.remove(f"{parent}/{name}")

    @contextlib.contextmanager
    def borrowed(self, index: Index, *names: str) -> Iterator[RunFolder]:
        """Yields a temporary folder with these of the run's files and folders."""
        files = [file for file in index.files if file.partition("/")[0] in names]
        with tempfile.TemporaryDirectory(prefix="onward-") as folder:
            self._fetch_files(files, RunFolder(folder))
            yield RunFolder(folder)

    def _fetch_files(self, names: list[str], run: RunFolder) -> None:
        def fetch(name: str) -> None:
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                with appearing(run.path / name) as scratch:
                    self.store.get(name, scratch)
            except Lost:
                if name in (RECORD_NAME, run.metrics.name):  # A run can go on without any other file.
                    raise

        # The record comes first: it makes the folder a run, whose download a later start can take up again.
        if RECORD_NAME in names:
            fetch(RECORD_NAME)
        in_parallel(fetch, [name for name in names if name != RECORD_NAME], self.store.streams)

    def fetch_checkpoint(self, index: Index, step: int, run: RunFolder) -> None:
        """Downloads a checkpoint and its frozen store. A lost or altered file shows when it is read."""
        if str(step) in index.frozen:
            self.fetch_frozen(index.frozen[str(step)], run)
        self._fetch_folder(f"checkpoints/{index.checkpoints[str(step)]}", run.checkpoint(step))

    def fetch_frozen(self, folder: str, run: RunFolder) -> None:
        """Downloads one of the index's `frozen` folders, unless `run` has that store intact."""
        store = run.frozen / folder.partition("-")[0]
        if frozen.damage_to(store):
            self._fetch_folder(f"{frozen.FOLDER_NAME}/{folder}", store)

    def _fetch_folder(self, remote: str, local: Path) -> None:
        local.parent.mkdir(exist_ok=True)
        with appearing(local) as scratch:
            scratch.mkdir()

            def fetch(name: str) -> None:
                with contextlib.suppress(Lost):
                    self.store.get(f"{remote}/{name}", scratch / name)

            names = [name for name in self.store.files(remote) if ".." not in name.split("/")]
            in_parallel(fetch, names, self.store.streams)
            sync_tree(scratch)
            discard(local)

    def fetch(self, index: Index, run: RunFolder) -> None:
        """Downloads what a resume needs, and notes in the record which checkpoints stay in the mirror.

        The latest checkpoint comes last, so a folder that has it has all the rest.
        """
        self._fetch_files(index.files, run)
        intact = run.manifests()
        for step in sorted(map(int, index.checkpoints)):
            folder = run.checkpoint(step)
            # Another machine may have saved other weights for the same step.
            is_same = step in intact and folder_name(folder) == index.checkpoints[str(step)]
            if folder.exists() and not is_same:
                remove_atomically(folder)
        record = run.record()
        record.in_mirror = sorted(set(map(int, index.checkpoints)) - {index.latest, *run.steps()})
        record.fetched_from = str(self.store.local_path or self.url)
        record.write(run.path)
        self.fetch_checkpoint(index, index.latest, run)
