"""The search, on made-up runs whose scores are a formula."""

import json
import math
import random
import statistics

import optuna
import pytest

from onward.checkpoint.retention import Watched
from onward.runs.record import Record
from onward.tools.search.pruning import MedianRule
from onward.tools.search.space import Space
from onward.tools.search.study import Search
from onward.tools.sweep import Scoring

RANGES = ["a=1e-6..1.0:log", "b=-50..50"]


def bowl(values):
    return (math.log10(float(values["a"])) + 2) ** 2 + (int(values["b"]) / 20 - 1) ** 2


def run_search(folder, count, overrides=RANGES, objective=bowl, mode="min", seed=0, prunes=False):
    scoring = Scoring(Watched.parse({"metric": "score", "mode": mode}), takes_the_best=False)
    search = Search(Space.parse(overrides), scoring, seed, prunes)

    def train(trial):
        score = objective(trial.values)
        run = folder / trial.name
        run.mkdir(exist_ok=True)
        (run / "run.json").write_text(json.dumps(vars(Record(state="finished", total_steps=4))))
        rows = [json.dumps({"step": step, "score": score}) for step in range(1, 5)]
        (run / "metrics.jsonl").write_text("\n".join(rows))
        return {"run": str(run), "state": "diverged" if score is None else "finished", "score": score}

    while wave := search.propose(min(4, count - len(search.candidates))):
        search.run(wave, lambda trials, rule: list(map(train, trials)))
    return search.candidates


def names(candidates):
    return [candidate.runs[0].name for candidate in candidates]


def test_a_longer_search_begins_with_the_shorter_ones_trials_and_the_seed_chooses_them(tmp_path):
    longest = names(run_search(tmp_path, 18))
    for count in (1, 6, 13):
        assert names(run_search(tmp_path, count, RANGES[::-1])) == longest[:count]
    assert set(names(run_search(tmp_path, 8, seed=1))).isdisjoint(longest)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_later_trials_gather_where_the_scores_are_good(mode, sign, tmp_path):
    candidates = run_search(tmp_path, 48, objective=lambda values: sign * bowl(values), mode=mode)
    rng = random.Random(0)
    blind = [bowl({"a": 10 ** rng.uniform(-6, 0), "b": rng.randint(-50, 50)}) for _ in range(1000)]
    assert statistics.median(sign * each.score for each in candidates[24:]) < statistics.median(blind) / 3


def test_a_region_that_diverges_is_avoided(tmp_path):
    def cliff(values):
        return None if float(values["a"]) > 0.5 else abs(float(values["a"]) - 0.2)

    candidates = run_search(tmp_path, 48, ["a=0.0..1.0"], cliff)
    assert sum(each.score is None for each in candidates[16:]) < 10  # Blind draws would lose 16.


def test_no_trial_is_repeated_and_a_small_space_is_used_up(tmp_path):
    candidates = run_search(tmp_path, 30, ["a=1..5", "b=x,y"], lambda values: int(values["a"]))
    assert sorted(names(candidates)) == [f"a={a},b={b}" for a in range(1, 6) for b in "xy"]


def test_only_a_trial_that_survives_its_first_fold_gets_the_others_and_its_score_is_their_mean(tmp_path):
    def objective(values):
        return bowl(values) + int(values["data.split.fold"])

    candidates = run_search(tmp_path, 12, [*RANGES, "data.split.fold=0,1,2"], objective, prunes=True)
    finished = []
    for first in (0, 4, 8):
        median = statistics.median(finished) if finished else math.inf
        for candidate in candidates[first : first + 4]:
            score = bowl(candidate.runs[0].values)
            if score > median:
                assert [each["state"] for each in candidate.outcomes] == ["pruned"]
            else:
                assert len(candidate.outcomes) == 3 and candidate.score == pytest.approx(score + 1)
                finished.append(score)
    assert 4 < len(finished) < 12


@pytest.mark.parametrize(("mode", "direction"), [("min", "minimize"), ("max", "maximize")])
def test_the_rule_decides_as_optunas_median_pruner_does(mode, direction):
    rng = random.Random(0)
    watched = Watched.parse({"metric": "score", "mode": mode})
    decisions = []
    for _ in range(60):
        study = optuna.create_study(direction=direction, pruner=optuna.pruners.MedianPruner(3))
        curves = [[float(rng.randint(0, 9)) for _ in range(3)] for _ in range(rng.randint(1, 6))]
        for curve in curves:
            reported = dict(zip((10, 20, 30), curve, strict=True))
            study.add_trial(optuna.create_trial(value=0, intermediate_values=reported))
        rule = MedianRule.from_curves(watched, curves)
        if rule:
            rule = MedianRule.from_argument(rule.as_argument().partition("=")[2])
        trial = study.ask()
        rows = [{"step": step, "score": rng.randint(0, 9)} for step in (10, 20, 30)]
        for row in rows:
            trial.report(row["score"], row["step"])
            decisions.append(bool(rule and rule.verdict(rows, row["step"], total_steps=40)))
            assert decisions[-1] == trial.should_prune()
    assert set(decisions) == {True, False}


def test_a_run_is_pruned_only_at_a_check_before_its_end_and_once_it_has_a_score():
    rule = MedianRule(watched=Watched.parse("val/loss"), medians=[1.0, 1.0, 1.0])
    rows = [{"step": 3, "val/loss": 2.0}]
    assert [step for step in range(12) if rule.verdict(rows, step, total_steps=11)] == [4, 6]
    assert rule.verdict(rows, 3, total_steps=3) is None
