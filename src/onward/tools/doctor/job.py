"""The small run that `onward doctor` kills. Its layers are those that a GPU may compute in any order."""

import os
import signal
import time

import jax
import numpy as np
from flax import nnx

from onward.tools.doctor.kill_test import KILL_VARIABLE
from onward.train.callbacks import RunView

_TOKENS = 32
_CLASSES = 4


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(_TOKENS, 32, rngs=rngs)
        self.convolution = nnx.Conv(32, 32, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(32, _CLASSES, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        features = nnx.relu(self.norm(self.convolution(self.embedding(tokens))))
        return self.head(self.dropout(features).mean(axis=1))


def data() -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(_TOKENS, size=(960, 64), dtype=np.int32)
    return {"x": tokens, "y": tokens[:, 0] % _CLASSES}


def kill(run: RunView) -> None:
    """Kills its own process without warning, at the step that the variable names."""
    if os.environ.get(KILL_VARIABLE) != str(run.step):
        return
    assert run.folder is not None
    while not any(run.folder.glob("checkpoints/[0-9]*")):  # Otherwise there would be nothing to resume.
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
