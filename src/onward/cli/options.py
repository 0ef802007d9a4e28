"""Arguments and options that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onward.errors import UsageError

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or the URL of its mirror.", show_default=False)
]
Runs = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN...", help="Run folders, folders of runs, or mirrors' URLs.", show_default=False
    ),
]
ConfigAndOverrides = Annotated[
    list[str],
    typer.Argument(
        metavar="CONFIG [KEY=VALUE]...", help="A config, and overrides for it.", show_default=False
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides for the run's config.", show_default=False),
]
Checkpoint = Annotated[str, typer.Option("--checkpoint", metavar="WHICH", help="latest, best or a step.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Print every logged row and every save.")]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Go on with settings that affect the weights, and record them."),
]
DataDir = Annotated[str | None, typer.Option(metavar="DIR", help="Where relative data paths start from.")]
Devices = Annotated[
    str | None,
    typer.Option(
        metavar="N|LIST", help="How many devices each process uses, or which. A CPU simulates them."
    ),
]
Processes = Annotated[int | None, typer.Option(metavar="N", min=1, help="Train in a group of N processes.")]
Restarts = Annotated[int | None, typer.Option(metavar="N", min=0, help="Start again after up to N failures.")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join the group whose process 0 listens there.")
]
ProcessId = Annotated[
    int | None, typer.Option(metavar="I", min=0, help="This process's place in that group.")
]


def data_override(data_dir: str | None) -> list[str]:
    return [] if data_dir is None else [f"data.dir={json.dumps(data_dir, ensure_ascii=False)}"]


def switches(**states: bool) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name, is_on in states.items() if is_on]


def as_argument(path: Path) -> str:
    """So that no command takes it for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def verbosity(quiet: bool, verbose: bool) -> int:
    if quiet and verbose:
        raise UsageError("--quiet and --verbose contradict each other. Give one of them.")
    return 1 + verbose - quiet
