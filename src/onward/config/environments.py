"""`envs.yaml`: where a project's configs run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from onward.config.document import read_document
from onward.config.loader import Draft
from onward.config.paths import absolute
from onward.config.runtime import MAX_DEVICES
from onward.errors import UsageError, suggest
from onward.settings import Count, Settings, Whole, describe

FILE_NAME = "envs.yaml"

_Place = Annotated[int, Field(ge=0, lt=MAX_DEVICES)]


class Environment(Settings):
    data_dir: str | None = Field(None, description="The same as `--data-dir`.")
    out_dir: str | None = Field(None, description="Where run folders go, in place of `runs`.")
    mirror_dir: str | None = Field(
        None, description="A URL below which each run is mirrored, under its name."
    )
    platform: Literal["cpu", "gpu", "tpu"] | None = Field(None, description="Any other is an error.")
    devices: (
        Annotated[int, Field(ge=1, le=MAX_DEVICES)] | Annotated[list[_Place], Field(min_length=1)] | None
    ) = None
    processes: Count | None = None
    restarts: Whole | None = Field(None, ge=0)
    overrides: dict[str, Any] = Field({}, description="Settings by dotted key, laid over each config.")
    launcher: dict[str, Any] | None = None

    @pydantic.field_validator("launcher", mode="before")
    @classmethod
    def _name_as_block(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @pydantic.field_validator("devices", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, check: pydantic.ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value)
        except pydantic.ValidationError:
            raise UsageError(
                f"expected a number or a list such as [0, 2], but got {describe(value)}."
            ) from None


@dataclass(frozen=True)
class Chosen:
    """One block of the file. Its paths are relative to the file."""

    name: str
    settings: Environment
    file: Draft

    @property
    def root(self) -> Path:
        return self.file.files[0].parent

    @property
    def out_dir(self) -> Path | None:
        return None if self.settings.out_dir is None else Path(absolute(self.settings.out_dir, self.root))

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        with self.file.blaming():
            try:
                yield
            except UsageError as error:
                raise UsageError(error.problem, error.key and f"{self.name}.{error.key}") from None

    def apply(self, draft: Draft, run_name: str) -> None:
        own = {"data_dir": ("data.dir", self.settings.data_dir)}
        if folder := self.settings.mirror_dir:
            own["mirror_dir"] = "checkpoint.mirror", f"{folder.rstrip('/')}/{run_name}"
        given = {name: pair for name, pair in own.items() if pair[1] is not None}
        given |= {f"overrides.{key}": (key, value) for key, value in self.settings.overrides.items()}
        for name, (key, value) in given.items():
            draft.assign(key, value, self.root, self.file.origins.get(f"{self.name}.{name}", self.file.name))


def choose_environment(name: str, config: Path) -> Chosen:
    """From the nearest file: beside the config, above it, or in the working folder."""
    folders = [*Path(os.path.abspath(config)).parents, Path.cwd()]
    path = next((folder / FILE_NAME for folder in folders if (folder / FILE_NAME).is_file()), None)
    if path is None:
        repair = f"Write one with a block such as `{name}: {{out_dir: /scratch/runs}}`."
        raise UsageError(f"--env: there is no {FILE_NAME} beside {config} or above it. {repair}")
    shown = os.path.relpath(path)
    document = read_document(path, shown)
    blocks = {} if document.values is None else document.values
    if not isinstance(blocks, dict):
        raise UsageError(f"{shown}: expected a block for each environment, but got {describe(blocks)}.")
    blocks = {str(key): block for key, block in blocks.items()}
    if name not in blocks:
        raise UsageError(
            f"--env: {shown} has no environment {name!r}. {suggest(name, blocks) if blocks else 'Add it.'}"
        )
    file = Draft(
        shown, origins={key: f"{shown}, line {n}" for key, n in document.lines.items()}, files=[path]
    )
    with file.blaming():
        settings = Environment.parse({} if blocks[name] is None else blocks[name], name)
        if "://" in (settings.out_dir or ""):
            raise UsageError("runs train in a local folder. Give the URL as mirror_dir.", f"{name}.out_dir")
    return Chosen(name, settings, file)
