"""The commands that train: `train`, `resume` and `sweep`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from onward.cli import common
from onward.cli.common import AcceptChanges, DataDir, Devices, Quiet, Verbose, switches, verbosity
from onward.cluster.layout import ProcessLayout
from onward.config.runtime import read_devices
from onward.errors import Interrupted, UsageError
from onward.runs.folder import RunFolder
from onward.runs.locate import is_mirror, is_run
from onward.runs.project import Destination, Fork
from onward.utils.processes import stdout_to_stderr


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
    env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Train in this environment from the project's envs.yaml, for example on a Slurm cluster or "
            "in a cloud.",
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print the job that would be submitted, or the command that would be run, and exit.",
        ),
    ] = False,
    here: Annotated[
        bool,
        typer.Option(
            "--here", help="Train on this machine, even if the environment chosen with --env has a launcher."
        ),
    ] = False,
    devices: Devices = None,
    processes: common.Processes = None,
    restarts: common.Restarts = None,
    coordinator: common.Coordinator = None,
    process_id: common.ProcessId = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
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
        trainings, layout, command, environment, fresh=fresh, accept_changes=accept_changes, verbose=level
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
            job = job_from_run(folder, _with_mirror(overrides, None))

    command = ["resume", common.as_argument(Path(run)), *overrides]
    command += switches(accept_changes=accept_changes, quiet=quiet, verbose=verbose)
    if start:
        command.append(f"--from={start}")
    if out:
        command.append(f"--out={out}")
    trainings = [(job, Destination(RunFolder(out or run).path, fork=fork))]
    code = launch.run(trainings, layout, command, None, accept_changes=accept_changes, verbose=level)
    raise typer.Exit(code)


def _with_mirror(overrides: list[str], url: str | None) -> list[str]:
    others = [override for override in overrides if not override.startswith("checkpoint.mirror=")]
    return [*others, f"checkpoint.mirror={json.dumps(url)}"]


def sweep(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG [KEY=VALUE]...",
            help="A YAML or JSON config file, followed by the settings to sweep, each with comma-separated "
            "values, such as seed=0,1,2. A setting with a single value applies to every trial.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder in which each trial's run folder is created. Default: runs/<config name>-sweep.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The metric to rank trials by. Default: the metric of checkpoint.best or early_stopping, "
            "or else the loss on the first evaluation dataset, or else the training loss.",
        ),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(
            metavar="min|max",
            help="Whether a lower (min) or a higher (max) value of the metric is better. Default: inferred "
            "from the metric's name.",
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the existing runs of this sweep's trials, and start over.")
    ] = False,
    accept_changes: AcceptChanges = False,
    data_dir: DataDir = None,
    devices: Devices = None,
    as_json: common.Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Run a grid search over settings, and rank the results.

    Every combination of the comma-separated values is trained as an ordinary run, one after another, up to
    1,000 trials. If the sweep is interrupted, repeat the command to resume it. Finished trials are not
    trained again, and a trial that diverges or fails doesn't stop the sweep.

    The ranking has a row for each combination of settings, with the mean and the standard deviation of the
    score over its seeds. The score is the metric's best value if `checkpoint.best` or `early_stopping`
    monitors that metric, and its final value otherwise.

    \b
    Example:
      onward sweep config.yaml optimizer.lr=1e-3,3e-3 seed=0,1,2
    """
    from onward.cli import launch
    from onward.config.jobs import job_from_file, one_config, run_name
    from onward.tools import sweep as tool

    level = verbosity(quiet, verbose)
    layout = ProcessLayout(read_devices(devices), processes=1)
    config, overrides = one_config(common.with_data_dir(arguments, data_dir))
    parent = (out or Path("runs", f"{run_name(config)}-sweep")).expanduser()
    if is_run(str(parent)):
        raise UsageError(
            f"{parent} is a run folder, so it can't contain the sweep's runs. Give --out another folder."
        )
    trials = tool.plan_trials(overrides)
    trainings = []
    for trial in trials:
        job = job_from_file(config, trial.overrides)
        mirror = job.config.checkpoint.mirror
        if mirror:
            job = job_from_file(config, _with_mirror(trial.overrides, f"{mirror.rstrip('/')}/{trial.name}"))
        trainings.append((job, Destination(parent / trial.name)))
    scoring = tool.Scoring.from_config(trainings[0][0].config, metric, mode)
    before = {destination.path: tool.latest_start(destination.path) for _, destination in trainings}

    try:
        with stdout_to_stderr():
            launch.run(trainings, layout, [], None, fresh=fresh, accept_changes=accept_changes, verbose=level)
    except Interrupted:
        proviso = " without --fresh" if fresh else ""
        common.print_note(f"To resume the whole sweep, repeat its command{proviso}.")
        raise
    outcomes = [tool.outcome_of(folder, start, scoring) for folder, start in before.items()]
    ranking = tool.rank(trials, outcomes, scoring.watched)
    result = {"metric": scoring.watched.metric, "mode": scoring.watched.mode, "ranking": ranking}
    common.print_result(result, lambda _: tool.format_ranking(ranking, scoring), as_json)
    states = {outcome["state"] for outcome in outcomes}
    raise typer.Exit(0 if states - {"diverged"} == {"finished"} else 1)
