import random

import jax.numpy as jnp
import numpy as np
import pytest

import onward
from tests.support import Examples, assert_close, blobs, line_trainer, same_bits

X, Y = blobs(10).values()


def batches(data):
    return line_trainer().predict(data, lambda model, batch: batch, batch_size=4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"x": X.tolist(), "more": {"y": jnp.asarray(Y)}}, {"x": X, "more": {"y": Y}}),
        ({"x": X.astype(">f8"), "id": [f"row {i}" for i in range(10)]}, {"x": X}),
        ((X, Y), (X, Y)),
        (X, X),
        (list(zip(X, Y.tolist(), strict=True)), (X, Y)),
        (list(map(list, zip(X, Y, strict=True))), (X, Y)),
        (X.tolist(), X),
        ([{"x": row.tolist(), "id": "text"} for row in X], {"x": X}),
        (Examples({"x": X, "y": Y}), {"x": X, "y": Y}),
    ],
)
def test_forms_of_data(data, expected):
    assert_close(batches(data), expected)


def test_indexed_data_trains_like_arrays():
    one, other = line_trainer(), line_trainer()
    one.fit(blobs(), batch_size=8, duration=12, verbose=0)
    other.fit(Examples(blobs()), batch_size=8, duration=12, verbose=0)
    assert same_bits(one.model, other.model)


def test_global_generators_in_getitem_follow_the_step_and_are_put_back():
    def draws(stops):
        seen, trainer = [], line_trainer()
        data = Examples(blobs(), lambda reads: seen.extend([np.random.rand(), random.random()]))
        for stop in stops:
            np.random.seed(stop), random.seed(stop)
            trainer.fit(data, batch_size=8, duration=stop, verbose=0)
            assert np.random.rand() == np.random.RandomState(stop).rand()
            assert random.random() == random.Random(stop).random()
        return seen

    straight = draws([7])
    assert straight == draws([3, 7])
    assert len(set(straight)) == 2 * 8 * 7


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "no examples"),
        ([], "no examples"),
        ({"x": X[:0]}, "no examples"),
        ({"x": X, "y": Y[:9]}, "unequal length: 'x' has 10 rows, 'y' has 9 rows"),
        ({"x": X, "classes": 3}, "single value, 3, as its field 'classes'"),
        ({"x": [[[1]], [[1, 2]]]}, "different shapes in its field 'x'"),
        ({"x": np.array([None, 1])}, "type object in its field 'x'"),
        ({"x": ["a", "b"]}, "no numeric field"),
        ([{"x": X[:2]}, {"x": X[:2, :2]}], r"example 0 has x\[2, 4\], but example 1 has x\[2, 2\]"),
        ([{"x": X[0]}, {"z": X[0]}], r"example 0 has x\[4\], but example 1 has z\[4\]"),
        (7, "is a int. Pass a dict of arrays"),
        (iter([]), "no examples"),
        (blobs, "returns a dict, not a stream of examples. Call"),
    ],
)
def test_bad_data_is_explained(data, message):
    with pytest.raises(onward.UsageError, match=message):
        batches(data)


def test_an_error_in_getitem_names_the_example():
    with pytest.raises(ZeroDivisionError, match="reading example 6"):
        batches(Examples({"x": X}, lambda reads: 1 / (7 - reads)))


def test_files_and_their_checksums(tmp_path):
    np.savez(tmp_path / "plain.npz", x=X, y=Y)
    np.savez_compressed(tmp_path / "packed.npz", y=Y, x=X)
    np.savez(tmp_path / "other.npz", x=X + 1, y=Y)
    np.save(tmp_path / "x.npy", X)
    plain, packed, other = (
        onward.load_data(tmp_path / f"{name}.npz") for name in ("plain", "packed", "other")
    )
    assert_close(batches(packed), {"x": X, "y": Y})
    assert_close(batches(tmp_path / "x.npy"), {"x": X})
    assert plain.checksum() == packed.checksum() != other.checksum()
    np.save(tmp_path / "other.npy", X + 1)
    assert (
        onward.load_data(tmp_path / "x.npy").checksum() != onward.load_data(tmp_path / "other.npy").checksum()
    )


def test_bad_files_are_explained(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([[1], None], object))
    np.save(tmp_path / "pickled.npy", np.array([[1], None], object))
    np.savez(tmp_path / "whole.npz", x=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:100])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "table.dat").touch()
    for name, message in {
        "pickled.npz": "pickled Python objects.*save_data",
        "pickled.npy": "pickled Python objects",
        "cut.npz": "can't be read",
        "empty.npy": "can't be read",
        "table.dat": "doesn't have the extension of a known format. Set `format`",
        "hole.npz": "doesn't exist. Did you mean 'whole.npz'",
    }.items():
        with pytest.raises(onward.UsageError, match=message):
            onward.load_data(tmp_path / name)


def test_loaded_data_and_its_parts_can_be_indexed_and_sliced(tmp_path):
    onward.save_data(tmp_path / "data.npz", {"x": [[1], [2, 3], [4, 5, 6]], "y": [7, 8, 9]})
    data = onward.load_data(tmp_path / "data.npz")
    assert (data[-1]["x"].tolist(), data[np.int64(1)]["y"]) == ([4, 5, 6], 8)
    assert [row.tolist() for row in data[1:]["x"]] == [[2, 3], [4, 5, 6]]
    assert data[::-1]["y"].tolist() == [9, 8, 7] == [example["y"] for example in data][::-1]
    with pytest.raises(onward.UsageError, match="3 examples, but that slice selects none"):
        data[3:]

    train, val = onward.split_data([{"x": np.ones(i), "y": i} for i in range(10)], 0.3)
    assert sorted([*train[:]["y"], *val[:]["y"]]) == list(range(10))
    assert list(map(len, val[:]["x"])) == val[:]["y"].tolist()


def test_a_loaded_table_is_indexed_as_a_trainer_reads_it(tmp_path):
    (tmp_path / "birds.csv").write_text("grams,bird\n1,wren\n3,owl\n9,NA\n")
    data = onward.load_data(tmp_path / "birds.csv", target="bird")
    assert len(data) == 2 and data[:]["y"].tolist() == [1, 0] and data[0]["x"].tolist() == [-1]
