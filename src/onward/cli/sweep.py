"""The command that tries many settings, and ranks them: `sweep`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onward.cli import common
from onward.cluster.layout import MAX_LOCAL_PROCESSES, ProcessLayout
from onward.config.runtime import read_devices
from onward.errors import Interrupted, UsageError
from onward.logs.formatting import format_value
from onward.runs.locate import is_run

if TYPE_CHECKING:
    from onward.cli.trials import TrialRunner
    from onward.tools.sweep import Scoring, Trial

_WAVE_SIZE = 4


def sweep(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG [KEY=VALUE]...",
            help="A YAML or JSON config file, followed by the settings to sweep. Each has comma-separated "
            "values, such as seed=0,1,2, or with --trials a range, such as model.width=32..256 or "
            "optimizer.lr=1e-4..1e-1:log. A setting with a single value applies to every trial.",
        ),
    ],
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Search with Optuna for N trials, instead of training every combination. A larger N extends "
            "the same search.",
        ),
    ] = None,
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
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=MAX_LOCAL_PROCESSES,
            help="Train up to N trials at a time, each in its own process. They divide a list of --devices "
            "among them. With a launcher, it limits the jobs that are submitted at a time.",
        ),
    ] = None,
    wave_size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="How many trials a search proposes before it waits for their results. Changing it changes "
            f"the trials. Default: {_WAVE_SIZE}.",
        ),
    ] = None,
    no_pruning: Annotated[
        bool,
        typer.Option(
            "--no-pruning", help="Train every trial of a search to its end, however poorly it starts."
        ),
    ] = False,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the existing runs of this sweep's trials, and start over.")
    ] = False,
    accept_changes: common.AcceptChanges = False,
    data_dir: common.DataDir = None,
    env: common.Env = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print each trial's job or command, and exit. For a search, only the first wave is printed.",
        ),
    ] = False,
    here: common.Here = False,
    devices: common.Devices = None,
    as_json: common.Json = False,
    quiet: common.Quiet = False,
    verbose: common.Verbose = False,
) -> None:
    """Run a grid search, a hyperparameter search or a cross-validation, and rank the results.

    Every combination of the comma-separated values is trained as an ordinary run, up to 1,000 trials. With
    `--trials N`, Optuna chooses N trials from ranges and choices instead, and trials that start poorly are
    pruned. A trial that diverges or fails doesn't stop the sweep.

    If the sweep is interrupted, repeat the command. It ends with the same trials and the same winner, and
    finished trials are not trained again.

    The ranking has a row for each combination of settings, with the mean and the standard deviation of the
    score over its values of `seed` and `data.split.fold`. The score is the metric's best value if
    `checkpoint.best` or `early_stopping` monitors that metric, and its final value otherwise.

    \b
    Example:
      onward sweep config.yaml optimizer.lr=1e-3,3e-3 seed=0,1,2
      onward sweep config.yaml optimizer.lr=1e-4..1e-1:log --trials 20 --jobs 2
    """
    from onward.cli import launch
    from onward.cli.trials import TrialRunner
    from onward.cli.waves import run_waves
    from onward.config.environments import Environment, choose_environment
    from onward.config.jobs import one_config, run_name
    from onward.tools import sweep as tool
    from onward.tools.search.space import Space
    from onward.tools.search.study import Search

    level = common.verbosity(quiet, verbose)
    if trials is None and (wave_size or no_pruning):
        option = "--wave-size" if wave_size else "--no-pruning"
        raise UsageError(f"{option} applies only to a search. Add --trials N, or remove it.")
    if trials and trials > tool.MAX_TRIALS:
        raise UsageError(f"--trials is {trials:,}, and the limit is {tool.MAX_TRIALS:,}. Ask for fewer.")
    config, overrides = one_config(common.with_data_dir(arguments, data_dir))
    environment = None if env is None else choose_environment(env, config)
    defaults = environment.settings if environment else Environment()
    launcher = launch.launcher_of(environment) if environment and defaults.launcher and not here else None
    # Without a number of processes, a scheduler's tasks train together.
    processes = defaults.processes or (None if launcher else 1)
    layout = ProcessLayout(
        read_devices(devices) or defaults.devices, processes, restarts=defaults.restarts or 0
    )
    runs = (environment.out_dir if environment else None) or Path("runs")
    parent = (out or runs / f"{run_name(config)}-sweep").expanduser()
    if is_run(str(parent)):
        raise UsageError(
            f"{parent} is a run folder, so it can't contain the sweep's runs. Give --out another folder."
        )
    runner = TrialRunner(config, parent, layout, jobs, environment, launcher, fresh, accept_changes, level)

    space = None if trials is None else Space.parse(overrides)
    planned = space.corners() if space else _plan_grid(overrides)
    first_config = runner.prepare(planned[0]).job.config
    scoring = tool.Scoring.from_config(first_config, metric, mode)
    wave_size = min(wave_size or _WAVE_SIZE, trials or 1)
    search = None
    if space:
        for corner in planned:  # A value that the config refuses might otherwise be drawn hours later.
            runner.prepare(corner)
        search = Search(space, scoring, first_config.seed, prunes=not no_pruning)
    if dry_run:
        print(runner.describe([each.runs[0] for each in search.propose(wave_size)] if search else planned))
        return

    try:
        if search and trials:
            trained, outcomes = run_waves(search, trials, wave_size, runner, scoring)
        else:
            trained, outcomes = planned, runner.train(planned, None, scoring)
    except Interrupted:
        proviso = " without --fresh" if fresh else ""
        common.print_note(f"To resume the whole sweep, repeat its command{proviso}.")
        raise
    ranking = tool.rank(trained, outcomes, scoring.watched)
    winner = _describe_winner(ranking[0], scoring, runner, overrides)
    text = tool.format_ranking(ranking, scoring)
    if search:
        text += f"\n\n{winner}"
    result = {"metric": scoring.watched.metric, "mode": scoring.watched.mode, "ranking": ranking}
    common.print_result(result, lambda _: text, as_json)
    if not search and not as_json and level:
        common.print_note(f"\n{winner}")
    states = {outcome["state"] for outcome in outcomes}
    raise typer.Exit(0 if states - {"diverged", "pruned"} == {"finished"} else 1)


def _plan_grid(overrides: Sequence[str]) -> list["Trial"]:
    from onward.tools.search.space import looks_like_a_range
    from onward.tools.sweep import plan_trials

    trials = plan_trials(overrides)
    for override in trials[0].overrides:
        if looks_like_a_range(override.partition("=")[2]):
            common.print_note(f"Warning: {override} is taken as text. To search that range, add --trials N.")
    return trials


def _describe_winner(row: dict[str, Any], scoring: "Scoring", runner: "TrialRunner", given: list[str]) -> str:
    """Says which settings won, and how to go on with them."""
    from onward.tools.sweep import split_overrides

    if row["mean"] is None:
        return "No trial has a score."
    settings = [f"{key}={value}" for key, value in row["settings"].items()]
    score = f"{scoring.watched.metric} {format_value(row['mean'])}"
    if row["std"] is not None:
        score += f" ± {format_value(row['std'])} over {row['scored']} runs"
    run = next(each["run"] for each in row["trials"] if each["score"] is not None)
    evaluate = ["onward", "eval", run, *(["--checkpoint", "best"] if scoring.takes_the_best else [])]
    if not settings:
        return f"Result: {score}\nTo evaluate the first run: {shlex.join(evaluate)}"
    # The sweep's mirror holds its trials, so a new run can't have it.
    left_out = tuple(f"{key}=" for key in [*row["settings"], "checkpoint.mirror"])
    fixed = [override for override in split_overrides(given)[0] if not override.startswith(left_out)]
    train = ["onward", "train", common.as_argument(runner.config), *fixed, *settings]
    if runner.environment:
        was_kept_here = runner.environment.settings.launcher is not None and runner.launcher is None
        train += [f"--env={runner.environment.name}", *common.switches(here=was_kept_here)]
    which = "its first run" if len(row["trials"]) > 1 else "its run"
    return (
        f"Best: {' '.join(settings)}, with {score}\n"
        f"To evaluate {which}: {shlex.join(evaluate)}\n"
        f"To train with these settings: {shlex.join(train)}"
    )
