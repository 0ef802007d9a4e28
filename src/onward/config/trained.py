"""Evaluates and predicts with a trained run, rebuilt from its stored config."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onward.config.experiment import Experiment
from onward.config.jobs import Job, job_from_run
from onward.config.projects import saved_spec
from onward.config.runtime import Devices
from onward.config.schema import Config
from onward.config.values import texts
from onward.data import readers
from onward.data.outputs import (
    SUFFIXES,
    as_answers,
    id_column,
    name_outputs,
    stacked,
    with_columns,
    write_outputs,
)
from onward.data.readers import FileOptions
from onward.data.readers.table_options import DELIMITERS
from onward.data.schema import spec_from_json
from onward.data.sources import Source
from onward.engine.mesh import choose_devices, mesh_shape
from onward.engine.settings import DATA
from onward.errors import UsageError, listing
from onward.logs.display import Display
from onward.runs.folder import RunFolder
from onward.runs.locate import find_checkpoint, run_at
from onward.runs.sources import version_for
from onward.train import generation, inference
from onward.train.classes import CLASS, Classified, find_classifier
from onward.train.core import TrainerCore
from onward.train.monitor import say_notes
from onward.train.settings import Generating
from onward.trainer import Trainer
from onward.utils.files import appearing, writing


class TrainedRun:
    """One checkpoint of a run, and the config that builds its trainer again."""

    def __init__(self, job: Job, run: RunFolder, which: str, found: Path) -> None:
        self.job = job
        self.spec = spec_from_json(saved_spec(run.path))
        self._run = run
        self._which = which
        self._found = found

    @property
    def checkpoint(self) -> Path:
        """A live run may have retired its latest while the data and the model were being made."""
        return self._found if self._found.exists() else find_checkpoint(self._run.path, self._which)

    def has_code_for(self, step: int) -> bool:
        """Tells whether the checkpoint of `step` was made by the same code and settings as this one."""
        return version_for(self._run, step).path == version_for(self._run, int(self._found.name)).path

    @functools.cached_property
    def trainer(self) -> Trainer:
        """It has the checkpoint's weights and no optimizer. Ask for it inside `job.active()`."""
        trainer = Experiment(fitted_to_devices(self.job)).trainer(self.spec)
        trainer.restore(self.checkpoint)
        return trainer

    @property
    def core(self) -> TrainerCore:
        return self.trainer._core


class Evaluator:
    """A trained run, and a loader for each of its evaluation sets."""

    def __init__(self, run: TrainedRun) -> None:
        self.run = run
        experiment = Experiment(run.job)
        self._sets = experiment.eval_sets()
        self._generate = experiment.generate_settings()
        self._loaders = {}
        for name, each in self._sets.items():
            batch_size = inference.eval_batch_size(each.data, each.batch_size, run.job.config.data.batch_size)
            self._loaders[name] = inference.make_eval_loader(
                run.core, each.data, batch_size, limit=each.max_batches
            )
        say_notes(Display(verbose=0), [loader.source for loader in self._loaders.values()])

    def metrics(self) -> dict[str, Any]:
        return self.measure(by_example=False)[0]

    def measure(self, by_example: bool) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
        """The metrics, and each set's values by example."""
        metrics: dict[str, Any] = {}
        tables = {}
        for name, unpacked in self._loaders.items():
            loader = unpacked if by_example else unpacked.packed()
            with loader.compared_with(self.run.spec):
                found = inference.evaluate(
                    self.run.core, loader, ema=self._sets[name].ema, by_example=by_example
                )
            metrics |= {f"{name}/{metric}": value for metric, value in found.metrics.items()}
            metrics |= {f"{name}/{metric}": value for metric, value in self._score_text(name).items()}
            tables[name] = found.examples
        return metrics, tables

    def _score_text(self, name: str) -> dict[str, float]:
        settings = self._generate
        if settings is None or not settings.metrics:
            return {}
        core = self.run.core
        prompts = generation.prompts_to_log(core, self._sets[name].data, settings)
        module = inference.copy_model(core, self._sets[name].ema)
        texts = generation.generate(module, prompts, settings, core.state.seed)
        return generation.score(settings, texts, prompts)


@contextlib.contextmanager
def evaluating(
    place: str, overrides: Sequence[str], which: str, devices: Devices = None
) -> Iterator[Evaluator]:
    with opened(place, overrides, which, devices) as run, _active_for_evaluation(run.job, place):
        yield Evaluator(run)


def _active_for_evaluation(job: Job, place: str) -> contextlib.AbstractContextManager[None]:
    data = job.config.data
    if not data.set_names:
        raise UsageError(
            f"{place} has no evaluation dataset. Add one to the command, for example data.eval.val=val.npz"
        )
    return job.active(("data.transform", "optimizer", "callbacks", *([] if data.split else ["data.train"])))


def evaluate(
    place: str, overrides: Sequence[str], which: str, devices: Devices, table: Path | None
) -> dict[str, Any]:
    """With a `table`, each example's values are written there."""
    with evaluating(place, overrides, which, devices) as evaluator:
        if table:
            _check_output(table, "--per-example", (".csv", ".npz"), evaluator.run.job)
        metrics, tables = evaluator.measure(by_example=table is not None)
    if table:
        _write(table, stacked(tables, label="set"))
    return metrics


def predict(
    place: str, overrides: Sequence[str], which: str, devices: Devices, inputs: str, out: Path
) -> int:
    """Returns the number of examples."""
    with opened(place, overrides, which, devices) as run:
        return _predict(run, inputs, out)


NOT_FOR_PREDICTING = ("data.train", "data.eval", "data.transform", "optimizer", "callbacks")


def _predict(run: TrainedRun, inputs: str, out: Path) -> int:
    config = run.job.config
    _check_output(out, "--out", SUFFIXES, run.job, inputs)
    data = readers.read(inputs, _reading_options(config, inputs), key="")
    with run.job.active(NOT_FOR_PREDICTING):
        function = Experiment(run.job).predict_function()
        if function is None and generation.generates_text(run.core):
            return _generate(run, data, out)
        batch_size = inference.eval_batch_size(data, config.eval.batch_size, config.data.batch_size)
        loader = inference.make_eval_loader(run.core, data, batch_size, labelled=False)
        say_notes(Display(verbose=0), [loader.source])
        with loader.compared_with(run.spec):
            outputs, ids = inference.predict(run.core, loader, function, ema=config.eval.ema)
        # What a config's own function returns is up to that function.
        classifier = None if function else find_classifier(run.core, run.spec)
    columns = name_outputs(outputs)
    classified = classifier.read(outputs) if classifier else None
    encoding = run.core.schema.encoding if run.core.schema else None
    if out.suffix.lower() in (".csv", ".jsonl"):
        columns = as_answers(columns, encoding, ids) if encoding else columns
        columns = _with_classes(columns, classified) if classified else columns
    elif out.suffix.lower() == ".npz" and classified:
        columns |= {CLASS: classified.classes, "probabilities": classified.probabilities}
    _write(out, columns)
    return len(loader.source)


def _generate(run: TrainedRun, data: Source, out: Path) -> int:
    config = run.job.config
    _check_output(out, "--out", (".csv", ".jsonl"), run.job)
    settings = config.generate or Generating()
    prompts = generation.read_prompts(run.core, data, settings)
    for note in prompts.notes:
        Display(verbose=0).warn(f"{data.label}: {note}.")
    module = inference.copy_model(run.core, config.eval.ema)
    answers = generation.generate(module, prompts, settings, run.core.state.seed)
    ids = id_column(prompts.encoding, [np.array(prompts.ids)] if prompts.ids else [])
    columns = {"prompt": np.array(prompts.texts, object), "completion": np.array(answers, object)}
    _write(out, with_columns(ids, columns))
    return len(answers)


def _with_classes(columns: dict[str, np.ndarray], classified: Classified) -> dict[str, np.ndarray]:
    added = classified.columns()
    # A class that has a name stands under the target's name already.
    if classified.classes.dtype.kind == "U":
        del added[CLASS]
    return with_columns(columns, added)


def _reading_options(config: Config, inputs: str) -> FileOptions:
    """An input that is named like the training file is written like it too."""
    train = config.data.train
    is_alike = train.path and Path(train.path).suffix.lower() == Path(inputs).suffix.lower()
    if not is_alike:
        return FileOptions()
    unusual = None if (train.options.delimiter or ",") in DELIMITERS else train.options.delimiter
    shared = train.options.model_dump(include={"format", "decimal", "date_order"})
    return FileOptions(**shared, delimiter=unusual)


@contextlib.contextmanager
def opened(place: str, overrides: Sequence[str], which: str, devices: Devices) -> Iterator[TrainedRun]:
    if any(override.startswith("warm_start") for override in overrides):
        problem = (
            "warm_start only applies at the start of training, and this command loads the run's checkpoint."
        )
        raise UsageError(f"{problem} To evaluate other weights, use Trainer.warm_start and evaluate.")
    with run_at(place, which) as (run, checkpoint):
        job = dataclasses.replace(job_from_run(run, overrides, int(checkpoint.name)), devices=devices)
        yield TrainedRun(job, run, which, checkpoint)


def fitted_to_devices(job: Job) -> Job:
    """With a mesh that its devices can form."""
    config = job.config
    sharding = config.sharding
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
