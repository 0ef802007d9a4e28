"""Models, data and readers that many tests share. The readers of logs use nothing of Onward's."""

import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import onward
from onward.checkpoint.format import list_arrays, verify_checkpoint
from onward.checkpoint.snapshots import WholeSnapshot

ROOT = Path(__file__).parent.parent
ONWARD = [sys.executable, "-m", "onward"]
STARTED = []


class Net(nnx.Module):
    def __init__(self, rngs, width=8, dropout=0.3):
        self.hidden = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def classify(model, batch):
    logits = model(batch["x"])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return errors, {"accuracy": logits.argmax(-1) == batch["y"]}


def blobs(size=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(size, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(-1)}


def net_trainer(**options):
    return onward.Trainer(Net, classify, onward.optimizer("adamw", lr=0.01, weight_decay=0.1), **options)


def regress(model, batch):
    return (batch["x"] @ model["w"] + model["b"] - batch["y"]) ** 2


def line_trainer(loss=regress, optimizer=None, **options):
    model = {"w": np.full(4, 0.1, np.float32), "b": np.float32(0)}
    return onward.Trainer(model, loss, optimizer or onward.optimizer("adam", lr=0.05), **options)


class Examples:
    """Indexed data that notes each read, and can act on one."""

    def __init__(self, arrays, on_read=lambda reads: None):
        self.arrays, self.on_read, self.reads = arrays, on_read, []

    def __len__(self):
        return len(self.arrays["x"])

    def __getitem__(self, index):
        self.reads.append(index)
        self.on_read(len(self.reads))
        return {name: rows[index] for name, rows in self.arrays.items()}


def arrays_of(model):
    if isinstance(model, nnx.Module):
        model = nnx.state(model, nnx.Not(nnx.RngState))
    return [np.array(leaf) for leaf in jax.tree.leaves(model)]


def weights_of(trainer):
    return {name: np.array(array) for name, array in trainer._core.state.weights().items()}


def state_of(trainer):
    """A copy of every array that a checkpoint would hold."""
    return {name: np.array(array) for name, array in trainer._core.state.flatten().items()}


def lowered_update(trainer, batch):
    return trainer._core.compiled.update.lower(*trainer._core.inputs(batch))


def count_stacked(lowered, steps):
    """Counts the arrays that a program's loops of so many steps fill row by row, after it is compiled."""
    program = lowered.compile().as_text()
    return len(re.findall(rf"\[{steps},[\d,]+\]\S* dynamic-update-slice\(", program))


def pretend_platform(trainer, platform):
    """Makes a trainer take the ways of a GPU or a TPU, on the CPU."""
    core = trainer._core
    core.placement = core.placement.for_platform(platform)
    core.train_step = dataclasses.replace(core.train_step, placement=core.placement)
    return trainer


def near(expected, rel=1e-5, abs=1e-7):
    """`pytest.approx` for JAX's arrays too."""
    return pytest.approx(
        np.asarray(expected).tolist() if np.ndim(expected) == 0 else np.asarray(expected), rel=rel, abs=abs
    )


def same_bits(one, other):
    return [a.tobytes() for a in arrays_of(one)] == [b.tobytes() for b in arrays_of(other)]


def assert_close(one, other, tolerance=1e-5):
    for a, b in zip(arrays_of(one), arrays_of(other), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def without_perf(rows):
    return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]


def logged(run):
    return without_perf(map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines()))


def steps_with(rows, name):
    return [row["step"] for row in rows if name in row]


def tensorboard_scalars(run):
    events = tensorboard_of(run)
    tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith("perf/")]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def tensorboard_of(run):
    everything = dict.fromkeys(("scalars", "histograms", "images", "tensors"), 0)
    return EventAccumulator(str(Path(run) / "tensorboard"), size_guidance=everything).Reload()


def saved_steps(run):
    return sorted(int(path.name) for path in (Path(run) / "checkpoints").iterdir())


def record_of(run):
    return json.loads((Path(run) / "run.json").read_text())


def fingerprint_of(run):
    manifest = Path(run) / "checkpoints" / str(saved_steps(run)[-1]) / "manifest.json"
    return json.loads(manifest.read_text())["checkpoint"]["fingerprint"]


def contents(folder):
    """Every file and folder below `folder`, to show that nothing changed."""
    return {
        path.relative_to(folder): path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in Path(folder).rglob("*")
    }


def write_checkpoint(folder, arrays):
    """Saves any arrays as a checkpoint, such as those that an earlier version would have saved."""
    with WholeSnapshot("the checkpoint", folder, arrays, {}).finishing(threading.Event()) as (draft, written):
        draft.commit(written, progress=None, data=None, frozen_name=None)


def read_checkpoint(folder):
    verify_checkpoint(folder)
    return {name: array.read() for name, array in list_arrays(folder).items()}


def flip_a_byte(checkpoint):
    largest = max(Path(checkpoint).glob("arrays-*/**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def start(*command, **options):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment}
    STARTED.append(subprocess.Popen([str(part) for part in command], text=True, **pipes | options))
    return STARTED[-1]


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == code, err
    return out, err


def wait_for(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


MODEL = """\
import optax
from flax import nnx

from helpers import activate


class Net(nnx.Module):
    def __init__(self, width: int, spec, rngs, dropout=0.2):
        self.hidden = nnx.Linear(spec["x"].shape[0], width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(activate(self.norm(self.hidden(x)))))


def loss(model, batch):
    logits = model(batch["x"])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return errors, {"accuracy": logits.argmax(-1) == batch["y"]}
"""

CONFIG = """\
duration: 4 epochs
model: {use: model.py:Net, width: 8}
loss: model.py:loss
data:
  train: train.npz
  eval: {val: val.npz}
  batch_size: 8
optimizer: {name: adamw, lr: 1e-2}
checkpoint: {every: 1 epoch, keep: 3}
"""


def write_project(folder):
    folder.mkdir(parents=True)
    (folder / "model.py").write_text(MODEL)
    (folder / "helpers.py").write_text("from jax.nn import relu as activate\n")
    (folder / "config.yaml").write_text(CONFIG)
    np.savez(folder / "train.npz", **blobs(40))
    np.savez(folder / "val.npz", **blobs(16, seed=1))
    return folder
