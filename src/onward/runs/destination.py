"""Where a run goes, and what a config adds to it. The command line passes one as `fit`'s `out`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Project:
    """What it takes to build the run again without the program that began it."""

    folder: Path
    config: str  # The text of the run's config.yaml.
    settings: dict[str, Any]  # Those that `fit` can't see for itself, such as the model's arguments.
    sources: dict[str, bytes]  # The user's source files, by their path in the run's copy.
    inputs: list[Path]  # Files that the run reads, which starting afresh must not delete.
    notes: dict[str, Any] = field(default_factory=dict)  # Kept in run.json, for whoever builds it again.


@dataclass(frozen=True)
class Fork:
    run: Path
    checkpoint: str  # `latest`, `best` or a step


@dataclass(frozen=True)
class Destination:
    path: Path
    project: Project | None = None
    fork: Fork | None = None
    launch: str | None = None  # The same for every start that one command leads to, by restarts or requeues.
    flags: tuple[str, ...] = ()  # Those that a resume needs too, for the same bits.
