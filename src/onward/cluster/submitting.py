"""Turns an environment's `launcher` block into a job for its scheduler."""

from onward.cluster.launcher import Launcher, Order, Submission
from onward.cluster.skypilot import SkyPilot
from onward.cluster.slurm import Slurm
from onward.config.environments import Chosen
from onward.errors import UsageError, suggest

_LAUNCHERS: dict[str, type[Launcher]] = {"slurm": Slurm, "skypilot": SkyPilot}


def prepare(environment: Chosen, order: Order) -> Submission:
    block = environment.settings.launcher or {}
    with environment.blaming():
        if (name := str(block.get("name", ""))) not in _LAUNCHERS:
            raise UsageError(f"expected the scheduler's name. {suggest(name, _LAUNCHERS)}", "launcher.name")
        return _LAUNCHERS[name].parse(block, "launcher").prepare(order)
