"""What an experiment tracker must do, and each tracker's settings."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field

from onward.logs.details import Details
from onward.settings import Settings, Trait
from onward.utils.extras import missing


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about a run."""

    key: str  # The same at each start of a run. A fork has another, and so has a run after --fresh.
    name: str
    settings: Mapping[str, Any]


class Tracker(Protocol):
    """Making one connects it. Any call may fail or hang, and all come from one thread."""

    address: str  # Of the tracked run. If it changes, the whole log is sent again.

    def send(self, step: int, numbers: Mapping[str, float], details: Details) -> None:
        """Steps come once each, in order."""

    def end(self, state: str) -> None:
        """The run is `finished`, `interrupted` or `failed`."""


class TrackerSettings(Settings):
    """A tracker's own variables and files decide everything that these settings don't."""

    name: ClassVar[str]  # Of its block, its package and its extra.

    def check_installed(self) -> None:
        """Raises a `UsageError` if the package is missing. It imports nothing, since that takes seconds."""
        if importlib.util.find_spec(self.name) is None:
            raise missing(self.name, self.name, "this tracker", f"log.{self.name}")

    def connect(self, run: TrackedRun) -> Tracker:
        raise NotImplementedError


class MlflowSettings(TrackerSettings):
    name = "mlflow"

    uri: Annotated[str | None, Trait.PER_MACHINE] = Field(
        None,
        description="The MLflow tracking URI, such as `sqlite:///mlflow.db`. `log.mlflow: true` logs to "
        "MLflow's default URI.",
    )
    experiment: str | None = Field(
        None,
        description="The name of the MLflow experiment. Defaults to the environment variable "
        "`MLFLOW_EXPERIMENT_NAME`, or else `onward`.",
    )

    def connect(self, run: TrackedRun) -> Tracker:
        from onward.logs.backends.mlflow import MlflowTracker

        return MlflowTracker(run, self.uri, self.experiment)


class WandbSettings(TrackerSettings):
    name = "wandb"

    project: str | None = Field(
        None,
        description="The Weights & Biases project. Defaults to the environment variable `WANDB_PROJECT`, or "
        "else `onward`. `log.wandb: true` turns on logging with the defaults.",
    )
    entity: str | None = Field(None, description="The Weights & Biases user or team that owns the project.")
    mode: Literal["online", "offline"] | None = Field(
        None,
        description="Whether Weights & Biases runs `online` or `offline`. Defaults to the environment "
        "variable `WANDB_MODE`.",
    )

    def connect(self, run: TrackedRun) -> Tracker:
        from onward.logs.backends.wandb import WandbTracker

        return WandbTracker(run, self.project, self.entity, self.mode)
