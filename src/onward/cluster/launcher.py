"""The base of the launchers, which turn a training into a job for a scheduler."""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pydantic

from onward.checkpoint.retention import CheckpointSettings
from onward.errors import OnwardError, UsageError
from onward.runs.environment import digest
from onward.settings import Settings

_LONGEST_NAME = 48
_STANDARD_ERROR = 2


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
        extras: Those of Onward's extras that the config's trackers and model need.
        is_trial: Whether it belongs to a sweep, which finds the job again by its name.
    """

    config: str
    arguments: list[str]
    folder: Path
    root: Path
    platform: str | None
    checkpoint: CheckpointSettings
    launch_id: str
    extras: tuple[str, ...] = ()
    is_trial: bool = False

    @property
    def name(self) -> str:
        """The run's name, in the characters that every scheduler takes. A trial's name is unique."""
        words = re.findall(r"[A-Za-z0-9]+", self.folder.name)
        suffix = f"-{digest(os.fsencode(self.folder.resolve()))[:10]}" if self.is_trial else ""
        name = "-".join(words)[: _LONGEST_NAME - len(suffix)].rstrip("-") or "onward"
        return name + suffix


class Launcher(Settings):
    """An environment's `launcher` block. Keys that aren't declared are passed on to the scheduler."""

    model_config = pydantic.ConfigDict(extra="allow")

    shares_files: ClassVar[bool]  # Whether a job's run folder can be read from where it was submitted.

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

    def active_jobs(self) -> set[str]:
        """Returns the names of the user's jobs that are waiting or running.

        Raises:
            OnwardError: The scheduler didn't answer.
        """
        raise NotImplementedError


def check_installed(program: str, repair: str) -> None:
    """Raises a `UsageError` that suggests `repair`, unless `program` is on the PATH."""
    if shutil.which(program) is None:
        raise UsageError(f"`{program}` isn't on the PATH. {repair} To train on this machine, add --here.")


def ask_scheduler(command: list[str]) -> str:
    """Returns what a scheduler's command prints, or raises an `OnwardError` with that if it fails."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        said = (done.stdout + done.stderr).strip()
        raise OnwardError(f"`{shlex.join(command)}` failed with code {done.returncode}: {said}")
    return done.stdout


def run_scheduler(command: list[str], request: JobRequest, stdin: str | None = None) -> None:
    """Submits `request` with a scheduler's command, and raises an `OnwardError` if that fails."""
    output = _STANDARD_ERROR if request.is_trial else None  # A sweep's standard output is its ranking.
    code = subprocess.run(command, input=stdin, stdout=output, text=True).returncode
    if code != 0:
        raise OnwardError(f"`{command[0]}` refused the job, with code {code}. To see the job, add --dry-run.")
