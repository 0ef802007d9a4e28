"""The commands that train: `train` and `resume`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from onward.cli import common
from onward.cli.common import AcceptChanges, DataDir, Devices, Quiet, Verbose, switches, verbosity
from onward.cluster.layout import ProcessLayout
from onward.config.runtime import read_devices
from onward.errors import UsageError
from onward.runs.folder import RunFolder
from onward.runs.locate import is_mirror
from onward.runs.project import Destination, Fork


def train(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG|KEY=VALUE",
            help="One or more YAML or JSON config files, and any settings to override, such as "
            "optimizer.lr=1e-3. A folder is short for the config.yaml inside it.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN",
            help="The run folder, where checkpoints and logs are written. With several configs, it is the "
            "parent of their run folders. Default: runs/<config name>.",
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The random seed. Short for the override seed=N.")
    ] = None,
    fresh: Annotated[
        bool,
        typer.Option(
            "--fresh",
            help="Delete the existing run and its mirror, and start over. A folder that isn't an Onward run "
            "is never deleted.",
        ),
    ] = False,
    accept_changes: AcceptChanges = False,
    data_dir: DataDir = None,
    env: common.Env = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print the job that would be submitted, or the command that would be run, and exit.",
        ),
    ] = False,
    here: common.Here = False,
    devices: Devices = None,
    processes: common.Processes = None,
    restarts: common.Restarts = None,
    coordinator: common.Coordinator = None,
    process_id: common.ProcessId = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
    pruning: Annotated[str | None, typer.Option(hidden=True)] = None,  # A search's rule for this trial.
) -> None:
    """Train a model from a config file, or resume its run.

    Checkpoints and logs are written to a run folder. If that folder already has a checkpoint, training
    resumes from it, so you can stop a run at any time and repeat the same command to continue. The default
    folder is `runs/<config name>`. For a file called `config.yaml`, the name of its folder is used.

    Several configs are trained one after another. The settings, code references and data of all of them are
    checked before the first one starts. A run that fails doesn't stop the next one, but an invalid config
    does.

    \b
    Example:
      onward train config.yaml optimizer.lr=3e-4
    """
    from onward.cli import launch
    from onward.config.environments import Environment, choose_environment
    from onward.config.jobs import job_from_file
    from onward.config.loader import split_arguments
    from onward.tools.search.pruning import MedianRule

    level = verbosity(quiet, verbose)
    configs, overrides = split_arguments(arguments)
    if not configs:
        repair = "Try `onward train config.yaml`, or create a starter project with `onward init DIR`."
        raise UsageError(f"No config file was given. {repair}")
    if seed is not None:
        overrides.append(f"seed={seed}")
    overrides = common.with_data_dir(overrides, data_dir)
    environment = None if env is None else choose_environment(env, configs[0])
    defaults = environment.settings if environment else Environment()
    if restarts is None:
        restarts = defaults.restarts or 0
    chosen = read_devices(devices) or defaults.devices
    layout = ProcessLayout(chosen, processes or defaults.processes, coordinator, process_id, restarts)
    folders = _run_folders(configs, out, environment.out_dir if environment else None)
    trainings = [
        (job_from_file(path, overrides, environment, folder.name), Destination(folder))
        for path, folder in zip(configs, folders, strict=True)
    ]
    _check_mirrors_differ(configs, [job.config.checkpoint.mirror for job, _ in trainings])

    shared = [*overrides, *switches(fresh=fresh, accept_changes=accept_changes, quiet=quiet, verbose=verbose)]
    rule = None
    if pruning is not None:
        rule = MedianRule.from_argument(pruning)
        shared.append(rule.as_argument())
    if env is not None:
        shared += [f"--env={env}", "--here"]
    if environment and defaults.launcher is not None and not here:
        launch.submit(environment, configs, trainings, [*shared, *layout.flags()], dry_run)
        return
    command = ["train", *map(common.as_argument, configs), *shared]
    if out:
        command.append(f"--out={out}")
    if dry_run:
        print("# No job would be submitted. Training would run on this machine, in:")
        for folder in folders:
            if str(folder).isprintable():
                print(f"# {shlex.quote(str(folder))}")
        print(shlex.join(["onward", *command, *layout.flags()]))
        return
    code = launch.run(
        trainings,
        layout,
        command,
        environment,
        rule,
        fresh=fresh,
        accept_changes=accept_changes,
        verbose=level,
    )
    raise typer.Exit(code)


def _run_folders(configs: list[Path], out: Path | None, out_dir: Path | None) -> list[Path]:
    from onward.config.jobs import run_name

    if out and len(configs) == 1:
        return [out.expanduser()]
    parent = out or out_dir or Path("runs")
    owners: dict[Path, Path] = {}
    for config in configs:
        folder = parent.expanduser() / run_name(config)
        if folder in owners:
            raise UsageError(
                f"{owners[folder]} and {config} would both train in {folder}. Rename one of the configs."
            )
        owners[folder] = config
    return list(owners)


def _check_mirrors_differ(configs: list[Path], mirrors: list[str | None]) -> None:
    owners: dict[str, Path] = {}
    for config, url in zip(configs, mirrors, strict=True):
        if url in owners:
            repair = (
                "Give each config its own checkpoint.mirror, or set mirror_dir in an environment in "
                "envs.yaml."
            )
            raise UsageError(f"{owners[url]} and {config} would both be mirrored to {url}. {repair}")
        if url:
            owners[url] = config


def resume(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of the run to resume or fork.")],
    overrides: common.Overrides = None,
    start: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="STEP",
            help="The checkpoint to fork from: latest (the default), best or a step number. Needs --out.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Fork a new run into this folder. The original run is not changed."),
    ] = None,
    accept_changes: AcceptChanges = False,
    data_dir: DataDir = None,
    devices: Devices = None,
    processes: common.Processes = None,
    restarts: common.Restarts = None,
    coordinator: common.Coordinator = None,
    process_id: common.ProcessId = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Resume a run, or fork a new run from one of its checkpoints.

    Training continues from the latest checkpoint, with the config that is stored in the run folder. To train
    a finished run for longer, override `duration` with the new total.

    With `--out`, a new run is forked instead, and the original run is not changed. The fork starts from the
    checkpoint that `--from` selects, and keeps the logs up to that step. It accepts any override that keeps
    the shapes of the weights and of the optimizer's state.

    \b
    Example:
      onward resume runs/first "duration=20 epochs"
    """
    from onward.cli import launch
    from onward.config.jobs import job_from_run

    level = verbosity(quiet, verbose)
    folder = RunFolder(run)
    layout = ProcessLayout(read_devices(devices), processes, coordinator, process_id, restarts or 0)
    if is_mirror(run):
        repair = "Repeat the original `onward train` command, which downloads the run and resumes it."
        raise UsageError(f"{run} is a mirror, and `onward resume` needs a local run folder. {repair}")
    overrides = common.with_data_dir(overrides, data_dir)
    job = job_from_run(folder, overrides)
    if start is not None and out is None:
        raise UsageError(
            f"--from forks a new run, and leaves {run} unchanged. Give the new run's folder with --out."
        )
    fork = None
    if out is not None:
        if out.resolve().is_relative_to(folder.path.resolve()):
            raise UsageError(f"A fork can't be written into {run} itself. Give --out a folder outside it.")
        fork = Fork(folder.path, start or "latest")
        # The stored mirror is the parent's, so the fork must not write to it.
        mirror = job.config.checkpoint.mirror
        if mirror and mirror == folder.record().settings.get("checkpoint.mirror"):
            job = job_from_run(folder, common.with_mirror(overrides, None))

    command = ["resume", common.as_argument(Path(run)), *overrides]
    command += switches(accept_changes=accept_changes, quiet=quiet, verbose=verbose)
    if start:
        command.append(f"--from={start}")
    if out:
        command.append(f"--out={out}")
    trainings = [(job, Destination(RunFolder(out or run).path, fork=fork))]
    code = launch.run(trainings, layout, command, None, accept_changes=accept_changes, verbose=level)
    raise typer.Exit(code)
