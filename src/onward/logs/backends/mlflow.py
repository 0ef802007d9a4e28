"""MLflow, through its client, which leaves the user's own active run alone."""

import io
import os
import re
import time
import zlib
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from PIL import Image

from onward.logs.backends.tracker import TrackedRun
from onward.logs.details import Details

_TAG = "onward_run"
_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED", "running": "KILLED"}
_LONGEST_KEY = 240
_LONGEST_VALUE = 6000


class MlflowTracker:
    """A `Tracker` for MLflow. Each start of a run finds the same MLflow run again by a tag."""

    def __init__(self, run: TrackedRun, uri: str | None, experiment: str | None) -> None:
        client = MlflowClient(uri)
        self._client = client
        name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "onward"
        known = client.get_experiment_by_name(name)
        experiment_id = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment_id], f"tags.{_TAG} = '{run.key}'", max_results=1)
        if earlier:
            tracked = earlier[0]
        else:
            tracked = client.create_run(experiment_id, tags={_TAG: run.key}, run_name=run.name)
        self.address = tracked.info.run_id
        client.update_run(self.address, status="RUNNING")
        # MLflow never changes a parameter. `settings.json` has the current ones.
        params = {_key(key): str(value)[:_LONGEST_VALUE] for key, value in run.settings.items()}
        new = [Param(key, value) for key, value in params.items() if key not in tracked.data.params]
        client.log_batch(self.address, params=new)
        client.log_dict(self.address, dict(run.settings), "settings.json")

    def send(self, step: int, numbers: Mapping[str, float], details: Details) -> None:
        for name, detail in details.items():
            file = f"{_key(name)}/{step:09d}"
            if detail.kind == "text":
                self._client.log_text(self.address, detail.value, f"{file}.txt")
            elif detail.kind == "image":
                self._client.log_image(self.address, Image.open(io.BytesIO(detail.png)), f"{file}.png")
        milliseconds = int(time.time() * 1000)
        metrics = [Metric(_key(name), value, milliseconds, step) for name, value in numbers.items()]
        self._client.log_batch(self.address, metrics)

    def end(self, state: str) -> None:
        self._client.set_terminated(self.address, _STATUS[state])


def _key(name: str) -> str:
    """Respells a name in the characters that MLflow takes, and as a path that can't leave its folder.

    A name that had to change gets a checksum, so that no two names become one.
    """
    parts = re.sub(r"[^\w./ -]", "_", name[:_LONGEST_KEY]).split("/")
    key = "/".join(part.strip(".") or "_" for part in parts)
    return key if key == name else f"{key}-{zlib.crc32(name.encode()):08x}"
