"""Writes the real data into plain files, so that no tool's time depends on a reader."""

import sys
from pathlib import Path

import numpy as np

import onward
from benchmarks.speed.jobs import JOBS
from examples.language_model.data import shakespeare
from examples.pruning.data import fashion_mnist

CHECKED = 256


def prepare(data_dir: Path | None, folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "examples/handwriting"))
    from data import digits
    from ink import normalise

    pen = [normalise(each) for each in digits("train+val", data_dir)]
    # A lap is then an epoch, and holds the same buckets in every tool.
    pen = pen[::3][: CHECKED + JOBS["lstm"].lap * JOBS["lstm"].batch_size]
    sets = {
        "fashion": fashion_mnist("train", data_dir)[:],
        "pen": {"x": [each["x"] for each in pen], "y": np.array([each["y"] for each in pen])},
        "text": {name: rows[::64] for name, rows in shakespeare("train", 64, data_dir).items()},
    }
    for name, fields in sets.items():
        fields["y"] = fields["y"].astype(np.int32)
        onward.save_data(folder / f"{name}-train.npz", {key: rows[CHECKED:] for key, rows in fields.items()})
        onward.save_data(folder / f"{name}-check.npz", {key: rows[:CHECKED] for key, rows in fields.items()})
