"""The GPT that every tool trains: its size, its weights and its data. Nothing here imports a framework."""

import json
import resource
import sys
import time
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    vocabulary: int
    length: int
    batch_size: int
    warm_up: int  # These steps compile, and aren't timed.
    steps: int


SIZES = {
    "full": Size(
        layers=6, width=512, heads=8, vocabulary=8192, length=512, batch_size=16, warm_up=10, steps=70
    ),
    "tiny": Size(layers=1, width=16, heads=2, vocabulary=32, length=8, batch_size=8, warm_up=2, steps=6),
}


def initial_weights(size: Size) -> dict[str, np.ndarray]:
    width = size.width
    shapes = {"tokens": (size.vocabulary, width), "positions": (size.length, width)}
    for layer in range(size.layers):
        shapes[f"qkv{layer}"] = (width, 3 * width)
        shapes[f"mix{layer}"] = (width, width)
        shapes[f"up{layer}"] = (width, 4 * width)
        shapes[f"down{layer}"] = (4 * width, width)
    rng = np.random.default_rng(0)
    return {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def batches(size: Size) -> list[dict[str, np.ndarray]]:
    """Each token is followed by the next of the vocabulary, so that the loss can fall."""
    shape = (size.steps, size.batch_size, size.length)
    tokens = np.random.default_rng(1).integers(size.vocabulary, size=shape, dtype=np.int32)
    return [{"x": x, "y": (x + 1) % size.vocabulary} for x in tokens]


class Stopwatch:
    """Times the steps after the warm-up, and prints the result as the last line of the output."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._times: dict[int, float] = {}

    def is_timed(self, step: int) -> bool:
        return step in (self._size.warm_up, self._size.steps)

    def mark(self, step: int) -> None:
        """To be called once `step` updates are done, and not merely queued."""
        self._times[step] = time.perf_counter()

    def report(self, loss: float, peak_bytes: int | None) -> None:
        """Without the device's `peak_bytes`, as on a CPU, it reports those of the process."""
        size = self._size
        tokens = (size.steps - size.warm_up) * size.batch_size * size.length
        seconds = self._times[size.steps] - self._times[size.warm_up]
        unit = 1 if sys.platform == "darwin" else 1024
        peak_bytes = peak_bytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(json.dumps({"tokens_per_second": tokens / seconds, "peak_bytes": peak_bytes, "loss": loss}))
