"""Resident memory and open files over 200 saves of a 24 MB state: `python benchmarks/saves.py`."""

import statistics
import tempfile
from typing import Any

import numpy as np
import psutil

import onward

SAVES, GROUP = 200, 40


def loss(model: dict[str, Any], batch: dict[str, Any]) -> Any:
    return (batch["x"] @ model["w"]) ** 2


def sample(run: onward.RunView) -> dict[str, float]:
    process = psutil.Process()
    return {"MiB": process.memory_info().rss / 2**20, "files": process.num_fds()}


def main() -> None:
    rng = np.random.default_rng(0)
    trainer = onward.Trainer({"w": rng.normal(size=(1000, 2000))}, loss, onward.optimizer("adam"))
    with tempfile.TemporaryDirectory() as folder:
        history = trainer.fit(
            {"x": rng.normal(size=(64, 1000))},
            batch_size=8,
            duration=SAVES,
            out=folder,
            checkpoint={"every": 1},
            callbacks=[onward.Callback(sample, every=1)],
            verbose=0,
        )
    print("saves      median MiB  median open files")
    for first in range(0, SAVES, GROUP):
        rows = history[first : first + GROUP]
        memory, files = (statistics.median(row[name] for row in rows) for name in ("MiB", "files"))
        print(f"{first + 1:>3}-{first + GROUP:<3}{memory:>14.0f}{files:>19.0f}")


if __name__ == "__main__":
    main()
