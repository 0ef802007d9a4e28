"""The base of the launchers, which turn a training into a job for a scheduler."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from onward.checkpoint.retention import CheckpointSettings
from onward.errors import OnwardError, UsageError
from onward.settings import Settings

_LONGEST_NAME = 48


@dataclass(frozen=True)
class JobRequest:
    """One config's training, for a scheduler to run as often as it takes.

    Attributes:
        config: The config's path, as an argument of `onward train`.
        arguments: The rest of that command, without the config and `--out`.
        folder: The run folder.
        root: The project's folder, which is the one that holds its `envs.yaml`.
        platform: `cpu`, `gpu` or `tpu`, if the environment names one.
        checkpoint: The config's checkpoint settings.
        launch_id: Is the same at every start of this job, and differs from any other job's.
    """

    config: str
    arguments: list[str]
    folder: Path
    root: Path
    platform: str | None
    checkpoint: CheckpointSettings
    launch_id: str

    @property
    def name(self) -> str:
        """The run's name, in the characters that every scheduler takes."""
        words = re.findall(r"[A-Za-z0-9]+", self.folder.name)
        return "-".join(words)[:_LONGEST_NAME].rstrip("-") or "onward"


class Launcher(Settings):
    """An environment's `launcher` block. Keys that aren't declared are passed on to the scheduler."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str
    setup: str = pydantic.Field(
        "", description="Shell commands that the job runs before training, such as `module load cuda`."
    )

    def scheduler_options(self, reserved: tuple[str, ...]) -> dict[str, Any]:
        """Returns the keys that are passed on, and refuses those in `reserved`, which Onward sets."""
        options = dict(self.model_extra or {})
        for key in options:
            if key.replace("_", "-") in reserved:
                raise UsageError("Onward sets this option itself. Remove it.", f"launcher.{key}")
        return options

    def render(self, request: JobRequest) -> str:
        """Checks the job, and returns it as the text that the scheduler reads. It writes nothing."""
        raise NotImplementedError

    def submit(self, request: JobRequest, text: str) -> None:
        """Gives the scheduler the `text` that `render` returned."""
        raise NotImplementedError


def check_installed(program: str, repair: str) -> None:
    """Raises a `UsageError` that suggests `repair`, unless `program` is on the PATH."""
    if shutil.which(program) is None:
        raise UsageError(f"`{program}` isn't on the PATH. {repair} To train on this machine, add --here.")


def run_scheduler(command: list[str], stdin: str | None = None) -> None:
    """Runs a scheduler's command, and raises an `OnwardError` if it fails."""
    code = subprocess.run(command, input=stdin, text=True).returncode
    if code != 0:
        raise OnwardError(f"`{command[0]}` refused the job, with code {code}. To see the job, add --dry-run.")
