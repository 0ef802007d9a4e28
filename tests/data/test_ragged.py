import itertools

import numpy as np
import optax
import pytest
from flax import nnx

import onward
from onward.data.buckets import Padding, best_widths
from onward.data.sampler import BucketedOrder
from tests.support import Examples, logged, near, same_bits


def sequences(size=60, longest=30, seed=0):
    rng = np.random.default_rng(seed)
    rows = [
        rng.uniform(1, 2, (length, 2)).astype(np.float32) for length in rng.integers(1, longest + 1, size)
    ]
    return {"x": rows, "y": np.array([row.mean() for row in rows])}


def pooled(model, batch):
    return (batch["x"] @ model["w"]).sum(1) / batch["x_mask"].sum(1)


def make():
    return onward.Trainer({"w": np.zeros(2)}, lambda m, b: (pooled(m, b) - b["y"]) ** 2, optax.sgd(0.05))


def cells(lengths, widths):
    return np.array(widths)[np.searchsorted(widths, lengths)].sum()


@pytest.mark.parametrize("seed", range(20))
def test_the_widths_waste_no_more_than_any_others(seed):
    rng = np.random.default_rng(seed)
    lengths, count = rng.geometric(0.2, 40), int(rng.integers(1, 5))
    *shorter, longest = np.unique(lengths).tolist()
    least = min(cells(lengths, [*some, longest]) for some in itertools.combinations(shorter, count - 1))
    assert len(widths := best_widths(lengths, count)) == count and cells(lengths, widths) == least


def test_the_default_is_the_fewest_widths_that_waste_little_and_many_lengths_are_no_trouble():
    assert best_widths(np.array([98, 99, 100]), None) == [100]
    assert best_widths(np.array([9, 10, 10, 100]), None) == [10, 100]
    lengths = np.arange(1, 100_001)
    assert cells(lengths, best_widths(lengths, 4)) < 1.001 * cells(lengths, [25_000, 50_000, 75_000, 100_000])


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_uses_each_example_at_most_once_and_mixes_its_buckets(seed):
    rng = np.random.default_rng(seed)
    batch_size, count = int(rng.integers(2, 20)), int(rng.integers(2, 9))
    buckets = rng.integers(0, count, 60 * batch_size + rng.integers(1, batch_size))
    order, left_out = BucketedOrder(buckets, batch_size, seed), set()
    for epoch in range(4):
        batches = np.array([order.indices(60 * epoch + step) for step in range(60)])
        assert len(np.unique(batches)) == batches.size > len(buckets) - batch_size
        assert sum(len(set(row)) > 1 for row in buckets[batches].tolist()) < count
        assert abs(np.corrcoef(np.arange(60), buckets[batches].max(1))[0, 1]) < 0.5
        left_out.add(frozenset(range(len(buckets))) - set(batches.flat))
    assert len(left_out) > 1
    assert (BucketedOrder(buckets, batch_size, seed).indices(239) == batches[-1]).all()


def test_a_short_field_beside_a_long_one_gets_its_own_widths():
    padding = Padding.fitted(
        {"sound": np.array([100, 900, 1000]), "text": np.array([5, 40, 30])}, [128, 1024], {}
    )
    assert padding.widths == {"sound": [128, 1024], "text": [5, 40]}
    assert padding.widths_for({"sound": 90, "text": 6}) == {"sound": 1024, "text": 40}
    assert padding.widths_for({"sound": 1100, "text": 6}) == {"sound": 1280, "text": 40}


def as_list(data):
    return [{"x": x, "y": y} for x, y in zip(*data.values(), strict=True)]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("buckets", [3, [10, 20, 32]], ids=str)
def test_each_width_compiles_once_and_the_padding_is_logged(buckets, compilations, capsys):
    def loss(model, batch):
        padding = (batch["x"][..., 0] == 0).sum(), batch["x_mask"].size
        agree = batch["x_mask"] == (batch["x"][..., 0] != 0)
        return (pooled(model, batch) - batch["y"]) ** 2, {
            "agree": agree,
            "zeros": onward.statistic(padding, lambda sums: sums[0] / sums[1]),
        }

    trainer = onward.Trainer({"w": np.zeros(2)}, loss, optax.sgd(0.05))
    history = trainer.fit(sequences(), batch_size=4, duration="2 epochs", buckets=buckets)
    assert sum("_update" in name for name in compilations) == 3
    assert all(row["train/agree"] == 1 and row["padding"] == near(row["train/zeros"]) for row in history)
    assert 0.1 < np.mean([row["padding"] for row in history]) < 0.3
    assert "Recompiling" not in capsys.readouterr().err


@pytest.mark.slow
def test_every_form_of_ragged_data_trains_to_the_same_bits_also_when_resumed(tmp_path):
    data = sequences()
    onward.save_data(tmp_path / "data.npz", data)
    (tmp_path / "folder").mkdir()
    with np.load(tmp_path / "data.npz", allow_pickle=False) as arrays:
        for name, array in arrays.items():
            np.save(tmp_path / "folder" / f"{name}.npy", array)
    options = {"batch_size": 4, "buckets": 2, "log": {"every": 4}, "verbose": 0}
    (expected := make()).fit(data, duration=20, out=tmp_path / "whole", **options)
    for form in (as_list(data), tmp_path / "data.npz", tmp_path / "folder"):
        (trainer := make()).fit(form, duration=20, **options)
        assert same_bits(trainer.model, expected.model)
    for duration in (8, 20):
        (trainer := make()).fit(Examples(data), duration=duration, out=tmp_path / "parts", **options)
    assert same_bits(trainer.model, expected.model) and logged(tmp_path / "parts") == logged(
        tmp_path / "whole"
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("wrap", [dict, as_list, Examples, lambda data: lambda: iter(as_list(data))])
def test_later_inputs_get_their_mask_in_order_however_long_or_even_they_are(wrap, tmp_path):
    (trained := make()).fit(wrap(sequences()), batch_size=8, duration=2, verbose=0)
    trained.save(tmp_path / "saved")
    (restored := make()).restore(tmp_path / "saved")
    (untrained := make()).model = trained.model
    longer, weights = sequences(9, longest=200, seed=1), np.asarray(trained.model["w"])
    expected = np.array([(row @ weights).mean() for row in longer["x"]])
    for trainer in (restored, untrained):
        assert trainer.predict(wrap(longer), pooled, batch_size=5) == near(expected)
        assert trainer.evaluate(wrap(longer), 5)["loss"] == near(((expected - longer["y"]) ** 2).mean())
    assert restored.predict({"x": np.ones((3, 7, 2))}, pooled) == near([weights.sum()] * 3)
    positions = restored.predict(longer, lambda model, batch: batch["x"][..., 0], batch_size=2)
    assert all(
        (row[: len(x)] == x[:, 0]).all() and not row[len(x) :].any()
        for row, x in zip(positions, longer["x"], strict=True)
    )


def seen(data):
    return onward.Trainer({"w": 0.0}, lambda model, batch: 0.0).predict(data, lambda model, batch: batch)


def test_where_the_mask_goes():
    rows, padded, mask = (
        [[1, 2], [], [3]],
        [[1, 2], [0, 0], [3, 0]],
        [[True, True], [False, False], [True, False]],
    )
    assert [part.tolist() for part in seen(list(zip(rows, range(3), strict=True)))] == [
        padded,
        [0, 1, 2],
        mask,
    ]
    assert {name: part.tolist() for name, part in seen(rows).items()} == {"x": padded, "x_mask": mask}
    nested = seen({"text": {"ids": rows}, "words": [["a", "b"], [], ["c"]]})
    assert nested["text"]["ids_mask"].tolist() == mask and nested["text"]["ids"].dtype == np.int32
    own = seen({"x": rows, "x_mask": [[1, 0], [], [1]]})
    assert own.keys() == {"x", "x_mask"} and own["x_mask"].tolist() == [[1, 0], [0, 0], [1, 0]]


@pytest.mark.slow
def test_a_ready_loss_hands_the_model_its_mask_and_ignores_padded_targets():
    class Centre(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(1.0)

        def __call__(self, x, mask):
            return self.scale * (x.sum(1) / mask.sum(1))[:, None] + 0 * x

    rows = [[1.0, 3.0, 5.0], [7.0]]
    results = onward.Trainer(Centre, onward.losses.Regression()).evaluate({"x": rows, "y": rows})
    assert results == {"loss": 2, "mae": 1}
    pairs, trainer = (
        list(zip(rows, rows, strict=True)),
        onward.Trainer(Centre, onward.losses.Regression(), optax.sgd(0)),
    )
    assert trainer.fit(pairs, batch_size=2, duration=2, workers=1, verbose=0)[-1]["train/loss"] == 2
    assert trainer.predict(rows)[:, 0].tolist() == [3, 7]


def test_a_batch_of_empty_rows_or_missing_texts_is_like_any_other(compilations):
    rows = [{"x": [1, 0] * (i % 2), "note": "text" if i == 3 else None} for i in range(8)]
    trainer = onward.Trainer(np.ones(2), lambda m, b: onward.mean(m[b["x"]], b["x_mask"]), optax.sgd(0))
    trainer.fit(
        rows, batch_size=2, duration="1 epoch", buckets=[2], transform=lambda batch, rng: batch, verbose=0
    )
    assert trainer.evaluate(rows, batch_size=1)["loss"] == 1
    assert sum("_update" in name for name in compilations) == 1


def test_a_field_that_turns_uneven_later_is_named_and_can_be_declared():
    data = {"x": [np.ones((3, 2))] * 39 + [np.ones((5, 2))], "y": np.ones(40)}
    unmasked = onward.Trainer({"w": np.zeros(2)}, lambda m, b: b["x"] @ m["w"], optax.sgd(0.1))
    with pytest.raises(onward.UsageError, match=r"lengths of 'x' range from 3 to 5.*`ragged: \[x\]`"):
        unmasked.fit(Examples(data), batch_size=2, duration="1 epoch", verbose=0)
    assert (
        make().fit(Examples(data), batch_size=2, duration="1 epoch", ragged="x", verbose=0)[-1]["step"] == 20
    )


def test_a_shape_that_changes_names_its_field(capsys):
    data = Examples({"x": [np.ones(2), np.ones(3)], "y": np.ones(2)})
    trainer = onward.Trainer({"w": 0.0}, lambda model, batch: model["w"] * batch["x"], optax.sgd(0.1))
    trainer.fit(data, batch_size=1, duration=6, verbose=0)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Recompiling at step 2: the field 'x' is float32[1, " in line and "`ragged`" in line


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            sequences(),
            {"buckets": [8, 16]},
            "buckets: the largest padded length is 16, but an example has length 30",
        ),
        (sequences(), {"buckets": [16, 8]}, "from shortest to longest"),
        (sequences(), {"buckets": 0}, "expected a number of buckets"),
        (sequences(), {"buckets": 512}, "at most 256 buckets"),
        (sequences(), {"ragged": "z"}, "ragged: the data has no field named 'z'"),
        ({"x": np.ones((8, 3, 2))}, {"buckets": 4}, "no variable-length field to pad"),
    ],
)
def test_mistakes_are_explained(data, options, message):
    with pytest.raises(onward.UsageError, match=message):
        make().fit(data, batch_size=4, duration=1, verbose=0, **options)
