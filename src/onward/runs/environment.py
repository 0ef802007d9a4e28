"""What a run's bits depend on besides its settings: library versions, hardware and the user's code."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onward.errors import listing
from onward.utils.accelerators import library_versions
from onward.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_WHERE_USED = ("equinox", "keras")


def describe_versions(device: Any) -> dict[str, str]:
    """Returns the versions of Python, of the libraries in use, and of those that compute on the device."""
    versions = {"onward": __version__, "python": platform.python_version()}
    for library in (*_LIBRARIES, *(name for name in _WHERE_USED if name in sys.modules)):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions | (library_versions(device) if device else {})


def describe_environment(
    devices: str, device: Any, code: Mapping[str, bytes], project: Path
) -> dict[str, Any]:
    return {
        "versions": describe_versions(device),
        "hardware": {
            "devices": devices,
            **describe_processor(),
            "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        },
        "code": {name: digest(content) for name, content in code.items()},
        "git_commit": _git_commit(project),
    }


def describe_processor() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"processor": _processor(), "cores": cores}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def environment_notices(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """What to tell the user about the differences between two starts of a run."""
    for group, subject in (("versions", "Library versions have"), ("hardware", "The hardware has")):
        before = old[group]
        after = new[group]
        names = [name for name in before if before[name] != after.get(name)]
        if names:
            changes = listing(f"{name} {before[name]!r} -> {after.get(name)!r}" for name in names)
            yield f"{subject} changed ({changes}). Results will agree up to rounding, not bit for bit."


def edited_code(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names of the user's files or definitions that are new or differ since an earlier start."""
    return sorted(name for name, checksum in new["code"].items() if old["code"].get(name) != checksum)


def _processor() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _git_commit(project: Path) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "HEAD"]
        result = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=5)
        return result.stdout.strip() or None
    return None
