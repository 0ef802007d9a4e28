"""A grid of overrides: its trials, their folders, and their ranking."""

import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.checkpoint.scores import Watched
from onward.config.schema import Config
from onward.errors import UsageError, suggest
from onward.logs.jsonl import read_rows
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.record import Record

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


@dataclass(frozen=True)
class Scoring:
    watched: Watched
    takes_the_best: bool  # Or else the last value.

    @classmethod
    def chosen(cls, config: Config, metric: str | None, mode: str | None) -> "Scoring":
        own = config.checkpoint.best or config.early_stopping
        is_own = own is not None and metric in (None, own.metric)
        if own and is_own:
            metric, mode = own.metric, mode or own.mode
        groups = [*config.data.set_names, "train"]
        metric = metric or f"{groups[0]}/loss"
        if not config.callbacks and metric.partition("/")[0] not in [*groups, "perf", "grad_norm"]:
            raise UsageError(f"--metric: no trial would log {metric!r}. Name it like {groups[0]}/loss.")
        try:
            return cls(Watched.parse({"metric": metric, "mode": mode}), is_own)
        except UsageError:
            problem = (
                f"--mode is {mode!r}" if mode else f"The name {metric!r} doesn't say whether lower is better"
            )
            raise UsageError(f"{problem}. Give --mode min or --mode max.") from None

    def of(self, run: RunFolder) -> float | None:
        rows, metric = read_rows(run.metrics), self.watched.metric
        if not (values := [row[metric] for row in rows if metric in row]):
            names = dict.fromkeys(name for row in rows for name in row)
            problem = f"{run.path} has logged no {metric!r}. {suggest(metric, names)}"
            raise UsageError(f"--metric: {problem} The trials are kept, and won't be trained again.")
        finite = list(filter(math.isfinite, values if self.takes_the_best else values[-1:]))
        return (min if self.watched.mode == "min" else max)(finite, default=None)

    def __str__(self) -> str:
        return f"{self.watched}, at each trial's {'best' if self.takes_the_best else 'end'}"


def latest_start(folder: Path) -> object:
    """It changes whenever a trial gets as far as opening its folder."""
    record = Record.read(folder)
    return record and (record.id, len(record.starts))


def outcome_of(folder: Path, start_before: object, scoring: Scoring) -> dict[str, Any]:
    state, score = "failed", None
    if latest_start(folder) != start_before:  # Otherwise the folder holds an earlier sweep's result, or none.
        record = (run := RunFolder(folder)).record()
        state = "diverged" if str(record.reason).startswith("NonFiniteError") else record.state
        score = scoring.of(run) if state == "finished" else None
    return {"run": str(folder), "state": state, "score": score}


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
