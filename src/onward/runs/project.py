"""What a config and the command line add to a run. A trainer that was built from a config has a `Project`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onward.settings import Settings


@dataclass(frozen=True)
class Fork:
    """The checkpoint of another run that a new run starts from."""

    run: Path
    checkpoint: str  # `latest`, `best` or a step

    def to_json(self) -> dict[str, str]:
        return {"run": str(self.run.resolve()), "checkpoint": self.checkpoint}


@dataclass(frozen=True)
class Destination:
    """The run folder that a command asks for, and how the command was started."""

    path: Path
    fork: Fork | None = None
    launch: str | None = None  # The same for every start that one command leads to, by restarts or requeues.
    flags: tuple[str, ...] = ()  # Those that a resume needs too, for the same bits.


@dataclass(frozen=True)
class Project:
    """What it takes to build the run again without the command that began it."""

    folder: Path
    destination: Destination
    config: str  # The text of the run's config.yaml.
    declared: type["Settings"]  # The declarations of the config's settings.
    settings: dict[str, Any]  # Those that `fit` can't see for itself, such as the model's arguments.
    sources: dict[str, bytes]  # The user's source files, by their path in the run's copy.
    inputs: list[Path]  # Files that the run reads, which starting afresh must not delete.
    notes: dict[str, Any]  # They are kept in run.json, for whoever builds it again.
