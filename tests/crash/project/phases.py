import time

import jax
import numpy as np
from flax import nnx


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.encoder = nnx.Linear(16, 8, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)
        self.decoder = nnx.Linear(8, 16, rngs=rngs)

    def encode(self, x):
        return self.dropout(nnx.relu(self.encoder(x.reshape(-1, 16) / 255)))

    def __call__(self, x):
        return self.head(self.encode(x))


def reconstruction_loss(model, batch, key):
    code = model.encode(batch["x"])
    decoded = model.decoder(code + 0.1 * jax.random.normal(key, code.shape))
    return (decoded - batch["x"].reshape(-1, 16) / 255) ** 2


def images(size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size, p=[0.6, 0.3, 0.1])
    pixels = (
        rng.integers(128, size=(size, 4, 4, 1)) + 100 * (np.arange(4) == labels[:, None])[..., None, None]
    )
    return {"x": pixels.astype(np.uint8), "y": labels, "sample_weight": rng.uniform(0.5, 2, size)}


def slowly(example):
    """Leaves time between saves."""
    time.sleep(0.001)
    return example
