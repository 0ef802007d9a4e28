"""The commands that read what runs have logged: `status` and `report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.common import Json, Runs, print_note, print_result
from onward.errors import OnwardError, UsageError, listing
from onward.logs.formatting import format_facts, format_metrics, format_table, format_value
from onward.runs.locate import find_runs, is_run, short_names, status_at
from onward.utils.files import write_atomically, writing


def status(places: Runs, as_json: Json = False) -> None:
    """Show the state, checkpoints and latest metrics of runs.

    For one run, shows whether it is running, finished, interrupted or failed, along with its checkpoints and
    the metrics at the latest one. The fingerprint is a SHA-256 hash of that checkpoint's weights and buffers,
    so you can tell whether two runs ended with identical weights.

    For several runs, or a folder that contains runs, prints a table with one row for each run. No code from a
    run is executed.

    \b
    Example:
      onward status runs/first
    """
    if len(places) == 1 and is_run(places[0]):
        print_result(status_at(places[0]), _format_status, as_json)
    else:
        statuses = [{"run": run} | _status_or_problem(run) for run in find_runs(places)]
        print_result(statuses, _format_statuses, as_json)


def _status_or_problem(run: str) -> dict[str, Any]:
    try:
        return status_at(run)
    except (OnwardError, OSError) as error:  # One damaged run must not hide the others.
        return {"state": "unreadable", "reason": str(error)}


def _format_status(status: dict[str, Any]) -> str:
    facts = {
        "state": status["state"],
        "step": f"{status['step']} of {status['total_steps']} (epoch {status['epoch']:.2f})",
        "checkpoints": listing(status["checkpoints"], 20) or "none yet",
        "only in the mirror": listing(status["in_mirror"], 20),
        "damaged": listing(status["damaged"]),
    }
    if status["reason"]:
        facts["state"] += f" ({status['reason']})"
    if status["best"] is not None:
        value = format_value(status["best_value"])
        facts["best"] = f"step {status['best']}, with {status['best_metric']} {value}"
    facts["metrics"] = format_metrics(status["metrics"])
    facts["fingerprint"] = status["fingerprint"]
    return format_facts({name: text for name, text in facts.items() if text})


def _format_statuses(statuses: list[dict[str, Any]]) -> str:
    names = short_names([status["run"] for status in statuses])
    rows = [_table_row(name, status) for name, status in zip(names, statuses, strict=True)]
    problems = [status["reason"] for status in statuses if status["state"] == "unreadable"]
    return "\n".join([format_table(rows), *problems])


def _table_row(name: str, status: dict[str, Any]) -> dict[str, object]:
    row = {"run": name, "state": status["state"]}
    if "step" not in status:
        return row
    row |= {"step": status["step"], "of": status["total_steps"]}
    if status["best"] is not None:
        row[f"best {status['best_metric']}"] = status["best_value"]
    for metric, value in status["metrics"].items():
        if "/" in metric and not metric.startswith("perf/"):
            row[metric] = value
    return row


def report(
    places: Runs,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="The HTML file to write. An existing file is replaced only if it is an earlier report.",
        ),
    ] = Path("report.html"),
) -> None:
    """Write an HTML report that compares runs.

    The report is a single file that works offline. It shows each run's state, best scores and throughput, the
    settings that differ between the runs, and a chart of every logged metric.

    Only logs and settings are read, so you can include runs that are still training or were started from
    Python. This command needs Onward's `report` extra.

    \b
    Example:
      onward report runs --out report.html
    """
    from onward.tools.report import page
    from onward.tools.report.runs import Run

    out = out.expanduser()
    found = find_runs(places)
    with writing(out):
        if out.is_dir() or (out.exists() and not page.is_report(out)):
            raise UsageError(f"--out {out} already exists and isn't an Onward report. Choose another name.")
    runs = []
    for place, name in zip(found, short_names(found), strict=True):
        try:
            runs.append(Run.read(place, name))
        except (OnwardError, OSError) as error:
            if place in places and isinstance(error, OnwardError):
                raise
            print_note(f"{error} This run is left out of the report.")
    if not runs:
        raise UsageError("None of the runs can be read, so no report was written.")
    content = page.render(runs).encode(errors="replace")
    with writing(out):
        write_atomically(out, content)
    noun = "run" if len(runs) == 1 else "runs"
    print_note(f"Wrote {out}, with {len(runs):,} {noun}.")
