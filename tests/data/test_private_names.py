"""The private names of Hugging Face's `datasets` that Onward relies on. `make test-all` installs it."""

import pytest

from onward.data.stream_states import has_shuffle_buffer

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
