"""Evaluates and predicts with a trained run, rebuilt from its stored config."""

import os
from collections.abc import Sequence
from pathlib import Path

from onward.config import building
from onward.config.jobs import Job, job_from_run
from onward.config.training import stored_spec
from onward.config.values import texts
from onward.data.files import read_file
from onward.data.outputs import SUFFIXES, name_outputs, write_outputs
from onward.errors import UsageError, listing
from onward.runs.files import appearing
from onward.runs.folder import RunFolder
from onward.trainer import Trainer


def evaluate(run: RunFolder, overrides: Sequence[str], which: str) -> dict[str, float]:
    job, checkpoint = _open(run, overrides, which)
    config = job.config
    metrics: dict[str, float] = {}
    if not config.data.eval:
        raise UsageError(f"{run.path} has no evaluation set. Add one to the command: data.eval.val=val.npz")
    with job.active(unneeded=("data.train", "optimizer", "callbacks")):
        eval_sets = building.build_eval_sets(config)
        trainer = _restore(job, run, checkpoint)
        for name, each in eval_sets.items():
            batch_size = each.batch_size or config.data.batch_size
            data = each.data.head(each.max_batches * batch_size) if each.max_batches else each.data
            with data.compared_with(stored_spec(run.path), config.seed):
                results = trainer.evaluate(data, batch_size)
            metrics |= {f"{name}/{metric}": value for metric, value in results.items()}
    return metrics


def predict(run: RunFolder, overrides: Sequence[str], which: str, inputs: Path, out: Path) -> int:
    """Returns the number of examples."""
    job, checkpoint = _open(run, overrides, which)
    config, suffix = job.config, out.suffix.lower()
    if suffix not in SUFFIXES or out.is_dir():
        raise UsageError(f"--out {out} must be a file whose name ends in one of {listing(SUFFIXES)}.")
    read = [str(inputs), *(text for _, text in texts(job.draft.values) if text.startswith("/"))]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise UsageError(f"--out {out} would overwrite data that the run reads. Choose another name.")
    data = read_file(inputs, key="")
    with job.active(unneeded=("data", "optimizer", "callbacks")):
        function = building.build_function(config.predict, "predict") if config.predict else None
        batch_size = config.eval.batch_size or config.data.batch_size
        trainer = _restore(job, run, checkpoint)
        with data.compared_with(stored_spec(run.path), config.seed):
            outputs = trainer.predict(data, function, batch_size)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with appearing(out) as scratch, scratch.open("wb") as file:
            write_outputs(file, suffix, name_outputs(outputs))
    except OSError as error:
        raise UsageError(f"Could not write {out}: {error.strerror}. Choose another --out.") from None
    return data.size


def _open(run: RunFolder, overrides: Sequence[str], which: str) -> tuple[Job, Path]:
    return job_from_run(run, overrides, exact_code=True), run.find(which)


def _restore(job: Job, run: RunFolder, checkpoint: Path) -> Trainer:
    trainer = building.build_trainer(job.config, stored_spec(run.path))
    trainer.restore(checkpoint)
    return trainer
