"""A run's dealings with its mirror: which of the two copies to go on from, and the last upload."""

import time
from collections.abc import Callable
from pathlib import Path

from onward.duration import Span
from onward.errors import CheckpointError, UsageError
from onward.logs.display import Display
from onward.runs.folder import RunFolder
from onward.runs.mirror.helpers import Helpers
from onward.runs.mirror.index import Index, Mirror
from onward.runs.mirror.mounts import looks_unmounted
from onward.runs.mirror.store import Unreachable
from onward.runs.mirror.transfers import Sender
from onward.runs.mirror.uploader import Uploader
from onward.runs.record import RECORD_NAME, Record
from onward.utils.distributed import ProcessGroup
from onward.utils.mailbox import Mailbox

_KEY = "checkpoint.mirror"
_USUAL_WAIT = Span(25, "second")  # A spot machine usually has 30.
_SECONDS_PER_LOOK = 0.5


def has_checkpoint(url: str) -> bool:
    """Tells whether a mirror holds a checkpoint, or raises a `CheckpointError` if it can't be reached."""
    try:
        held = Mirror(url, _KEY).index()
    except Unreachable as error:
        raise _no_fresh_start(error) from None
    return bool(held and held.checkpoints)


def _no_fresh_start(error: Unreachable) -> CheckpointError:
    repair = "Check the address and your access, or remove checkpoint.mirror."
    return CheckpointError(
        f"{error} The mirror may hold a checkpoint of this run, so Onward won't start from scratch. {repair}"
    )


def _project_name(record: Record) -> str:
    project = record.project or {}
    return Path(project.get("folder", "")).name


class MirrorSync:
    """Keeps a run's folder and its mirror in step for one start of training.

    A run calls `look`, then `fetch` if the mirror is ahead, and then `claim` and `start`. It calls
    `changed` after each save. At its end it calls `wait_a_moment` until that returns true, and then
    `check_uploaded` and `close`. In a group, the other processes than the leader only `start` and `close`.

    Attributes:
        mirror: The mirror.
        held: The index that `look` found there, if any.
        sender: This process's uploads.
    """

    def __init__(self, url: str, wait: Span | None, folder: RunFolder, display: Display) -> None:
        self.mirror = Mirror(url, _KEY)
        self._wait = wait or _USUAL_WAIT
        self._folder = folder
        self._display = display
        there = self.mirror.store.local_path
        here = folder.path.resolve()
        if there and (there.is_relative_to(here) or here.is_relative_to(there)):
            raise UsageError(f"{url} overlaps the run's own folder. Choose a location outside it.", _KEY)
        self.held: Index | None = None
        self.sender = Sender(self.mirror.store)
        self._was_reached = False
        self._is_needed = False  # It is true if the folder has no checkpoint of its own to go on from.
        self._uploader: Uploader | None = None
        self._waiting_since: float | None = None
        self._hurried_since: float | None = None

    def look(self, own: Record | None, new: Record, is_retired: Callable[[str | None], bool]) -> bool:
        """Reads the mirror's index, and tells whether the mirror is ahead of the folder.

        Args:
            own: The record of the folder's run, if that is to go on.
            new: The record that a new run would get.
            is_retired: Tells by a run's id whether a fresh start replaces that run.

        Raises:
            UsageError: The mirror holds another run, or someone's files.
            CheckpointError: The mirror can't be reached, and the folder has no checkpoint to go on from.
        """
        # A checkpoint counts even if its frozen store is damaged, since that can be fetched by itself.
        step = max(self._folder.manifests(), default=-1) if own else -1
        self._is_needed = step < 0
        was_mirrored_here = own is not None and own.settings.get(_KEY) == self.mirror.url
        self.mirror.store.was_used = was_mirrored_here and step >= 0
        try:
            self.held = self.mirror.index()
            if self.held is None:
                self.mirror.check_vacant()
                self._warn_if_unmounted()
        except Unreachable as error:
            if self._is_needed:
                raise _no_fresh_start(error) from None
            return False
        self._was_reached = True
        if self.held is None or not self.held.checkpoints:
            return False
        if is_retired(self.held.run):
            self._check_related(new)
            return False
        if own and step >= 0 and own.id != self.held.run:
            raise UsageError(
                f"{self.mirror.url} holds a different run from the one in {self._folder.path}. Give the "
                "local run a mirror of its own, or move its folder away to resume the mirrored run.",
                _KEY,
            )
        return self.held.latest > step

    def _warn_if_unmounted(self) -> None:
        store = self.mirror.store
        if store.local_path and (store.was_used or looks_unmounted(store.local_path)):
            self._display.warn(
                f"Found no run at {self.mirror.url}, so a new mirror is started there. If that folder "
                "belongs on a drive that isn't mounted, stop now, mount the drive, and repeat the command."
            )

    def held_record(self) -> Record:
        """Fetches the record of the run that `look` found."""
        assert self.held is not None
        with self.mirror.borrowed(self.held, RECORD_NAME) as run:
            return run.record()

    def _check_related(self, new: Record) -> None:
        """Keeps a mistaken URL from making --fresh delete another project's run."""
        assert self.held is not None
        name = str(self.held.run).partition("/")[2]
        if name != self._folder.path.name and _project_name(self.held_record()) != _project_name(new):
            problem = f"{self.mirror.url} holds the run {name!r} of another project."
            repair = "Onward won't delete it: choose another URL, or delete it yourself."
            raise UsageError(f"{problem} {repair}", _KEY)

    def fetch(self) -> None:
        """Downloads the logs and the latest checkpoint of the run that `look` found."""
        assert self.held is not None
        self._display.say(f"Fetching the run from {self.mirror.url}, at step {self.held.latest:,}.")
        self.mirror.fetch(self.held, self._folder)

    def fetch_frozen(self, name: str) -> None:
        """Downloads the frozen store of this name, if the mirror has it. It may raise `Unreachable`."""
        held = self.mirror.index()
        folders = set(held.frozen.values()) if held else set()
        for folder in folders:
            if folder.startswith(name):
                self.mirror.fetch_frozen(folder, self._folder)

    def lacks(self, step: int) -> bool:
        """Tells whether `look` has seen that the mirror has no checkpoint of this step."""
        return self._was_reached and (self.held is None or str(step) not in self.held.checkpoints)

    def claim(self, record: Record) -> None:
        """Makes this start the mirror's one writer. If the mirror is out of reach, the first upload does."""
        self._uploader = Uploader(self.mirror, self.sender, self._folder, record.id, self._display)
        if self._was_reached:
            try:
                self._uploader.claim(self.held)
            except Unreachable as error:
                if self._is_needed:
                    raise _no_fresh_start(error) from None

    def start(self, group: ProcessGroup, mailbox: Mailbox | None) -> None:
        """Starts uploading in the background. With a `mailbox`, each process uploads its own shards."""
        helpers = Helpers(self._folder.path, mailbox, group, self.sender) if mailbox else None
        if self._uploader:
            self._uploader.helpers = helpers
            self._uploader.request()
            self._uploader.start()
        elif helpers:
            helpers.start_helping()

    def changed(self) -> None:
        """Asks for another upload, and returns at once."""
        if self._uploader:
            self._uploader.request()

    def wait_a_moment(self, hurry: bool, seconds_stalled: float) -> bool:
        """Waits briefly for the last upload, and tells whether to stop waiting.

        The wait ends when the upload does, or after `mirror_wait` without progress.

        Args:
            hurry: Whether to stop after `mirror_wait` in any case.
            seconds_stalled: The least of all processes' `sender.seconds_stalled`.
        """
        uploader = self._uploader
        assert uploader is not None and self._wait.seconds is not None
        now = time.monotonic()
        if self._waiting_since is None:
            self._waiting_since = now
        if hurry and self._hurried_since is None:
            self._hurried_since = now
        moved = max(self._waiting_since, now - seconds_stalled)
        seconds_left = (self._hurried_since or moved) + self._wait.seconds - now
        is_done = uploader.wait(max(0, min(seconds_left, _SECONDS_PER_LOOK)))
        return is_done or seconds_left <= 0

    def check_uploaded(self) -> None:
        """Raises a `CheckpointError` if the mirror lacks some of the run."""
        uploader = self._uploader
        if uploader and uploader.is_behind:
            cause = (
                uploader.failure or f"The upload didn't finish within {self._wait} (checkpoint.mirror_wait)."
            )
            raise CheckpointError(
                f"The mirror {self.mirror.url} is behind {self._folder.path}. {cause} "
                "Repeat the command on this machine to upload the rest."
            )

    def close(self) -> None:
        """Stops uploading, without waiting."""
        self.sender.closed.set()
        if self._uploader:
            self._uploader.close()
            if self._uploader.helpers:
                self._uploader.helpers.close()
