"""`onward sweep`."""

import contextlib
import json as json_format
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli import options
from onward.cli.options import AcceptChanges, ConfigAndOverrides, DataDir, Devices, Json, Quiet, Verbose
from onward.logs.formatting import format_table, printable
from onward.logs.jsonl import to_json
from onward.runs.destination import Destination


def sweep(
    arguments: ConfigAndOverrides,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The trials' parent. Default: runs/<config name>-sweep."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What to rank by. Default: the watched metric, or a loss."),
    ] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Which way is better.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Delete the grid's trials, and start over.")] = False,
    accept_changes: AcceptChanges = False,
    data_dir: DataDir = None,
    devices: Devices = None,
    json: Json = False,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Train every combination of some values, such as optimizer.lr=1e-3,3e-3 seed=0,1,2, and rank them."""
    from onward.cli import launch
    from onward.cluster.layout import ProcessLayout
    from onward.config.jobs import job_from_file, one_config, run_name
    from onward.config.runtime import read_devices
    from onward.errors import Interrupted, UsageError
    from onward.runs.locate import is_run
    from onward.tools import sweep as tool

    level, layout = options.verbosity(quiet, verbose), ProcessLayout(read_devices(devices), processes=1)
    config, overrides = one_config([*arguments, *options.data_override(data_dir)])
    parent = (out or Path("runs", f"{run_name(config)}-sweep")).expanduser()
    if is_run(str(parent)):
        raise UsageError(f"{parent} is a run, and can't hold others. Give --out another folder.")
    trials, trainings = tool.plan_trials(overrides), []
    for trial in trials:
        job = job_from_file(config, trial.overrides)
        if mirror := job.config.checkpoint.mirror:
            own = json_format.dumps(f"{mirror.rstrip('/')}/{trial.name}")
            kept = [each for each in trial.overrides if not each.startswith("checkpoint.mirror=")]
            job = job_from_file(config, [*kept, f"checkpoint.mirror={own}"])
        trainings.append((job, Destination(parent / trial.name)))
    scoring = tool.Scoring.chosen(trainings[0][0].config, metric, mode)
    before = {destination.path: tool.latest_start(destination.path) for _, destination in trainings}

    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
            launch.run(trainings, layout, [], None, fresh=fresh, accept_changes=accept_changes, verbose=level)
    except Interrupted:
        print(
            f"To go on with the whole sweep, repeat its command{' without --fresh' * fresh}.", file=sys.stderr
        )
        raise
    outcomes = [tool.outcome_of(folder, start, scoring) for folder, start in before.items()]
    ranking = tool.rank(trials, outcomes, watched := scoring.watched)
    result = {"metric": watched.metric, "mode": watched.mode, "ranking": ranking}
    print(
        to_json(result)
        if json
        else printable(f"Ranked by {scoring}\n{format_table(list(map(_row, ranking)))}")
    )
    states = {outcome["state"] for outcome in outcomes}
    raise typer.Exit(0 if states - {"diverged"} == {"finished"} else 1)


def _row(ranked: dict[str, Any]) -> dict[str, Any]:
    states = Counter(trial["state"] for trial in ranked["trials"])
    trials = ", ".join(f"{count} {state}" for state, count in states.items())
    return {
        "rank": ranked["rank"],
        **ranked["settings"],
        "mean": ranked["mean"],
        "std": ranked["std"],
        "trials": trials,
    }
