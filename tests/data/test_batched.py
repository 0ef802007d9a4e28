"""Data that is already batched: lists, iterables and PyTorch's loaders."""

import json
import multiprocessing
import os

import numpy as np
import pytest

import onward
from tests.support import assert_close, blobs, line_trainer, logged, regress, same_bits

# JAX warns of any fork, which is how PyTorch starts its workers.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork\\(\\):RuntimeWarning", "ignore:This DataLoader will create:UserWarning"
)

X = blobs(22)["x"]
DATA = {"x": X, "y": X.sum(1)}
BATCHES = [{name: rows[start : start + 8] for name, rows in DATA.items()} for start in (0, 8, 16)]


def fit(data, duration, loss=regress, **options):
    trainer = line_trainer(loss)
    trainer.fit(data, batch_size=None, duration=duration, verbose=0, **options)
    return trainer


def by_hand(batches):
    trainer = line_trainer()
    for batch in batches:
        trainer.step(batch)
    return trainer


def noisy_batches():
    for batch in BATCHES:
        yield batch | {"y": batch["y"] + np.random.normal()}


@pytest.mark.parametrize(
    ("make", "duration"),
    [(lambda: BATCHES, "2 epochs"), (lambda: iter(BATCHES * 2), 6), (lambda: lambda: iter(BATCHES), 6)],
)
@pytest.mark.slow_after(1)
def test_batches_are_trained_on_in_order_as_by_hand(make, duration, capsys):
    trainer = fit(make(), duration)
    assert trainer.steps_done == 6 and not capsys.readouterr().err
    assert_close(trainer.model, by_hand(BATCHES * 2).model)


def test_metrics_are_weighted_by_examples_and_predictions_keep_their_order():
    trainer = line_trainer()
    errors = (X @ np.full(4, 0.1) - DATA["y"]) ** 2
    assert trainer.evaluate(BATCHES, None)["loss"] == pytest.approx(errors.mean())
    table = trainer.evaluate_examples(iter(BATCHES), None)
    assert table["index"].tolist() == list(range(22)) and table["loss"] == pytest.approx(errors, rel=1e-4)
    assert np.array_equal(trainer.predict(BATCHES, lambda model, batch: batch["x"], None), X)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {}, "batch_size: None means that the data is already batched"),
        ([{"x": X[0], "y": 1.0}], {}, r"x\[4\], y\[\], which looks like a single example"),
        ([{"x": [[1], [1, 2]]}], {}, "rows differ in length"),
        ([{"x": X[:0]}], {}, "batch with no examples"),
        (BATCHES, {"buckets": 2}, "buckets: Onward doesn't pad"),
        (iter(BATCHES), {"duration": "1 epoch"}, "no length"),
        (iter([]), {}, "ended after 0 batches"),
    ],
)
def test_what_is_no_batch_is_refused(data, options, message):
    with pytest.raises(onward.UsageError, match=message):
        fit(data, **{"duration": 1} | options)


def test_a_list_of_batches_with_a_batch_size_gets_a_hint_when_the_loss_fails():
    trainer = line_trainer(lambda model, batch: batch["x"].reshape(-1, 4) @ model["w"] - batch["y"])
    with pytest.raises((TypeError, ValueError), match="already a batch, pass batch_size=None"):
        trainer.fit(BATCHES[:2], batch_size=2, duration=1, verbose=0)


@pytest.mark.slow
def test_a_list_of_batches_is_evaluated_beside_training_data_of_either_kind():
    for data, batch_size in [(DATA, 4), (BATCHES, None)]:
        sets = {"batches": BATCHES, "arrays": DATA}
        row = line_trainer().fit(data, batch_size=batch_size, duration=1, eval=sets, verbose=0)[-1]
        assert row["batches/loss"] == pytest.approx(row["arrays/loss"])


def shift_example(example, rng):
    return example | {"y": example["y"] + rng.normal()}


def shift_in_place(batch, rng):
    batch["y"] += rng.normal()
    return batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (BATCHES, {"transform": shift_example}),
        (BATCHES, {"transform": shift_in_place, "workers": {"count": 2, "kind": "thread"}}),
        (noisy_batches, {}),
    ],
)
def test_batches_resume_with_the_same_bits(data, options, tmp_path):
    expected = fit(data, 8, **options)
    assert not same_bits(expected.model, fit(BATCHES, 8).model)
    for steps in (3, 4, 8):
        resumed = fit(data, steps, out=tmp_path, **options)
    assert same_bits(resumed.model, expected.model)


@pytest.mark.slow
def test_batches_that_differ_when_read_again_are_refused_until_that_is_accepted(tmp_path, capsys):
    def unrepeatable():
        return (batch | {"y": batch["y"] + np.random.default_rng().normal()} for batch in BATCHES)

    fit(unrepeatable, 2, out=tmp_path / "run")
    with pytest.raises(onward.UsageError, match=r"can't be resumed exactly.*accept_changes"):
        fit(unrepeatable, 4, out=tmp_path / "run")
    assert fit(unrepeatable, 4, out=tmp_path / "run", accept_changes=True).steps_done == 4
    assert "won't be bit-for-bit identical" in capsys.readouterr().err

    fit(BATCHES, 2, out=tmp_path / "list")
    with pytest.raises(onward.UsageError, match="checksum"):
        fit(BATCHES[::-1], 4, out=tmp_path / "list")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Augmented:
    """Draws from every global generator, as augmentations do."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        import torch

        noise = np.random.normal() + torch.randn(()).item()
        return {"x": X[index], "y": np.float32(DATA["y"][index] + noise), "id": f"row {index}"}


class OwnGenerator(Augmented):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return {"x": X[index], "y": np.float32(self.rng.normal())}


class Rotating:
    """A sampler that counts its own passes."""

    passes = 0

    def __len__(self):
        return len(X)

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(np.arange(len(X)), self.passes).tolist())


def stacked(examples):
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        lambda torch: {"shuffle": True},
        lambda torch: {"shuffle": True, "generator": torch.Generator().manual_seed(5), "collate_fn": stacked},
        lambda torch: {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        lambda torch: {"sampler": Rotating()},
        lambda torch: {"shuffle": True, "dataset": OwnGenerator()},
    ],
)
def test_a_loader_resumes_with_the_same_bits(options, torch, tmp_path):
    def loader():
        return torch.utils.data.DataLoader(**{"dataset": Augmented(), "batch_size": 8} | options(torch))

    children = multiprocessing.active_children()
    expected = fit(loader(), "3 epochs")
    assert expected.steps_done == 9 and multiprocessing.active_children() == children
    for steps in (3, 5, 9):
        torch.manual_seed(steps)
        resumed = fit(loader(), steps, out=tmp_path)
    assert same_bits(resumed.model, expected.model)


@pytest.mark.slow
def test_a_loaders_workers_are_set_up_as_usual_but_out_of_reach_of_the_trainers_signals(torch):
    def set_up(worker):
        os.environ["SET_UP"] = "1"

    def collate(examples):
        return {"group": np.array([os.getpgrp()]), "set_up": np.array(["SET_UP" in os.environ])}

    loader = torch.utils.data.DataLoader([0], num_workers=1, worker_init_fn=set_up, collate_fn=collate)
    seen = line_trainer().predict(loader, lambda model, batch: batch)
    assert seen["group"] != os.getpgrp() and seen["set_up"] and loader.worker_init_fn is set_up


@pytest.mark.slow
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_loader_is_shuffled_anew_in_each_epoch_and_replays_only_one(has_generator, torch, tmp_path):
    seen = []

    def collate(examples):
        seen.extend(example["id"] for example in examples)
        return stacked(examples)

    generator = torch.Generator() if has_generator else None
    loader = torch.utils.data.DataLoader(Augmented(), 8, True, collate_fn=collate, generator=generator)
    trainer = fit(loader, 7, out=tmp_path)
    first, second, third = seen[:22], seen[22:44], seen[44:]
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 22
    seen.clear()
    resumed = fit(loader, 9, out=tmp_path)
    assert len(seen) == 22 and seen[:8] == third
    trainer.fit(loader, batch_size=None, duration=9, verbose=0)
    assert same_bits(resumed.model, trainer.model)


@pytest.mark.slow
def test_a_loader_of_tensors_trains_a_built_in_loss_and_evaluates(torch, capsys):
    tensors = torch.utils.data.TensorDataset(*map(torch.from_numpy, DATA.values()))
    loader = torch.utils.data.DataLoader(tensors, 8)
    loss = onward.losses.Regression(forward=lambda model, batch: batch[0] @ model["w"] + model["b"])
    trainer = line_trainer(loss)
    sets = {"val": loader, "arrays": (X, DATA["y"])}
    row = trainer.fit(loader, batch_size=None, duration="2 epochs", eval=sets, verbose=0)[-1]
    assert_close(trainer.model, by_hand(BATCHES * 2).model)
    assert row["val/loss"] == pytest.approx(row["arrays/loss"]) == trainer.evaluate(loader)["loss"]
    assert not capsys.readouterr().err
    assert onward.data_spec(loader)["0"].shape == (4,)
    trainer.fit((X, DATA["y"]), batch_size=8, duration=7, eval={"val": loader}, verbose=0)

    trainer.predict(torch.utils.data.DataLoader(tensors, 8, shuffle=True))
    assert "shuffle=False" in capsys.readouterr().err
    for use in (
        lambda: trainer.fit(loader, batch_size=8, duration=9),
        lambda: trainer.fit(lambda: loader, batch_size=8, duration=9),
        lambda: trainer.fit(loader, batch_size=None, duration=9, eval={"v": onward.EvalSet(loader, 1, 8)}),
        lambda: trainer.evaluate(loader, 256),
    ):
        with pytest.raises(onward.UsageError, match=r"DataLoader, which makes its own .*batch_size=None"):
            use()
    with pytest.raises(onward.UsageError, match=r"last batch has 6 examples.*drop_last=True"):
        line_trainer(loss, microbatches=4).fit(loader, batch_size=None, duration=1)


@pytest.mark.slow
def test_a_keras_dataset_is_told_of_its_epochs():
    keras = pytest.importorskip("keras")

    class Reversing(keras.utils.PyDataset):
        batches = BATCHES

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.batches[index]

        def on_epoch_end(self):
            self.batches = self.batches[::-1]

    assert_close(fit(Reversing(), "2 epochs").model, by_hand(BATCHES + BATCHES[::-1]).model)
    with pytest.raises(onward.UsageError, match="PyDataset, which makes its own batches"):
        line_trainer().fit(Reversing(), batch_size=2, duration=1)


LOADER = """\
import numpy as np, torch

def load(file):
    arrays = np.load(file)
    examples = [{"x": x, "y": y} for x, y in zip(arrays["x"], arrays["y"])]
    return torch.utils.data.DataLoader(examples, 16, shuffle=True)
"""


@pytest.mark.slow
def test_a_config_takes_a_batch_size_of_null(torch, project, onward_cli):
    (project / "loaders.py").write_text(LOADER)
    data = ["data.train={use: project/loaders.py:load, file: project/train.npz}", "data.batch_size=null"]
    assert "already batched: 3 steps per epoch" in onward_cli("train", project, *data, "--out", "whole").err
    onward_cli("train", project, *data, "duration=2 epochs", "--out", "parts")
    onward_cli("resume", "parts", "duration=4 epochs")
    weights = onward.load_weights("whole")
    assert same_bits(onward.load_weights("parts"), weights)
    result = json.loads(onward_cli("eval", "whole", "--json").out)
    assert result["val/loss"] == pytest.approx(logged("whole")[-1]["val/loss"])
    onward_cli("predict", "whole", "project/val.npz", "--out", "outputs.npy")
    assert json.loads(onward_cli("inspect", project, *data, "--json").out)["batch_size"] == 16
    assert "batch_size: null" in onward_cli("train", project, data[0], "--out", "twice", code=2).err
