"""Tallies added up on the host, in float64, so that a million batches lose no digits."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onward.errors import UsageError
from onward.metrics import Statistic, Tallies


class Totals:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._sums: dict[str, list[np.ndarray]] = {}
        self._latest: dict[str, Statistic] = {}
        # A function can't be saved, so a statistic's values are, until the next batch brings it again.
        self._finished: dict[str, dict[str, float]] = {}
        for name, entry in (saved or {}).items():
            if isinstance(entry, Mapping):
                self._finished[name] = entry["values"]
            parts = entry["sums"] if isinstance(entry, Mapping) else [entry]
            self._sums[name] = [np.array(part, np.float64) for part in parts]

    def add(self, tallies: Tallies) -> None:
        self.add_each(jax.tree.map(lambda part: np.asarray(part)[None], tallies))

    def add_each(self, tallies: Tallies) -> None:
        """Several batches' along a first axis. One by one, so that their grouping changes no digit."""
        for name, tally in tallies.items():
            parts = jax.tree.leaves(tally)
            if name not in self._sums or [p.shape[1:] for p in parts] != [t.shape for t in self._sums[name]]:
                if name in self._latest:
                    problem = f"the sums of its statistic {name!r} change their shape from batch to batch."
                    raise UsageError(f"{problem} Sum them over the examples first.", "loss")
                # The first batch, or the loss was given another term before a resume.
                self._sums[name] = [np.zeros(part.shape[1:]) for part in parts]
            with np.errstate(invalid="ignore"):
                for total, part in zip(self._sums[name], parts, strict=True):
                    for row in part.astype(np.float64):
                        total += row
            self._finished.pop(name, None)
            if isinstance(tally, Statistic):
                self._latest[name] = tally

    def results(self, prefix: str = "") -> dict[str, Any]:
        """Each metric's value, the loss first. A mean that counted nothing is NaN."""
        names = sorted(self._sums, key=lambda name: (name != "loss", name))
        return {prefix + key: value for name in names for key, value in self._result(name).items()}

    def numbers(self, prefix: str = "") -> dict[str, float]:
        return only_numbers(self.results(prefix))

    def saved(self) -> dict[str, Any]:
        def entry(name: str) -> Any:
            sums = [total.tolist() for total in self._sums[name]]
            is_statistic = name in self._latest or name in self._finished
            return {"sums": sums, "values": only_numbers(self._result(name))} if is_statistic else sums[0]

        return {name: entry(name) for name in self._sums}

    def _result(self, name: str) -> dict[str, Any]:
        if name in self._finished:
            return self._finished[name]
        if name in self._latest:
            sums = [total.copy() for total in self._sums[name]]
            values = jax.tree.unflatten(jax.tree.structure(self._latest[name]), sums).finished(name)
            return {
                key: np.asarray(value) if np.ndim(value) else float(value) for key, value in values.items()
            }
        terms = [total / weight for total, weight in self._sums[name][0].T.tolist() if weight]
        return {name: sum(terms) if terms else float("nan")}


def only_numbers(results: Mapping[str, Any]) -> dict[str, float]:
    """A log has no place for an array, such as a confusion matrix."""
    return {name: value for name, value in results.items() if isinstance(value, float)}
