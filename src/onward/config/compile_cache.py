"""JAX's cache of compiled programs, which lets a run that starts again skip the compiler."""

import contextlib
import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

from onward.runs.environment import describe_processor
from onward.utils.files import cache_folder

_MOST_BYTES = 2**30
_LEAST_ENTRY_BYTES = 2**16  # Smaller entries count as this much, which also bounds their number.
_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.<>-]+)'")


def use_compile_cache() -> None:
    """Points JAX at Onward's cache folder, unless the user has chosen a folder or turned the cache off."""
    import jax

    options = jax.config.values
    if options["jax_compilation_cache_dir"] or not options["jax_enable_compilation_cache"]:
        return
    # Without a home to write to, it only starts more slowly.
    with contextlib.suppress(OSError, RuntimeError):
        root = cache_folder().absolute() / "compiled"
        root.mkdir(0o700, parents=True, exist_ok=True)
        _drop_oldest(root)
        # Machines may share a home, and JAX's key leaves out the cores that a program is divided among.
        folder = root / hashlib.sha256(repr(describe_processor()).encode()).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _mend_quietly(folder)


def keep_own_names() -> None:
    """Makes the names of operations part of the cache's key.

    This is for whoever reads a compiled program: a cached one may name its operations after older code.
    """
    import jax

    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)


def _drop_oldest(root: Path) -> None:
    total = 0
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        stats = {path: path.stat() for path in root.glob("*/*")}
        last_use = {path: max(stat.st_atime, stat.st_mtime) for path, stat in stats.items()}
        for path in sorted(stats, key=lambda path: last_use[path], reverse=True):
            total += max(stats[path].st_size, _LEAST_ENTRY_BYTES)
            if total > _MOST_BYTES:
                path.unlink()


def _mend_quietly(folder: Path) -> None:
    """Deletes an entry that JAX can't read or write, in place of showing JAX's warning.

    A kill can leave half an entry, of which JAX would warn at every start, and which it never replaces.
    """
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *arguments: Any, **options: Any) -> None:
        trouble = _TROUBLE.match(str(message))
        if trouble:
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{trouble[2]}-*"):
                    entry.unlink()
        else:
            show(message, *arguments, **options)

    warnings.showwarning = mend_or_show
