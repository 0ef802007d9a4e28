"""Finds the group that this process belongs to, and joins it through `jax.distributed`."""

import dataclasses
import functools
import glob
import importlib.util
import os
import re
import socket
import threading
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from onward.cluster.layout import ProcessLayout
from onward.errors import OnwardError, UsageError
from onward.logs.display import Display
from onward.utils.accelerators import EXTRAS, has_tpu_chips

LOOPBACK = "127.0.0.1"
SECONDS_TO_NOTICE_DEATH = 30

_SECONDS_BEFORE_NOTICE = 20
_PORTS = range(20000, 30000)  # These lie below the ports that the kernel hands out.


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """Where a group of processes meets, and which of them this one is.

    Attributes:
        coordinator: The `HOST:PORT` of process 0. On a TPU pod this, `size` and `index` are None, because
            JAX asks the machine for them.
        size: How many processes the group has.
        index: This process's rank among them.
        local_index: Its rank among the processes that share this host's GPUs.
        local_size: How many those are.
    """

    coordinator: str | None = None
    size: int | None = None
    index: int | None = None
    local_index: int = 0
    local_size: int = 1

    @property
    def is_local(self) -> bool:
        """Whether the whole group is on this machine."""
        return (self.coordinator or "").rpartition(":")[0] in (LOOPBACK, "localhost")


def find_group(layout: ProcessLayout, environ: Mapping[str, str]) -> GroupSpec | None:
    """Returns the group that the flags or a scheduler's variables put this process in, or None.

    Raises:
        UsageError: `--processes` would start a group from each of a scheduler's tasks.
    """
    if not layout.processes:
        return _detect_group(environ)
    if layout.processes == 1:
        return None
    if layout.coordinator and layout.process_id is not None:
        spec = GroupSpec(layout.coordinator, layout.processes, layout.process_id)
        if spec.is_local:
            return dataclasses.replace(spec, local_index=layout.process_id, local_size=layout.processes)
        return spec
    tasks = _detect_group(environ)
    if tasks and tasks.size:
        problem = (
            f"the scheduler has already started {tasks.size} tasks, and each would start processes of its "
            "own."
        )
        raise UsageError(f"--processes: {problem} Remove --processes, or ask the scheduler for one task.")
    return None


def _detect_group(environ: Mapping[str, str]) -> GroupSpec | None:
    # Count the step's tasks, not the job's: a batch script is one process, and so is an `srun --pty` shell.
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environ:
        return _slurm_group(environ)
    if _may_be_tpu_pod(environ):
        return GroupSpec()
    hosts = environ.get("SKYPILOT_NODE_IPS", "").split()
    if len(hosts) > 1:
        port = _port_for(environ.get("SKYPILOT_TASK_ID", ""))
        return GroupSpec(f"{hosts[0]}:{port}", len(hosts), int(environ["SKYPILOT_NODE_RANK"]))
    return None


def _slurm_group(environ: Mapping[str, str]) -> GroupSpec:
    # `2(x3),1` is two tasks on each of three nodes, and then one.
    tasks_by_node: list[int] = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"]):
        tasks_by_node += [int(count)] * int(repeats or 1)
    # `gpu[07-09,12],big1` begins with gpu07.
    first_node = re.sub(r"\[(\d+)[^]]*\]", r"\1", environ["SLURM_STEP_NODELIST"]).partition(",")[0]
    host = first_node if len(tasks_by_node) > 1 else LOOPBACK
    start = " ".join(environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))
    spec = GroupSpec(f"{host}:{_port_for(start)}", sum(tasks_by_node), int(environ["SLURM_PROCID"]))
    if "SLURM_GPUS_PER_TASK" in environ:  # Each task then sees only its own GPUs.
        return spec
    local_size = tasks_by_node[int(environ["SLURM_NODEID"])]
    return dataclasses.replace(spec, local_index=int(environ["SLURM_LOCALID"]), local_size=local_size)


def _port_for(name: str) -> int:
    return _PORTS[zlib.crc32(name.encode()) % len(_PORTS)]


def _may_be_tpu_pod(environ: Mapping[str, str]) -> bool:
    if "tpu" not in (environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if not has_tpu_chips() or not importlib.util.find_spec("libtpu"):
        return False
    hosts = environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES")
    if hosts is None:  # JAX then asks Google Cloud, unless that is forbidden.
        return "TPU_SKIP_MDS_QUERY" not in environ
    # Kaggle and Colab name one host, such as `local`, which JAX would wait for in vain.
    return "," in hosts or int(environ.get("MEGASCALE_NUM_SLICES") or 1) > 1


def own_gpus(spec: GroupSpec, layout: ProcessLayout, environ: Mapping[str, str]) -> list[int] | None:
    """Returns this process's share of the host's GPUs, or of those in `--devices`. None means all of them."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    count = len(glob.glob("/dev/nvidia[0-9]*")) if visible is None else len(re.findall(r"[^,]+", visible))
    gpus = layout.devices if isinstance(layout.devices, list) else list(range(count))
    share = layout.devices if isinstance(layout.devices, int) else len(gpus) // spec.local_size
    if count == 0 or share == 0 or share * spec.local_size > len(gpus):
        return None
    first = spec.local_index * share
    return gpus[first : first + share]


def join(spec: GroupSpec, layout: ProcessLayout, stall_seconds: float) -> None:
    """Connects this process to its group, and waits until all the others have connected.

    Args:
        spec: The group. If it is all on this machine, it listens on loopback only.
        layout: The devices that were asked for.
        stall_seconds: The config's `stall_timeout`, from which JAX's own timeouts follow.

    Raises:
        OnwardError: The coordinator's port is taken, or this JAX can't be kept to loopback.
    """
    import jax

    if spec.is_local:
        _import_jax_internals()  # If they are gone, fail before anything listens.
    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    if spec.index == 0 and spec.coordinator:
        host, _, port = spec.coordinator.rpartition(":")
        _check_port(host if spec.is_local else "", int(port))
    where = f" at {spec.coordinator}" if spec.coordinator else ""
    message = f"Waiting for all processes to connect{where}."
    notice = threading.Timer(_SECONDS_BEFORE_NOTICE, Display(verbose=0).warn, [message])
    notice.daemon = True
    notice.start()
    try:
        jax.distributed.initialize(
            spec.coordinator,
            spec.size,
            spec.index,
            own_gpus(spec, layout, os.environ),
            cluster_detection_method="deactivate" if spec.coordinator else None,
            coordinator_bind_address=spec.coordinator if spec.is_local else None,
            initialization_timeout=max(60, round(stall_seconds)),
            heartbeat_timeout_seconds=max(2, round(min(SECONDS_TO_NOTICE_DEATH, stall_seconds))),
        )
    finally:
        notice.cancel()
    if spec.is_local:
        _keep_to_loopback()


def _check_port(host: str, port: int) -> None:
    """Explains a port that can't be listened on, where JAX would end with a segmentation fault."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        problem = f"The coordinator can't listen on port {port}: {os.strerror(error.errno or 0)}."
        raise OnwardError(f"{problem} Choose another port, or stop the process that is using it.") from None


def _keep_to_loopback() -> None:
    """Makes the CPU's collectives listen on loopback only.

    They would listen on the address of the host's name, and JAX has no setting for that.
    """
    from jax.extend.backend import register_backend_factory

    global_state, make_cpu_client, make_collectives = _import_jax_internals()
    collectives = make_collectives(global_state.client, hostname=LOOPBACK)
    factory = functools.partial(make_cpu_client, collectives)
    register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def _import_jax_internals() -> tuple[Any, Callable[..., Any], Callable[..., Any]]:
    """Returns the private names of JAX's that `_keep_to_loopback` needs."""
    try:
        from jax._src.distributed import global_state
        from jax._src.xla_bridge import make_cpu_client
        from jaxlib._jax import make_gloo_tcp_collectives
    except ImportError as error:
        raise UsageError(
            "A multi-process run on one machine must listen on the loopback interface only, but the "
            f"installed JAX lacks a private API that Onward needs for that: {error}. Install an older JAX "
            "or a newer Onward, or train in one process with --devices N."
        ) from None
    return global_state, make_cpu_client, make_gloo_tcp_collectives


def check_platform(wanted: str) -> None:
    """Raises a `UsageError` unless JAX runs on `wanted`, which is `cpu`, `gpu` or `tpu`."""
    import jax

    found = jax.default_backend()
    if found == wanted:
        return
    problem = (
        f"the environment requires a {wanted.upper()}, but JAX is using the {found.upper()} on this machine."
    )
    repair = "Set JAX_PLATFORMS=cpu."
    if wanted in EXTRAS:
        repair = f"Train on a machine that has one, and install Onward with its `{EXTRAS[wanted]}` extra."
    raise UsageError(f"{problem} {repair}", "platform")
