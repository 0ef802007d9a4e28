"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from onward.errors import UsageError

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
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


def verbosity(quiet: bool, verbose: bool) -> int:
    if quiet and verbose:
        raise UsageError("--quiet and --verbose contradict each other. Give one of them.")
    return 1 + verbose - quiet
