"""Data and code that are edited between two starts of a run."""

import dataclasses
import functools
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import onward
from onward.data import checksums
from tests.support import (
    ONWARD,
    blobs,
    contents,
    finish,
    flip_a_byte,
    line_trainer,
    logged,
    saved_steps,
    start,
)

CODE = """\
import numpy as np


def build():
    return {"w": np.zeros(3, np.float32)}


def loss(model, batch, scale=1):
    return (scale * batch["x"] @ model["w"] - batch["y"]) ** 2


def data(seed):
    x = np.random.default_rng(seed).normal(size=(32, 3))
    return {"x": x, "y": x.sum(1)}
"""
NEGATED = CODE.replace("(scale *", "(-scale *")
CONFIG = """\
duration: 4
model: model.py:build
loss: model.py:loss
data: {train: {use: model.py:data, seed: 0}, eval: {val: {use: model.py:data, seed: 1}}, batch_size: 16}
optimizer: {name: sgd, lr: 0.1}
checkpoint: {every: 2, keep: 9}
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(CODE)
    Path("job.yaml").write_text(CONFIG)


def assert_evaluated_as_in_training(onward_cli, run, steps, log=None):
    """The reference is the loss that training itself logged at each step."""
    lines = Path(log or run, "metrics.jsonl").read_text().splitlines()
    losses = {row["step"]: row["val/loss"] for row in map(json.loads, lines) if "val/loss" in row}
    for step in steps:
        result = onward_cli("eval", run, "--checkpoint", step, "--json")
        assert json.loads(result.out)["val/loss"] == pytest.approx(losses[step], rel=1e-5), step
        assert "may be wrong" not in result.err


def test_repeating_a_finished_run_keeps_the_code_that_trained_it(onward_cli, job):
    onward_cli("train", "job.yaml")
    Path("model.py").write_text(NEGATED)
    for _ in range(2):
        assert "nothing is trained with the new code" in onward_cli("train", "job.yaml").err
    assert Path("runs/job/source/model.py").read_text() == CODE
    assert_evaluated_as_in_training(onward_cli, "runs/job", [4])


@pytest.mark.slow
def test_each_checkpoint_is_evaluated_with_the_code_and_settings_that_made_it(onward_cli, job):
    mirror = "checkpoint.mirror=mirror"
    onward_cli("train", "job.yaml", mirror)
    Path("model.py").write_text(NEGATED)
    assert "The new code is used" in onward_cli("train", "job.yaml", mirror, "duration=8").err
    onward_cli("train", "job.yaml", mirror, "duration=12", "loss.scale=3", "--accept-changes")
    assert_evaluated_as_in_training(onward_cli, "runs/job", [2, 4, 6, 8, 12])
    assert_evaluated_as_in_training(onward_cli, "mirror", [4, 8, 12], log="runs/job")

    watched = onward_cli("eval", "runs/job", "--watch", "--json").out.splitlines()
    expected = [row["val/loss"] for row in logged("runs/job") if "val/loss" in row]
    assert [json.loads(line)["val/loss"] for line in watched] == pytest.approx(expected, rel=1e-5)

    onward_cli("resume", "runs/job", "--from", 4, "--out", "runs/fork", "duration=6")
    shutil.rmtree("runs/job")
    Path("model.py").unlink()
    assert_evaluated_as_in_training(onward_cli, "runs/fork", [4, 6])


@pytest.mark.slow
def test_steps_that_are_trained_again_belong_to_the_new_code(onward_cli, job):
    onward_cli("train", "job.yaml")
    Path("model.py").write_text(NEGATED)
    onward_cli("train", "job.yaml")
    flip_a_byte("runs/job/checkpoints/4")
    assert "Resuming from step 2" in onward_cli("train", "job.yaml").err
    assert_evaluated_as_in_training(onward_cli, "runs/job", [2, 4])


@pytest.mark.slow
def test_a_dataset_that_was_added_later_is_read_with_the_later_code(onward_cli, job):
    onward_cli("train", "job.yaml")
    Path("model.py").write_text(NEGATED + "\n\ndef more():\n    return data(1)\n")
    onward_cli("train", "job.yaml", "data.eval.test={use: model.py:more}")
    metrics = json.loads(onward_cli("eval", "runs/job", "--json").out)
    assert metrics["test/loss"] == metrics["val/loss"] < 1


def test_a_copy_that_was_replaced_is_not_trusted_in_silence(onward_cli, job):
    onward_cli("train", "job.yaml")
    Path("runs/job/source/model.py").write_text(NEGATED)
    assert "the results may be wrong" in onward_cli("eval", "runs/job").err


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Row:
    x: np.ndarray
    y: int

    def __getitem__(self, name):
        return getattr(self, name)


def as_npy(data, folder):
    folder.mkdir(exist_ok=True)
    for name, rows in data.items():
        np.save(folder / f"{name}.npy", rows)
    return folder


FORMS = {
    "arrays": lambda data, folder: data,
    "npy": as_npy,
    "list": lambda data, folder: [{"x": x, "y": int(y)} for x, y in zip(data["x"], data["y"], strict=True)],
    "dataclasses": lambda data, folder: [Row(x, int(y)) for x, y in zip(data["x"], data["y"], strict=True)],
    "split": lambda data, folder: onward.split_data(data, 0.1)[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_one_edited_label_is_noticed(form, tmp_path):
    data = blobs(400)

    def fit(duration, **options):
        train = FORMS[form](data, tmp_path / "data")
        line_trainer().fit(train, batch_size=8, duration=duration, out=tmp_path / "run", verbose=0, **options)

    fit(1)
    fit(2)
    data["y"][217] += 1
    before = contents(tmp_path / "run")
    with pytest.raises(onward.UsageError, match=r"data\.train.*the dataset's content has changed"):
        fit(3)
    assert contents(tmp_path / "run") == before


@pytest.mark.slow
def test_the_datasets_of_other_libraries_have_checksums_of_their_values():
    torch = pytest.importorskip("torch")
    datasets = pytest.importorskip("datasets")

    def forms(label):
        labels = [0, label, 0]
        x = torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True)
        columns = {"x": [[1.0], [2.0, 3.0], []], "y": labels, "file": [f"/{os.urandom(4).hex()}"] * 3}
        hugging_face = datasets.Dataset.from_dict(columns).select([2, 1])
        return [
            torch.utils.data.TensorDataset(x, torch.tensor(labels)),
            [{"x": row, "words": ["a", "b"], "y": y} for row, y in zip(x, labels, strict=True)],
            hugging_face,
            hugging_face.with_transform(lambda batch: 1 / 0),
        ]

    for first, again, edited in zip(forms(1), forms(1), forms(2), strict=True):
        assert checksums.checksum_dataset(first) == checksums.checksum_dataset(again)
        assert checksums.checksum_dataset(first) != checksums.checksum_dataset(edited)


@pytest.mark.slow
def test_a_package_on_pythons_own_path_is_evaluated_from_the_copy_or_warned_of(job, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "common.py").write_text("SCALE = 1\n")
    Path("src/package").mkdir(parents=True)
    Path("src/package/__init__.py").write_text("import common\n")
    Path("src/package/model.py").write_text(CODE)
    Path("job.yaml").write_text(CONFIG.replace("model.py", "package.model"))
    variables = os.environ | {"PYTHONPATH": f"{Path.cwd() / 'src'}:{outside}", "PYTHONDONTWRITEBYTECODE": "1"}
    finish(start(*ONWARD, "train", "job.yaml", env=variables))
    Path("src/package/model.py").write_text(NEGATED)
    (outside / "common.py").write_text("SCALE = 2\n")
    out, err = finish(start(*ONWARD, "eval", "runs/job", "--json", env=variables))
    assert json.loads(out)["val/loss"] == pytest.approx(logged("runs/job")[-1]["val/loss"])
    assert "common.py has changed" in err


def test_another_split_of_the_same_data_has_another_checksum():
    first, again, other = (onward.split_data(blobs(), 0.25, seed=seed)[1].checksum() for seed in (0, 0, 1))
    assert first == again != other


def test_a_checksum_depends_on_the_values_and_not_on_their_layout():
    rng = np.random.default_rng(0)
    for _ in range(20):
        array = rng.normal(size=rng.integers(2, 6, size=3))
        assert checksums.checksum_array(array) == checksums.checksum_array(np.asfortranarray(array))
        edited = array.copy()
        edited.flat[rng.integers(array.size)] += 1
        assert checksums.checksum_array(array) != checksums.checksum_array(edited)
    texts = [np.array([f"a{number}", object()], dtype=object) for number in (1, 1, 2)]
    assert len(set(map(checksums.checksum_array, texts))) == 2


def test_a_sample_of_large_data_is_spread_over_all_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_MOST_BYTES", 1000)
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 10)
    monkeypatch.setattr(checksums, "_SAMPLED_BYTES", 500)

    def of_both(array):
        (tmp_path / "data").write_bytes(array.tobytes())
        return checksums.checksum_array(array), checksums.checksum_files({"data": tmp_path / "data"})

    original = of_both(np.zeros(10_000, np.uint8))
    for first in range(0, 10_000, 250):
        array = np.zeros(10_000, np.uint8)
        array[first : first + 250] = 1
        assert not set(of_both(array)) & set(original), first


def test_a_checksum_is_remembered_until_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BYTES_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(checksums, "_CLOCK_TICK_SECONDS", -1)
    reads = []
    read_files = checksums._read_files
    monkeypatch.setattr(checksums, "_read_files", lambda *given: reads.append(given) or read_files(*given))
    file = tmp_path / "labels"
    file.write_text("0101")
    first = checksums.checksum_files({"y": file})
    assert checksums.checksum_files({"y": file}) == first
    assert len(reads) == 1
    file.write_text("0110")
    os.utime(file, (0, 0))
    assert checksums.checksum_files({"y": file}) != first


@pytest.mark.parametrize("change", ["data", "max_batches"])
def test_the_best_score_does_not_outlive_its_dataset(change, tmp_path, capsys):
    easy = blobs(16, seed=1)
    hard = easy | {"y": easy["y"] + np.repeat([0, 9], 8)}
    first = easy if change == "data" else onward.EvalSet(hard, max_batches=1)

    def fit(val, duration):
        options = {"checkpoint": {"best": "val/loss", "keep": 1}, "out": tmp_path, "verbose": 0}
        return line_trainer().fit(blobs(), batch_size=8, duration=duration, eval={"val": val}, **options)

    fit(first, 5)
    fit(hard, 5)  # This start saves nothing, so the next one has to notice the change again.
    history = fit(hard, 20)
    assert capsys.readouterr().err.count("no longer counts") == 2
    scores = {row["step"]: row["val/loss"] for row in history if "val/loss" in row and row["step"] > 5}
    best = line_trainer()
    best.restore(tmp_path, "best")
    assert best.steps_done == min(scores, key=scores.get)
    assert 5 in saved_steps(tmp_path)
    fit(hard, 25)
    assert "no longer counts" not in capsys.readouterr().err


def test_early_stopping_starts_counting_again_on_a_replaced_dataset(tmp_path):
    def fit(shift, duration):
        val = blobs(16, seed=1)
        val["y"] = val["y"] + shift
        trainer = line_trainer()
        options = {"early_stopping": {"metric": "val/loss", "patience": 1}, "accept_changes": True}
        trainer.fit(blobs(), batch_size=8, duration=duration, eval={"val": val}, out=tmp_path, **options)
        return trainer.steps_done

    assert fit(0, 5) == 5
    assert fit(9, 15) == 15


SCRIPT = """\
import functools

import numpy as np
import onward
from flax import nnx

import edited_helpers

NOISE = 1.0
STD = np.array([2.0])


class Block(nnx.Module):
    def __call__(self, x):
        return x + 0


def forward(model, x):
    return edited_helpers.activate(model(x))


def loss(model, batch):
    return (forward(model, batch["x"])[:, 0] - batch["y"]) ** 2


def augment(batch, rng, shift):
    return batch | {"x": batch["x"] * NOISE + shift}


class Dataset:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"x": self.data["x"][index] / STD[0], "y": self.data["y"][index]}


def unused():
    return "nothing"


def train(data, out):
    model = nnx.Sequential(nnx.Linear(4, 1, rngs=nnx.Rngs(0)), Block())
    trainer = onward.Trainer(model, loss, onward.optimizer("sgd"), preprocess=lambda batch: batch | {})
    transform = functools.partial(augment, shift=0)
    trainer.fit(Dataset(data), batch_size=8, duration=1, out=out, transform=transform)
"""
EDITS = {
    "forward": ("activate(model(x))", "activate(-model(x))"),
    "activate": ("return x\n", "return -x\n"),
    "augment": ("+ shift", "- shift"),
    "NOISE": ("NOISE = 1.0", "NOISE = 2.00"),
    "STD": ("[2.0]", "[2.25]"),
    "Dataset": ("/ STD[0]", "// STD[0]"),
    "the arguments of transform": ("shift=0", "shift=0.5"),
    "Block": ("x + 0", "x + 0.5"),
    "<lambda>": ("batch | {})", "dict(batch))"),
    None: ('"nothing"', '"another thing"'),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", EDITS)
def test_edited_code_that_training_reaches_is_noticed_from_python(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new=""):
        (tmp_path / "edited_script.py").write_text(
            SCRIPT.replace(old, new).replace("duration=1", f"duration={1 + bool(old)}")
        )
        (tmp_path / "edited_helpers.py").write_text("def activate(x):\n    return x\n".replace(old, new))
        importlib.invalidate_caches()
        try:
            importlib.import_module("edited_script").train(blobs(), tmp_path / "run")
        finally:
            del sys.modules["edited_script"], sys.modules["edited_helpers"]
        return capsys.readouterr().err

    run()
    said = run(*EDITS[name])
    assert "resuming from step 1" in said
    if name:
        assert f"Your code has changed since this run was last trained ({name})" in said
    else:
        assert "Your code" not in said


def test_code_without_a_file_is_compared_too(tmp_path, capsys):
    def fit(power, duration):
        names = {"__name__": "__main__"}
        exec(f"def loss(model, batch, y):\n    return (model['b'] - batch[y]) ** {power}", names)
        trainer = line_trainer(functools.partial(names["loss"], y="y"))
        trainer.fit(blobs(), batch_size=8, duration=duration, out=tmp_path)
        return capsys.readouterr().err

    fit(2, duration=1)
    assert "Your code" not in fit(2, duration=2)
    assert "Your code has changed" in fit(4, duration=3)
