"""`onward train`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli import options
from onward.cli.options import AcceptChanges, DataDir, Quiet, Verbose, switches, verbosity
from onward.errors import UsageError
from onward.runs.destination import Destination

if TYPE_CHECKING:
    from onward.cli.launch import Training
    from onward.config.environments import Chosen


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
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the run and its mirror, and start over.")
    ] = False,
    accept_changes: AcceptChanges = False,
    data_dir: DataDir = None,
    env: Annotated[
        str | None, typer.Option(metavar="NAME", help="A block of the project's envs.yaml.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be submitted or run.")] = False,
    here: Annotated[
        bool, typer.Option("--here", help="Train on this machine, without the launcher.")
    ] = False,
    devices: options.Devices = None,
    processes: options.Processes = None,
    restarts: options.Restarts = None,
    coordinator: options.Coordinator = None,
    process_id: options.ProcessId = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Train each config in turn, or go on where its run stopped."""
    from onward.cli import launch
    from onward.cluster.layout import ProcessLayout
    from onward.config.environments import Environment, choose_environment
    from onward.config.jobs import job_from_file
    from onward.config.loader import split_arguments
    from onward.config.runtime import read_devices

    level = verbosity(quiet, verbose)
    configs, overrides = split_arguments(arguments)
    if not configs:
        raise UsageError(
            "No config is given. Try `onward train config.yaml`, or `onward init DIR` to make one."
        )
    overrides += ([] if seed is None else [f"seed={seed}"]) + options.data_override(data_dir)
    environment = None if env is None else choose_environment(env, configs[0])
    usual = environment.settings if environment else Environment()
    layout = ProcessLayout(
        read_devices(devices) or usual.devices,
        processes or usual.processes,
        coordinator,
        process_id,
        (usual.restarts or 0) if restarts is None else restarts,
    )
    folders = _folders(configs, out, (environment and environment.out_dir) or Path("runs"))
    trainings = [
        (job_from_file(path, overrides, environment, folder.name), Destination(folder))
        for path, folder in zip(configs, folders, strict=True)
    ]
    _check_mirrors_differ(configs, trainings)
    shared = [*overrides, *switches(fresh=fresh, accept_changes=accept_changes, quiet=quiet, verbose=verbose)]
    shared += [] if env is None else [f"--env={env}", "--here"]
    if environment and usual.launcher is not None and not here:
        _submit(environment, configs, trainings, [*shared, *layout.flags()], dry_run)
        return
    command = ["train", *map(options.as_argument, configs), *shared, *([f"--out={out}"] if out else [])]
    if dry_run:
        places = "".join(f"# {shlex.quote(str(folder))}\n" for folder in folders if str(folder).isprintable())
        print(f"# Nothing would be submitted. It would train on this machine, in:\n{places}", end="")
        print(shlex.join(["onward", *command, *layout.flags()]))
        return
    how = {"fresh": fresh, "accept_changes": accept_changes, "verbose": level}
    raise typer.Exit(launch.run(trainings, layout, command, environment, **how))


def _submit(
    environment: "Chosen",
    configs: list[Path],
    trainings: list["Training"],
    arguments: list[str],
    dry_run: bool,
) -> None:
    """One job for each config. All are made before the first is submitted."""
    from onward.cli.launch import new_launch
    from onward.cluster.launcher import Order
    from onward.cluster.submitting import prepare

    submissions = []
    for config, (job, destination) in zip(configs, trainings, strict=True):
        platform, checkpoint = environment.settings.platform, job.config.checkpoint
        order = Order(
            options.as_argument(config),
            arguments,
            destination.path,
            environment.root,
            platform,
            checkpoint,
            new_launch(),
        )
        submissions.append(prepare(environment, order))
    for submission in submissions:
        if dry_run:
            print(submission.text)
        else:
            submission.submit()


def _folders(configs: list[Path], out: Path | None, parent: Path) -> list[Path]:
    from onward.config.jobs import run_name

    if out and len(configs) == 1:
        return [out.expanduser()]
    owners: dict[Path, Path] = {}
    for config in configs:
        folder = (out or parent).expanduser() / run_name(config)
        if folder in owners:
            raise UsageError(f"{owners[folder]} and {config} would both train in {folder}. Rename one.")
        owners[folder] = config
    return list(owners)


def _check_mirrors_differ(configs: list[Path], trainings: list["Training"]) -> None:
    owners: dict[str, Path] = {}
    for config, (job, _) in zip(configs, trainings, strict=True):
        if (url := job.config.checkpoint.mirror) and owners.setdefault(url, config) != config:
            repair = "Give each its own, as an environment's mirror_dir does."
            raise UsageError(f"{owners[url]} and {config} would both be mirrored to {url}. {repair}")
