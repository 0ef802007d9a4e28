import tracemalloc

import numpy as np
import pytest

import onward
from tests.support import Examples, line_trainer


def members(part):
    return part.origin(np.arange(len(part))).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_disjoint_cover_everything_and_follow_the_seed(seed):
    rng = np.random.default_rng(seed)
    size, shares = (
        int(rng.integers(50, 300 if seed % 4 else 100_000)),
        rng.uniform(0.05, 0.3, 1 + seed % 2).tolist(),
    )
    data = {"x": np.arange(size), "writer": rng.integers(0, 25, size).astype(str)}
    for by in (None, "writer"):
        parts = list(map(members, onward.split_data(data, *shares, by=by, seed=seed)))
        assert sorted(index for part in parts for index in part) == list(range(size))
        assert all(part == sorted(part) for part in parts)
        slack = np.unique(data["writer"], return_counts=True)[1].max() if by else 0.5
        assert all(
            abs(len(part) - share * size) <= slack for part, share in zip(parts[1:], shares, strict=True)
        )
        assert parts == list(map(members, onward.split_data(data, *shares, by=by, seed=seed)))
        assert parts != list(map(members, onward.split_data(data, *shares, by=by, seed=seed + 1)))
    assert sum(len(set(data["writer"][part])) for part in parts) == len(set(data["writer"]))


def test_a_part_gives_its_own_examples_under_their_first_indices():
    data = {"x": np.arange(20.0) * 3, "group": np.arange(20) % 5}
    _, val = onward.split_data(Examples(data), 0.2, by="group")
    table = onward.Trainer({"w": 1.0}, lambda model, batch: batch["x"]).evaluate_examples(val)
    assert len(set(table["index"] % 5)) == 1 and (table["loss"] == 3 * table["index"]).all()


class Billion:
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return {"x": np.full(4, index % 7, np.float32), "y": 0.0}


def test_a_billion_examples_are_split_and_shuffled_without_a_table():
    line_trainer().fit(Billion(), batch_size=64, duration=1, verbose=0)  # Imports what it needs.
    tracemalloc.start()
    train, val = onward.split_data(Billion(), 0.1)
    line_trainer().fit(
        train, batch_size=64, duration=3, eval={"val": onward.EvalSet(val, max_batches=1)}, verbose=0
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(train), len(val)) == (9 * 10**8, 10**8) and peak < 50 * 2**20
    assert not set(train.origin(np.arange(10**5)).tolist()) & set(val.origin(np.arange(10**5)).tolist())


@pytest.mark.parametrize(
    ("shares", "by", "message"),
    [
        ([20], None, "fraction between 0 and 1"),
        ([0.6, 0.4], None, "add up to more than 0 and less than 1"),
        ([0.9], None, "too few examples"),
        ([0.3], "writter", "no field 'writter'.*Did you mean 'writer'"),
        ([0.3], "writer", "1 different values, too few"),
    ],
)
def test_mistakes_are_explained(shares, by, message):
    with pytest.raises(onward.UsageError, match=message):
        onward.split_data({"x": np.ones(3), "writer": np.ones(3)}, *shares, by=by)
