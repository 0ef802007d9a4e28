"""What is exported from: a config's untrained model, or a run's checkpoint."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from onward.config import trained
from onward.config.experiment import Experiment, Preview, build
from onward.config.jobs import Job, job_from_arguments, job_from_run
from onward.config.runtime import Devices
from onward.data.schema import Spec
from onward.errors import UsageError
from onward.optim.lora import merged
from onward.runs.folder import RunFolder, is_checkpoint
from onward.runs.locate import is_mirror, run_at
from onward.runs.record import Record
from onward.runs.weights import load_weights
from onward.train.core import TrainerCore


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
                raise UsageError(
                    f"{path} is a single checkpoint. Give its run folder instead, with --checkpoint "
                    f"{path.name}."
                )
            if not path.suffix:
                RunFolder(path).record()  # It explains what is there instead.
        if not self.is_run and self.checkpoint != "latest":
            raise UsageError(
                f"--checkpoint only applies to a run, and {self.place} isn't a run. Remove --checkpoint."
            )

    @property
    def is_run(self) -> bool:
        return is_mirror(self.place) or Record.read(Path(self.place).expanduser()) is not None

    @contextlib.contextmanager
    def training(self) -> Iterator[Preview]:
        if not self.is_run:
            with build(self._job(self.devices)) as experiment:
                yield experiment.preview()
            return
        with trained.opened(self.place, self.overrides, self.checkpoint, self.devices) as run:
            config = run.job.config.model_copy(update={"warm_start": None})
            with build(dataclasses.replace(run.job, config=config)) as experiment:
                preview = experiment.preview()
                preview.trainer.restore(run.checkpoint)
                preview.core.thaw()
                yield preview

    @contextlib.contextmanager
    def predicting(self) -> Iterator[tuple[Experiment, TrainerCore, Spec]]:
        """On one device. A run needs none of its data for this."""
        if self.is_run:
            with (
                trained.opened(self.place, self.overrides, self.checkpoint, 1) as run,
                run.job.active(trained.NOT_FOR_PREDICTING),
            ):
                yield Experiment(run.job), run.core, run.spec
            return
        job = self._job(1)
        with job.active():
            job = trained.fitted_to_devices(job)
        with build(job) as experiment:
            preview = experiment.preview()
            yield experiment, preview.core, preview.loader.spec

    def weights(self) -> dict[str, np.ndarray]:
        """A run's are read without its code, so also those of one that was begun from Python."""
        if not self.is_run:
            with self.predicting() as (_, core, _):
                return merged(jax.device_get(core.state.weights()))
        with run_at(self.place, self.checkpoint) as (run, checkpoint):
            if run.record().project is None and self.overrides in ([], ["eval.ema=true"]):
                ema = bool(self.overrides)
            else:
                ema = job_from_run(run, self.overrides).config.eval.ema
            return load_weights(checkpoint, ema=ema)

    def _job(self, devices: Devices) -> Job:
        return job_from_arguments([self.place, *self.overrides], devices)[0]
