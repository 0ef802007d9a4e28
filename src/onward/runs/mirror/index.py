"""A run's copy at a URL.

`mirror.json` is written last, and whatever it doesn't list doesn't count. A checkpoint's folder is named
after its content and is never changed, so an upload that is cut short spoils nothing.
"""

import contextlib
import dataclasses
import json
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from onward.errors import CheckpointError, UsageError, listing
from onward.runs.folder import IGNORABLE, RunFolder
from onward.runs.mirror.store import Store
from onward.runs.record import FORMAT, RECORD_NAME, check_format
from onward.utils.files import appearing, discard, sync_tree
from onward.version import __version__

INDEX_NAME = "mirror.json"
SECONDS_BETWEEN_SIGNS_OF_LIFE = 60
_SIGNS_MISSED = 5


class _Lost(Exception):
    """A file that a run can go on without."""


@dataclass(frozen=True)
class Index:
    run: str | None  # The id in its run.json.
    writer: str  # The start that may write. An earlier one that is still alive finds itself replaced.
    files: list[str] = field(default_factory=list)  # All but the checkpoints'.
    checkpoints: dict[str, str] = field(default_factory=dict)  # Each step's folder.
    status: dict[str, Any] | None = None
    written: float = 0.0
    format: int = FORMAT
    onward: str = __version__

    @property
    def latest(self) -> int:
        return max(map(int, self.checkpoints), default=-1)

    def current_status(self) -> dict[str, Any] | None:
        """No lock reaches here, so a run that has long been silent is taken for killed."""
        is_silent = time.time() - self.written > _SIGNS_MISSED * SECONDS_BETWEEN_SIGNS_OF_LIFE
        if self.status and self.status["state"] == "running" and is_silent:
            return self.status | {"state": "interrupted", "reason": "killed, or cut off from its mirror"}
        return self.status


class Mirror:
    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self.store = url, Store(url, key)

    def index(self) -> Index | None:
        if (content := self.store.read(INDEX_NAME)) is None:
            return None
        try:
            check_format(values := json.loads(content), f"{self.url}/{INDEX_NAME}")
            index = Index(**values)
            for name in map(PurePosixPath, [*index.files, *index.checkpoints, *index.checkpoints.values()]):
                if name.is_absolute() or ".." in name.parts:
                    raise ValueError(f"{name} leads out of the run")
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            repair = "Restore it from a copy, or choose another mirror."
            raise CheckpointError(f"{self.url}/{INDEX_NAME} is damaged ({error}). {repair}") from None
        return index

    def check_vacant(self) -> None:
        """For a place without an index."""
        if names := sorted(set(self.store.names()) - IGNORABLE - {f"{INDEX_NAME}.partial"}):
            problem = f"{self.url} isn't an Onward mirror, and isn't empty: it holds {listing(names, 3)}."
            raise UsageError(f"{problem} Give each run a URL of its own.", "checkpoint.mirror")

    def commit(self, index: Index, before: Index | None) -> Index:
        """Makes `index` count, and then deletes what it no longer lists."""
        index = dataclasses.replace(index, written=time.time(), format=FORMAT, onward=__version__)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, INDEX_NAME)).write_text(json.dumps(vars(index), indent=2))
            self.store.put(file, INDEX_NAME)
        for name in set(before.files if before else ()) - set(index.files):
            self.store.remove(name)
        return index

    def sweep(self, keep: Iterable[str]) -> None:
        """Deletes retired checkpoints, and those whose upload was cut short."""
        for name in set(self.store.names("checkpoints")) - set(keep):
            if re.fullmatch(r"\d+-[0-9a-f]{16}", name):
                self.store.remove(f"checkpoints/{name}")

    @contextlib.contextmanager
    def borrowed(self, index: Index, *names: str) -> Iterator[RunFolder]:
        """A temporary folder with these of the run's files and folders."""
        with tempfile.TemporaryDirectory(prefix="onward-") as folder:
            self._fetch_files(
                [name for name in index.files if name.partition("/")[0] in names], RunFolder(folder)
            )
            yield RunFolder(folder)

    def _fetch_files(self, names: list[str], run: RunFolder) -> None:
        # The record first: it makes the folder a run, whose download a later start can take up again.
        for name in sorted(names, key=lambda name: name != RECORD_NAME):
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(_Lost), appearing(run.path / name) as scratch:
                if not self.store.get(name, scratch):
                    is_needed = name in (RECORD_NAME, run.metrics.name)
                    raise (CheckpointError if is_needed else _Lost)(
                        f"The mirror {self.url} has lost {name}. Restore it from a copy."
                    )

    def fetch_checkpoint(self, index: Index, step: int, run: RunFolder) -> None:
        """Whatever is missing or altered shows when it is read, as in any checkpoint."""
        remote = f"checkpoints/{index.checkpoints[str(step)]}"
        run.checkpoints.mkdir(exist_ok=True)
        with appearing(run.checkpoint(step)) as scratch:
            scratch.mkdir()
            for name in self.store.files(remote):
                if ".." not in name.split("/"):
                    self.store.get(f"{remote}/{name}", scratch / name)
            sync_tree(scratch)
            discard(run.checkpoint(step))

    def fetch(self, index: Index, run: RunFolder) -> None:
        """The whole run. The latest checkpoint comes last, so a folder that has it has everything."""
        self._fetch_files(index.files, run)
        for step in sorted(map(int, index.checkpoints)):
            self.fetch_checkpoint(index, step, run)
