"""What several commands share: their arguments and options, and how they print."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from onward.errors import UsageError
from onward.logs.formatting import printable
from onward.logs.jsonl import to_json

_Result = TypeVar("_Result", bound=Mapping[str, object] | Sequence[Mapping[str, object]])

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or the URL of its mirror.")]
Runs = Annotated[
    list[str], typer.Argument(metavar="RUN...", help="Run folders, folders of runs, or mirrors' URLs.")
]
ConfigAndOverrides = Annotated[
    list[str], typer.Argument(metavar="CONFIG [KEY=VALUE]...", help="A config, and overrides for it.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Overrides for the run's config.")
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


def with_data_dir(arguments: list[str] | None, data_dir: str | None) -> list[str]:
    """Returns `arguments`, followed by the override that `--data-dir` stands for if it was given."""
    arguments = list(arguments or [])
    if data_dir is not None:
        arguments.append(f"data.dir={json.dumps(data_dir, ensure_ascii=False)}")
    return arguments


def switches(**states: bool) -> list[str]:
    """Returns the flags that are on: `accept_changes=True` gives `--accept-changes`."""
    return [f"--{name.replace('_', '-')}" for name, is_on in states.items() if is_on]


def as_argument(path: Path) -> str:
    """Spells a path so that no command takes it for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def verbosity(quiet: bool, verbose: bool) -> int:
    """Returns 0 for `--quiet`, 2 for `--verbose`, and 1 for neither."""
    if quiet and verbose:
        raise UsageError("--quiet and --verbose contradict each other. Give one of them.")
    if quiet:
        return 0
    return 2 if verbose else 1


def print_result(result: _Result, format_text: Callable[[_Result], str], as_json: bool) -> None:
    """Prints a command's result to standard output, as JSON or as `format_text(result)`."""
    print(to_json(result) if as_json else printable(format_text(result)))


def print_note(text: str) -> None:
    """Prints a remark that is no part of the result, to standard error."""
    print(printable(text), file=sys.stderr)
