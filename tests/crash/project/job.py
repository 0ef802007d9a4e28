import random
import time

import jax
import numpy as np
import optax
from flax import nnx

import onward


class Net(nnx.Module):
    def __init__(self, width, rngs):
        self.hidden = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss(model, batch, key, ema):
    logits = model(batch["x"] + 0.1 * jax.random.normal(key, batch["x"].shape))
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
    total = errors + 0.1 * ((logits - ema(batch["x"])) ** 2).mean(-1)
    return 8 * total, {  # At this size, the gradient overflows in float16, and the loss scale has to move.
        "accuracy": logits.argmax(-1) == batch["y"],
        "commonest": onward.statistic(
            jax.nn.one_hot(logits.argmax(-1), 3).sum(0), lambda n: n.max() / n.sum()
        ),
    }


class Noisy:
    """Augments with the global generators, and is slow enough to leave time between saves."""

    def __init__(self, size, spoilt=None):
        self.x = np.random.normal(size=(size, 4))
        self.y = self.x[:, :3].argmax(-1)
        if spoilt is not None:
            self.x[spoilt] = np.nan

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        time.sleep(0.001)
        return {
            "x": self.x[index] * random.uniform(0.9, 1.1) + np.random.normal(0, 0.05, 4),
            "y": self.y[index],
        }


def flip(example, rng):
    return example | {"x": example["x"] * [1, 1, 1, rng.choice([-1, 1])]}


def probe(run):
    value = run.predict({"x": np.random.normal(size=(2, 4))}).sum()
    run.memory["total"] = run.memory.get("total", 0) + value
    run.set(lr_scale=0.99 * run.lr_scale, loss_weight=1 + 0.1 * np.tanh(run.memory["total"]))
    return {"probe": value, "probe_total": run.memory["total"]}
