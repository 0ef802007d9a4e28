"""Trains from a config, through the same `fit` as a Python program."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.config import objects
from onward.config.document import dump_yaml
from onward.config.jobs import Job
from onward.config.schema import Config
from onward.config.values import map_texts, texts
from onward.data.intake import Intake
from onward.data.loader import Feed
from onward.data.readers import check_path
from onward.data.settings import Loading
from onward.data.spec import FieldSpec, Spec
from onward.engine.contract import UserFunction
from onward.logs.display import make_display
from onward.runs.destination import Destination, Project
from onward.runs.folder import RunFolder
from onward.runs.mirror.sync import has_checkpoint
from onward.runs.record import Record
from onward.train.inference import intake_of, learner_of
from onward.train.monitor import say_notes
from onward.train.plan import Plan
from onward.train.settings import FitSettings
from onward.trainer import Trainer
from onward.utils.distributed import ProcessGroup


def check(job: Job) -> None:
    """Finds what is wrong with a config's names, arguments and data, without building its model."""
    config = job.config
    with job.active():
        _check_early(job)
        objects.bind(config.model.use, config.model.arguments, "model")
        UserFunction(objects.build_function(config.loss, "loss"), "loss")
        objects.build_optimizer(config)
        parts = objects.build_training_parts(config)
        Intake(objects.build_stage(config, "preprocess"))
        transform, sets = objects.build_stage(config, "transform"), objects.build_eval_sets(config, parts)
        Plan(parts["train"], config.data, transform, sets, objects.build_callbacks(config), config)


def train(
    job: Job,
    destination: Destination,
    group: ProcessGroup,
    *,
    fresh: bool = False,
    accept_changes: bool,
    verbose: int,
) -> None:
    config, out, fork = job.config, destination.path, destination.fork
    with job.active():
        _check_early(job)
        optimizer = objects.build_optimizer(config)
        parts = objects.build_training_parts(config)
        data, eval_sets = parts["train"], objects.build_eval_sets(config, parts)
        preprocess, transform = (objects.build_stage(config, role) for role in ("preprocess", "transform"))
        # Reading a batch for its shapes would go back over data that a resumed run has used.
        is_worth_it = data.runs_user_code and not fresh
        spec = (
            _read_spec(group.from_leader(lambda: _saved_spec(fork.run if fork else out)))
            if is_worth_it
            else {}
        )
        if not spec:
            plan = Plan(data, config.data, transform, {}, [], config)
            feed = Feed(Intake(preprocess), data, config.data, plan.transform, config.seed)
            with contextlib.closing(make_display(verbose, group.is_leader)) as display:
                feed.settle(0, None, display.working)
            spec = feed.spec()
        trainer = objects.build_trainer(config, job.devices, spec, preprocess, optimizer)
        # Not on a resume, which doesn't need the source to be there any more.
        if config.warm_start and (fresh or not (fork or group.from_leader(lambda: _has_begun(out, config)))):
            trainer.warm_start(**dict(config.warm_start), verbose=verbose)
        trainer.fit(
            data,
            transform=transform,
            eval=eval_sets,
            callbacks=objects.build_callbacks(config),
            out=dataclasses.replace(destination, project=_project(job, out, spec)),
            fresh=fresh,
            accept_changes=accept_changes,
            verbose=verbose,
            **config.data.model_dump(include=set(Loading.model_fields)),
            **config.model_dump(include=set(FitSettings.model_fields)),
        )


@dataclasses.dataclass(frozen=True)
class Preview:
    """A config's trainer and batches, as they are before the first update."""

    trainer: Trainer
    plan: Plan
    feed: Feed


@contextlib.contextmanager
def previewing(job: Job) -> Iterator[Preview]:
    """It writes nothing, and leaves evaluation and callbacks out."""
    config = job.config
    with job.active(), contextlib.closing(make_display(1)) as display:
        _check_early(job)
        optimizer, data = objects.build_optimizer(config), objects.build_training_parts(config)["train"]
        preprocess, transform = (objects.build_stage(config, role) for role in ("preprocess", "transform"))
        plan, intake = Plan(data, config.data, transform, {}, [], config), Intake(preprocess)
        feed = Feed(intake, data, config.data, plan.transform, config.seed)
        feed.settle(0, None, display.working)
        display.close()
        say_notes(display, [feed.pipeline.source])
        trainer = objects.build_trainer(config, job.devices, feed.spec(), preprocess, optimizer)
        if config.warm_start:
            trainer.warm_start(**dict(config.warm_start))
        intake_of(trainer).load(intake.saved())
        learner_of(trainer).plan_for(plan.horizon)
        yield Preview(trainer, plan, feed)


def stored_spec(run: Path) -> Spec:
    """The training data's fields as a run recorded them, if it has got as far as a checkpoint."""
    return _read_spec(_saved_spec(run))


def _saved_spec(run: Path) -> dict[str, Any]:
    record = Record.read(run)
    return record.project["spec"] if record and record.project and RunFolder(run).steps() else {}


def _read_spec(saved: dict[str, Any]) -> Spec:
    return {name: FieldSpec.from_saved(field) for name, field in saved.items()}


def _has_begun(out: Path, config: Config) -> bool:
    if RunFolder(out).steps() or not config.checkpoint.mirror:
        return bool(RunFolder(out).steps())
    return has_checkpoint(config.checkpoint.mirror)


def _check_early(job: Job) -> None:
    """Finds what is quick to find, before the first slow thing is loaded."""
    config = job.config
    for key, data in {
        "train": config.data.train,
        **{f"eval.{n}": d for n, d in config.data.eval.items()},
    }.items():
        if data.path and "://" not in data.path:
            check_path(Path(data.path), f"data.{key}")
        if data.use and config.data.dir:
            _note_own_files(job, key, data.arguments, config.data.dir)
    if config.predict:
        UserFunction(objects.build_function(config.predict, "predict"), "predict")


def _note_own_files(job: Job, key: str, arguments: dict[str, Any], data_dir: str) -> None:
    """It may be a vocabulary that belongs to the project, or the sample that stands in for the real data."""
    for path, text in texts(arguments):
        if (
            path[-1] != "use"
            and Path(text).is_relative_to(job.project)
            and not Path(text).is_relative_to(data_dir)
        ):
            make_display(0).warn(
                f"data.{key} gets the project's own {text}, since {data_dir} has no such path."
            )


def _project(job: Job, out: Path, spec: Spec) -> Project:
    config, sources, code = job.config, job.sources, job.sources.with_loaded()
    values = config.resolved()
    imports = [
        folder.relative_to(sources.root)
        for folder in sources.import_folders
        if folder.is_relative_to(sources.root)
    ]
    notes = {
        "run": str(out.resolve()),
        "root": str(sources.root),
        "data_dir": config.data.dir,
        "imports": list(map(str, imports)),
        "spec": {name: field.saved() for name, field in spec.items()},
    }
    settings = {
        key: values[key] for key in ("model", "loss", "predict", "state", "context", "optimizer", "callbacks")
    }
    settings["warm_start"] = config.warm_start and config.warm_start.model_dump(exclude_defaults=True)
    settings["data"] = {
        key: values["data"][key]
        for key in ("train", "eval", "preprocess", "transform")
        if values["data"][key] is not None
    }
    settings["data"] |= (
        {"split": config.data.split.model_dump(exclude_none=True)} if config.data.split else {}
    )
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
