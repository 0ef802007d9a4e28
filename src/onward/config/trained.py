"""Evaluates and predicts with a trained run, rebuilt from its stored config."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onward.config import objects
from onward.config.experiment import stored_spec
from onward.config.jobs import Job, job_from_run
from onward.config.runtime import Devices
from onward.config.schema import Config
from onward.config.values import texts
from onward.data import readers
from onward.data.intake import Reader
from onward.data.outputs import SUFFIXES, as_answers, name_outputs, stacked, write_outputs
from onward.data.readers.csv_files import DELIMITERS
from onward.data.settings import FileOptions
from onward.data.spec import Spec
from onward.engine.mesh import choose_devices, mesh_shape
from onward.engine.settings import DATA
from onward.errors import UsageError, listing
from onward.logs.display import Display
from onward.runs.folder import RunFolder
from onward.runs.locate import run_at
from onward.train.inference import evaluate_source, intake_of, learner_of, predict_source, reader_of
from onward.train.monitor import say_notes
from onward.trainer import Trainer
from onward.utils.files import appearing, writing


@dataclass(frozen=True)
class Opened:
    job: Job
    run: RunFolder
    which: str
    found: Path

    @property
    def checkpoint(self) -> Path:
        """A live run may have retired its latest while the data and the model were being made."""
        return self.found if self.found.exists() else self.run.find(self.which)

    def trainer(self) -> Trainer:
        config = fitted_to_devices(self.job).config
        preprocess = objects.build_stage(config, "preprocess")
        trainer = objects.build_trainer(config, self.job.devices, stored_spec(self.run.path), preprocess)
        trainer.restore(self.checkpoint)
        return trainer


@dataclass(frozen=True)
class Evaluator:
    """A checkpoint in a trainer, and the run's evaluation sets."""

    job: Job
    checkpoint: Path
    trainer: Trainer
    sets: Mapping[str, tuple[Reader, bool]]  # And whether each is evaluated with the average.
    spec: Spec

    @property
    def config(self) -> Config:
        return self.job.config

    def metrics(self) -> dict[str, Any]:
        return self.measure(by_example=False)[0]

    def measure(self, by_example: bool) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
        """The metrics, and each set's values by example."""
        metrics: dict[str, Any] = {}
        tables, learner = {}, learner_of(self.trainer)
        for name, (reader, ema) in self.sets.items():
            with reader.compared_with(self.spec):
                results, tables[name], _ = evaluate_source(learner, reader, ema=ema, by_example=by_example)
            metrics |= {f"{name}/{metric}": value for metric, value in results.items()}
        return metrics, tables


@contextlib.contextmanager
def evaluating(
    place: str, overrides: Sequence[str], which: str, devices: Devices = None
) -> Iterator[Evaluator]:
    with opened(place, overrides, which, devices) as found, _active_for_evaluation(job := found.job, place):
        config = job.config
        parts = objects.build_training_parts(config) if config.data.split else {}
        given, trainer = objects.build_eval_sets(config, parts), found.trainer()
        sets = {
            name: (
                reader_of(
                    trainer, each.data, each.batch_size or config.data.batch_size, limit=each.max_batches
                ),
                each.ema,
            )
            for name, each in given.items()
        }
        say_notes(Display(verbose=0), (reader.source for reader, _ in sets.values()))
        yield Evaluator(job, found.checkpoint, trainer, sets, stored_spec(found.run.path))


def _active_for_evaluation(job: Job, place: str) -> contextlib.AbstractContextManager[None]:
    data = job.config.data
    if not data.set_names:
        raise UsageError(f"{place} has no evaluation set. Add one to the command: data.eval.val=val.npz")
    return job.active(("data.transform", "optimizer", "callbacks", *([] if data.split else ["data.train"])))


def evaluate(
    place: str, overrides: Sequence[str], which: str, devices: Devices, table: Path | None
) -> dict[str, Any]:
    """With a `table`, each example's values are written there."""
    with evaluating(place, overrides, which, devices) as evaluator:
        if table:
            _check_output(table, "--per-example", (".csv", ".npz"), evaluator.job)
        metrics, tables = evaluator.measure(by_example=table is not None)
    if table:
        _write(table, stacked(tables, label="set"))
    return metrics


def predict(
    place: str, overrides: Sequence[str], which: str, devices: Devices, inputs: str, out: Path
) -> int:
    """Returns the number of examples."""
    with opened(place, overrides, which, devices) as found:
        return _predict(found, inputs, out)


NOT_FOR_PREDICTING = ("data.train", "data.eval", "data.transform", "optimizer", "callbacks")


def _predict(found: Opened, inputs: str, out: Path) -> int:
    job, config = found.job, found.job.config
    _check_output(out, "--out", SUFFIXES, job, inputs)
    data = readers.read(inputs, _reading_options(config, inputs), key="")
    with job.active(NOT_FOR_PREDICTING):
        function = objects.build_function(config.predict, "predict") if config.predict else None
        trainer = found.trainer()
        reader = reader_of(trainer, data, config.eval.batch_size or config.data.batch_size, labelled=False)
        say_notes(Display(verbose=0), [reader.source])
        with reader.compared_with(stored_spec(found.run.path)):
            outputs, ids = predict_source(learner_of(trainer), reader, function, ema=config.eval.ema)
    columns, encoding = name_outputs(outputs), intake_of(trainer).encoding
    if encoding and out.suffix.lower() == ".csv":
        columns = as_answers(columns, encoding, ids)
    _write(out, columns)
    return len(reader.source)


def _reading_options(config: Config, inputs: str) -> FileOptions:
    """An input that is named like the training file is written like it too."""
    train = config.data.train
    is_alike = train.path and Path(train.path).suffix.lower() == Path(inputs).suffix.lower()
    if not is_alike:
        return FileOptions()
    unusual = None if (train.options.delimiter or ",") in DELIMITERS else train.options.delimiter
    return FileOptions(format=train.options.format, decimal=train.options.decimal, delimiter=unusual)


@contextlib.contextmanager
def opened(place: str, overrides: Sequence[str], which: str, devices: Devices) -> Iterator[Opened]:
    if any(override.startswith("warm_start") for override in overrides):
        problem = "warm_start applies where training begins, and this command uses the run's checkpoint."
        raise UsageError(f"{problem} To evaluate other weights, use Trainer.warm_start and evaluate.")
    with run_at(place, which) as (run, checkpoint):
        job = dataclasses.replace(job_from_run(run, overrides, exact_code=True), devices=devices)
        yield Opened(job, run, which, checkpoint)


def fitted_to_devices(job: Job) -> Job:
    """With a mesh that its devices can form."""
    config, sharding = job.config, job.config.sharding
    if mesh_shape(sharding, len(choose_devices(job.devices))) is None:  # It was laid out for other devices.
        flat = {axis: -1 if axis == DATA else 1 for axis in [DATA, *sharding.mesh]}
        config = config.model_copy(
            update={"sharding": sharding.model_copy(update={"mesh": flat, "fsdp": True})}
        )
    return dataclasses.replace(job, config=config)


def _check_output(out: Path, flag: str, suffixes: Sequence[str], job: Job, *inputs: str) -> None:
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise UsageError(f"{flag} {out} must be a file whose name ends in one of {listing(suffixes)}.")
    read = [*inputs, *(text for _, text in texts(job.draft.values) if text.startswith("/"))]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise UsageError(f"{flag} {out} would overwrite data that the run reads. Choose another name.")


def _write(out: Path, columns: Mapping[str, np.ndarray]) -> None:
    with writing(out), appearing(out) as scratch, scratch.open("wb") as file:
        write_outputs(file, out.suffix.lower(), columns)
