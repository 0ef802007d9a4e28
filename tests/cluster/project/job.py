"""A job whose data notes who reads it, and misbehaves when a file tells it to."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import onward


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(2, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x, mask):
        points = self.dropout(nnx.relu(self.hidden(x))) * mask[..., None]
        return self.head(self.norm(points.sum(1) / mask.sum(1, keepdims=True)))


def loss(model, batch):
    logits = model(batch["x"], batch["x_mask"])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    return errors, {"accuracy": onward.mean(logits.argmax(-1) == batch["y"])}


class Strokes:
    def __init__(self, size):
        rng = np.random.default_rng(size)
        self.x = [
            rng.normal(size=(8 if rng.random() < 0.15 else 3, 2)).astype(np.float32) for _ in range(size)
        ]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": int(self.x[index][:, 0].mean() > 0), "id": f"stroke {index}"}


def jitter(example, rng):
    process = jax.process_index()
    with open(f"reads-{process}", "a") as reads:
        print(example["id"], file=reads)
    if (order := Path(f"order-{process}")).exists():
        if order.read_text() == "raise":
            raise OSError("the disk hiccuped")
        if order.read_text() == "nan":
            return example | {"x": example["x"] * np.nan}
        time.sleep(float(order.read_text() or 0))
    return example | {"x": example["x"] + rng.normal(0, 0.05, 2).astype(np.float32)}


def note(run):
    Path(f"pid-{jax.process_index()}").write_text(str(os.getpid()))
    with (run.folder / "notes.txt").open("a") as notes:
        print(run.step, file=notes)
    return {"probe": run.evaluate(Strokes(8), batch_size=8)["loss"]}
