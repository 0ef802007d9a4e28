"""What Onward knows about GPUs and TPUs, and about the one that this machine has."""

import contextlib
import glob
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from onward.utils.extras import install_advice

# By a pattern for JAX's `device_kind`: the maker's figure for dense 16-bit matrix products, in TFLOP/s.
# The first that matches counts. A TPU v2, v3 or 7x has two devices on each chip.
_PEAK_TERAFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL|H200 NVL": 835,
    "H100|H200|GH200|H800": 989,
    "A100|A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10G": 70,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "RTX 5090": 210,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "TPU7x": 1153,
    "TPU v6 lite|TPU v6e": 918,
    "TPU v5 lite|TPU v5e": 197,
    "TPU v5p?": 459,
    "TPU v4": 275,
    "TPU v3": 61,
    "TPU v2": 23,
}

# By platform: the libraries that compute on it, each with a pattern for the package that brings it.
_LIBRARIES = {
    "gpu": {
        "cuda": r"nvidia-cuda-runtime(-cu\d+)?",
        "cublas": r"nvidia-cublas(-cu\d+)?",
        "cudnn": r"nvidia-cudnn(-cu\d+)?",
        "nccl": r"nvidia-nccl(-cu\d+)?",
    },
    "tpu": {"libtpu": r"libtpu(-nightly)?"},
}
_NVIDIA_DRIVER = Path("/sys/module/nvidia/version")
EXTRAS = {"gpu": "cuda", "tpu": "tpu"}  # Onward's extra for each platform, and JAX's of the same name.


def peak_flops(device_kind: str) -> float | None:
    """Returns the most operations per second that such a device can do, if it is a known one."""
    if "MIG" in device_kind:  # It is a part of a GPU.
        return None
    for pattern, teraflops in _PEAK_TERAFLOPS.items():
        if re.search(rf"\b({pattern})\b", device_kind):
            return teraflops * 1e12
    return None


def library_versions(device: Any) -> dict[str, str]:
    """Returns the versions of the libraries that compute on a GPU or a TPU. A CPU has none."""
    if device.platform not in _LIBRARIES:
        return {}
    # It also tells the version of a CUDA that pip didn't install.
    versions = {"backend": " ".join(device.client.platform_version.split())}
    installed = {each.name.lower().replace("_", "-"): each for each in importlib.metadata.distributions()}
    for library, pattern in _LIBRARIES[device.platform].items():
        # PyTorch may have brought the same library for another version of CUDA.
        found = sorted(installed[name].version for name in installed if re.fullmatch(pattern, name))
        if found:
            versions[library] = " and ".join(found)
    with contextlib.suppress(OSError):
        versions["driver"] = _NVIDIA_DRIVER.read_text().strip()
    return versions


def has_tpu_chips() -> bool:
    """Looks at this machine alone, because JAX's own detection asks a metadata service."""
    return bool(glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*"))


def unused_accelerator_notice() -> str | None:
    """Returns what to tell a user whose JAX computes on the CPU, on a machine that has an accelerator."""
    import jax

    is_wanted = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    if is_wanted or jax.default_backend() != "cpu":
        return None
    if _has_nvidia_gpu():
        found, extra, plugin = "an NVIDIA GPU", EXTRAS["gpu"], r"jax[-_]cuda\d+[-_]plugin"
    elif glob.glob("/dev/accel[0-9]*") or os.environ.get("TPU_ACCELERATOR_TYPE"):
        found, extra, plugin = "a TPU", EXTRAS["tpu"], _LIBRARIES["tpu"]["libtpu"]
    else:
        return None
    repair = install_advice(extra)
    if any(re.fullmatch(plugin, each.name) for each in importlib.metadata.distributions()):
        repair = (
            "JAX's plugin for it is installed but didn't start. Check the driver, and JAX's own warnings."
        )
    return (
        f"This machine has {found}, but JAX can't use it, so Onward runs on the CPU. {repair} "
        "To use the CPU on purpose, set JAX_PLATFORMS=cpu."
    )


def _has_nvidia_gpu() -> bool:
    if glob.glob("/dev/nvidia[0-9]*"):
        return True
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # WSL has no such device files.
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
        return listed.returncode == 0 and b"GPU" in listed.stdout
    return False
