"""The trackers' settings. Their own variables and files decide everything else."""

import importlib.util
from typing import ClassVar, Literal

from pydantic import Field

from onward.extras import missing
from onward.runs.trackers.base import TrackedRun, Tracker
from onward.settings import Settings


class TrackerSettings(Settings):
    name: ClassVar[str]  # Of its block, its package and its extra.

    def check_installed(self) -> None:
        """Without importing it, which takes seconds."""
        if importlib.util.find_spec(self.name) is None:
            raise missing(self.name, self.name, "this tracker", f"log.{self.name}")

    def connect(self, run: TrackedRun) -> Tracker:
        raise NotImplementedError


class MlflowSettings(TrackerSettings):
    name = "mlflow"

    uri: str | None = Field(
        None,
        description="Such as `sqlite:///mlflow.db`. `log.mlflow: true` leaves it to MLflow.",
    )
    experiment: str | None = Field(None, description="Defaults to `MLFLOW_EXPERIMENT_NAME`, or `onward`.")

    def connect(self, run: TrackedRun) -> Tracker:
        from onward.runs.trackers.mlflow import MlflowTracker

        return MlflowTracker(run, self.uri, self.experiment)


class WandbSettings(TrackerSettings):
    name = "wandb"

    project: str | None = Field(
        None, description="Defaults to `WANDB_PROJECT`, or `onward`, as with `log.wandb: true`."
    )
    entity: str | None = Field(None, description="The user or team.")
    mode: Literal["online", "offline"] | None = Field(None, description="Defaults to `WANDB_MODE`.")

    def connect(self, run: TrackedRun) -> Tracker:
        from onward.runs.trackers.wandb import WandbTracker

        return WandbTracker(run, self.project, self.entity, self.mode)
