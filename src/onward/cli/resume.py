"""`onward resume`."""

from pathlib import Path
from typing import Annotated

import typer

from onward.cli import options
from onward.cli.options import AcceptChanges, Overrides, Quiet, Verbose, switches, verbosity
from onward.errors import UsageError
from onward.runs.destination import Destination, Fork
from onward.runs.folder import RunFolder
from onward.runs.locate import is_mirror


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)],
    overrides: Overrides = None,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="STEP", help="Fork from this checkpoint: a step, best or latest."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The fork's folder. RUN itself is left alone.")] = None,
    accept_changes: AcceptChanges = False,
    data_dir: options.DataDir = None,
    devices: options.Devices = None,
    processes: options.Processes = None,
    restarts: options.Restarts = None,
    coordinator: options.Coordinator = None,
    process_id: options.ProcessId = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Go on with a run's stored config, or fork a new run from one of its checkpoints."""
    from onward.cli import launch
    from onward.cluster.layout import ProcessLayout
    from onward.config.jobs import job_from_run
    from onward.config.runtime import read_devices

    level, folder, fork = verbosity(quiet, verbose), RunFolder(run), None
    layout = ProcessLayout(read_devices(devices), processes, coordinator, process_id, restarts or 0)
    if is_mirror(run):
        raise UsageError(
            f"{run} is a mirror. Repeat the `onward train` command, which fetches it and goes on."
        )
    overrides = [*(overrides or []), *options.data_override(data_dir)]
    job = job_from_run(folder, overrides, exact_code=False)
    if start is not None and out is None:
        raise UsageError(f"--from forks a new run, so that {run} loses nothing. Name its folder with --out.")
    if out is not None:
        if out.resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"A fork can't be written into {run} itself. Give --out a folder outside it.")
        fork = Fork(folder.path, start or "latest")
        # The stored mirror is the parent's.
        if job.config.checkpoint.mirror and job.config.checkpoint.mirror == folder.record().settings.get(
            "checkpoint.mirror"
        ):
            kept = [each for each in overrides if not each.startswith("checkpoint.mirror=")]
            job = job_from_run(folder, [*kept, "checkpoint.mirror=null"], exact_code=False)
    command = ["resume", options.as_argument(Path(run)), *overrides]
    command += switches(accept_changes=accept_changes, quiet=quiet, verbose=verbose)
    command += [f"--{name}={value}" for name, value in {"from": start, "out": out}.items() if value]
    training = job, Destination(RunFolder(out or run).path, fork=fork)
    raise typer.Exit(
        launch.run([training], layout, command, None, accept_changes=accept_changes, verbose=level)
    )
