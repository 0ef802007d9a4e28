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

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or the URL of the run's mirror (its remote copy).")
]
Runs = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN...", help="One or more run folders, folders that contain runs, or URLs of mirrors."
    ),
]
ConfigAndOverrides = Annotated[
    list[str],
    typer.Argument(
        metavar="CONFIG [KEY=VALUE]...",
        help="A YAML or JSON config file, followed by any settings to override, such as optimizer.lr=1e-3.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE",
        help="Settings to override in the run's stored config, such as eval.batch_size=512.",
    ),
]
Checkpoint = Annotated[
    str,
    typer.Option(
        "--checkpoint",
        metavar="WHICH",
        help="Which checkpoint of the run to use: latest, best or a step number.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")]
Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", "-v", help="Print the metrics of every logged step, and every checkpoint save."
    ),
]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes",
        help="Resume even though settings that affect the weights have changed. The changes are recorded in "
        "the run folder.",
    ),
]
DataDir = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The folder or URL that relative data paths are resolved against. Short for data.dir=DIR.",
    ),
]
Env = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Train in this environment from the project's envs.yaml, for example on a Slurm cluster or in a "
        "cloud.",
    ),
]
Here = Annotated[
    bool,
    typer.Option(
        "--here", help="Train on this machine, even if the environment chosen with --env has a launcher."
    ),
]
Devices = Annotated[
    str | None,
    typer.Option(
        metavar="N|LIST",
        help="How many devices each process uses, such as 4, or which ones, such as 0,2. The default is all "
        "local accelerators. On a CPU, that many devices are simulated.",
    ),
]
Processes = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="Train with N processes. They are all started on this machine, unless --coordinator is given.",
    ),
]
Restarts = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=0, help="After a failure, restart from the latest checkpoint, up to N times."
    ),
]
Coordinator = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Join a multi-process run whose process 0 listens at this address. Needs --processes and "
        "--process-id.",
    ),
]
ProcessId = Annotated[
    int | None,
    typer.Option(
        metavar="I",
        min=0,
        help="The index (rank) of this process in a multi-process run, counted from 0. Use it with "
        "--coordinator.",
    ),
]


def with_data_dir(arguments: list[str] | None, data_dir: str | None) -> list[str]:
    """Returns `arguments`, followed by the override that `--data-dir` stands for if it was given."""
    arguments = list(arguments or [])
    if data_dir is not None:
        arguments.append(f"data.dir={json.dumps(data_dir, ensure_ascii=False)}")
    return arguments


def with_mirror(overrides: Sequence[str], url: str | None) -> list[str]:
    """Returns `overrides`, with `url` in place of any mirror that they name."""
    others = [override for override in overrides if not override.startswith("checkpoint.mirror=")]
    return [*others, f"checkpoint.mirror={json.dumps(url)}"]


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
