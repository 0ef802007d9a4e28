import numpy as np
import pytest

import onward
from onward.data.sampler import BucketedOrder, ShuffledOrder, scramble


def epoch(order, number):
    steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
    return np.concatenate([order.indices(step) for step in steps])


@pytest.mark.parametrize("seed", range(30))
def test_each_epoch_is_full_batches_of_distinct_examples_and_any_step_can_be_sought(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(20, 300) if seed % 3 else rng.integers(2**16 - 2, 2**18))
    batch_size = int(rng.integers(1, 20) if seed % 3 else rng.integers(50, 40_000))
    order = ShuffledOrder(size, batch_size, seed)
    first, second = epoch(order, 0), epoch(order, 1)
    for seen in (first, second):
        assert len(np.unique(seen)) == len(seen) == size - size % batch_size
        assert 0 <= seen.min() <= seen.max() < size
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, epoch(ShuffledOrder(size, batch_size, seed + 1), 0))
    step = int(rng.integers(order.steps_per_epoch))
    sought = ShuffledOrder(size, batch_size, seed).indices(order.steps_per_epoch + step)
    assert np.array_equal(sought, second[step * batch_size : (step + 1) * batch_size])


def test_small_shuffles_are_uniform():
    order = ShuffledOrder(4, 4, seed=0)
    _, counts = np.unique([order.indices(step) for step in range(4800)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 49.7  # Chi-squared with 23 degrees of freedom, at 0.1%.


def test_large_shuffles_mix_positions_and_neighbours():
    values = epoch(ShuffledOrder(100_000, 100, seed=0), 0)
    for one, other in ((np.arange(100_000), values), (values, np.roll(values, 1))):
        counts = np.histogram2d(one, other, bins=10)[0]
        assert ((counts - 1000) ** 2 / 1000).sum() < 126.1  # 81 degrees of freedom, at 0.1%.


def test_a_trillion_examples_need_no_table():
    indices = ShuffledOrder(10**12, 64, seed=0).indices(10**9)
    assert len(set(indices.tolist())) == 64
    assert 10**11 < indices.max() < 10**12


def test_the_hash_is_splitmix64():
    assert scramble(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]


def test_buckets_and_splits_keep_the_order_that_saved_runs_rely_on():
    """Changing these needs a new run format."""
    order = BucketedOrder(np.arange(13) % 3, batch_size=3, seed=7)
    assert [order.indices(step).tolist() for step in (0, 1, 5)] == [[3, 12, 9], [5, 2, 11], [6, 0, 12]]
    _, val = onward.split_data(np.arange(13), 0.25, seed=7)
    assert val.origin(np.arange(len(val))).tolist() == [6, 8, 9]
    _, val = onward.split_data({"x": np.arange(13) % 5}, 0.4, by="x", seed=7)
    assert val.origin(np.arange(len(val))).tolist() == [0, 4, 5, 9, 10]
