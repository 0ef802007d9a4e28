"""Takes a search through its waves, and says how each trial did."""

import functools
from collections.abc import Sequence

from onward.cli.common import print_note
from onward.cli.trials import TrialRunner
from onward.errors import OnwardError
from onward.logs.formatting import format_value
from onward.tools.search.study import Candidate, Outcome, Search
from onward.tools.sweep import Scoring, Trial


def run_waves(
    search: Search, count: int, wave_size: int, runner: TrialRunner, scoring: Scoring
) -> tuple[list[Trial], list[Outcome]]:
    """Trains `count` trials. Returns the runs that were trained, and their outcomes."""
    if (runner.jobs or 1) > wave_size and count > wave_size:
        print_note(
            f"Warning: --jobs is {runner.jobs}, but the search proposes only {wave_size} trials at a time. "
            f"To keep every job busy, start the search with --wave-size {runner.jobs}."
        )
    trials: list[Trial] = []
    outcomes: list[Outcome] = []
    while len(search.candidates) < count:
        wave = search.propose(min(wave_size, count - len(search.candidates)))
        if not wave:
            print_note(f"The search ends after {len(search.candidates)} trials: it found no others.")
            break
        search.run(wave, functools.partial(runner.train, scoring=scoring))
        for candidate in wave:
            trials += candidate.runs[: len(candidate.outcomes)]
            outcomes += candidate.outcomes
            if runner.verbose:
                print_note(f"Trial {candidate.number} of {count}: {_summarize(candidate, scoring)}")
        _check_can_go_on(outcomes)
    return trials, outcomes


def _summarize(candidate: Candidate, scoring: Scoring) -> str:
    settings = " ".join(f"{key}={value}" for key, value in candidate.runs[0].settings.items())
    if candidate.score is not None:
        return f"{settings}: {scoring.watched.metric} {format_value(candidate.score)}"
    states = dict.fromkeys(outcome["state"] for outcome in candidate.outcomes if outcome["score"] is None)
    return f"{settings}: {', '.join(states)}"


def _check_can_go_on(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if outcome["state"] == "interrupted":
            raise OnwardError(
                f"{outcome['run']} was stopped before its end, and the next trials depend on its score. To "
                "resume the search, repeat its command."
            )
    if all(outcome["state"] == "failed" for outcome in outcomes):
        raise OnwardError("Every trial so far has failed. Fix the cause, and repeat the command.")
