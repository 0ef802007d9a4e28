"""A config that is ready to build: from a project's files, or from what a run folder keeps."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onward.config.anchoring import split_reference
from onward.config.importing import importing_from
from onward.config.reading import Draft, read_config
from onward.config.schema import Config
from onward.config.sources import Sources, find_sources
from onward.config.values import map_texts
from onward.errors import UsageError
from onward.runs.environment import digest
from onward.runs.folder import RunFolder


@dataclass(frozen=True)
class Job:
    draft: Draft
    config: Config
    project: Path  # The folder of the config file that began the run.
    sources: Sources
    notices: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within this, the user's code can be imported, and errors name the file and line."""
        # `fit` has these two at the top level.
        with (
            importing_from(self.sources.import_folders),
            self.draft.blaming(under_data=("batch_size", "eval")),
        ):
            yield


def job_from_file(path: Path, overrides: Sequence[str]) -> Job:
    draft = read_config(path)
    draft.override(overrides)
    project = Path(os.path.abspath(path)).parent  # Keeps links as the user named them.
    return Job(draft, draft.check(), project, find_sources(draft.values, [project, Path.cwd()]))


def job_from_run(run: RunFolder, overrides: Sequence[str], exact_code: bool) -> Job:
    """The project's own source files are used while they are there, and the run's copy otherwise.

    With `exact_code`, the copy is also used if they have been edited since the run last trained.
    """
    record = run.record()
    if record.project is None:
        repair = "Run the program that began it, or read it with Trainer.restore or onward.load_weights."
        raise UsageError(
            f"{run.path} was begun from Python, so it has no config to rebuild it from. {repair}"
        )
    here, notes = run.path.resolve(), record.project

    def follow(path: str) -> str:
        """Where `path` is now, if it moved along with the run."""
        moved = os.path.normpath(here / os.path.relpath(path, notes["run"]))
        return moved if not os.path.exists(path) and os.path.exists(moved) else path

    old_root, digests, notices = Path(notes["root"]), record.environment["code"], []
    root = Path(follow(notes["root"]))
    if not all((root / name).is_file() for name in digests):
        root = here / run.source.name
    elif exact_code and (
        edited := [n for n, known in digests.items() if digest((root / n).read_bytes()) != known]
    ):
        notices.append(
            f"{root / edited[0]} has changed since it was trained with. Using the copy in {run.source}."
        )
        root = here / run.source.name

    def relocate(key: object, text: str) -> str:
        home, name = split_reference(text)
        if key == "use" and isinstance(home, Path) and home.is_relative_to(old_root):
            return f"{root / home.relative_to(old_root)}:{name}"
        return follow(text) if text.startswith("/") else text

    draft = read_config(run.config)
    draft.values = map_texts(relocate, draft.values)
    draft.override(overrides)
    search = [root / folder for folder in notes["imports"]] or [root]
    return Job(
        draft, draft.check(), Path(follow(notes["folder"])), find_sources(draft.values, search), notices
    )


def run_name(config: Path) -> str:
    """The config's name, or its folder's for a `config.yaml`."""
    folder = Path(os.path.abspath(config)).parent
    return folder.name if config.stem == "config" and folder.name else config.stem
