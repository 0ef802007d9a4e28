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
_TUNABLES = "GLIBC_TUNABLES"
_AT_SECURE = 23  # With this number, `getauxval` says whether the process is privileged.
_HUGE_PAGE_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LONG_COMPILE_SECONDS = 0.2


def restart_with_huge_pages() -> None:
    """Replaces the `onward` process with one whose allocator asks for huge pages, where that helps.

    They serve scratch space that is too large to be kept. glibc reads this setting only as a process starts.
    """
    tunables = os.environ.get(_TUNABLES, "")
    # Under a debugger, or called by another program, a restart would begin that program again.
    run_as_module = sys.orig_argv[1:] == ["-m", "onward", *sys.argv[1:]]
    run_as_script = sys.orig_argv[1:] == sys.argv and Path(sys.argv[0]).name == "onward"
    if not (run_as_module or run_as_script) or "glibc.malloc" in tunables or not _glibc():
        return
    if _glibc().getauxval(_AT_SECURE):  # A privileged process loses the variable, and would restart for ever.
        return
    with contextlib.suppress(OSError):
        if "[madvise]" in _HUGE_PAGE_MODE.read_text():  # Otherwise every program gets them, or none does.
            tunables = f"{tunables}:{HUGE_PAGES}" if tunables else HUGE_PAGES
            command = [sys.executable, *sys.orig_argv[1:]]
            os.execve(sys.executable, command, os.environ | {_TUNABLES: tunables})


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse, unless the user has tuned its allocator."""
    if _glibc() and not re.search(r"glibc\.malloc\.(?!hugetlb)", os.environ.get(_TUNABLES, "")):
        for variable in SETTINGS.keys() - os.environ.keys():
            _glibc().mallopt(*SETTINGS[variable])


@functools.cache
def give_back_after_compiling() -> None:
    """From now on, returns free memory to the system after each long compilation.

    The compiler leaves many small holes, which no array fits into.
    """
    import jax

    def trim(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > _LONG_COMPILE_SECONDS:
            _glibc().malloc_trim(0)

    if _glibc():
        jax.monitoring.register_event_duration_secs_listener(trim)


@functools.cache
def _glibc() -> Any:
    """Returns the C library if it is glibc, or else None."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
