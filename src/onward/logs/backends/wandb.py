"""Weights & Biases, in a run of its own beside any that the user has open."""

import html
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import wandb
from PIL import Image

from onward.logs.backends.tracker import TrackedRun
from onward.logs.details import Detail, Details


class WandbTracker:
    """A `Tracker` for Weights & Biases. Each start of a run resumes the same run there."""

    def __init__(
        self,
        run: TrackedRun,
        project: str | None,
        entity: str | None,
        mode: Literal["online", "offline"] | None,
    ) -> None:
        project = project or os.environ.get("WANDB_PROJECT") or "onward"
        self._run = wandb.init(
            project=project,
            entity=entity,
            id=run.key,
            name=run.name,
            config=dict(run.settings),
            mode=mode,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        place = self._run.settings.mode
        if self._run.offline:  # The earlier steps then exist only as long as the first start's folder does.
            starts = Path(self._run.dir).parents[1].glob(f"offline-run-*-{run.key}*")
            place = min((start.name for start in starts), default=place)
        self.address = f"{place}/{entity or ''}/{project}/{run.key}"

    def send(self, step: int, numbers: Mapping[str, float], details: Details) -> None:
        media = {name: _as_media(each) for name, each in details.items() if each.kind != "number"}
        self._run.log({**numbers, **media}, step=step, commit=True)

    def end(self, state: str) -> None:
        self._run.finish(exit_code=0 if state == "finished" else 1)


def _as_media(detail: Detail) -> object:
    if detail.kind == "histogram":
        return wandb.Histogram(np_histogram=(detail.value["counts"], detail.edges))
    if detail.kind == "image":
        return wandb.Image(Image.open(io.BytesIO(detail.png)))
    return wandb.Html(f"<pre>{html.escape(detail.value)}</pre>", data_is_not_path=True)
