"""`onward status`."""

from typing import Any

from onward.cli.options import Json, Runs
from onward.errors import OnwardError, listing
from onward.logs.formatting import format_facts, format_metrics, format_table, format_value, printable
from onward.logs.jsonl import to_json
from onward.runs.locate import find_runs, is_run, short_names, status_at


def status(places: Runs, json: Json = False) -> None:
    """Show a run's state, checkpoints and latest metrics, or a table of many runs."""
    if len(places) == 1 and is_run(places[0]):
        found = status_at(places[0])
        print(to_json(found) if json else printable(_facts(found)))
        return
    runs = find_runs(places)
    listed = [{"run": run} | _status_or_problem(run) for run in runs]
    rows = [_row(name, each) for name, each in zip(short_names(runs), listed, strict=True)]
    problems = [each["reason"] for each in listed if each["state"] == "unreadable"]
    print(to_json(listed) if json else printable("\n".join([format_table(rows), *problems])))


def _status_or_problem(run: str) -> dict[str, Any]:
    try:
        return status_at(run)
    except (OnwardError, OSError) as error:  # One damaged run must not hide the others.
        return {"state": "unreadable", "reason": str(error)}


def _row(name: str, found: dict[str, Any]) -> dict[str, Any]:
    row = {"run": name, "state": found["state"]}
    if "step" not in found:
        return row
    row |= {"step": found["step"], "of": found["total_steps"]}
    if found["best"] is not None:
        row[f"best {found['best_metric']}"] = found["best_value"]
    return row | {n: value for n, value in found["metrics"].items() if "/" in n and not n.startswith("perf/")}


def _facts(found: dict[str, Any]) -> str:
    best = found["best"] is not None
    facts = {
        "state": found["state"] + (f" ({found['reason']})" if found["reason"] else ""),
        "step": f"{found['step']} of {found['total_steps']} (epoch {found['epoch']:.2f})",
        "checkpoints": listing(found["checkpoints"], 20) or "none yet",
        "damaged": listing(found["damaged"]),
        "best": best
        and f"step {found['best']}, with {found['best_metric']} {format_value(found['best_value'])}",
        "metrics": format_metrics(found["metrics"]),
        "fingerprint": found["fingerprint"],
    }
    return format_facts({name: text for name, text in facts.items() if text})
