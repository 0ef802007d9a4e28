"""`onward train`."""

from pathlib import Path
from typing import Annotated

import typer

from onward.cli.failures import report
from onward.cli.options import AcceptChanges, Quiet, Verbose, verbosity
from onward.errors import UsageError
from onward.runs.folder import RunFolder


def train(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG|KEY=VALUE",
            help="YAML or JSON files, and overrides such as optimizer.lr=1e-3.",
            show_default=False,
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The run folder, or their parent for several configs. Default: runs/<config name>."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same as seed=N.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Delete the run, and start over.")] = False,
    accept_changes: AcceptChanges = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Train each config in turn, or go on where its run stopped."""
    from onward.config.jobs import job_from_file
    from onward.config.reading import split_arguments

    level = verbosity(quiet, verbose)
    configs, overrides = split_arguments(arguments)
    overrides += [] if seed is None else [f"seed={seed}"]
    jobs = [job_from_file(path, overrides) for path in configs]
    folders = _folders(configs, out)
    for folder in folders:
        RunFolder(folder).check_available()

    from onward.config import training

    for job in jobs[1:]:  # The first is checked as it starts. The others would only be hours later.
        training.check(job)
    codes = []
    for job, folder in zip(jobs, folders, strict=True):
        try:
            training.train(job, folder, fresh=fresh, accept_changes=accept_changes, verbose=level)
        except Exception as error:
            codes.append(report(error))
            if isinstance(error, UsageError):
                break  # One run's divergence is no reason to drop the others, but a mistake wants mending.
    raise typer.Exit(max(codes, default=0))


def _folders(configs: list[Path], out: Path | None) -> list[Path]:
    from onward.config.jobs import run_name

    if not configs:
        raise UsageError(
            "No config is given. Try `onward train config.yaml`, or `onward init DIR` to make one."
        )
    if out and len(configs) == 1:
        return [out.expanduser()]
    owners: dict[Path, Path] = {}
    for config in configs:
        folder = (out or Path("runs")).expanduser() / run_name(config)
        if folder in owners:
            raise UsageError(f"{owners[folder]} and {config} would both train in {folder}. Rename one.")
        owners[folder] = config
    return list(owners)
