"""What every launcher is given, and hands to its scheduler."""

import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from onward.checkpoint.retention import CheckpointSettings
from onward.errors import OnwardError, UsageError
from onward.settings import Settings


@dataclass(frozen=True)
class Order:
    """One config's training, for a scheduler to run as often as it takes."""

    config: str
    arguments: list[str]  # The rest of the command, but for the config and the folder.
    folder: Path
    root: Path  # The project's: that of its envs.yaml.
    platform: str | None
    checkpoint: CheckpointSettings
    launch: str

    @property
    def name(self) -> str:
        """In the characters that every scheduler takes."""
        return "-".join(re.findall(r"[A-Za-z0-9]+", self.folder.name))[:48].rstrip("-") or "onward"


@dataclass(frozen=True)
class Submission:
    text: str
    submit: Callable[[], None]


class Launcher(Settings):
    """Its other keys are the scheduler's own."""

    model_config = pydantic.ConfigDict(extra="allow")

    name: str
    setup: str = pydantic.Field("", description="Shell commands to run first.")

    def passed_on(self, reserved: tuple[str, ...]) -> dict[str, Any]:
        given = dict(self.model_extra or {})
        for key in given:
            if key.replace("_", "-") in reserved:
                raise UsageError("Onward sets this itself. Remove it.", f"launcher.{key}")
        return given

    def prepare(self, order: Order) -> Submission:
        raise NotImplementedError


def check_installed(program: str, repair: str) -> None:
    if shutil.which(program) is None:
        raise UsageError(f"`{program}` isn't on the PATH. {repair} To train on this machine, add --here.")


def hand_over(command: list[str], text: str | None = None) -> None:
    if code := subprocess.run(command, input=text, text=True).returncode:
        raise OnwardError(f"`{command[0]}` refused the job, with code {code}. To see the job, add --dry-run.")
