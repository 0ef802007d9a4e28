"""A config that is ready to build: from a project's files, or from what a run folder keeps."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.config.compile_cache import keep_own_names
from onward.config.environments import Chosen
from onward.config.imports import importing_from, resolve, split_reference
from onward.config.loader import Draft, read_config, read_stored_config, split_arguments
from onward.config.paths import DataPath
from onward.config.runtime import Devices, prepare
from onward.config.schema import Config
from onward.config.sources import Sources, find_sources
from onward.config.values import map_texts, references
from onward.data.settings import Loading
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError, listing
from onward.logs.display import Display
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.record import Record
from onward.runs.sources import version_for
from onward.utils.seeding import seed_globals

# These decide what a checkpoint's weights compute, along with `data.preprocess`.
_MODEL_KEYS = ("model", "loss", "phases", "state", "context", *TrainerSettings.model_fields)


@dataclass(frozen=True)
class Job:
    """A checked config, and where its code is."""

    draft: Draft
    config: Config
    project: Path  # The folder of the config file that began the run.
    sources: Sources
    devices: Devices = None

    @contextlib.contextmanager
    def active(self, unneeded: tuple[str, ...] = ()) -> Iterator[None]:
        """Imports the user's code, but for the keys in `unneeded`. Errors within name the file and line."""
        prepare(self.devices, self.config)
        # `fit` has these at the top level.
        under_data = (*Loading.model_fields, "eval", "preprocess", "transform", "split")
        with importing_from(self.sources.import_folders), self.draft.blaming(under_data), _own_jax_options():
            if self.config.log.profile:
                keep_own_names()
            # Always in one order and newly seeded, so that what a module draws is the same in every command.
            for key, reference in references(self.config.resolved()):
                if not key.startswith(unneeded):
                    seed_globals(self.config.seed)
                    resolve(reference, key)
            yield


@contextlib.contextmanager
def _own_jax_options() -> Iterator[None]:
    """One config's code may turn on float64, say, which must not reach the next config's run."""
    import jax

    before = dict(jax.config.values)
    try:
        yield
    finally:
        for name, value in before.items():
            if jax.config.values[name] != value:
                with contextlib.suppress(RuntimeError):  # A few are fixed once the devices are in use.
                    jax.config.update(name, value)


def job_from_file(
    path: Path, overrides: Sequence[str], environment: Chosen | None = None, run_name: str = ""
) -> Job:
    draft = read_config(path)
    if environment:
        environment.apply(draft, run_name)
    draft.override(overrides)
    project = Path(os.path.abspath(path)).parent  # Keeps links as the user named them.
    return Job(draft, draft.check(), project, find_sources(draft.values, [project, Path.cwd()]))


def job_from_arguments(arguments: Sequence[str], devices: Devices) -> tuple[Job, str]:
    """The job of a command that takes one config and its overrides, and the config's name."""
    config, overrides = one_config(arguments)
    return dataclasses.replace(job_from_file(config, overrides), devices=devices), run_name(config)


def one_config(arguments: Sequence[str]) -> tuple[Path, list[str]]:
    configs, overrides = split_arguments(arguments)
    if len(configs) != 1:
        given = f"got {listing(configs)}" if configs else "got none"
        raise UsageError(f"This command takes one config, but {given}. Write overrides as key=value.")
    return configs[0], overrides


def job_from_run(run: RunFolder, overrides: Sequence[str], step: int | None = None) -> Job:
    """The project's own source files are used while they are there, and the run's copy otherwise.

    With the `step` of a checkpoint, the job has the code and the model's settings that made that checkpoint.
    """
    record = run.record()
    if record.project is None:
        repair = (
            "Run the program that started it again, or load its weights with Trainer.restore or "
            "onward.load_weights."
        )
        raise UsageError(
            f"{run.path} was started from Python, so it has no config to rebuild the model from. {repair}"
        )
    here = run.path.resolve()
    notes = record.project

    def beside(path: str) -> str:
        return os.path.normpath(here / os.path.relpath(path, notes["run"]))

    def follow(path: str) -> str:
        """Where `path` is now, if it moved along with the run."""
        return beside(path) if not os.path.exists(path) and os.path.exists(beside(path)) else path

    warn = Display(verbose=0).warn
    digests = record.environment["code"]
    old_root = Path(notes["root"])
    root = Path(follow(notes["root"]))
    twin = Path(beside(notes["root"]))
    if twin != root and digests and all((twin / name).is_file() for name in digests):
        warn(f"Using the project in {root}, where the run was trained, and not the project in {twin}.")
    if not all((root / name).is_file() for name in digests):
        root = here / run.source.name
    latest_root = root
    draft = read_stored_config(run.config)
    trained_values = draft.values
    if step is not None:
        version = version_for(run, step)
        if version is not run:
            trained_values = read_stored_config(version.config).values
            _take_model_settings(draft.values, trained_values)
        copy = version.source.resolve()
        names = list(digests) if version is run else _files_below(copy)
        edited = [name for name in names if _content(copy / name) not in (None, _content(root / name))]
        if edited:
            warn(
                f"{root / edited[0]} has changed since step {step:,} was trained. Using the run's own copy "
                f"in {version.source}."
            )
            root = copy
        outside = notes.get("outside", {})
        moved_on = [path for path, known in outside.items() if _has_changed(Path(path), known)]
        if moved_on:
            warn(
                f"{listing(moved_on)} has changed since the run was trained, so the results may be wrong. "
                f"The run has no copy of code that lies outside {old_root}."
            )
        lost = _lost_files(record, step, copy)
        if lost:
            warn(
                f"The run's copy of {listing(lost)} isn't the one that step {step:,} was trained with, so "
                "the results may be wrong. Restore that file, or train the run again."
            )
    trained_references = {reference for _, reference in references(trained_values)}

    def relocate(key: object, text: str) -> str:
        home, name = split_reference(text)
        if key == "use" and isinstance(home, Path) and home.is_relative_to(old_root):
            # Code that the config gained later, such as a new evaluation dataset, isn't in an earlier copy.
            folder = root if text in trained_references else latest_root
            return f"{folder / home.relative_to(old_root)}:{name}"
        return follow(text) if text.startswith("/") else text

    draft.values = map_texts(relocate, draft.values)
    _open_to_a_new_data_dir(draft.values["data"], follow(notes["folder"]))
    draft.override(overrides)
    search = [root / folder for folder in notes["imports"]] or [root]
    if root.is_relative_to(here):  # Python's own path, as of an editable install, leads to the originals.
        search += [root / folder for folder in notes.get("loaded_from", ())]
    return Job(draft, draft.check(), Path(follow(notes["folder"])), find_sources(draft.values, search))


def _take_model_settings(values: dict[str, Any], earlier: dict[str, Any]) -> None:
    values |= {key: earlier[key] for key in _MODEL_KEYS if key in earlier}
    values["data"]["preprocess"] = earlier["data"].get("preprocess")


def _files_below(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.py"))


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _has_changed(file: Path, known_digest: str) -> bool:
    return file.is_file() and digest(file.read_bytes()) != known_digest


def _lost_files(record: Record, step: int, copy: Path) -> list[str]:
    """The files that differ from those that trained `step`. Runs of format 2 kept only their latest code."""
    starts = [start for start in record.starts if start["from_step"] < step]
    trained_with = starts[-1]["code"] if starts else {}
    return [name for name, known in trained_with.items() if _has_changed(copy / name, known)]


def _open_to_a_new_data_dir(data: dict[str, Any], project: str) -> None:
    """A stored path is absolute, and has to tell again which part of it was written."""
    folder = (data.get("dir") or project).rstrip("/") + "/"

    def mark(key: object, text: str) -> str:
        if key == "use" or not text.startswith(folder):
            return text
        return DataPath.of(text, text.removeprefix(folder))

    data |= map_texts(mark, {name: data[name] for name in ("train", "eval") if name in data})


def run_name(config: Path) -> str:
    """The config's name, or its folder's for a `config.yaml`."""
    folder = Path(os.path.abspath(config)).parent
    return folder.name if config.stem == "config" and folder.name else config.stem
