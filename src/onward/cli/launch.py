"""Runs the trainings of `train` and `resume`: here, in a group, or in processes that it starts."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onward.cli.failures import describe_failure, report
from onward.cluster.join import check_platform, find_seat, join
from onward.cluster.layout import ProcessLayout
from onward.cluster.supervisor import DIVERGED, LAUNCH, LOST_A_PEER, SUPERVISOR, Supervisor
from onward.config.environments import Chosen
from onward.config.jobs import Job
from onward.config.runtime import prepare
from onward.errors import Interrupted, NonFiniteError, UsageError
from onward.runs.destination import Destination
from onward.runs.folder import RunFolder
from onward.utils.processes import end_with

if TYPE_CHECKING:
    from onward.utils.distributed import ProcessGroup

Training = tuple[Job, Destination]

_SECONDS_TO_FAIL_TOGETHER, _SECONDS_TO_END_TOGETHER = 5, 60


def new_launch() -> str:
    return uuid.uuid4().hex


def run(
    trainings: Sequence[Training],
    layout: ProcessLayout,
    command: list[str],
    environment: Chosen | None,
    **how: Any,
) -> int:
    """Returns the exit code. `command` is this one without its layout, and `how` goes to each training."""
    supervisor, launch = os.environ.pop(SUPERVISOR, None), os.environ.pop(LAUNCH, None) or new_launch()
    config, platform = trainings[0][0].config, environment.settings.platform if environment else None
    seat = find_seat(layout, os.environ | ({"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}))
    if len({job.config.gpu_memory for job, _ in trainings}) > 1:
        raise UsageError(
            "The configs differ in gpu_memory, which holds for a whole process. Train them apart."
        )
    if supervisor:
        end_with(int(supervisor))
    if seat is None:  # In a group, the others would find the leader's lock.
        for _, destination in trainings:
            RunFolder(destination.path).check_available()
    if not supervisor and (layout.local_processes > 1 or layout.restarts):
        return Supervisor(command, layout, launch).run()

    simulated = layout.devices
    if seat and isinstance(simulated, list):  # A host's processes divide the list among them.
        simulated = max(1, len(simulated) // seat.on_host[1])
    prepare(simulated, config.gpu_memory, platform)

    def train_each(group: "ProcessGroup") -> int:
        if environment and platform:
            with environment.blaming():
                check_platform(platform)
        code = _train_each(trainings, layout, launch, group, bool(supervisor), how)
        return code if supervisor or code != DIVERGED else 1

    from onward.utils.distributed import ALONE

    if seat is None:
        return train_each(ALONE)
    from onward.cluster.membership import open_group

    join(seat, layout, config.stall_timeout.seconds or 0)
    return _as_member(train_each, open_group(config.stall_timeout), bool(supervisor))


def _train_each(
    trainings: Sequence[Training],
    layout: ProcessLayout,
    launch: str,
    group: "ProcessGroup",
    is_supervised: bool,
    how: dict[str, Any],
) -> int:
    from onward.config import experiment

    is_local = is_supervised and layout.coordinator is not None
    flags = tuple(ProcessLayout(layout.devices, layout.processes if is_local else None).flags())
    # A group has been given its devices as it was joined, and uses them all.
    jobs = [
        dataclasses.replace(job, devices=layout.devices if group.size == 1 else None) for job, _ in trainings
    ]
    for job in jobs[1:]:  # The first is checked as it starts. The others would only be hours later.
        experiment.check(job)
    codes = []
    for job, (_, destination) in zip(jobs, trainings, strict=True):
        where = f"In {destination.path}: " if len(jobs) > 1 else ""
        try:
            experiment.train(job, dataclasses.replace(destination, launch=launch, flags=flags), group, **how)
        except NonFiniteError as error:  # One run's divergence is no reason to drop the others.
            codes.append(DIVERGED)
            if group.is_leader:
                report(error, where)
        except Exception as error:
            if isinstance(error, UsageError) or group.size > 1:  # A mistake wants mending.
                raise
            codes.append(report(error, where))
    return min(codes, default=0)


def _as_member(work: Callable[["ProcessGroup"], int], group: "ProcessGroup", is_supervised: bool) -> int:
    from onward.cluster.membership import leave, part, say
    from onward.utils.distributed import LOST_PEER, is_lost_peer

    try:
        code = work(group)
    except Interrupted as interruption:
        code = interruption.exit_code
    except BaseException as error:
        if is_lost_peer(error):
            if group.is_leader or not is_supervised:
                say(f"Error: Process {group.index} stops, since {LOST_PEER}.")
            leave(LOST_A_PEER if is_supervised else 1)
        text, code = describe_failure(error)
        if group.is_leader:
            say(text.rstrip())
        # An error that every process has is said once, by the leader.
        if not part(_SECONDS_TO_FAIL_TOGETHER) and not group.is_leader:
            say(f"In process {group.index}: {text.rstrip()}")
        leave(code)
    if not part(_SECONDS_TO_END_TOGETHER):
        leave(code)
    return code
