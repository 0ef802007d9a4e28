"""The thread that keeps a mirror up to date while training goes on."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from onward.checkpoint import frozen
from onward.checkpoint.manifest import MANIFEST_NAME, Manifest, describe_file
from onward.errors import CheckpointError
from onward.logs.display import Display
from onward.runs.folder import IGNORABLE, RunFolder
from onward.runs.mirror.helpers import Helpers
from onward.runs.mirror.index import SECONDS_BETWEEN_SIGNS_OF_LIFE, Index, Mirror, folder_name
from onward.runs.mirror.store import Unreachable
from onward.runs.mirror.transfers import Sender, in_parallel
from onward.utils.files import discard, is_scratch, scratch_path

# A failed upload is tried again after a pause, in seconds, which doubles each time.
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_PAUSE_WHILE_AWAITED = 2.0


class Uploader:
    """Uploads a run's folder in a thread of its own, whenever that is requested.

    It uploads the run as it is then, so checkpoints that come and go during one upload are passed over.

    Args:
        mirror: Where it uploads to.
        sender: This process's uploads.
        folder: The run.
        run_id: The id in the run's record.
        display: Where warnings go.

    Attributes:
        failure: The error that the latest attempt ended with, if any.
        helpers: The other processes of a group, if they can upload their own shards.
    """

    def __init__(
        self, mirror: Mirror, sender: Sender, folder: RunFolder, run_id: str | None, display: Display
    ) -> None:
        self._mirror = mirror
        self._sender = sender
        self._folder = folder
        self._display = display
        self._own = Index(run_id, writer=uuid.uuid4().hex)
        self._has_claimed = False
        self._is_awaited = False
        self._sent: dict[str, str] = {}  # The checksum of each file at the mirror that isn't a checkpoint's.
        self._checksums: dict[tuple[str, int, int], str] = {}  # By a file's name, size and time.
        self._requests = 0
        self._requests_served = 0
        self._changed = threading.Condition()
        self.failure: Exception | None = None
        self.helpers: Helpers | None = None

    def claim(self, held: Index | None) -> None:
        """Becomes the one writer of a mirror whose index is `held`. Another run that it holds is retired."""
        if held and held.run == self._own.run:
            there = set(self._mirror.store.files(""))
            self._sent = {name: checksum for name, checksum in held.checksums.items() if name in there}
            # This start may replace files and be killed before its next index, which would have them wrong.
            self._mirror.commit(dataclasses.replace(held, writer=self._own.writer, checksums={}), held)
            self._has_claimed = True
        else:
            self._mirror.commit(self._own, held)
            self._has_claimed = True
            self._mirror.sweep(self._own)
        self._mirror.store.was_used = True
        self._mirror.store.abort_uploads()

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
            self._sender.closed.set()
            self._changed.notify_all()

    @property
    def _closed(self) -> bool:
        return self._sender.closed.is_set()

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
        self._sender.check_open()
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
            steps = [step for step in status["checkpoints"] if step not in status["in_mirror"]]
            folders = {str(step): folder_name(run.checkpoint(step)) for step in steps}
            stores = self._send_frozen(run, steps, held)
            for step, name in held.checkpoints.items():
                # What is damaged here may still be whole there.
                if int(step) in (*status["damaged"], *status["in_mirror"]):
                    folders[step] = name
                    if step in held.frozen:
                        stores[step] = held.frozen[step]
            checksums = self._checksums_of(run)
            ready = {step: name for step, name in folders.items() if name in held.checkpoints.values()}
            # A machine may have seconds left, so what a resume needs goes first, and counts by itself.
            urgent = [step for step in folders if int(step) in (status["step"], status["best"])]
            for batch in (urgent, list(folders)):
                for step in batch:
                    if step not in ready:
                        self._display.detail(f"mirroring step {step}")
                        self._send_folder(run.checkpoint(int(step)), f"checkpoints/{folders[step]}")
                        ready[step] = folders[step]
                self._send_changed(run, checksums)
                index = dataclasses.replace(
                    self._own,
                    files=sorted(checksums),
                    checksums=checksums,
                    checkpoints=dict(ready),
                    frozen={step: name for step, name in stores.items() if step in ready},
                    status=_status_at_mirror(status, ready, is_complete=ready == folders),
                )
                self._mirror.commit(index, self._held())
                self._display.detail(f"mirrored step {status['step']}")
                if ready == folders:
                    break
        self._mirror.sweep(index)
        self._sent = {name: checksum for name, checksum in self._sent.items() if name in checksums}

    def _send_frozen(self, run: RunFolder, steps: list[int], held: Index) -> dict[str, str]:
        """Uploads the frozen stores that the mirror lacks, and returns the folder of each step's store."""
        names = {str(step): frozen.store_name(run.checkpoint(step)) for step in steps}
        folders = {name: folder_name(run.frozen / name) for name in filter(None, set(names.values()))}
        for name, folder in folders.items():
            if folder not in held.frozen.values():
                self._display.detail("mirroring the frozen weights")
                self._send_folder(run.frozen / name, f"{frozen.FOLDER_NAME}/{folder}")
        return {step: folders[name] for step, name in names.items() if name}

    def _send_folder(self, folder: Path, remote: str) -> None:
        """Uploads a checkpoint or a frozen store, apart from the files that an earlier attempt has sent."""
        # A store may be retired meanwhile. That must fail as a missing file does, and be tried again.
        listed = json.loads((folder / MANIFEST_NAME).read_bytes())["checkpoint"]["files"]
        names = {*listed, MANIFEST_NAME} - set(self._mirror.store.files(remote))
        if self.helpers:
            with self.helpers.sending(folder, sorted(names), remote):
                self._sender.send_from(folder, self.helpers.own_share(sorted(names)), remote)
            names -= set(self._mirror.store.files(remote))
        self._sender.send_from(folder, sorted(names), remote)

    def _checksums_of(self, run: RunFolder) -> dict[str, str]:
        """Returns the checksum of each file that isn't a checkpoint's. It reads only those that are new."""
        known = self._checksums
        self._checksums = {}
        for name in _loose_files(run):
            stat = (run.path / name).stat()
            version = name, stat.st_size, stat.st_mtime_ns
            self._checksums[version] = known.get(version) or describe_file(run.path / name)["sha256"]
        return {name: checksum for (name, _, _), checksum in self._checksums.items()}

    def _send_changed(self, run: RunFolder, checksums: Mapping[str, str]) -> None:
        def send(name: str) -> None:
            self._sender.send({name: run.path / name})
            self._sent[name] = checksums[name]

        changed = [name for name in sorted(checksums) if self._sent.get(name) != checksums[name]]
        in_parallel(send, changed, self._mirror.store.streams)

    @contextlib.contextmanager
    def _snapshot(self) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
        """Yields a copy of the run and its status, safe from retention and from further rows in its logs."""
        copy = RunFolder(scratch_path(self._folder.path / f"mirror-{self._own.writer}"))
        copy.frozen = self._folder.frozen  # On a disk without hard links, each upload would copy the stores.
        try:
            while not _copy_run(self._folder, copy):
                self._sender.check_open()
            record = copy.record()
            # Nobody holds the copy's lock, so its own status would say that the run was killed.
            status = copy.status() | {"state": record.state, "reason": record.reason}
            yield copy, status | {"damaged": self._folder.status()["damaged"]}
        finally:
            discard(copy.path)


def _status_at_mirror(status: dict[str, Any], ready: Collection[str], is_complete: bool) -> dict[str, Any]:
    """The run's status for a mirror that has the checkpoints of the steps that are `ready`."""
    shown = status | {"checkpoints": sorted(map(int, ready)), "damaged": [], "in_mirror": []}
    if str(status["best"]) not in ready:  # It was left in a mirror that the run had earlier.
        shown["best"] = None
    if not is_complete:  # A watcher must not stop before the other checkpoints have come.
        shown |= {"state": "running", "reason": None}
    return shown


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
    if live.steps() != steps or copy.manifests().keys() != live.manifests().keys():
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
