"""The jobs, and the batches that every tool but Onward is handed. Nothing here imports a framework."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Batch = dict[str, np.ndarray]
RATE = 1e-4
DROPOUT = 0.2
LORA_RANK = 8
TEXT_ENCODER = "distilbert/distilbert-base-uncased"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Job:
    """One model on one dataset.

    Attributes:
        title: Its name in the table.
        model: Which model `build` makes.
        data: The start of its files' names.
        batch_size: The examples in a step.
        turn: The steps in a turn, which takes about a second.
        multiply_adds: Those in an update, for each example or pen point.
        widths: The padded lengths, if the examples' lengths vary.
        has_flax_model: Whether the same model is also written in Flax.
    """

    title: str
    model: str
    data: str
    batch_size: int
    turn: int
    multiply_adds: float
    widths: tuple[int, ...] = ()
    has_flax_model: bool = False

    def flops(self, points: float) -> float:
        """Those of an update. `points` is the length of an example, or 1 if lengths don't vary."""
        return 2 * self.multiply_adds * points * self.batch_size


# An update has three times the products of the forward pass, or twice if the weights are frozen.
_MLP = 2 * 784 * 256 + 3 * 256 * 10  # The first layer needs no gradient for its input.
_CONV = 3 * (9 * (784 * 32 + 196 * 32 * 64 + 49 * 64 * 64) + 31360)
_LSTM = 3 * 2 * 4 * 128 * (3 + 128)
_GPT = 3 * 64 * 128 * (4 * (12 * 128 + 2 * 64) + 256)
_RESNET = 3 * 1.81e9 * (112 / 224) ** 2
_DISTILBERT = 3 * 64 * 6 * 768 * (12 * 768 + 2 * 64)
_SMOLLM = 256 * (2 * 134.5e6 + 3 * 30 * 2 * 256 * 576)
JOBS = {
    "mlp": Job("MLP", "mlp", "fashion", 64, 1000, _MLP, has_flax_model=True),
    "conv": Job("Conv net", "conv", "fashion", 64, 25, _CONV, has_flax_model=True),
    "lstm": Job("BiLSTM", "lstm", "pen", 64, 32, _LSTM, widths=(38, 52, 76, 185), has_flax_model=True),
    "gpt": Job("GPT", "gpt", "text", 12, 25, _GPT, has_flax_model=True),
    "resnet": Job("ResNet-18", "resnet", "fashion", 16, 3, _RESNET),
    "distilbert": Job("DistilBERT", "distilbert", "passages", 8, 2, _DISTILBERT),
    "lora": Job("SmolLM2 LoRA", "lora", "tokens", 1, 2, _SMOLLM),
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
    rng = np.random.default_rng(0)
    size = len(data["y"])
    widths = np.take(job.widths, np.searchsorted(job.widths, data["x_mask"].sum(1))) if job.widths else None
    while True:
        order = rng.permutation(size)[: size - size % job.batch_size]
        if widths is not None:
            order = order[np.argsort(widths[order], kind="stable")]
        for rows in rng.permutation(order.reshape(-1, job.batch_size)):
            batch = {name: field[rows] for name, field in data.items()}
            if widths is not None:
                batch |= {name: batch[name][:, : widths[rows].max()].copy() for name in ("x", "x_mask")}
            yield batch
