"""Onward from Python, by `fit` or by `step`, and the callback that times `onward train`."""

import json
import tempfile
from pathlib import Path

import jax

import onward
from benchmarks.speed import flax_models, jobs, stopwatch


def lap(run: onward.RunView, job: str = "", folder: str = "") -> None:
    stopwatch.mark(run.step)
    if job and run.step == jobs.JOBS[job].steps:
        stopwatch.finish(run.evaluate(jobs.load(jobs.JOBS[job], Path(folder), "check"))["loss"])


def write_config(name: str, folder: Path) -> Path:
    """With the default logging and checkpoints."""
    job = jobs.JOBS[name]
    timer = {"use": "benchmarks.speed.with_onward:lap", "job": name, "folder": str(folder), "every": job.lap}
    config = {
        "duration": job.steps,
        "model": {"use": "benchmarks.speed.flax_models:build", "name": job.model},
        "loss": "benchmarks.speed.flax_models:loss",
        "data": {
            "train": f"{job.data}-train.npz",
            "batch_size": job.batch_size,
            "buckets": job.widths or None,
        },
        "optimizer": {"name": "adam", "lr": jobs.RATE},
        "log": {"every": 50},  # The default for a run of any length, which these short ones would cut.
        "callbacks": [timer],
    }
    (path := folder / f"{name}.json").write_text(json.dumps(config))
    return path


def main() -> None:
    job, folder, [style] = stopwatch.arguments()
    trainer = onward.Trainer(
        flax_models.build(job.model), flax_models.loss, onward.optimizer("adam", jobs.RATE)
    )
    if style == "fit":
        trainer.fit(
            folder / f"{job.data}-train.npz",
            batch_size=job.batch_size,
            duration=job.steps,
            buckets=list(job.widths) or None,
            callbacks=[onward.Callback(lap, every=job.lap)],
            log={"every": 50},
            out=tempfile.mkdtemp(dir=folder),
        )
    else:
        batches = jobs.batches(job, jobs.load(job, folder, "train"))
        for step, batch in zip(range(1, job.steps + 1), batches, strict=False):
            metrics = trainer.step(batch)
            if stopwatch.is_timed(job, step):
                jax.block_until_ready(metrics)
                stopwatch.mark(step)
    stopwatch.finish(trainer.evaluate(jobs.load(job, folder, "check"))["loss"])


if __name__ == "__main__":
    main()
