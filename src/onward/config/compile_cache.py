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
_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '([\w.<>-]+)'")


def use_compile_cache() -> None:
    """Unless the user has chosen a folder, or turned the cache off."""
    import jax

    if (
        jax.config.values["jax_compilation_cache_dir"]
        or not jax.config.values["jax_enable_compilation_cache"]
    ):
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
    """For whoever reads a compiled program. A cached one may name its operations after older code."""
    import jax

    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)


def _drop_oldest(root: Path) -> None:
    held = 0
    with contextlib.suppress(FileNotFoundError):  # Another process is at it.
        entries = [(path.stat(), path) for path in root.glob("*/*")]
        for about, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            if (held := held + max(about.st_size, 2**16)) > _MOST_BYTES:  # Which also bounds their number.
                path.unlink()


def _mend_quietly(folder: Path) -> None:
    """A kill can leave half an entry, of which JAX would warn at every start, and which it never replaces."""
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *arguments: Any, **options: Any) -> None:
        if not (trouble := _TROUBLE.match(str(message))):
            return show(message, *arguments, **options)
        with contextlib.suppress(OSError):
            for entry in folder.glob(f"{trouble[2]}-*"):
                entry.unlink()
        return None

    warnings.showwarning = mend_or_show
