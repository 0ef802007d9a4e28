"""Opens a run's checkpoints, and repairs the frozen weights that they share if those are damaged."""

from pathlib import Path

from onward.checkpoint import frozen
from onward.checkpoint.checkpointer import Checkpointer
from onward.checkpoint.restoring import OpenCheckpoint
from onward.engine.state import TrainState
from onward.errors import CheckpointError, UsageError
from onward.logs.display import Display
from onward.runs.mirror.store import Unreachable
from onward.runs.mirror.sync import MirrorSync
from onward.utils.distributed import ProcessGroup
from onward.utils.files import reporting_disk_errors


class FrozenWeightsLost(CheckpointError):
    """A run can't resume without its frozen weights. A trainer that has the same ones could resume it."""


class Repairer:
    """Damage to a frozen store would cost every checkpoint, so it is made good from any other copy.

    Every process of a group makes the same calls. Only the leader has the `mirror`.

    Attributes:
        lost: What is wrong with each store that could not be repaired, by its name.
    """

    def __init__(
        self, checkpointer: Checkpointer, mirror: MirrorSync | None, group: ProcessGroup, display: Display
    ) -> None:
        self._checkpointer = checkpointer
        self._mirror = mirror
        self._group = group
        self._display = display
        self.lost: dict[str, str] = {}

    def open(self, folder: Path, like: TrainState, repair: str) -> OpenCheckpoint:
        """Like `Checkpointer.open`, for a checkpoint of a run whose lock is held."""
        try:
            return self._checkpointer.open(folder, like, repair)
        except CheckpointError:
            name = self._group.from_leader(lambda: frozen.store_name(folder))
            if name is None or not self._repair(frozen.store_path(folder, name), like):
                raise
        return self._checkpointer.open(folder, like, repair)

    def _repair(self, store: Path, like: TrainState) -> bool:
        """Repairs a store, or raises a `CheckpointError`. Returns False if the store was intact."""
        if store.name in self.lost:
            raise CheckpointError(self.lost[store.name])
        damage = self._group.from_leader(lambda: frozen.damage_to(store))
        if damage is None:
            return False
        try:
            is_rewritten = self._checkpointer.rewrite_frozen(store, like)
        except CheckpointError as error:  # The checkpoint must not be set aside because the disk is full.
            raise UsageError(f"{damage} {error}") from error
        if is_rewritten:
            self._display.warn(f"{damage} They were written again from the model, which has the same values.")
            return True
        obstacle = self._group.from_leader(lambda: self._fetch(store))
        if obstacle:
            other = "The model starts with other values, or they were split among other processes."
            self.lost[store.name] = f"{damage} {other} {obstacle}"
            raise CheckpointError(self.lost[store.name])
        self._display.warn(f"{damage} They were downloaded again from the mirror.")
        return True

    def _fetch(self, store: Path) -> str | None:
        """Downloads a store from the mirror. Returns None if it is intact now, or else why it isn't."""
        if self._mirror is None:
            return "The run has no mirror to download them from."
        try:
            with reporting_disk_errors(store, UsageError):
                self._mirror.fetch_frozen(store.name)
        except Unreachable as error:
            return str(error)
        return "The mirror has no intact copy of them." if frozen.damage_to(store) else None
