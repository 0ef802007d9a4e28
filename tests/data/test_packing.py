"""Packing examples into rows, for any dataset of token sequences."""

import collections
import sys

import jax
import numpy as np
import pytest

import onward
from onward.data.eval_loader import EvalLoader
from onward.data.load import open_source
from onward.data.loader import Loader, TrainingData
from onward.data.settings import Loading
from onward.data.stages import Stage
from onward.train.inference import evaluate
from tests.support import assert_close, finish, logged, near, same_bits, start, state_of, weights_of

TOKENS = 300


def sequences(count, longest=20, seed=0, first=1):
    """Each example's tokens are all its own number."""
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    x = [np.full(length, first + number) for number, length in enumerate(lengths)]
    return {"x": x, "y": [np.arange(len(each)) for each in x]}


def loader_of(data, pack, batch_size=1, step=0, **stages):
    settings = Loading(batch_size=batch_size, pack=pack)
    return Loader(TrainingData(open_source(data, "train"), settings, Stage.of(**stages), seed=0), step=step)


def examples_in(batch):
    return batch.fields["x"][(batch.fields["positions"] == 0) & (batch.fields["segments"] > 0)].tolist()


def make_trainer(**options):
    loss = onward.losses.Sequence(forward=lambda model, batch: model["table"][batch["x"]])
    table = np.random.default_rng(0).normal(size=(TOKENS, 20))
    return onward.Trainer({"table": table}, loss, onward.optimizer("adam", 0.1), **options)


@pytest.mark.parametrize("seed", range(5))
def test_each_epoch_has_every_example_once_and_whole(seed):
    data = sequences(200, longest=8 + 6 * seed, seed=seed)
    loader = loader_of(data, pack=32)
    steps = loader.data.steps_per_epoch
    assert steps <= 1.05 * sum(map(len, data["x"])) / 32 + 1
    epochs = []
    for epoch in range(2):
        seen = []
        for batch in map(loader.batch, range(epoch * steps, (epoch + 1) * steps)):
            numbers = examples_in(batch)
            lengths = [len(data["x"][number - 1]) for number in numbers]
            positions = np.concatenate([np.arange(length) for length in lengths])
            expected = {
                "x": np.repeat(numbers, lengths),
                "y": positions,
                "mask": np.ones(sum(lengths), bool),
                "segments": np.repeat(np.arange(len(numbers)) + 1, lengths),
                "positions": positions,
            }
            padded = {name: [np.pad(row, (0, 32 - len(row))).tolist()] for name, row in expected.items()}
            assert {name: rows.tolist() for name, rows in batch.fields.items()} == padded
            assert batch.padding == (32 - sum(lengths), 32)
            seen += numbers
        assert sorted(seen) == list(range(1, 201))
        epochs.append(seen)
    assert epochs[0] != epochs[1]


def test_a_batch_depends_only_on_its_step():
    loader = loader_of(sequences(50), 32, batch_size=3)
    in_order = [examples_in(loader.batch(step)) for step in range(12)]
    for step in (11, 4):
        assert (
            examples_in(loader_of(sequences(50), 32, batch_size=3, step=step).batch(step)) == in_order[step]
        )


def test_functions_get_single_examples_and_other_fields_are_packed_too():
    def preprocess(example):
        tokens = np.array(example["tokens"])
        return {"x": tokens[:-1], "y": tokens[1:], "mask": tokens[1:] / 2, "name": example["name"]}

    def transform(example, rng):
        return example | {name: example[name][:2] for name in ("x", "y", "mask")}

    data = [{"tokens": [1, 2, 3, 4], "name": "a"}, {"tokens": [5, 6], "name": "b"}]
    fields = loader_of(data, 5, preprocess=preprocess, transform=transform).batch(0).fields
    assert fields["x"].tolist() == [[1, 2, 5, 0, 0]]
    assert fields["mask"].tolist() == [[1, 1.5, 3, 0, 0]]
    assert fields["segments"].tolist() == [[1, 1, 2, 0, 0]]


def test_the_weights_of_a_mix_stay_shares_of_the_examples():
    parts = {"short": sequences(100, longest=4), "long": sequences(100, longest=30, first=101)}
    loader = loader_of(onward.mix_data(parts, {"short": 1, "long": 3}), 32, batch_size=4)
    drawn = collections.Counter(
        number > 100 for step in range(200) for number in examples_in(loader.batch(step))
    )
    assert drawn[True] / drawn.total() == near(0.75, abs=0.01)


def test_packed_evaluation_has_one_shape_and_the_unpacked_result():
    trainer = make_trainer()
    trainer.fit(sequences(40), batch_size=4, pack=32, duration=2, verbose=0)
    core = trainer._core
    val = sequences(30, seed=1)
    loader = EvalLoader(open_source(val, "val"), 4, core.schema, (), 0, core.placement).packed()
    batches = list(loader)
    assert {batch.fields["x"].shape for batch in batches} == {(4, 32)}
    assert not batches[-1].fields["mask"][-1].any()
    assert sorted(number for batch in batches for number in examples_in(batch)) == list(range(1, 31))
    assert evaluate(core, loader, ema=False).metrics == near(trainer.evaluate(val))
    assert trainer.evaluate_examples(val)["index"].tolist() == list(range(30))
    assert len(trainer.predict(val)) == 30


def test_a_run_is_the_same_after_a_resume_with_workers_and_on_several_devices(tmp_path):
    def fit(trainer, duration, **options):
        trainer.fit(sequences(60), batch_size=4, pack=32, duration=duration, verbose=0, **options)
        return trainer

    twin = fit(make_trainer(), 12)
    fit(make_trainer(), 3, out=tmp_path)
    resumed = fit(make_trainer(), 12, out=tmp_path, workers={"count": 2, "kind": "thread"})
    assert same_bits(state_of(resumed), state_of(twin))
    assert_close(weights_of(fit(make_trainer(devices=jax.devices()[:2]), 12)), weights_of(twin))


def test_a_run_evaluates_packed_rows(capsys):
    shapes = set()

    def forward(model, batch):
        shapes.add(batch["x"].shape)
        return model["table"][batch["x"]]

    loss = onward.losses.Sequence(forward=forward)
    trainer = onward.Trainer({"table": np.zeros((TOKENS, 20))}, loss, onward.optimizer("sgd"))
    trainer.fit(sequences(40), batch_size=4, pack=32, duration=1, eval={"val": sequences(30, seed=1)})
    assert shapes == {(4, 32)}
    assert "40 examples packed into" in "".join(capsys.readouterr())


def longer(example, rng):
    return {name: np.tile(rows, 2) for name, rows in example.items()}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (sequences(9), {"pack": 10}, r"pack: \d examples of the data are longer than a row of 10 tokens"),
        (sequences(9), {"batch_size": 9}, "9 is more than the . packed rows"),
        (sequences(9), {"buckets": 2}, "Remove `buckets` or `pack`"),
        (sequences(9), {"batch_size": None}, "pack: .* already batched"),
        (sequences(9), {"transform": longer}, "have become longer"),
        (sequences(9), {"log": {"examples": True}}, "log.examples: a packed row holds several examples"),
        (sequences(9) | {"y": np.arange(9)}, {}, "'y' of the data doesn't have one value for each token"),
        ({"x": sequences(9)["x"]}, {}, "needs token sequences in the fields 'x' and 'y'"),
        (lambda: iter([{"x": [1], "y": [1]}]), {}, "is a stream"),
    ],
)
def test_what_cannot_be_packed_is_refused(tmp_path, data, options, message):
    with pytest.raises(onward.UsageError, match=message):
        make_trainer().fit(
            data, **{"batch_size": 1, "pack": 32} | options, duration=1, out=tmp_path, verbose=0
        )


CONFIG = """
model: model.py:make
loss: {use: onward.losses:Sequence, forward: {use: model.py:forward}}
data: {train: tokens.npz, split: 0.1, pack: 32, batch_size: 4}
optimizer: {name: sgd, lr: 1}
duration: 3 steps
"""
MODEL = """
import numpy as np

def make():
    return {"table": np.zeros((300, 20))}

def forward(model, batch):
    return model["table"][batch["x"]]
"""


@pytest.mark.slow
def test_two_processes_train_like_one(tmp_path, onward_cli):
    onward.save_data(tmp_path / "tokens.npz", sequences(60))
    (tmp_path / "model.py").write_text(MODEL)
    config = tmp_path / "config.yaml"
    config.write_text(CONFIG)
    onward_cli("train", config, "--out", tmp_path / "one")
    finish(
        start(sys.executable, "-m", "onward", "train", config, "--out", tmp_path / "two", "--processes", 2)
    )
    assert_close(onward.load_weights(tmp_path / "two"), onward.load_weights(tmp_path / "one"))
    for name in ("padding", "val/loss"):
        one, two = ([row[name] for row in logged(tmp_path / run) if name in row] for run in ("one", "two"))
        assert one
        assert two == near(one)
