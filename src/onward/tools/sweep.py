"""A sweep's trials: the grid of overrides, their folders, and their ranking."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onward.checkpoint.retention import Watched
from onward.config.schema import Config
from onward.errors import UsageError, suggest
from onward.logs.formatting import format_table
from onward.logs.jsonl import Row, read_rows
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.locate import NoRun, logs_at
from onward.runs.record import Record

MAX_TRIALS = 1000
REPEAT_KEYS = ("seed", "data.split.fold")  # Trials that differ only in these repeat one setting.
_LONGEST_NAME = 120
# A token is a whole quoted string, or else one character.
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Trial:
    """One point of the grid: the swept keys' `values` as they were written, and all its `overrides`."""

    values: Mapping[str, str]
    overrides: list[str]

    @classmethod
    def of(cls, fixed: Sequence[str], values: Mapping[str, str]) -> "Trial":
        """Returns the trial that has these values, besides the overrides that all trials have."""
        return cls(values, [*fixed, *(f"{key}={value}" for key, value in values.items())])

    @property
    def settings(self) -> dict[str, str]:
        """Its values, without the seed and the fold."""
        return {key: value for key, value in self.values.items() if key not in REPEAT_KEYS}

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
    fixed, swept = split_overrides(overrides)
    if not swept:
        repair = (
            "Give a key several values, as in optimizer.lr=1e-3,3e-3 seed=0,1,2. To search a range, add "
            "--trials, as in optimizer.lr=1e-4..1e-1:log --trials 20."
        )
        raise UsageError(f"There is nothing to sweep. {repair}")
    return [Trial.of(fixed, values) for values in combine(swept)]


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the overrides that have one value, and the values of the others by key.

    Raises:
        UsageError: A key or value is repeated.
    """
    fixed = []
    swept = {}
    for override in overrides:
        key, _, text = override.partition("=")
        values = _split_at_commas(_spell_out_repeats(key, text))
        if len(values) == 1:
            fixed.append(override)
            continue
        if not values[-1]:  # A comma may come last.
            values.pop()
        if key in swept or "" in values or len(set(values)) < len(values):
            repair = "give each key once, and each of its values once, with commas between."
            raise UsageError(f"{override}: {repair}")
        swept[key] = values
    return fixed, swept


def _spell_out_repeats(key: str, text: str) -> str:
    """Turns `seed=0..2` into `seed=0,1,2,`."""
    ends = re.fullmatch(r"(\d{1,10})\.\.(\d{1,10})", text, re.ASCII)
    if key not in REPEAT_KEYS or not ends:
        return text
    numbers = range(int(ends[1]), int(ends[2]) + 1)
    if not 1 <= len(numbers) <= MAX_TRIALS:
        raise UsageError(f"{key}={text}: expected a rising range of at most {MAX_TRIALS:,} numbers.")
    return "".join(f"{number}," for number in numbers)


def combine(swept: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Returns every combination of the keys' values, or raises a `UsageError` if there are too many."""
    count = math.prod(map(len, swept.values()))
    if count > MAX_TRIALS:
        problem = f"The grid has {count:,} trials, and the limit is {MAX_TRIALS:,}."
        raise UsageError(f"{problem} Sweep fewer values.")
    # The seed and the fold change slowest, so that a sweep which is cut short has tried every setting once.
    keys = sorted(swept, key=lambda key: key not in REPEAT_KEYS)
    combinations = itertools.product(*(swept[key] for key in keys))
    return [{key: combination[keys.index(key)] for key in swept} for combination in combinations]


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
        if not any(metric in row for row in rows):
            names = dict.fromkeys(itertools.chain.from_iterable(rows))
            problem = f"{run.path} has logged no metric named {metric!r}. {suggest(metric, names)}"
            raise UsageError(f"--metric: {problem} The trials are kept, and won't be trained again.")
        return self.score_at(rows, math.inf)

    def score_at(self, rows: Sequence[Row], step: float) -> float | None:
        """Returns the score that a run with these metrics had at `step`, if it had a finite one."""
        metric = self.watched.metric
        values = [row[metric] for row in rows if metric in row and row["step"] <= step]
        candidates = values if self.takes_the_best else values[-1:]
        best = min if self.watched.mode == "min" else max
        return best(filter(math.isfinite, candidates), default=None)


def record_at(place: str) -> Record | None:
    """Returns the record of the run in a folder or at a mirror, if there is one."""
    try:
        with logs_at(place) as run:
            return Record.read(run.path)
    except NoRun:
        return None


def state_of(record: Record) -> str:
    """Returns how a run ended that is no longer training."""
    if str(record.reason).startswith("NonFiniteError"):
        return "diverged"
    return "interrupted" if record.state == "running" else record.state


def latest_start(place: str) -> object:
    """Returns a token that changes whenever a trial gets as far as opening its folder."""
    record = record_at(place)
    return None if record is None else (record.id, len(record.starts))


def outcome_of(place: str, start_before: object, scoring: Scoring) -> dict[str, Any]:
    """Returns a trial's `run`, `state` and `score`, given its `latest_start` from before the sweep."""
    if latest_start(place) in (start_before, None):  # The folder holds an earlier sweep's result, or none.
        return {"run": place, "state": "failed", "score": None}
    with logs_at(place) as run:
        state = state_of(run.record())
        score = scoring.score(run) if state == "finished" else None
    return {"run": place, "state": state, "score": score}


def rank(
    trials: Sequence[Trial], outcomes: Sequence[dict[str, Any]], watched: Watched
) -> list[dict[str, Any]]:
    """Returns a row for each setting, with the mean score of its seeds and folds, best first.

    A setting that lost one of those comes after all that lost none.
    """
    groups: dict[tuple[tuple[str, str], ...], list[dict[str, Any]]] = {}
    for trial, outcome in zip(trials, outcomes, strict=True):
        groups.setdefault(tuple(trial.settings.items()), []).append(outcome)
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
        lost_all = row["scored"] == 0
        lost_some = row["scored"] < len(row["trials"])
        mean = row["mean"] or 0
        return lost_all, lost_some, mean if watched.mode == "min" else -mean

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
