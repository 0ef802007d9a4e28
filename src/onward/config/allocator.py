"""Has glibc keep freed memory. XLA allocates scratch space at each call, and would fault in every page."""

import ctypes
import functools
import os
import platform
from typing import Any

# By the variable with which a user overrides it: the number in malloc.h, and the value.
SETTINGS = {
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**30),
    "MALLOC_TOP_PAD_": (-2, 2**26),  # Or a thread's heap, of this size, is unmapped when it empties.
}


def keep_freed_memory() -> None:
    if _glibc() and "glibc.malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        for variable in SETTINGS.keys() - os.environ.keys():
            _glibc().mallopt(*SETTINGS[variable])


@functools.cache
def give_back_after_compiling() -> None:
    """The compiler leaves many small holes, which no array fits into."""
    import jax

    def trim(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > 0.2:
            _glibc().malloc_trim(0)

    if _glibc():
        jax.monitoring.register_event_duration_secs_listener(trim)


@functools.cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
