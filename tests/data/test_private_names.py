"""The private names of Hugging Face's `datasets` that Onward relies on. `make test-all` installs it."""

import pytest

from onward.data.stream_states import has_shuffle_buffer
from onward.data.streams import Stream

pytestmark = pytest.mark.slow


def test_a_shuffle_buffer_is_found_at_any_depth_of_a_hugging_face_stream():
    import datasets

    ordered = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset()
    shuffled = ordered.shuffle(seed=0, buffer_size=4)

    assert not has_shuffle_buffer(ordered)
    assert not has_shuffle_buffer(datasets.concatenate_datasets([ordered, ordered.map(dict)]))
    assert has_shuffle_buffer(shuffled), "`_ex_iterable` or `BufferShuffled` was renamed."
    assert has_shuffle_buffer(shuffled.map(dict)), "`ex_iterable` was renamed."
    joined = datasets.concatenate_datasets([ordered, shuffled])
    assert has_shuffle_buffer(joined), "`ex_iterables` was renamed."


@pytest.mark.slow
def test_a_stream_that_picks_examples_by_their_position_is_not_divided():
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"x": list(range(40))}).to_iterable_dataset(num_shards=4)
    by_position = [
        stream.skip(4).map(dict),
        stream.take(30),
        stream.filter(lambda example, index: index % 10, with_indices=True),
    ]
    assert [Stream(each, "train", "it").shard_count(2) for each in by_position] == [1, 1, 1]
    assert Stream(stream.map(dict).filter(bool), "train", "it").shard_count(2) == 2
