"""Tells from a run's stored config whether a job for it would have anything to do."""

import os
from typing import Any

from onward.config.document import dump_yaml, parse_yaml
from onward.config.schema import Config
from onward.config.values import map_texts
from onward.runs.folder import RunFolder
from onward.runs.locate import is_mirror
from onward.runs.mirror.index import Mirror
from onward.tools.sweep import record_at, state_of


def has_ended_with(place: str, config: Config) -> bool:
    """Whether the run in a folder or at a mirror has finished or diverged, with the settings of `config`.

    Neither the code nor the data is compared, since they may be out of this machine's reach.
    """
    record = record_at(place)
    if record is None or state_of(record) not in ("finished", "diverged"):
        return False
    expected = dump_yaml(config.resolved())
    if not is_mirror(place):
        stored = RunFolder(place).config
        return stored.is_file() and stored.read_text() == expected
    stored_content = Mirror(place).store.read(RunFolder("").config.name)
    return stored_content is not None and _portable(stored_content.decode()) == _portable(expected)


def _portable(text: str) -> Any:
    """Returns a config without what differs on a job's own machine: its folders, and its wait for uploads."""
    values = parse_yaml(text, "config.yaml").values
    del values["checkpoint"]["mirror_wait"]
    return map_texts(lambda _, each: os.path.basename(each) if each.startswith("/") else each, values)
