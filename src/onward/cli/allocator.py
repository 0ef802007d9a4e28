"""Has glibc keep freed memory. XLA allocates scratch space at each call, and would fault in every page."""

import contextlib
import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From malloc.h.


def keep_freed_memory() -> None:
    """Unless the user has a say in it. It must come before any thread starts."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if (
        is_tuned
        or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
        or platform.libc_ver()[0] != "glibc"
    ):
        return
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_ARENA_MAX, 1)  # Any but the first maps a block of over 64 MiB by itself.
