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

from onward.checkpoint.manifest import MANIFEST_NAME, Manifest
from onward.errors import CheckpointError, OnwardError
from onward.logs.display import Display
from onward.runs.environment import digest
from onward.runs.folder import IGNORABLE, RunFolder
from onward.runs.mirror.index import SECONDS_BETWEEN_SIGNS_OF_LIFE, Index, Mirror
from onward.runs.mirror.store import Unreachable
from onward.utils.files import discard, is_scratch, scratch_path

_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_WHILE_AWAITED = 1.0, 60.0, 2.0


class _Closed(OnwardError):
    pass


class Uploader:
    """It uploads the run as it is now, so checkpoints that come and go during one upload are passed over."""

    def __init__(self, mirror: Mirror, folder: RunFolder, run_id: str | None, display: Display) -> None:
        self._mirror, self._folder, self._display = mirror, folder, display
        self._own = Index(run_id, writer=uuid.uuid4().hex)
        self._has_claimed = self._closed = self._is_awaited = False
        self._sent: dict[str, object] = {}  # By name at the mirror, what it was when it went.
        self._wanted = self._done = 0
        self._changed = threading.Condition()
        self.failure: Exception | None = None
        self.last_moved = time.monotonic()

    def claim(self, held: Index | None) -> None:
        """Becomes the mirror's one writer. Another run that it holds is retired."""
        is_ours = held is not None and held.run == self._own.run
        self._mirror.commit(
            dataclasses.replace(held, writer=self._own.writer) if held and is_ours else self._own, held
        )
        self._has_claimed = True
        if not is_ours:
            self._mirror.sweep(keep=())

    def start(self) -> None:
        # A daemon, so that a request that hangs can't keep the process from ending.
        threading.Thread(target=self._run, name="onward-mirror", daemon=True).start()

    def request(self) -> None:
        with self._changed:
            self._wanted += 1
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether there is nothing left to wait for."""
        with self._changed:
            if not self._is_awaited:
                self._is_awaited = True
                self._changed.notify_all()
            return self._changed.wait_for(lambda: self._done == self._wanted or self._closed, seconds)

    @property
    def is_behind(self) -> bool:
        return self._done != self._wanted

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_behind or self._closed, SECONDS_BETWEEN_SIGNS_OF_LIFE)
                wanted = self._wanted
            try:
                if wanted != self._done:
                    self._upload()
                else:
                    self._mirror.commit(held := self._held(), held)
            except Exception as error:
                if self._closed:
                    return
                self._failed(error)
                self._rest(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            if self.failure:
                self._display.warn(f"The mirror {self._mirror.url} is up to date again.")
            with self._changed:
                self._done, self.failure, pause = wanted, None, _FIRST_PAUSE
                self._changed.notify_all()

    def _rest(self, seconds: float) -> None:
        with self._changed:
            was_awaited = self._is_awaited
            seconds = min(seconds, _PAUSE_WHILE_AWAITED) if was_awaited else seconds
            self._changed.wait_for(lambda: self._closed or self._is_awaited != was_awaited, seconds)

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Unreachable | OSError):
            self._display.warn(f"{error} Training goes on without it.")
            self.close()
        elif not self.failure:
            self._display.warn(f"{error} Training goes on, and the upload is tried again.")
        self.failure = error

    def _held(self) -> Index:
        """What the mirror holds, provided that this start is still its writer."""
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
            raise CheckpointError(f"Another machine has gone on with the run at {self._mirror.url}.")
        self.claim(held)
        return self._mirror.index() or self._own

    def _upload(self) -> None:
        held = self._held()
        with self._frozen() as (run, status):
            folders = {
                str(step): f"{step}-{digest((run.checkpoint(step) / MANIFEST_NAME).read_bytes())[:16]}"
                for step in status["checkpoints"]
            }
            # What is damaged here may still be whole there.
            folders |= {
                step: name for step, name in held.checkpoints.items() if int(step) in status["damaged"]
            }
            files = sorted(_loose_files(run))
            # A machine may have seconds left, so what a resume needs goes first, and counts by itself.
            urgent = {str(status["step"]), str(status["best"])}
            ready = {step: name for step, name in folders.items() if name in held.checkpoints.values()}
            for steps in (urgent, folders.keys()):
                ready |= {
                    step: self._send_checkpoint(run, step, folders[step])
                    for step in folders
                    if step in steps and step not in ready
                }
                for name in files:
                    self._send(run.path / name, name)
                shown = status | {"checkpoints": sorted(map(int, ready)), "damaged": []}
                shown |= {} if ready == folders else {"state": "running", "reason": None}  # For a watcher.
                index = dataclasses.replace(self._own, files=files, checkpoints=dict(ready), status=shown)
                held = self._mirror.commit(index, self._held())
                self._display.detail(f"mirrored step {status['step']}")
                if ready == folders:
                    break
        self._mirror.sweep(keep=folders.values())
        self._sent = {name: sent for name, sent in self._sent.items() if name in files}

    def _send_checkpoint(self, run: RunFolder, step: str, name: str) -> str:
        self._display.detail(f"mirroring step {step}")
        folder = run.checkpoint(int(step))
        for file in [*Manifest.read(folder).files, MANIFEST_NAME]:
            self._send(folder / file, f"checkpoints/{name}/{file}")
        return name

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
    def _frozen(self) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
        """The run as it is now, safe from retention and from further rows in its logs."""
        live, copy = self._folder, RunFolder(scratch_path(self._folder.path / f"mirror-{self._own.writer}"))
        try:
            while not _copy_run(live, copy):
                self._check_open()
            record = copy.record()
            yield (
                copy,
                copy.status()
                | {"state": record.state, "reason": record.reason, "damaged": live.status()["damaged"]},
            )
        finally:
            discard(copy.path)


def _copy_run(live: RunFolder, copy: RunFolder) -> bool:
    """False if a save got in the way. The logs come last, so that no checkpoint is ahead of them."""
    discard(copy.path)
    copy.path.mkdir()
    live.record().write(copy.path)
    steps = live.steps()
    for step in steps:
        with contextlib.suppress(CheckpointError, FileNotFoundError):  # Retired, saved again or damaged.
            for name in [*Manifest.read(live.checkpoint(step)).files, MANIFEST_NAME]:
                _link(live.checkpoint(step) / name, copy.checkpoint(step) / name)
    if live.steps() != steps or copy.status()["checkpoints"] != live.status()["checkpoints"]:
        return False
    for name in set(_loose_files(live)) - set(_loose_files(copy)):
        (copy.path / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A callback's, and gone already.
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
    """The record, the config, the logs, the code, and whatever callbacks have written."""
    for entry in run.path.iterdir():
        if entry not in (run.checkpoints, run.damaged) and not is_scratch(entry):
            for file in entry.rglob("*") if entry.is_dir() else [entry]:
                if file.is_file() and not is_scratch(file) and file.name not in IGNORABLE:
                    yield file.relative_to(run.path).as_posix()
