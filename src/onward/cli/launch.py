"""Starts trainings: in this process, in a group, in supervised processes, or through a scheduler."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict, Unpack

from onward.cli.common import as_argument
from onward.cli.failures import describe_failure, report
from onward.cluster.join import check_platform, find_group, join
from onward.cluster.launcher import JobRequest, Launcher
from onward.cluster.layout import ProcessLayout
from onward.cluster.pool import SWEEP_VARIABLE
from onward.cluster.skypilot import SkyPilot
from onward.cluster.slurm import Slurm
from onward.cluster.supervisor import DIVERGED, LAUNCH_VARIABLE, LOST_A_PEER, SUPERVISOR_VARIABLE, Supervisor
from onward.config.compile_cache import use_cache_only_if_shared
from onward.config.environments import Chosen
from onward.config.jobs import Job
from onward.config.runtime import prepare
from onward.errors import Interrupted, NonFiniteError, UsageError, suggest
from onward.runs.folder import RunFolder
from onward.runs.project import Destination
from onward.tools.search.pruning import MedianRule
from onward.utils.processes import end_with

if TYPE_CHECKING:
    from onward.utils.distributed import ProcessGroup

Training = tuple[Job, Destination]

_LAUNCHERS: dict[str, type[Launcher]] = {"slurm": Slurm, "skypilot": SkyPilot}
_SECONDS_TO_FAIL_TOGETHER = 5
_SECONDS_TO_END_TOGETHER = 60


class _TrainOptions(TypedDict):
    fresh: NotRequired[bool]
    accept_changes: bool
    verbose: int


def submit(
    environment: Chosen, configs: list[Path], trainings: list[Training], arguments: list[str], dry_run: bool
) -> None:
    """Gives the environment's scheduler one job for each config. All are checked before any is submitted.

    Args:
        environment: The block of `envs.yaml` that names the scheduler.
        configs: The config files.
        trainings: The job and the run folder of each of those.
        arguments: The rest of the `onward train` command, without the config and `--out`.
        dry_run: Whether to print the jobs instead.
    """
    launcher = launcher_of(environment)
    rendered = []
    with environment.blaming():
        for config, training in zip(configs, trainings, strict=True):
            request = make_request(environment, config, training, arguments)
            rendered.append((request, launcher.render(request)))
    for request, text in rendered:
        if dry_run:
            print(text)
        else:
            launcher.submit(request, text)


def launcher_of(environment: Chosen) -> Launcher:
    """Returns the scheduler that the environment's `launcher` block describes."""
    block = environment.settings.launcher or {}
    name = str(block.get("name", ""))
    with environment.blaming():
        if name not in _LAUNCHERS:
            raise UsageError(f"expected the scheduler's name. {suggest(name, _LAUNCHERS)}", "launcher.name")
        return _LAUNCHERS[name].parse(block, "launcher")


def make_request(
    environment: Chosen, config: Path, training: Training, arguments: list[str], is_trial: bool = False
) -> JobRequest:
    """Describes one training to a scheduler. The arguments are those of `submit`, for one config."""
    job, destination = training
    extras = [tracker.name for tracker in job.config.log.trackers]
    if job.config.model.pretrained:
        extras.append("transformers")
    return JobRequest(
        config=as_argument(config),
        arguments=arguments,
        folder=destination.path,
        root=environment.root,
        platform=environment.settings.platform,
        checkpoint=job.config.checkpoint,
        launch_id=uuid.uuid4().hex,
        extras=tuple(extras),
        is_trial=is_trial,
    )


def run(
    trainings: Sequence[Training],
    layout: ProcessLayout,
    command: list[str],
    environment: Chosen | None,
    pruning: MedianRule | None = None,
    **options: Unpack[_TrainOptions],
) -> int:
    """Trains each job in turn on this machine, and returns the exit code.

    Args:
        trainings: The jobs, each with its run folder.
        layout: The devices and processes that were asked for.
        command: This command without its layout's flags, for a supervisor to start its processes with.
        environment: The block of `envs.yaml` that was chosen, if any.
        pruning: The rule by which a search stops its poor trials, if these are some.
        **options: Passed to each training.
    """
    supervisor_pid = os.environ.pop(SUPERVISOR_VARIABLE, None)
    is_supervised = bool(supervisor_pid)
    launch = os.environ.pop(LAUNCH_VARIABLE, None) or uuid.uuid4().hex
    config = trainings[0][0].config
    platform = environment.settings.platform if environment else None
    environ = dict(os.environ)
    if platform == "cpu":
        environ["JAX_PLATFORMS"] = "cpu"
    spec = find_group(layout, environ)
    if any(job.config.gpu_memory != config.gpu_memory for job, _ in trainings):
        problem = "The configs set different values of gpu_memory, which applies to the whole process."
        raise UsageError(f"{problem} Train them with separate commands.")
    sweep_pid = os.environ.pop(SWEEP_VARIABLE, None)
    parent_pid = supervisor_pid or sweep_pid
    if parent_pid:
        end_with(int(parent_pid))
    if spec is None:  # In a group, the others would find the leader's lock.
        for _, destination in trainings:
            RunFolder(destination.path).check_available()
    if not is_supervised and (layout.local_processes > 1 or layout.restarts):
        return Supervisor(command, layout, launch).run()

    simulated = layout.devices
    if spec and isinstance(simulated, list):  # A host's processes divide the list among them.
        simulated = max(1, len(simulated) // spec.local_size)
    prepare(simulated, config, platform)

    def train_in(group: "ProcessGroup") -> int:
        if environment and platform:
            with environment.blaming():
                check_platform(platform)
        code = _train_each(trainings, layout, launch, group, is_supervised, pruning, options)
        return 1 if code == DIVERGED and not is_supervised else code

    from onward.cluster.membership import open_group
    from onward.utils.distributed import ALONE

    if spec is None:
        return train_in(ALONE)
    join(spec, layout, config.stall_timeout.seconds or 0)
    group = open_group(config.stall_timeout)
    use_cache_only_if_shared(group)
    return _run_as_member(train_in, group, is_supervised)


def _train_each(
    trainings: Sequence[Training],
    layout: ProcessLayout,
    launch: str,
    group: "ProcessGroup",
    is_supervised: bool,
    pruning: MedianRule | None,
    how: _TrainOptions,
) -> int:
    from onward.config.experiment import build
    from onward.tools.search.prunable import PrunableExperiment

    is_local_group = is_supervised and layout.coordinator is not None
    flags = tuple(ProcessLayout(layout.devices, layout.processes if is_local_group else None).flags())
    # A group has been given its devices as it was joined, and uses them all.
    devices = layout.devices if group.size == 1 else None
    jobs = [dataclasses.replace(job, devices=devices) for job, _ in trainings]
    for job in jobs[1:]:  # The first is checked as it starts. The others would only be hours later.
        with build(job) as experiment:
            experiment.check()
    codes = []
    for job, (_, destination) in zip(jobs, trainings, strict=True):
        where = f"In {destination.path}: " if len(jobs) > 1 else ""
        try:
            with build(job) as experiment:
                if pruning:
                    experiment = PrunableExperiment(job, pruning)
                experiment.train(dataclasses.replace(destination, launch=launch, flags=flags), group, **how)
        except NonFiniteError as error:  # One run's divergence is no reason to drop the others.
            codes.append(DIVERGED)
            if group.is_leader:
                report(error, where)
        except Exception as error:
            if isinstance(error, UsageError) or group.size > 1:  # A mistake should be mended first.
                raise
            codes.append(report(error, where))
    return min(codes, default=0)


def _run_as_member(work: Callable[["ProcessGroup"], int], group: "ProcessGroup", is_supervised: bool) -> int:
    """Does `work`, and leaves the group afterwards however that ends. Returns the exit code."""
    from onward.cluster.membership import exit_now, leave_group, write_error
    from onward.utils.distributed import describe_lost_peer, is_lost_peer

    try:
        code = work(group)
    except Interrupted as interruption:
        code = interruption.exit_code
    except BaseException as error:
        if is_lost_peer(error):
            write_error(f"Error: Process {group.index} is stopping because {describe_lost_peer(error)}.")
            exit_now(LOST_A_PEER if is_supervised else 1)
        text, code = describe_failure(error)
        if group.is_leader:
            write_error(text.rstrip())
        # An error that every process has is printed once, by the leader.
        all_have_left = leave_group(_SECONDS_TO_FAIL_TOGETHER)
        if not all_have_left and not group.is_leader:
            write_error(f"In process {group.index}: {text.rstrip()}")
        exit_now(code)
    if not leave_group(_SECONDS_TO_END_TOGETHER):
        exit_now(code)
    return code
