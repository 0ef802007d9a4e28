"""JAX's cache of compiled programs, which lets a run that starts again skip the compiler."""

import contextlib
import hashlib
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import CheckpointError
from onward.runs.environment import describe_processor
from onward.utils.files import cache_folder, discard

if TYPE_CHECKING:
    from onward.utils.distributed import ProcessGroup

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
        # With XLA's own cache, the kernels that a GPU runs would depend on what had been compiled before.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        _mend_quietly(folder)


def use_cache_only_if_shared(group: "ProcessGroup") -> None:
    """Turns the cache off for a group of GPUs, unless all of its processes have the same one.

    JAX writes entries from process 0 alone. With a cache of its own, that process would skip a compilation
    in which the others wait for its part of the autotuning.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    from onward.utils.mailbox import Mailbox

    if jax.default_backend() != "gpu":
        return
    folders = group.gather(jax.config.values["jax_compilation_cache_dir"])
    if all(folders) and all("://" in folder for folder in folders):
        return
    mailbox = None
    if all(folders):
        with contextlib.suppress(CheckpointError):
            mailbox = Mailbox.open(Path(folders[group.index]), group)
    if mailbox is None:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif group.is_leader:
        mailbox.close()


def keep_own_names() -> None:
    """Makes the names of operations part of the cache's key.

    This is for whoever reads a compiled program: a cached one may name its operations after older code.
    """
    import jax

    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)


def _drop_oldest(root: Path) -> None:
    stats = {}
    for path in root.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
            stats[path] = path.stat()
    last_use = {path: max(stat.st_atime, stat.st_mtime) for path, stat in stats.items()}
    total = 0
    for path in sorted(stats, key=lambda path: last_use[path], reverse=True):
        total += max(stats[path].st_size, _LEAST_ENTRY_BYTES)
        if total > _MOST_BYTES:
            with contextlib.suppress(OSError):  # One entry that stays is no reason to do without the cache.
                discard(path)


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
