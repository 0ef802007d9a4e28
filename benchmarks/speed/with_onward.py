"""Onward: the config and the callback for `onward train`, and a loop around `Trainer.step`."""

import json
from pathlib import Path
from typing import Any

import jax
import optax

import onward
from benchmarks.speed import jobs, turns


def loss(model: Any, batch: dict[str, jax.Array]) -> jax.Array:
    logits = model(*(batch[name] for name in ("x", "x_mask") if name in batch))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


class Timer:
    """Ends a turn each time that it is called. A run of one or two steps only reports its last."""

    def __init__(self, job: str, folder: str, is_start: bool) -> None:
        self._job = jobs.JOBS[job]
        self._folder = Path(folder)
        self._is_start = is_start
        self._turns = turns.Turns()

    def __call__(self, run: onward.RunView) -> None:
        if self._is_start:
            turns.report(step=run.step)
        elif not self._turns.end_turn():
            check = jobs.load(self._job, self._folder, "check")
            turns.report(loss=run.evaluate(check, batch_size=self._job.batch_size)["loss"])
            run.stop()


def write_config(name: str, library: str, folder: Path, is_start: bool) -> Path:
    """Describes a job with the model of this library, `torch` or `flax`, and with the default logging."""
    job = jobs.JOBS[name]
    timer = {"use": f"{__name__}:Timer", "job": name, "folder": str(folder), "is_start": is_start}
    config = {
        "duration": 10**7,
        "model": {"use": f"benchmarks.speed.{library}_models:build", "name": job.model},
        "lora": jobs.LORA_RANK if job.model == "lora" else None,
        "loss": f"{__name__}:loss",
        "data": {
            "train": f"{job.data}-train.npz",
            "batch_size": job.batch_size,
            "buckets": job.widths or None,
        },
        "optimizer": {"name": "adam", "lr": jobs.RATE},
        "log": {"every": 50},
        "checkpoint": {"every": "10 hours"},  # The clock runs on during the other tools' turns.
        "callbacks": [timer | {"every": job.turn}],
    }
    path = folder / f"{name}-{library}.json"
    path.write_text(json.dumps(config))
    return path


def main() -> None:
    from benchmarks.speed import flax_models

    job, folder, _ = turns.arguments()
    trainer = onward.Trainer(flax_models.build(job.model), loss, onward.optimizer("adam", jobs.RATE))
    batches = jobs.batches(job, jobs.load(job, folder, "train"))

    def train(steps: int) -> None:
        for _ in range(steps):
            metrics = trainer.step(next(batches))
        jax.block_until_ready(metrics)

    turns.take_turns(job, train)
    turns.report(loss=trainer.evaluate(jobs.load(job, folder, "check"))["loss"])


if __name__ == "__main__":
    main()
