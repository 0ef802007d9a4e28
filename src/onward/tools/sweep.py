"""A grid of overrides: its trials, their folders, and their ranking."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.checkpoint.retention import Watched
from onward.config.schema import Config
from onward.errors import UsageError, suggest
from onward.logs.formatting import format_table
from onward.logs.jsonl import read_rows
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.record import Record

MAX_TRIALS = 1000
_LONGEST_NAME = 120
# A token is a whole quoted string, or else one character.
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Trial:
    """One point of the grid: the swept keys' `values` as they were written, and all its `overrides`."""

    values: Mapping[str, str]
    overrides: list[str]

    @property
    def name(self) -> str:
        """The name of its folder. It depends on the trial's own values alone, so a grid can grow."""
        full = ",".join(f"{key}={value}" for key, value in sorted(self.values.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", full, flags=re.ASCII)
        is_faithful = safe == full and len(safe) <= _LONGEST_NAME
        return safe if is_faithful else f"{safe[:_LONGEST_NAME]}-{digest(full.encode())[:8]}"


def plan_trials(overrides: Sequence[str]) -> list[Trial]:
    """Returns a trial for each combination of the values in overrides such as `seed=0,1,2`.

    Raises:
        UsageError: A key or value is repeated, nothing is swept, or there are too many trials.
    """
    fixed = []
    swept = {}
    for override in overrides:
        key, _, text = override.partition("=")
        values = _split_at_commas(text)
        if len(values) == 1:
            fixed.append(override)
            continue
        if not values[-1]:  # A comma may come last.
            values.pop()
        if key in swept or "" in values or len(set(values)) < len(values):
            repair = "give each key once, and each of its values once, with commas between."
            raise UsageError(f"{override}: {repair}")
        swept[key] = values
    if not swept:
        repair = "Give a key several values, as in optimizer.lr=1e-3,3e-3 seed=0,1,2."
        raise UsageError(f"There is nothing to sweep. {repair}")
    count = math.prod(map(len, swept.values()))
    if count > MAX_TRIALS:
        problem = f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}."
        raise UsageError(f"{problem} Sweep fewer values.")
    # The seed changes slowest, so that a sweep which is cut short has tried every setting once.
    keys = sorted(swept, key=lambda key: key != "seed")
    trials = []
    for combination in itertools.product(*(swept[key] for key in keys)):
        point = {key: combination[keys.index(key)] for key in swept}
        trials.append(Trial(point, fixed + [f"{key}={value}" for key, value in point.items()]))
    return trials


def _split_at_commas(text: str) -> list[str]:
    """Commas within brackets or quotes don't count."""
    values = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


@dataclass(frozen=True)
class Scoring:
    """What trials are ranked by: a metric's best value if `takes_the_best`, and else its last."""

    watched: Watched
    takes_the_best: bool

    @classmethod
    def from_config(cls, config: Config, metric: str | None, mode: str | None) -> "Scoring":
        """Follows `--metric` and `--mode`, or else the metric that the config watches, or else a loss."""
        watched = config.checkpoint.best or config.early_stopping
        takes_the_best = False
        if watched and metric in (None, watched.metric):
            takes_the_best = True
            metric = watched.metric
            mode = mode or watched.mode
        groups = [*config.data.set_names, "train"]
        metric = metric or f"{groups[0]}/loss"
        if not config.callbacks and metric.partition("/")[0] not in [*groups, "perf", "grad_norm"]:
            raise UsageError(
                f"--metric: no trial would log {metric!r}. Start the name with its dataset, as in "
                f"{groups[0]}/loss."
            )
        try:
            return cls(Watched.parse({"metric": metric, "mode": mode}), takes_the_best)
        except UsageError:
            problem = f"Onward can't tell from the name {metric!r} whether lower or higher is better"
            if mode:
                problem = f"--mode is {mode!r}"
            raise UsageError(f"{problem}. Give --mode min or --mode max.") from None

    def score(self, run: RunFolder) -> float | None:
        """Returns a run's score, or None if it isn't finite."""
        rows = read_rows(run.metrics)
        metric = self.watched.metric
        values = [row[metric] for row in rows if metric in row]
        if not values:
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            problem = f"{run.path} has logged no metric named {metric!r}. {suggest(metric, names)}"
            raise UsageError(f"--metric: {problem} The trials are kept, and won't be trained again.")
        candidates = values if self.takes_the_best else values[-1:]
        best = min if self.watched.mode == "min" else max
        return best(filter(math.isfinite, candidates), default=None)


def latest_start(folder: Path) -> object:
    """Returns a token that changes whenever a trial gets as far as opening `folder`."""
    record = Record.read(folder)
    return None if record is None else (record.id, len(record.starts))


def outcome_of(folder: Path, start_before: object, scoring: Scoring) -> dict[str, Any]:
    """Returns a trial's `run`, `state` and `score`, given its `latest_start` from before the sweep."""
    if latest_start(folder) == start_before:  # The folder holds an earlier sweep's result, or none.
        return {"run": str(folder), "state": "failed", "score": None}
    run = RunFolder(folder)
    record = run.record()
    state = "diverged" if str(record.reason).startswith("NonFiniteError") else record.state
    score = scoring.score(run) if state == "finished" else None
    return {"run": str(folder), "state": state, "score": score}


def rank(
    trials: Sequence[Trial], outcomes: Sequence[dict[str, Any]], watched: Watched
) -> list[dict[str, Any]]:
    """Returns a row for each setting, with the mean score of its seeds, best first.

    A setting that lost a seed comes after all that lost none.
    """
    groups: dict[tuple[tuple[str, str], ...], list[dict[str, Any]]] = {}
    for trial, outcome in zip(trials, outcomes, strict=True):
        settings = tuple((key, value) for key, value in trial.values.items() if key != "seed")
        groups.setdefault(settings, []).append(outcome)
    rows: list[dict[str, Any]] = []
    for settings, members in groups.items():
        scores = [each["score"] for each in members if each["score"] is not None]
        row = {
            "settings": dict(settings),
            "mean": statistics.fmean(scores) if scores else None,
            "std": statistics.stdev(scores) if len(scores) > 1 else None,
            "scored": len(scores),
            "trials": members,
        }
        rows.append(row)

    def order(row: dict[str, Any]) -> tuple[bool, bool, float]:
        lost_every_seed = row["scored"] == 0
        lost_a_seed = row["scored"] < len(row["trials"])
        mean = row["mean"] or 0
        return lost_every_seed, lost_a_seed, mean if watched.mode == "min" else -mean

    return [{"rank": place} | row for place, row in enumerate(sorted(rows, key=order), start=1)]


def format_ranking(ranking: Sequence[dict[str, Any]], scoring: Scoring) -> str:
    """Returns the rows of `rank` as a table, under a line that says what they are ranked by."""
    table = []
    for row in ranking:
        states = Counter(trial["state"] for trial in row["trials"])
        trials = ", ".join(f"{count} {state}" for state, count in states.items())
        summary = {"mean": row["mean"], "std": row["std"], "trials": trials}
        table.append({"rank": row["rank"], **row["settings"], **summary})
    moment = "best" if scoring.takes_the_best else "final"
    return f"Ranked by {scoring.watched}, using each trial's {moment} value\n{format_table(table)}"
