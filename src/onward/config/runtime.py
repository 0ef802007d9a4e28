"""What has to be settled for the whole process, before JAX first touches a device."""

import contextlib
import os
import re
from typing import TYPE_CHECKING

from onward.config.compile_cache import use_compile_cache
from onward.cpu.allocator import give_back_after_compiling, keep_freed_memory
from onward.errors import UsageError

if TYPE_CHECKING:
    from onward.config.schema import Config

Devices = int | list[int] | None

MAX_DEVICES = 1024  # In one process.

_SHARE = "XLA_CLIENT_MEM_FRACTION"
_OLD_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_USUAL_SHARE = 0.95  # CUDA and NCCL allocate their own memory from the rest.


def read_devices(text: str | None) -> Devices:
    """`4`, or a list such as `0,2`. One device by its place is `2,`."""
    if text is None:
        return None
    if not re.fullmatch(r"\[?\s*\d{1,9}(\s*,\s*\d{1,9})*[\s,]*\]?", text, re.ASCII) or text.strip("0 ") == "":
        raise UsageError(f"--devices: expected a number such as 4, or a list such as 0,2, but got {text!r}.")
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    if max(numbers) > MAX_DEVICES:
        raise UsageError(f"--devices: {text} is over the limit of {MAX_DEVICES:,} devices for each process.")
    return numbers if re.search(r"[,\[]", text) else numbers[0]


def write_devices(devices: int | list[int]) -> str:
    if isinstance(devices, int):
        return str(devices)
    return f"{devices[0]}," if len(devices) == 1 else ",".join(map(str, devices))


def prepare(devices: Devices, config: "Config", platform: str | None = None) -> None:
    """Sets up JAX's cache, its devices and their memory, and the allocator."""
    import jax

    use_compile_cache()
    if config.cpu_rewrites:
        keep_freed_memory()
        give_back_after_compiling()
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    _allow_gpu_memory(config.gpu_memory)
    if devices is not None:
        # Too late once the devices are in use. The trainer then says if there are too few.
        count = devices if isinstance(devices, int) else max(devices) + 1
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)
    if isinstance(devices, list) and devices[0] < jax.local_device_count():
        # Otherwise whatever isn't part of the training state would go to device 0.
        jax.config.update("jax_default_device", jax.local_devices()[devices[0]])


def _allow_gpu_memory(share: float | None) -> None:
    """By itself, JAX takes 75% of each GPU at once, and never takes more."""
    preallocates = os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false").lower() not in (
        "false",
        "0",
    )
    if share is not None:
        os.environ.pop(_OLD_SHARE, None)  # JAX refuses the older name beside the newer.
        os.environ[_SHARE] = str(share)
    elif not preallocates and _OLD_SHARE not in os.environ:
        os.environ.setdefault(_SHARE, str(_USUAL_SHARE))
