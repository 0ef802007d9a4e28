"""What the page shows of each run."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.checkpoint.retention import Watched
from onward.config.schema import Config
from onward.errors import UsageError
from onward.logs.jsonl import read_rows
from onward.runs.locate import logs_at, status_at
from onward.runs.record import Record
from onward.settings import Trait

SPEED = "perf/examples_per_second"
_SPANS = 400  # A curve keeps up to three points from each.
_NO_CURVES = ("step", "epoch", "perf/seconds")

Curve = tuple[np.ndarray, np.ndarray]  # Steps and values.


@dataclass(frozen=True)
class Run:
    name: str
    record: Record
    status: dict[str, Any]
    curves: dict[str, Curve]
    seconds: float

    @classmethod
    def read(cls, place: str, name: str) -> "Run":
        with logs_at(place) as folder:
            record = folder.record()
            rows = read_rows(folder.metrics) if folder.metrics.exists() else []
        points: dict[str, list[tuple[float, float]]] = {}
        for row in rows:
            for metric, value in row.items():
                if isinstance(value, int | float):
                    points.setdefault(metric, []).append((row["step"], value))
        seconds = points.get("perf/seconds", [(0, 0)])[-1][1]
        columns = {
            metric: np.array(each, float).T for metric, each in points.items() if metric not in _NO_CURVES
        }
        return cls(name, record, status_at(place), {m: (c[0], c[1]) for m, c in columns.items()}, seconds)

    @property
    def step(self) -> int:
        """The log may be ahead of the checkpoints."""
        return int(max([self.status["step"], *(steps[-1] for steps, _ in self.curves.values())]))

    @property
    def restarts(self) -> list[int]:
        """The steps that it went on from. Repeating a finished run's command is no restart."""
        return [
            each["from_step"] for each in self.record.starts[1:] if each.get("to_step") != each["from_step"]
        ]

    @property
    def speed(self) -> float | None:
        return float(np.median(self.curves[SPEED][1])) if SPEED in self.curves else None

    def best(self, metric: str, mode: str) -> tuple[float, int] | None:
        steps, values = self.curves.get(metric, (np.empty(0), np.empty(0)))
        finite = np.isfinite(values)
        if not finite.any():
            return None
        place = np.where(finite, values if mode == "min" else -values, math.inf).argmin()
        return float(values[place]), int(steps[place])


def scored_metrics(runs: Sequence[Run]) -> dict[str, str]:
    """Those that have a best value, and which way it lies. Training's count only where nothing else does."""
    modes = {
        run.record.settings[f"{rule}.metric"]: run.record.settings[f"{rule}.mode"]
        for run in runs
        for rule in ("checkpoint.best", "early_stopping")
        if f"{rule}.metric" in run.record.settings
    }
    for metric in sorted({metric for run in runs for metric in run.curves} - modes.keys()):
        try:
            modes[metric] = str(Watched.parse(metric).mode)
        except UsageError:
            continue
    evaluated = {
        metric: mode for metric, mode in modes.items() if not metric.startswith(("train/", "loss_scale"))
    }
    return evaluated or modes


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Those that affect the weights come first."""

    def shown(settings: Mapping[str, Any], key: str) -> str | None:
        value = settings.get(key)
        return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    keys = sorted({key for run in runs for key in run.record.settings})
    table = {key: [shown(run.record.settings, key) for run in runs] for key in keys}
    differing = [key for key in keys if len(set(table[key])) > 1]
    differing.sort(key=lambda key: Config.has_trait(key, Trait.HARMLESS))
    return {key: table[key] for key in differing}


def thinned(curve: Curve) -> Curve:
    """The ends, and from each span its least value, its greatest, and one that isn't finite."""
    steps, values = curve
    if len(steps) <= 3 * _SPANS:
        return curve
    kept = {0, len(steps) - 1}
    for span in np.array_split(np.arange(len(steps)), _SPANS):
        is_finite = np.isfinite(values[span])
        finite = span[is_finite]
        kept.update(
            span[~is_finite][:1],
            finite[[values[finite].argmin(), values[finite].argmax()]] if finite.size else (),
        )
    return steps[sorted(kept)], values[sorted(kept)]
