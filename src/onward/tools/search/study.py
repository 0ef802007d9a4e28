"""Proposes trials in waves, and learns from their runs.

Every start replays the search from its first wave, and finds the runs that have already ended. A wave's
trials depend only on the seed and on the waves before it, so neither a restart nor the order in which
trials end can change them.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onward.logs.jsonl import read_rows
from onward.runs.locate import logs_at
from onward.tools.search.pruning import PRUNED, Curve, MedianRule, check_steps
from onward.tools.search.space import Range, Space
from onward.tools.sweep import Scoring, Trial
from onward.utils.extras import require

Outcome = dict[str, Any]
Train = Callable[[Sequence[Trial], MedianRule | None], list[Outcome]]

_RANDOM_TRIALS = 8  # The Parzen estimator takes over once so many have ended.
_DRAWS = 300  # If so many draws only repeat earlier trials, the space is taken to be used up.


@dataclass
class Candidate:
    """Settings that Optuna has proposed, with a run for each seed and fold.

    Attributes:
        number: Its place in the search, counted from 1.
        runs: Its runs. The later ones are trained only if the first one finishes.
        asked: Optuna's trial.
        outcomes: Those of the runs that were trained.
    """

    number: int
    runs: list[Trial]
    asked: Any
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        """The mean score of its runs, if each of them has one."""
        scores = [outcome["score"] for outcome in self.outcomes]
        return None if None in scores or not scores else statistics.fmean(scores)


class Search:
    """An Optuna study in memory.

    Args:
        space: What to choose from.
        scoring: What the trials are ranked by.
        seed: The seed of the proposals.
        prunes: Whether to stop poor trials early.

    Attributes:
        candidates: All that have been proposed, in order.

    Raises:
        UsageError: Optuna isn't installed.
    """

    def __init__(self, space: Space, scoring: Scoring, seed: int, prunes: bool) -> None:
        self._optuna = optuna = require("optuna", "search", "--trials")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(
            direction="minimize" if scoring.watched.mode == "min" else "maximize"
        )
        self._distributions = {key: self._distribution(each) for key, each in space.searched.items()}
        self._space = space
        self._scoring = scoring
        self._seed = seed
        self._prunes = prunes
        self._curves: list[Curve] = []
        self._tried: set[str] = set()
        self.candidates: list[Candidate] = []

    def propose(self, count: int) -> list[Candidate]:
        """Returns the next wave. It is shorter than `count` only if no untried settings are left."""
        wave: list[Candidate] = []
        while len(wave) < count:
            candidate = self._draw_untried(len(self.candidates) + 1)
            if candidate is None:
                break
            wave.append(candidate)
            self.candidates.append(candidate)
        return wave

    def run(self, wave: Sequence[Candidate], train: Train) -> None:
        """Trains a wave with `train`, sets its outcomes, and learns from them."""
        rule = MedianRule.from_curves(self._scoring.watched, self._curves) if self._prunes else None
        first_runs = [candidate.runs[0] for candidate in wave]
        for candidate, outcome in zip(wave, train(first_runs, rule), strict=True):
            candidate.outcomes = [self._review(outcome, rule)]

        survivors = [candidate for candidate in wave if candidate.score is not None]
        repeats = [(candidate, run) for candidate in survivors for run in candidate.runs[1:]]
        if repeats:
            outcomes = train([run for _, run in repeats], None)
            for (candidate, _), outcome in zip(repeats, outcomes, strict=True):
                candidate.outcomes.append(outcome)

        for candidate in wave:
            if candidate.score is None:  # Optuna would ignore a failed trial, and propose its like again.
                self._study.tell(candidate.asked, state=self._optuna.trial.TrialState.PRUNED)
            else:
                self._study.tell(candidate.asked, candidate.score)

    def _review(self, outcome: Outcome, rule: MedianRule | None) -> Outcome:
        """Tells a pruned run from a finished one, and keeps the curve of a finished one."""
        if outcome["state"] != "finished":
            return outcome
        with logs_at(outcome["run"]) as run:
            record = run.record()
            rows = read_rows(run.metrics)
        checks = check_steps(record.total_steps)
        is_pruned = str(record.reason).startswith(PRUNED)
        if (
            rule
        ):  # A run that someone has resumed by hand, without the rule, must not change the later trials.
            passed = [step for step in checks if step < rows[-1]["step"]]
            is_pruned |= any(rule.verdict(rows, step, record.total_steps) for step in passed)
        if is_pruned:
            return outcome | {"state": PRUNED, "score": None}
        self._curves.append([self._scoring.score_at(rows, step) for step in checks])
        return outcome

    def _draw_untried(self, number: int) -> Candidate | None:
        samplers = self._optuna.samplers
        for draw in range(_DRAWS):
            seed = int(np.random.SeedSequence([self._seed, number, draw]).generate_state(1)[0])
            if draw == 0:
                self._study.sampler = samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
            else:  # The estimator would go on repeating itself.
                self._study.sampler = samplers.RandomSampler(seed)
            asked = self._study.ask(self._distributions)
            runs = self._space.runs_of(self._spell(asked.params))
            if runs[0].name not in self._tried:
                self._tried.add(runs[0].name)
                return Candidate(number, runs, asked)
            self._study.tell(asked, state=self._optuna.trial.TrialState.FAIL)
        return None

    def _spell(self, drawn: dict[str, Any]) -> dict[str, str]:
        return {
            key: each.spell(drawn[key]) if isinstance(each, Range) else drawn[key]
            for key, each in self._space.searched.items()
        }

    def _distribution(self, values: Range | list[str]) -> Any:
        distributions = self._optuna.distributions
        if not isinstance(values, Range):
            return distributions.CategoricalDistribution(values)
        kind = distributions.IntDistribution if values.is_whole else distributions.FloatDistribution
        return kind(values.low, values.high, log=values.log)
