"""Tunes glibc, since XLA allocates scratch space at each call, and would fault in every page."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

# By the variable with which a user overrides it: the number in malloc.h, and the value.
SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),  # Larger blocks go back, or every thread would keep one.
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**30),
}
HUGE_PAGES = "glibc.malloc.hugetlb=1"
_TUNABLES, _AT_SECURE = "GLIBC_TUNABLES", 23


def restart_with_huge_pages() -> None:
    """For scratch space that is too large to be kept. glibc reads this setting only as a process starts."""
    tunables, system = os.environ.get(_TUNABLES, ""), Path("/sys/kernel/mm/transparent_hugepage/enabled")
    # Under a debugger, or called by another program, a restart would begin that program again.
    ways = [["-m", "onward", *sys.argv[1:]]] + [sys.argv] * (Path(sys.argv[0]).name == "onward")
    # A privileged process loses the variable, and would restart for ever.
    if (
        sys.orig_argv[1:] not in ways
        or "glibc.malloc" in tunables
        or not _glibc()
        or _glibc().getauxval(_AT_SECURE)
    ):
        return
    with contextlib.suppress(OSError):
        if "[madvise]" in system.read_text():  # Otherwise every program gets them, or none does.
            variables = os.environ | {_TUNABLES: ":".join(filter(None, [tunables, HUGE_PAGES]))}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def keep_freed_memory() -> None:
    if _glibc() and not re.search(r"glibc\.malloc\.(?!hugetlb)", os.environ.get(_TUNABLES, "")):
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
