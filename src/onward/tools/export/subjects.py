"""What is exported from: a config's untrained model, or a run's checkpoint."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from onward.config import trained
from onward.config.experiment import Preview, previewing, stored_spec
from onward.config.jobs import Job, job_from_arguments, job_from_run
from onward.config.runtime import Devices
from onward.data.spec import Spec
from onward.errors import UsageError
from onward.runs.folder import RunFolder, is_checkpoint
from onward.runs.locate import is_mirror, run_at
from onward.runs.record import Record
from onward.runs.weights import load_weights
from onward.train.inference import learner_of
from onward.trainer import Trainer


@dataclass(frozen=True)
class Subject:
    place: str
    overrides: list[str]
    checkpoint: str
    devices: Devices

    def __post_init__(self) -> None:
        path = Path(self.place).expanduser()
        if not self.is_run and not path.is_file() and not (path / "config.yaml").is_file():
            if is_checkpoint(path):
                raise UsageError(f"{path} is one checkpoint. Give its run, and --checkpoint {path.name}.")
            if not path.suffix:
                RunFolder(path).record()  # It explains what is there instead.
        if not self.is_run and self.checkpoint != "latest":
            raise UsageError(f"--checkpoint applies to a run, and {self.place} isn't one. Remove it.")

    @property
    def is_run(self) -> bool:
        return is_mirror(self.place) or Record.read(Path(self.place).expanduser()) is not None

    @contextlib.contextmanager
    def training(self) -> Iterator[Preview]:
        if not self.is_run:
            with previewing(self._job(self.devices)) as preview:
                yield preview
            return
        with trained.opened(self.place, self.overrides, self.checkpoint, self.devices) as found:
            job = dataclasses.replace(
                found.job, config=found.job.config.model_copy(update={"warm_start": None})
            )
            with previewing(job) as preview:
                preview.trainer.restore(found.checkpoint)
                yield preview

    @contextlib.contextmanager
    def predicting(self) -> Iterator[tuple[Job, Trainer, Spec]]:
        """On one device. A run needs none of its data for this."""
        if self.is_run:
            with (
                trained.opened(self.place, self.overrides, self.checkpoint, 1) as found,
                found.job.active(trained.NOT_FOR_PREDICTING),
            ):
                yield found.job, found.trainer(), stored_spec(found.run.path)
            return
        with (job := self._job(1)).active():
            job = trained.fitted_to_devices(job)
        with previewing(job) as preview:
            yield job, preview.trainer, preview.feed.spec()

    def weights(self) -> dict[str, np.ndarray]:
        """A run's are read without its code, so also those of one that was begun from Python."""
        if not self.is_run:
            with self.predicting() as (_, trainer, _):
                return dict(jax.device_get(learner_of(trainer).weights()))
        with run_at(self.place, self.checkpoint) as (run, checkpoint):
            if run.record().project is None and self.overrides in ([], ["eval.ema=true"]):
                ema = bool(self.overrides)
            else:
                ema = job_from_run(run, self.overrides, exact_code=False).config.eval.ema
            return load_weights(checkpoint, ema=ema)

    def _job(self, devices: Devices) -> Job:
        return job_from_arguments([self.place, *self.overrides], devices)[0]
