"""The thread that keeps a mirror up to date while training goes on."""

import contextlib
import dataclasses
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.checkpoint import frozen
from onward.checkpoint.manifest import MANIFEST_NAME, Manifest
from onward.errors import CheckpointError, OnwardError
from onward.logs.display import Display
from onward.runs.environment import digest
from onward.runs.folder import IGNORABLE, RunFolder
from onward.runs.mirror.index import SECONDS_BETWEEN_SIGNS_OF_LIFE, Index, Mirror
from onward.runs.mirror.store import Unreachable
from onward.utils.files import discard, is_scratch, scratch_path

# A failed upload is tried again after a pause, in seconds, which doubles each time.
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_PAUSE_WHILE_AWAITED = 2.0


class _Closed(OnwardError):
    """The uploader was closed. Only an error can break off a transfer that is under way."""


class Uploader:
    """Uploads a run's folder in a thread of its own, whenever that is requested.

    It uploads the run as it is then, so checkpoints that come and go during one upload are passed over.

    Attributes:
        failure: The error that the latest attempt ended with, if any.
        last_moved: The `time.monotonic()` at which bytes last went to the mirror.
    """

    def __init__(self, mirror: Mirror, folder: RunFolder, run_id: str | None, display: Display) -> None:
        self._mirror = mirror
        self._folder = folder
        self._display = display
        self._own = Index(run_id, writer=uuid.uuid4().hex)
        self._has_claimed = False
        self._closed = False
        self._is_awaited = False
        self._sent: dict[str, tuple[int, int]] = {}  # It has each file's size and time as it was sent.
        self._requests = 0
        self._requests_served = 0
        self._changed = threading.Condition()
        self.failure: Exception | None = None
        self.last_moved = time.monotonic()

    def claim(self, held: Index | None) -> None:
        """Becomes the one writer of a mirror whose index is `held`. Another run that it holds is retired."""
        if held and held.run == self._own.run:
            self._mirror.commit(dataclasses.replace(held, writer=self._own.writer), held)
            self._has_claimed = True
        else:
            self._mirror.commit(self._own, held)
            self._has_claimed = True
            self._mirror.sweep(self._own)
        self._mirror.store.was_used = True

    def start(self) -> None:
        """Starts the thread. It is a daemon, so that a request that hangs can't keep the process alive."""
        threading.Thread(target=self._run, name="onward-mirror", daemon=True).start()

    def request(self) -> None:
        """Asks for an upload, and returns at once."""
        with self._changed:
            self._requests += 1
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for the uploads, and tells whether there is nothing left to wait for."""
        with self._changed:
            if not self._is_awaited:
                self._is_awaited = True
                self._changed.notify_all()
            return self._changed.wait_for(lambda: not self.is_behind or self._closed, seconds)

    @property
    def is_behind(self) -> bool:
        """Whether an upload was requested that hasn't succeeded yet."""
        return self._requests_served != self._requests

    def close(self) -> None:
        """Tells the thread to stop, without waiting for it."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_behind or self._closed, SECONDS_BETWEEN_SIGNS_OF_LIFE)
                requests = self._requests
            try:
                held = self._held()
                if requests != self._requests_served:
                    self._upload(held)
                else:
                    self._mirror.commit(held, held)  # The index's new time is a sign of life.
            except Exception as error:
                if self._closed:
                    return
                self._failed(error)
                self._rest(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            if self.failure:
                self._display.warn(f"The mirror {self._mirror.url} is up to date again.")
            pause = _FIRST_PAUSE
            with self._changed:
                self._requests_served = requests
                self.failure = None
                self._changed.notify_all()

    def _rest(self, seconds: float) -> None:
        with self._changed:
            was_awaited = self._is_awaited
            if was_awaited:
                seconds = min(seconds, _PAUSE_WHILE_AWAITED)
            self._changed.wait_for(lambda: self._closed or self._is_awaited != was_awaited, seconds)

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Unreachable | OSError):
            self._display.warn(f"{error} Training continues without the mirror.")
            self.close()
        elif not self.failure:
            self._display.warn(f"{error} Training continues, and the upload will be retried.")
        self.failure = error

    def _held(self) -> Index:
        """Returns the mirror's index, provided that this start is still its writer, or may become it."""
        self._check_open()
        held = self._mirror.index()
        if held is None:
            self._mirror.check_vacant()
            self._sent.clear()
        elif held.writer == self._own.writer:
            return held
        elif held.checkpoints and held.run != self._own.run:
            raise CheckpointError(f"The mirror {self._mirror.url} holds another run.")
        elif self._has_claimed or held.latest > max(self._folder.steps(), default=-1):
            raise CheckpointError(f"Another machine has resumed the run at {self._mirror.url}.")
        self.claim(held)
        return self._mirror.index() or self._own

    def _upload(self, held: Index) -> None:
        with self._snapshot() as (run, status):
            folders = {str(step): _folder_name(run.checkpoint(step)) for step in status["checkpoints"]}
            stores = self._send_frozen(run, status["checkpoints"], held)
            for step, name in held.checkpoints.items():
                if int(step) in status["damaged"]:  # What is damaged here may still be whole there.
                    folders[step] = name
                    if step in held.frozen:
                        stores[step] = held.frozen[step]
            files = sorted(_loose_files(run))
            ready = {step: name for step, name in folders.items() if name in held.checkpoints.values()}
            # A machine may have seconds left, so what a resume needs goes first, and counts by itself.
            urgent = [step for step in folders if int(step) in (status["step"], status["best"])]
            for steps in (urgent, list(folders)):
                for step in steps:
                    if step not in ready:
                        self._send_checkpoint(run, step, folders[step])
                        ready[step] = folders[step]
                for name in files:
                    self._send(run.path / name, name)
                shown = status | {"checkpoints": sorted(map(int, ready)), "damaged": []}
                if ready != folders:  # A watcher must not stop before the other checkpoints have come.
                    shown |= {"state": "running", "reason": None}
                needed = {step: name for step, name in stores.items() if step in ready}
                index = dataclasses.replace(
                    self._own, files=files, checkpoints=dict(ready), frozen=needed, status=shown
                )
                self._mirror.commit(index, self._held())
                self._display.detail(f"mirrored step {status['step']}")
                if ready == folders:
                    break
        self._mirror.sweep(index)
        self._sent = {name: sent for name, sent in self._sent.items() if name in files}

    def _send_frozen(self, run: RunFolder, steps: list[int], held: Index) -> dict[str, str]:
        """Uploads the frozen stores that the mirror lacks, and returns the folder of each step's store."""
        names = {str(step): frozen.store_name(run.checkpoint(step)) for step in steps}
        folders = {name: _folder_name(run.frozen / name) for name in filter(None, set(names.values()))}
        for name, folder in folders.items():
            if folder in held.frozen.values():
                continue
            self._display.detail("mirroring the frozen weights")
            store = run.frozen / name
            # The manifest comes last, so that the upload fails and is retried if the store was retired.
            for file in [*filter(Path.is_file, store.glob("*/**/*")), store / MANIFEST_NAME]:
                self._send(file, f"{frozen.FOLDER_NAME}/{folder}/{file.relative_to(store).as_posix()}")
        return {step: folders[name] for step, name in names.items() if name}

    def _send_checkpoint(self, run: RunFolder, step: str, name: str) -> None:
        self._display.detail(f"mirroring step {step}")
        folder = run.checkpoint(int(step))
        for file in [*Manifest.read(folder).files, MANIFEST_NAME]:
            self._send(folder / file, f"checkpoints/{name}/{file}")

    def _send(self, file: Path, name: str) -> None:
        version = (file.stat().st_size, file.stat().st_mtime_ns)
        if self._sent.get(name) != version:
            self._mirror.store.put(file, name, self._moved)
            self._sent[name] = version

    def _moved(self) -> None:
        self._check_open()
        self.last_moved = time.monotonic()

    def _check_open(self) -> None:
        if self._closed:
            raise _Closed

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
        """Yields a copy of the run and its status, safe from retention and from further rows in its logs."""
        copy = RunFolder(scratch_path(self._folder.path / f"mirror-{self._own.writer}"))
        copy.frozen = self._folder.frozen  # On a disk without hard links, each upload would copy the stores.
        try:
            while not _copy_run(self._folder, copy):
                self._check_open()
            record = copy.record()
            # Nobody holds the copy's lock, so its own status would say that the run was killed.
            status = copy.status() | {"state": record.state, "reason": record.reason}
            yield copy, status | {"damaged": self._folder.status()["damaged"]}
        finally:
            discard(copy.path)


def _folder_name(folder: Path) -> str:
    """Names a checkpoint or a frozen store at the mirror after its own name and its files."""
    manifest = (folder / MANIFEST_NAME).read_bytes()
    return f"{folder.name}-{digest(manifest)[:16]}"


def _copy_run(live: RunFolder, copy: RunFolder) -> bool:
    """Copies a run, with links for its checkpoints, and returns False if a save got in the way.

    The logs come last, so that no checkpoint is ahead of them.
    """
    discard(copy.path)
    copy.path.mkdir()
    live.record().write(copy.path)
    steps = live.steps()
    for step in steps:
        # A checkpoint may be damaged, or be retired or saved again meanwhile.
        with contextlib.suppress(CheckpointError, FileNotFoundError):
            for name in [*Manifest.read(live.checkpoint(step)).files, MANIFEST_NAME]:
                _link(live.checkpoint(step) / name, copy.checkpoint(step) / name)
    if live.steps() != steps or copy.status()["checkpoints"] != live.status()["checkpoints"]:
        return False
    for name in set(_loose_files(live)) - set(_loose_files(copy)):
        (copy.path / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A callback may have deleted its file already.
            shutil.copy2(live.path / name, copy.path / name)
    return True


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, link)
    except FileNotFoundError:
        raise
    except OSError:  # Not every disk has hard links.
        shutil.copy2(file, link)


def _loose_files(run: RunFolder) -> Iterator[str]:
    """Yields the names of the record, the config, the logs, the code, and whatever callbacks have written."""
    stores = run.path / frozen.FOLDER_NAME
    for entry in [*run.path.iterdir(), *stores.glob("*")]:
        is_apart = entry in (run.checkpoints, run.damaged, stores) or frozen.is_store(entry)
        if not is_apart and not is_scratch(entry):
            files = entry.rglob("*") if entry.is_dir() else [entry]
            for file in files:
                if file.is_file() and not is_scratch(file) and file.name not in IGNORABLE:
                    yield file.relative_to(run.path).as_posix()
