"""What a run folder keeps of the config that began it."""

from pathlib import Path
from typing import Any

from onward.config.document import dump_yaml
from onward.config.jobs import Job
from onward.config.schema import Config
from onward.config.values import map_texts, texts
from onward.data.schema import Spec
from onward.data.settings import Loading
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.project import Destination, Project
from onward.runs.record import Record
from onward.train.settings import RunSettings


def make_project(job: Job, destination: Destination, spec: Spec) -> Project:
    sources = job.sources
    code, loaded_from, outside = sources.loaded()
    values = job.config.resolved()
    folders = [folder for folder in sources.import_folders if folder.is_relative_to(sources.root)]
    notes = {
        "run": str(destination.path.resolve()),
        "root": str(sources.root),
        "data_dir": job.config.data.dir,
        "imports": [str(folder.relative_to(sources.root)) for folder in folders],
        "loaded_from": loaded_from,
        "outside": {path: digest(content) for path, content in outside.items()},
        "spec": {name: field.to_json() for name, field in spec.items()},
    }
    paths = [Path(text) for _, text in texts(values) if text.startswith("/")]
    inputs = [*job.draft.files, *(sources.root / name for name in code), *paths]
    settings = _unseen_by_fit(job.config)
    return Project(job.project, destination, dump_yaml(values), Config, settings, code, inputs, notes)


def saved_spec(run: Path) -> dict[str, Any]:
    """The training data's fields as a run recorded them, if it has got as far as a checkpoint."""
    record = Record.read(run)
    if record and record.project and RunFolder(run).steps():
        return dict(record.project["spec"])
    return {}


def _unseen_by_fit(config: Config) -> dict[str, Any]:
    """The settings that reach `fit` only as built objects, whose arguments it can't see."""
    values = config.resolved()
    own = [key for key in config.recorded() if key not in RunSettings.model_fields]
    settings = {key: values[key] for key in [*own, "callbacks"]}
    data = config.data.recorded()
    settings["data"] = {
        key: data[key] for key in data if key not in Loading.model_fields and data[key] is not None
    }
    if config.data.split:
        settings["data"]["split"] = config.data.split.model_dump(exclude_none=True)
    if config.warm_start:
        settings["warm_start"] = config.warm_start.model_dump(exclude_defaults=True)
    # A record takes null for "not set", but an argument of null overrides the code's default.
    settings |= {key: _spell_nulls(block) for key, block in settings.items() if block and key != "optimizer"}
    # Code is compared by its name and its text, wherever its file lies.
    return dict(map_texts(lambda key, text: text.rpartition("/")[2] if key == "use" else text, settings))


def _spell_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {name: _spell_nulls(item) for name, item in value.items()}
    return "null" if value is None else value
