"""The jobs, and the batches that every tool but Onward is handed. Nothing here imports a framework."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Batch = dict[str, np.ndarray]
LAPS, RATE, DROPOUT = 3, 5e-4, 0.2


@dataclass(frozen=True)
class Job:
    title: str
    model: str
    data: str
    batch_size: int
    lap: int  # In steps. The first lap compiles, and doesn't count.
    multiply_adds: int  # In the forward pass, for an example or a pen point.
    widths: tuple[int, ...] = ()

    @property
    def steps(self) -> int:
        return LAPS * self.lap


_LSTM = 2 * 4 * 128 * (3 + 128)
JOBS = {
    "mlp": Job("MLP", "mlp", "fashion", 64, 1000, 784 * 256 + 256 * 10),
    "conv": Job("conv net", "conv", "fashion", 64, 20, 9 * (784 * 32 + 196 * 32 * 64 + 49 * 64 * 64) + 31360),
    "lstm": Job("BiLSTM", "lstm", "pen", 64, 32, _LSTM, widths=(38, 52, 76, 185)),
    "padded": Job("BiLSTM, one width", "lstm", "pen", 64, 5, _LSTM, widths=(185,)),
    "gpt": Job("GPT", "gpt", "text", 12, 20, 64 * 128 * (4 * (12 * 128 + 2 * 64) + 256)),
}


def load(job: Job, folder: Path, part: str) -> Batch:
    """`train`, or the few examples that `check` the loss. Pen trajectories come padded to the longest."""
    with np.load(folder / f"{job.data}-{part}.npz") as file:
        data = dict(file)
    if job.widths:
        mask = np.arange(max(job.widths)) < data.pop("x.lengths")[:, None]
        data |= {"x": np.zeros((*mask.shape, 3), np.float32), "x_mask": mask}
        data["x"][mask] = data.pop("x.values")
    return data


def batches(job: Job, data: Batch) -> Iterator[Batch]:
    """Shuffled each epoch, and sorted into buckets as Onward does it. There is no end."""
    rng, size = np.random.default_rng(0), len(data["y"])
    widths = np.take(job.widths, np.searchsorted(job.widths, data["x_mask"].sum(1))) if job.widths else None
    for _ in itertools.count():
        order = rng.permutation(size)[: size - size % job.batch_size]
        order = order if widths is None else order[np.argsort(widths[order], kind="stable")]
        for rows in rng.permutation(order.reshape(-1, job.batch_size)):
            batch = {name: field[rows] for name, field in data.items()}
            if widths is not None:
                batch |= {name: batch[name][:, : widths[rows].max()].copy() for name in ("x", "x_mask")}
            yield batch
