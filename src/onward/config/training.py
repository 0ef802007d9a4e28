"""Trains from a config, through the same `fit` as a Python program."""

from pathlib import Path
from typing import Any

import numpy as np

from onward.config import building
from onward.config.document import dump_yaml
from onward.config.jobs import Job
from onward.config.values import map_texts, texts
from onward.data.files import check_file
from onward.data.sources import FieldSpec, IndexedSource, Spec
from onward.engine.contract import UserFunction
from onward.fit_settings import FitSettings
from onward.plan import Plan
from onward.runs.destination import Destination, Fork, Project
from onward.runs.folder import RunFolder
from onward.runs.record import Record


def check(job: Job) -> None:
    """Finds what is wrong with a config's names, arguments and data, without building its model."""
    config = job.config
    with job.active():
        _check_early(job)
        building.bind(config.model.use, config.model.arguments, "model")
        UserFunction(building.build_function(config.loss, "loss"), "loss")
        building.build_optimizer(config)
        train = building.build_data(config.data.train, "data.train", config.seed)
        Plan(
            train,
            config.data.batch_size,
            building.build_eval_sets(config),
            building.build_callbacks(config),
            config,
        )


def train(
    job: Job, out: Path, *, fork: Fork | None = None, fresh: bool = False, accept_changes: bool, verbose: int
) -> None:
    config = job.config
    with job.active():
        _check_early(job)
        optimizer = building.build_optimizer(config)
        data = building.build_data(config.data.train, "data.train", config.seed)
        eval_sets = building.build_eval_sets(config)
        # Reading an example for its shape would go back over data that a resumed run has used.
        resumes_indexed = isinstance(data, IndexedSource) and not fresh
        spec = (resumes_indexed and stored_spec(fork.run if fork else out)) or data.spec(config.seed)
        trainer = building.build_trainer(config, spec, optimizer)
        trainer.fit(
            data,
            batch_size=config.data.batch_size,
            eval=eval_sets,
            callbacks=building.build_callbacks(config),
            out=Destination(out, _project(job, out, spec), fork),
            fresh=fresh,
            accept_changes=accept_changes,
            verbose=verbose,
            **config.model_dump(include=set(FitSettings.model_fields)),
        )


def stored_spec(run: Path) -> Spec:
    """The training data's fields as a run recorded them, if it has got as far as a checkpoint."""
    record = Record.read(run)
    stored = record.project["spec"] if record and record.project and RunFolder(run).steps() else {}
    return {name: FieldSpec(tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in stored.items()}


def _check_early(job: Job) -> None:
    """Finds what is quick to find, before the first slow thing is loaded."""
    config = job.config
    for key, data in {
        "train": config.data.train,
        **{f"eval.{n}": d for n, d in config.data.eval.items()},
    }.items():
        if data.file:
            check_file(data.file, f"data.{key}")
    if config.predict:
        UserFunction(building.build_function(config.predict, "predict"), "predict")


def _project(job: Job, out: Path, spec: Spec) -> Project:
    values, sources, code = job.config.resolved(), job.sources, job.sources.with_loaded()
    imports = [
        folder.relative_to(sources.root)
        for folder in sources.import_folders
        if folder.is_relative_to(sources.root)
    ]
    notes = {
        "run": str(out.resolve()),
        "root": str(sources.root),
        "imports": list(map(str, imports)),
        "spec": {name: [field.shape, str(field.dtype)] for name, field in spec.items()},
    }
    settings = {
        key: values[key] for key in ("model", "loss", "predict", "state", "context", "optimizer", "callbacks")
    }
    settings["data"] = {key: values["data"][key] for key in ("train", "eval")}
    # A record takes null for "not set", but an argument of null overrides the code's default.
    settings = {
        key: block if key == "optimizer" else block and _spell_nulls(block) for key, block in settings.items()
    }
    paths = [Path(text) for _, text in texts(values) if text.startswith("/")]
    inputs = [*job.draft.files, *(sources.root / name for name in code), *paths]
    # Code is compared by its name and its text, wherever its file lies.
    settings = map_texts(lambda key, text: text.rpartition("/")[2] if key == "use" else text, settings)
    return Project(job.project, dump_yaml(values), settings, code, inputs, notes)


def _spell_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _spell_nulls(item) for name, item in value.items()}
    return "null" if value is None else value
