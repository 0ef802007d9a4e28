import random

import pytest

from onward.config.document import parse_yaml
from onward.errors import UsageError
from onward.tools.search.space import Range, Space, parse_range
from onward.tools.sweep import plan_trials


def test_overrides_are_sorted_into_ranges_choices_repeats_and_fixed_values():
    overrides = [
        "b=1e-4..1e-1:log",
        "a=-8..8",
        "c=x,[1, 2]",
        "d=5..20 epochs",
        "seed=3,4",
        "data.split.fold=0..2",
    ]
    fixed = ["e=../data", "f=1../x", "g='1..5'", "h=1.5"]
    space = Space.parse([*overrides, *fixed])
    assert space.fixed == fixed
    assert list(space.searched.items()) == [
        ("a", Range(-8, 8, log=False, unit="")),
        ("b", Range(1e-4, 0.1, log=True, unit="")),
        ("c", ["x", "[1, 2]"]),
        ("d", Range(5, 20, log=False, unit=" epochs")),
    ]
    assert [space.searched[key].is_whole for key in "abd"] == [True, False, True]
    assert space.searched["d"].spell(7) == "7 epochs"
    assert space.repeats == [{"seed": seed, "data.split.fold": fold} for seed in "34" for fold in "012"]


def test_a_drawn_number_is_written_as_a_float_in_range_and_close_to_itself():
    rng = random.Random(0)
    for _ in range(500):
        low = rng.choice([-1, 1]) * 10 ** rng.uniform(-8, 6)
        high = low + abs(low) * 10 ** rng.uniform(-5, 2)
        numbers = parse_range("key", f"{low!r}..{high!r}")
        value = rng.choice([low, high, rng.uniform(low, high)])
        written = parse_yaml(numbers.spell(value), "").values
        assert isinstance(written, float) and low <= written <= high
        assert abs(written - value) < 0.02 * (high - low)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("a=1..5:lg", "isn't a range"),
        ("a=1..", "isn't a range"),
        ("a=.1...5", "isn't a range"),
        ("a=5..1", "first number must be less"),
        ("a=0..5:log", "must lie above 0"),
        ("a=0..1", r"Write 0.0..1.0"),
        ("a=1..1e999", "must lie between"),
        ("a=1..5,9", "either one range, or choices"),
        ("a=1..5 a=2..7", "given twice"),
        ("a=1..5 a=2,7", "given twice"),
        ("seed=0,1 a=3", "nothing to search"),
        ("seed=4..2 a=1..5", "expected a rising range"),
        ("seed=0..9999999 a=1..5", "at most 1,000"),
    ],
)
def test_a_bad_range_is_explained(overrides, message):
    with pytest.raises(UsageError, match=message):
        Space.parse(overrides.split())


def test_a_grid_tries_every_setting_on_one_fold_before_the_next_fold():
    names = [trial.name for trial in plan_trials(["k=a,b", "data.split.fold=0..1"])]
    assert names == [f"data.split.fold={fold},k={k}" for fold in "01" for k in "ab"]
