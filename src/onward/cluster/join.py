"""Finds the group that this process belongs to, and joins it through `jax.distributed`."""

import contextlib
import functools
import glob
import importlib.util
import os
import re
import socket
import threading
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from onward.cluster.layout import ProcessLayout
from onward.errors import OnwardError, UsageError
from onward.logs.display import Display

LOOPBACK = "127.0.0.1"
SECONDS_TO_NOTICE_DEATH = 30

_SECONDS_OF_SILENCE = 20
_FIRST_PORT, _PORTS = 20000, 10000  # Below those that the kernel hands out.


@dataclass(frozen=True)
class Seat:
    """A place in a group. On a TPU pod, JAX asks the machine for it."""

    coordinator: str | None = None
    size: int | None = None
    index: int | None = None
    on_host: tuple[int, int] = (0, 1)  # Which of how many processes that share this host's GPUs.

    @property
    def is_local(self) -> bool:
        return (self.coordinator or "").rpartition(":")[0] in (LOOPBACK, "localhost")


def find_seat(layout: ProcessLayout, environ: Mapping[str, str]) -> Seat | None:
    if layout.coordinator and layout.processes and layout.process_id is not None:
        seat = Seat(layout.coordinator, layout.processes, layout.process_id)
        on_host = (layout.process_id, layout.processes) if seat.is_local else (0, 1)
        return Seat(seat.coordinator, seat.size, seat.index, on_host) if layout.processes > 1 else None
    if layout.processes:
        if layout.processes > 1 and (tasks := find_seat(ProcessLayout(), environ)) and tasks.size:
            problem = (
                f"the scheduler has started {tasks.size} tasks, and each would start a group of its own."
            )
            raise UsageError(f"--processes: {problem} Remove it, or ask for one task.")
        return None
    # The step's, not the job's: a batch script is one process, and so is a shell that `srun --pty` opens.
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environ:
        return _slurm_seat(environ)
    if _has_tpu(environ):
        return Seat()
    if len(hosts := environ.get("SKYPILOT_NODE_IPS", "").split()) > 1:
        port = _port(environ.get("SKYPILOT_TASK_ID", ""))
        return Seat(f"{hosts[0]}:{port}", len(hosts), int(environ["SKYPILOT_NODE_RANK"]))
    return None


def _slurm_seat(environ: Mapping[str, str]) -> Seat:
    # `2(x3),1` is two tasks on each of three nodes, and then one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    # `gpu[07-09,12],big1` begins with gpu07.
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", environ["SLURM_STEP_NODELIST"]).partition(",")[0]
    port = _port(*(environ.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")))
    is_bound = "SLURM_GPUS_PER_TASK" in environ  # Each task then sees only its own.
    return Seat(
        f"{first if len(tasks) > 1 else LOOPBACK}:{port}",
        sum(tasks),
        int(environ["SLURM_PROCID"]),
        (0, 1) if is_bound else (int(environ["SLURM_LOCALID"]), tasks[int(environ["SLURM_NODEID"])]),
    )


def _port(*names: str) -> int:
    return _FIRST_PORT + zlib.crc32(" ".join(names).encode()) % _PORTS


def _has_tpu(environ: Mapping[str, str]) -> bool:
    """Judged from this machine alone: JAX's own detection asks a metadata service."""
    is_wanted = "tpu" in (environ.get("JAX_PLATFORMS") or "tpu")
    return (
        is_wanted
        and bool(glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*"))
        and bool(importlib.util.find_spec("libtpu"))
    )


def own_gpus(seat: Seat, layout: ProcessLayout, environ: Mapping[str, str]) -> list[int] | None:
    """Processes on one host divide its GPUs, or those that `--devices` lists. None is all in sight."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    count = len(glob.glob("/dev/nvidia[0-9]*")) if visible is None else len(re.findall(r"[^,]+", visible))
    gpus, (place, sharers) = (
        layout.devices if isinstance(layout.devices, list) else list(range(count)),
        seat.on_host,
    )
    each = layout.devices if isinstance(layout.devices, int) else len(gpus) // sharers
    if not count or not each:
        return None
    return gpus[place * each : (place + 1) * each] if each * sharers <= len(gpus) else None


def join(seat: Seat, layout: ProcessLayout, patience: float) -> None:
    import jax

    # That service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    address = seat.coordinator if seat.is_local else None
    if seat.index == 0 and seat.coordinator:
        _check_port(address or "", int(seat.coordinator.rpartition(":")[2]))
    where = f" at {seat.coordinator}" if seat.coordinator else ""
    notice = threading.Timer(
        _SECONDS_OF_SILENCE, Display(0).warn, [f"Waiting for the whole group to meet{where}."]
    )
    notice.daemon = True
    notice.start()
    try:
        jax.distributed.initialize(
            seat.coordinator,
            seat.size,
            seat.index,
            own_gpus(seat, layout, os.environ),
            cluster_detection_method="deactivate" if seat.coordinator else None,
            coordinator_bind_address=address,
            initialization_timeout=max(60, round(patience)),
            heartbeat_timeout_seconds=max(2, round(min(SECONDS_TO_NOTICE_DEATH, patience))),
        )
    finally:
        notice.cancel()
    if seat.is_local:
        _keep_to_loopback()


def _check_port(address: str, port: int) -> None:
    """JAX would end with a segmentation fault."""
    try:
        socket.create_server((address.rpartition(":")[0], port)).close()
    except OSError as error:
        problem = f"The coordinator can't listen on port {port}: {os.strerror(error.errno or 0)}."
        raise OnwardError(f"{problem} Choose another, or end the process that has it.") from None


def _keep_to_loopback() -> None:
    """The CPU's collectives listen on the address of the host's name, and JAX has no setting for that."""
    with contextlib.suppress(ImportError):
        import jax.extend.backend
        from jax._src.distributed import global_state
        from jax._src.xla_bridge import make_cpu_client
        from jaxlib._jax import make_gloo_tcp_collectives

        collectives = make_gloo_tcp_collectives(global_state.client, hostname=LOOPBACK)
        factory = functools.partial(make_cpu_client, collectives)
        jax.extend.backend.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def check_platform(wanted: str) -> None:
    import jax

    if (found := jax.default_backend()) != wanted:
        extra = {"gpu": "jax[cuda12]", "tpu": "jax[tpu]"}.get(wanted)
        repair = (
            f"Run it on a machine that has one, with {extra} installed."
            if extra
            else "Set JAX_PLATFORMS=cpu."
        )
        raise UsageError(
            f"it asks for a {wanted.upper()}, but JAX runs on the {found.upper()} here. {repair}", "platform"
        )
