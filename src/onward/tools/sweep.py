"""A grid of overrides: its trials, their folders, and their ranking."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.config.schema import Config
from onward.errors import OnwardError, UsageError, suggest
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.scores import Watched

MAX_TRIALS = 1000
_LONGEST_NAME = 120
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Trial:
    values: Mapping[str, str]  # Of the keys that are swept, as they were written.
    overrides: list[str]

    @property
    def name(self) -> str:
        """It depends on the trial's own values alone, so a grid can grow."""
        full = ",".join(f"{key}={value}" for key, value in sorted(self.values.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", full, flags=re.ASCII)
        is_faithful = safe == full and len(safe) <= _LONGEST_NAME
        return safe if is_faithful else f"{safe[:_LONGEST_NAME]}-{digest(full.encode())[:8]}"


def plan_trials(overrides: Sequence[str]) -> list[Trial]:
    fixed, swept = [], {}
    for override in overrides:
        key, _, text = override.partition("=")
        if (values := _split(text)) is None:
            fixed.append(override)
        elif key in swept or "" in values or len(set(values)) < len(values):
            raise UsageError(
                f"{override}: give each key once, and each of its values once, with commas between."
            )
        else:
            swept[key] = values
    if not swept:
        raise UsageError(
            "Nothing is swept. Give a key several values, as in optimizer.lr=1e-3,3e-3 seed=0,1,2."
        )
    if (count := math.prod(map(len, swept.values()))) > MAX_TRIALS:
        raise UsageError(
            f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}. Sweep fewer values."
        )
    # The seed changes slowest, so that a sweep which is cut short has tried every setting once.
    keys = sorted(swept, key=lambda key: key != "seed")
    grid = (
        dict(zip(keys, values, strict=True)) for values in itertools.product(*map(swept.__getitem__, keys))
    )
    return [
        Trial({key: each[key] for key in swept}, [*fixed, *(f"{key}={each[key]}" for key in swept)])
        for each in grid
    ]


def _split(text: str) -> list[str] | None:
    """At the commas outside brackets and quotes, if there are any. One may come last."""
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    return None if len(values) == 1 else values if values[-1] else values[:-1]


def choose_metric(config: Config, metric: str | None, mode: str | None) -> Watched:
    watched = config.checkpoint.best or config.early_stopping
    if watched and metric in (None, watched.metric):
        return (
            Watched(metric=watched.metric, mode=watched.mode)
            if mode is None
            else _parse(watched.metric, mode)
        )
    return _parse(metric or f"{[*config.data.set_names, 'train'][0]}/loss", mode)


def _parse(metric: str, mode: str | None) -> Watched:
    try:
        return Watched.parse({"metric": metric, "mode": mode})
    except UsageError:
        problem = (
            f"--mode is {mode!r}" if mode else f"The name {metric!r} doesn't say whether lower is better"
        )
        raise UsageError(f"{problem}. Give --mode min or --mode max.") from None


def outcome_of(folder: Path, watched: Watched) -> dict[str, Any]:
    """A finished trial scores its best value where the run watches that metric, and otherwise its last."""
    try:
        status = RunFolder(folder).status()
    except OnwardError:  # It failed before it had a folder.
        return {"run": str(folder), "state": "failed", "score": None}
    if status["state"] != "finished":
        state = "diverged" if str(status["reason"]).startswith("NonFiniteError") else status["state"]
        return {"run": str(folder), "state": state, "score": None}
    if watched.metric not in status["metrics"]:
        problem = f"{folder} has logged no {watched.metric!r}. {suggest(watched.metric, status['metrics'])}"
        raise UsageError(
            f"--metric: {problem} The trials are kept, so repeating the sweep trains none again."
        )
    is_watched = status["best_metric"] == watched.metric
    score = status["best_value"] if is_watched else status["metrics"][watched.metric]
    return {"run": str(folder), "state": "finished", "score": score if math.isfinite(score) else None}


def rank(
    trials: Sequence[Trial], outcomes: Sequence[dict[str, Any]], watched: Watched
) -> list[dict[str, Any]]:
    """A row for each setting, over its seeds. One that lost a seed comes after all that lost none."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for trial, outcome in zip(trials, outcomes, strict=True):
        groups.setdefault(tuple(pair for pair in trial.values.items() if pair[0] != "seed"), []).append(
            outcome
        )
    rows: list[dict[str, Any]] = []
    for settings, members in groups.items():
        scores = [each["score"] for each in members if each["score"] is not None]
        mean = statistics.fmean(scores) if scores else None
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        rows.append(
            {
                "settings": dict(settings),
                "mean": mean,
                "std": spread,
                "scored": len(scores),
                "trials": members,
            }
        )
    sign = 1 if watched.mode == "min" else -1
    rows.sort(
        key=lambda row: (not row["scored"], row["scored"] < len(row["trials"]), sign * (row["mean"] or 0))
    )
    return [{"rank": place} | row for place, row in enumerate(rows, start=1)]
