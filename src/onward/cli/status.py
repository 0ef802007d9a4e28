"""`onward status`."""

from onward.cli.options import Json, Run
from onward.errors import listing
from onward.runs.formatting import format_facts, format_metrics, format_value, printable
from onward.runs.locating import status_at
from onward.runs.logs import to_json


def status(run: Run, json: Json = False) -> None:
    """Show a run's state, checkpoints and latest metrics."""
    found = status_at(run)
    if json:
        print(to_json(found))
        return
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
    print(printable(format_facts({name: text for name, text in facts.items() if text})))
