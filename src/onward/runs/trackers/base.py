"""What a tracker must do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from onward.runs.details import Details
from onward.runs.record import RunState


@dataclass(frozen=True)
class TrackedRun:
    key: str  # The same at each start of a run. A fork has another, and so has a run after --fresh.
    name: str
    settings: Mapping[str, Any]


class Tracker(Protocol):
    """Making one connects it. Any call may fail or hang, and all come from one thread."""

    address: str  # Of the tracked run. If it changes, the whole log is sent again.

    def send(self, step: int, numbers: Mapping[str, float], details: Details) -> None:
        """Steps come once each, in order."""

    def end(self, state: RunState) -> None: ...
