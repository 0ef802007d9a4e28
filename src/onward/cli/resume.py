"""`onward resume`."""

from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import AcceptChanges, Overrides, Quiet, Run, Verbose, verbosity
from onward.errors import UsageError
from onward.runs.destination import Fork
from onward.runs.folder import RunFolder


def resume(
    run: Run,
    overrides: Overrides = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="STEP", help="Fork from this checkpoint: a step, best or latest."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The fork's folder. RUN itself is left alone.")] = None,
    accept_changes: AcceptChanges = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Go on with a run's stored config, or fork a new run from one of its checkpoints."""
    from onward.config.jobs import job_from_run

    level, folder, fork = verbosity(quiet, verbose), RunFolder(run), None
    job = job_from_run(folder, overrides or [], exact_code=False)
    if start is not None and out is None:
        raise UsageError(f"--from forks a new run, so that {run} loses nothing. Name its folder with --out.")
    if out is not None:
        if out.resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"A fork can't be written into {run} itself. Give --out a folder outside it.")
        fork = Fork(folder.path, start or "latest")
    target = RunFolder(out or run)
    target.check_available()

    from onward.config import training

    training.train(job, target.path, fork=fork, accept_changes=accept_changes, verbose=level)
