"""A session's dealings with its mirror: which of the two copies to go on from, and the last upload."""

import time
from collections.abc import Callable
from pathlib import Path

from onward.duration import Span
from onward.errors import CheckpointError, UsageError
from onward.logs.display import Display
from onward.runs.folder import RunFolder
from onward.runs.mirror.index import Index, Mirror
from onward.runs.mirror.store import Unreachable
from onward.runs.mirror.uploader import Uploader
from onward.runs.record import RECORD_NAME, Record

_KEY = "checkpoint.mirror"
_USUAL_WAIT = Span(25, "second")  # A spot machine usually has 30.
_SECONDS_PER_LOOK = 0.5


def has_checkpoint(url: str) -> bool:
    try:
        held = Mirror(url, _KEY).index()
    except Unreachable as error:
        raise _no_fresh_start(error) from None
    return bool(held and held.checkpoints)


def _no_fresh_start(error: Unreachable) -> CheckpointError:
    repair = "Check the address and your access, or remove checkpoint.mirror."
    return CheckpointError(f"{error} The run may be there, so Onward won't start it anew. {repair}")


class MirrorSync:
    def __init__(self, url: str, wait: Span | None, folder: RunFolder, display: Display) -> None:
        self.mirror, self._wait, self._folder, self._display = (
            Mirror(url, _KEY),
            wait or _USUAL_WAIT,
            folder,
            display,
        )
        if (local := self.mirror.store.local_path) and (
            local.is_relative_to(folder.path.resolve()) or folder.path.resolve().is_relative_to(local)
        ):
            raise UsageError(f"{url} overlaps the run's own folder. Choose a place that outlives it.", _KEY)
        self.held: Index | None = None
        self._was_reached = self._is_needed = False
        self._uploader: Uploader | None = None
        self._waiting_since: float | None = None
        self._hurried_since: float | None = None

    def look(self, own: Record | None, new: Record, is_retired: Callable[[str | None], bool]) -> bool:
        """Whether the mirror is ahead of the folder. `own` is the folder's run, if it is to go on."""
        step = max(self._folder.status()["checkpoints"], default=-1) if own else -1
        self._is_needed = step < 0
        try:
            self.held = self.mirror.index()
            if self.held is None:
                self.mirror.check_vacant()
        except Unreachable as error:
            self._unless_needed(error)
            return False
        self._was_reached = True
        if self.held is None or not self.held.checkpoints:
            return False
        if is_retired(self.held.run):
            self._check_related(new)
            return False
        if own and step >= 0 and own.id != self.held.run:
            repair = (
                "Give this run a mirror of its own, or move its folder away to go on with the mirrored one."
            )
            raise UsageError(f"{self.mirror.url} holds another run than {self._folder.path}. {repair}", _KEY)
        return self.held.latest > step

    def held_record(self) -> Record:
        assert self.held is not None
        with self.mirror.borrowed(self.held, RECORD_NAME) as run:
            return run.record()

    def _check_related(self, new: Record) -> None:
        """A mistaken URL must not make --fresh delete another project's run."""
        assert self.held is not None
        name = str(self.held.run).partition("/")[2]
        if name == self._folder.path.name:
            return
        theirs, ours = (
            Path((each.project or {}).get("folder", "")).name for each in (self.held_record(), new)
        )
        if theirs != ours:
            problem = f"{self.mirror.url} holds the run {name!r} of another project."
            raise UsageError(
                f"{problem} Onward won't delete it: choose another URL, or delete it yourself.", _KEY
            )

    def fetch(self) -> None:
        assert self.held is not None
        self._display.say(f"Fetching the run from {self.mirror.url}, at step {self.held.latest:,}.")
        self.mirror.fetch(self.held, self._folder)

    def claim(self, record: Record) -> None:
        self._uploader = Uploader(self.mirror, self._folder, record.id, self._display)
        if self._was_reached:
            try:
                self._uploader.claim(self.held)
            except Unreachable as error:
                self._unless_needed(error)

    def _unless_needed(self, error: Unreachable) -> None:
        if self._is_needed:
            raise _no_fresh_start(error) from None

    def start(self) -> None:
        assert self._uploader is not None
        self._uploader.request()
        self._uploader.start()

    def changed(self) -> None:
        if self._uploader:
            self._uploader.request()

    def wait_a_moment(self, hurry: bool) -> bool:
        """Whether to stop waiting: after `mirror_wait` in a hurry, or else that long without a byte sent."""
        uploader, now = self._uploader, time.monotonic()
        assert uploader is not None and self._wait.seconds is not None
        self._waiting_since = self._waiting_since or now
        self._hurried_since = self._hurried_since or (now if hurry else None)
        # While uploads fail, bytes that go again and again are no progress.
        moved = self._waiting_since if uploader.failure else max(self._waiting_since, uploader.last_moved)
        left = (self._hurried_since or moved) + self._wait.seconds - now
        if not uploader.wait(max(0, min(left, _SECONDS_PER_LOOK))) and left > 0:
            return False
        if uploader.is_behind:
            cause = uploader.failure or f"The upload was given {self._wait}, which is checkpoint.mirror_wait."
            self._display.warn(
                f"The mirror {self.mirror.url} is behind {self._folder.path}. {cause} "
                "Repeat the command on this machine to upload the rest."
            )
        return True

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
