"""A run's copy of the code and the config that trained it.

`source/` and `config.yaml` are those that the run last trained with. Before a change to either could give
other results, both are copied to `earlier/<step>/`, for the checkpoints up to that step.
"""

import shutil
from collections.abc import Mapping

from onward.runs.folder import RunFolder
from onward.utils.files import appearing, remove_atomically, sync_tree, write_atomically


def version_for(run: RunFolder, step: int) -> RunFolder:
    """Returns the folder whose `source` and `config` made the checkpoint of `step`."""
    later = [last for last in _earlier_steps(run) if last >= step]
    return RunFolder(run.earlier / str(min(later))) if later else run


def is_edited(run: RunFolder, sources: Mapping[str, bytes]) -> bool:
    """Tells whether any of these files differs from the run's copy of it."""
    copies = {name: run.source / name for name in sources}
    return any(copy.is_file() and copy.read_bytes() != sources[name] for name, copy in copies.items())


def write_sources(run: RunFolder, sources: Mapping[str, bytes]) -> None:
    """Replaces the run's copy of these files."""
    for name, content in sources.items():
        (run.source / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(run.source / name, content)


def set_aside(run: RunFolder, step: int, into: RunFolder) -> None:
    """Keeps the version that made `run`'s checkpoint of `step` as an earlier version of the run `into`."""
    version = version_for(run, step)
    kept = into.earlier / str(step)
    if kept.exists() or not version.config.is_file():
        return
    into.earlier.mkdir(exist_ok=True)
    with appearing(kept) as scratch:
        copy = RunFolder(scratch)
        scratch.mkdir()
        shutil.copyfile(version.config, copy.config)
        if version.source.is_dir():
            shutil.copytree(version.source, copy.source)
        sync_tree(scratch)


def rewind(run: RunFolder, step: int) -> None:
    """Forgets the versions of the steps after `step`, which a run that resumes from there trains again."""
    undone = [last for last in _earlier_steps(run) if last > step]
    if undone:
        set_aside(run, step, run)
    for last in undone:
        remove_atomically(run.earlier / str(last))


def _earlier_steps(run: RunFolder) -> list[int]:
    return [int(path.name) for path in run.earlier.glob("*") if path.name.isdecimal()]
