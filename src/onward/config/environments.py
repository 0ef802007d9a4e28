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
from onward.config.interpolation import without_interpolation
from onward.config.loader import Draft
from onward.config.paths import absolute
from onward.config.runtime import MAX_DEVICES
from onward.errors import UsageError, suggest
from onward.settings import Count, Settings, Whole, describe

FILE_NAME = "envs.yaml"

_DeviceIndex = Annotated[int, Field(ge=0, lt=MAX_DEVICES)]
_DeviceCount = Annotated[int, Field(ge=1, le=MAX_DEVICES)]


class Environment(Settings):
    """The settings in one block of `envs.yaml`."""

    data_dir: str | None = Field(
        None,
        description="The folder or URL that relative data paths are resolved against, as with `--data-dir`.",
    )
    out_dir: str | None = Field(
        None, description="The folder in which run folders are created, in place of `runs`."
    )
    mirror_dir: str | None = Field(
        None, description="A URL to upload runs to. Each run is mirrored to a subfolder with the run's name."
    )
    platform: Literal["cpu", "gpu", "tpu"] | None = Field(
        None,
        description="The hardware to train on: `cpu`, `gpu` or `tpu`. It is an error if JAX finds a "
        "different kind.",
    )
    devices: _DeviceCount | Annotated[list[_DeviceIndex], Field(min_length=1)] | None = None
    processes: Count | None = None
    restarts: Whole | None = Field(None, ge=0)
    overrides: dict[str, Any] = Field(
        {}, description="Settings that override every config, by dotted key, such as `{optimizer.lr: 0.01}`."
    )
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
            problem = f"expected a number or a list such as [0, 2], but got {describe(value)}."
            raise UsageError(problem) from None


@dataclass(frozen=True)
class Chosen:
    """The block of `envs.yaml` that `--env` names. Its paths are relative to that file."""

    name: str
    settings: Environment
    file: Draft

    @property
    def root(self) -> Path:
        """The project's folder, which holds the file."""
        return self.file.files[0].parent

    @property
    def out_dir(self) -> Path | None:
        """The block's `out_dir`, as an absolute path."""
        return None if self.settings.out_dir is None else Path(absolute(self.settings.out_dir, self.root))

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """Adds the file and line to any `UsageError` raised within that names a key of this block."""
        with self.file.blaming():
            try:
                yield
            except UsageError as error:
                key = f"{self.name}.{error.key}" if error.key else None
                raise UsageError(error.problem, key) from None

    def apply(self, draft: Draft, run_name: str) -> None:
        """Lays this block's settings over a config, whose run is to be mirrored under `run_name`."""

        def assign(key: str, value: object, own_key: str) -> None:
            origin = self.file.origins.get(f"{self.name}.{own_key}", self.file.name)
            draft.assign(key, value, self.root, origin)

        if self.settings.data_dir is not None:
            assign("data.dir", self.settings.data_dir, "data_dir")
        if self.settings.mirror_dir:
            assign("checkpoint.mirror", f"{self.settings.mirror_dir.rstrip('/')}/{run_name}", "mirror_dir")
        for key, value in self.settings.overrides.items():
            assign(key, value, f"overrides.{key}")


def choose_environment(name: str, config: Path) -> Chosen:
    """Reads the block `name` of the nearest `envs.yaml`: beside `config`, above it, or in the working folder.

    Raises:
        UsageError: There is no such file or block, or the block has a mistake.
    """
    for folder in [*Path(os.path.abspath(config)).parents, Path.cwd()]:
        path = folder / FILE_NAME
        if path.is_file():
            break
    else:
        repair = f"Create that file, with an entry such as `{name}: {{out_dir: /scratch/runs}}`."
        raise UsageError(f"--env: there is no {FILE_NAME} beside {config} or above it. {repair}")
    shown = os.path.relpath(path)
    document = read_document(path, shown, expected="a mapping from environment names to their settings")
    blocks = {str(key): block for key, block in document.values.items()}
    if name not in blocks:
        repair = suggest(name, blocks) if blocks else "Add it."
        raise UsageError(f"--env: {shown} has no environment {name!r}. {repair}")
    origins = {key: f"{shown}, line {line}" for key, line in document.lines.items()}
    file = Draft(shown, origins=origins, files=[path])
    with file.blaming():
        settings = Environment.parse({} if blocks[name] is None else blocks[name], name)
        without_interpolation(settings.out_dir, f"{name}.out_dir", path.parent, origins.__getitem__)
        if "://" in (settings.out_dir or ""):
            raise UsageError(
                "this must be a local folder, not a URL. To upload runs to that URL, set mirror_dir.",
                f"{name}.out_dir",
            )
    return Chosen(name, settings, file)
