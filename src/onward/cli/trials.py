"""Trains a sweep's trials: in this process, side by side, or through a scheduler."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.cli import launch
from onward.cli.common import as_argument, print_note, switches, with_mirror
from onward.cluster.launcher import JobRequest, Launcher
from onward.cluster.layout import ProcessLayout
from onward.cluster.pool import Pool
from onward.cluster.queue import submit_and_wait
from onward.config.environments import Chosen
from onward.config.jobs import Job, job_from_file
from onward.errors import UsageError
from onward.runs.project import Destination
from onward.tools.search.pruning import MedianRule
from onward.tools.stored_config import has_ended_with
from onward.tools.sweep import Scoring, Trial, latest_start, outcome_of
from onward.utils.processes import stdout_to_stderr


@dataclass(frozen=True)
class Prepared:
    """A trial whose config has been checked. Its `overrides` include its own mirror."""

    job: Job
    overrides: list[str]
    folder: Path

    @property
    def training(self) -> launch.Training:
        return self.job, Destination(self.folder)


@dataclass(frozen=True)
class TrialRunner:
    """How a sweep was asked to train its trials.

    Attributes:
        config: The config file.
        parent: The folder that holds the trials' run folders.
        layout: The devices and processes that were asked for.
        jobs: How many trials may train at a time, if that was given.
        environment: The block of `envs.yaml` that was chosen, if any.
        launcher: The scheduler to submit the trials to, if any.
        fresh: Whether to delete a trial's earlier run.
        accept_changes: Whether to resume a trial whose settings have changed.
        verbose: 0, 1 or 2.
    """

    config: Path
    parent: Path
    layout: ProcessLayout
    jobs: int | None
    environment: Chosen | None
    launcher: Launcher | None
    fresh: bool
    accept_changes: bool
    verbose: int

    def prepare(self, trial: Trial) -> Prepared:
        """Reads and checks a trial's config."""
        overrides = trial.overrides
        job = job_from_file(self.config, overrides, self.environment, self.parent.name)
        mirror = job.config.checkpoint.mirror
        if mirror:
            overrides = with_mirror(overrides, f"{mirror.rstrip('/')}/{trial.name}")
            job = job_from_file(self.config, overrides, self.environment, self.parent.name)
        return Prepared(job, overrides, self.parent / trial.name)

    def train(
        self, trials: Sequence[Trial], pruning: MedianRule | None, scoring: Scoring
    ) -> list[dict[str, Any]]:
        """Trains or resumes the trials until all have ended, and returns their outcomes."""
        prepared = list(map(self.prepare, trials))
        if self.launcher:
            starts = self._submit(self.launcher, prepared, pruning)
        else:
            starts = {str(each.folder): latest_start(str(each.folder)) for each in prepared}
            self._train_here(prepared, pruning)
        return [outcome_of(place, start, scoring) for place, start in starts.items()]

    def describe(self, trials: Sequence[Trial]) -> str:
        """Returns the jobs that `train` would submit, or else the commands that the trials stand for."""
        prepared = list(map(self.prepare, trials))
        if self.launcher:
            return "\n".join(self._render(self.launcher, each, None)[1] for each in prepared)
        commands = [[*self._command(each, None), *self._layouts()[0].flags()] for each in prepared]
        return "\n".join(shlex.join(["onward", *command]) for command in commands)

    def _train_here(self, prepared: Sequence[Prepared], pruning: MedianRule | None) -> None:
        layouts = self._layouts()
        if len(layouts) > 1 or self.layout.local_processes > 1 or self.layout.restarts:
            # A trial's progress can't be shown beside that of the others.
            quiet = switches(quiet=self.verbose == 1)
            commands = {str(each.folder): [*self._command(each, pruning), *quiet] for each in prepared}
            Pool(layouts, lambda folder: self._say(f"Training {folder}")).run(commands)
            return
        trainings = [each.training for each in prepared]
        with stdout_to_stderr():
            launch.run(
                trainings,
                self.layout,
                [],
                self.environment,
                pruning,
                fresh=self.fresh,
                accept_changes=self.accept_changes,
                verbose=self.verbose,
            )

    def _layouts(self) -> list[ProcessLayout]:
        """Returns a layout for each trial that trains at a time. They divide a list of devices among them."""
        jobs = self.jobs or 1
        devices = self.layout.devices
        if not isinstance(devices, list):
            return [self.layout] * jobs
        if len(devices) % jobs:
            problem = f"{len(devices)} devices can't be divided equally among {jobs} jobs."
            raise UsageError(f"--jobs: {problem} List a multiple of {jobs} in --devices, or change --jobs.")
        share = len(devices) // jobs
        shares = [devices[first : first + share] for first in range(0, len(devices), share)]
        return [dataclasses.replace(self.layout, devices=each) for each in shares]

    def _submit(
        self, launcher: Launcher, prepared: Sequence[Prepared], pruning: MedianRule | None
    ) -> dict[str, object]:
        """Returns where each run can be read, with its latest start if this command has submitted it."""
        rendered = [self._render(launcher, each, pruning) for each in prepared]
        active = launcher.active_jobs() & {request.name for request, _ in rendered}
        starts: dict[str, object] = {}
        jobs = []
        for each, (request, text) in zip(prepared, rendered, strict=True):
            place = str(each.folder if launcher.shares_files else request.checkpoint.mirror)
            starts[place] = None
            if request.name in active:
                self._say(f"Waiting for {each.folder}, which has already been submitted")
            elif self.fresh or not has_ended_with(place, each.job.config):
                starts[place] = latest_start(place)
                jobs.append((request, text))
        with stdout_to_stderr():
            submit_and_wait(
                launcher, jobs, active, self.jobs, lambda job: self._say(f"Submitting {job.folder}")
            )
        return starts

    def _render(
        self, launcher: Launcher, trial: Prepared, pruning: MedianRule | None
    ) -> tuple[JobRequest, str]:
        assert self.environment is not None
        arguments = [*self._arguments(trial, pruning), *self.layout.flags()]
        request = launch.make_request(self.environment, self.config, trial.training, arguments, is_trial=True)
        with self.environment.blaming():
            if not launcher.shares_files and not request.checkpoint.mirror:
                problem = "a sweep reads its trials' results from their mirrors, and there are none."
                raise UsageError(f"{problem} Add, for example, mirror_dir: s3://bucket/runs.", "launcher")
            return request, launcher.render(request)

    def _command(self, trial: Prepared, pruning: MedianRule | None) -> list[str]:
        return ["train", as_argument(self.config), *self._arguments(trial, pruning), f"--out={trial.folder}"]

    def _arguments(self, trial: Prepared, pruning: MedianRule | None) -> list[str]:
        """Returns the arguments of `onward train`, without the config, the folder and the layout."""
        # With `--out .`, the override `seed=0` is also the trial's folder, and would be taken for a config.
        folder = os.path.abspath(trial.folder)
        arguments = [f"{each} " if os.path.abspath(each) == folder else each for each in trial.overrides]
        arguments += switches(fresh=self.fresh, accept_changes=self.accept_changes)
        arguments += switches(quiet=self.verbose == 0, verbose=self.verbose == 2)
        if pruning:
            arguments.append(pruning.as_argument())
        if self.environment:
            arguments += [f"--env={self.environment.name}", "--here"]
        return arguments

    def _say(self, text: str) -> None:
        if self.verbose:
            print_note(text)
