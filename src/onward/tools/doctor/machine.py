"""Describes this machine and its devices, for a bug report."""

import os
import platform
import time
from typing import Any

from onward.runs.environment import describe_processor, describe_versions
from onward.utils.accelerators import unused_accelerator_notice

_VARIABLES = ("JAX_", "XLA_", "CUDA_VISIBLE_DEVICES", "NCCL_", "LIBTPU_INIT_ARGS", "TPU_ACCELERATOR_TYPE")
_SECONDS_OF_PRODUCTS = 1.0


def describe_machine() -> dict[str, Any]:
    """Returns the system, the versions and the devices. If JAX can't start, that is among the `notices`."""
    report: dict[str, Any] = {
        "system": platform.platform(),
        **describe_processor(),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "variables": {
            name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
        },
        "versions": describe_versions(device=None),
        "devices": [],
        "matmul_flops": {},
        "notices": [],
    }
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Someone may be training beside this.
    try:
        import jax

        devices = jax.local_devices()
        report["versions"] = describe_versions(devices[0])
        report["devices"] = [_describe_device(device) for device in devices]
        report["matmul_flops"] = {dtype: _matmul_flops(dtype) for dtype in ("float32", "bfloat16")}
        notice = unused_accelerator_notice()
    except Exception as error:  # A broken installation can raise anything, and is what the report is for.
        notice = f"JAX can't compute on this machine. {type(error).__name__}: {error}"
    if notice:
        report["notices"].append(notice)
    return report


def _describe_device(device: Any) -> dict[str, Any]:
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return {"platform": device.platform, "kind": device.device_kind, "memory": memory}


def _matmul_flops(dtype: str) -> float:
    """Returns the operations per second of the fastest of some large matrix products, on one device."""
    import jax
    import jax.numpy as jnp

    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    multiply = jax.jit(jnp.matmul)
    multiply(matrix, matrix).block_until_ready()
    times: list[float] = []
    while sum(times) < _SECONDS_OF_PRODUCTS:
        began = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)
