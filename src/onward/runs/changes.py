"""What differs between a run's recorded settings and those that it is resumed with."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onward.errors import brief
from onward.runs.record import Record
from onward.settings import Settings, Trait


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    harmless: bool

    def __str__(self) -> str:
        return f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"


def _shown(value: object) -> str:
    return "not set" if value is None else brief(value, 200)


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key, as they will read back from JSON. `None` is the same as not set."""
    flat = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            flat.update(flatten(dict(enumerate(value)), f"{prefix}{name}."))
        elif value is not None:
            flat[f"{prefix}{name}"] = json.loads(json.dumps(value, default=_name_of))
    return flat


def _name_of(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def shared_by_all_processes(settings: Mapping[str, Any], declared: type[Settings]) -> dict[str, Any]:
    """The settings that the processes of a group must agree on. A machine may keep its files elsewhere."""
    keys = {key for key, _ in declared.walk()}
    shared = {}
    for key, value in settings.items():
        # An argument for a reader or for the user's code has no declaration, so its value must tell.
        is_place = declared.has_trait(key, Trait.PER_MACHINE) if key in keys else _names_places(value)
        if not is_place:
            shared[key] = value
    return shared


def _names_places(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_names_places, value))
    return isinstance(value, str) and (os.path.isabs(value) or "://" in value)


def compare(old: Record, new: Record, declared: type[Settings]) -> list[Change]:
    """Each setting that differs between two records, and whether it leaves the weights alone."""
    watched = new.settings.get("early_stopping.metric", "").partition("/")[0]

    def harmless(key: str) -> bool:
        checksum = key.removesuffix("path") + "(checksum)"
        if checksum in old.settings and checksum in new.settings:
            return True  # A file is judged by its checksum, wherever it lies.
        if key.endswith(".(checksum)") and key not in old.settings and old.format == 1:
            return True  # It kept none for an .npy. Any other change of file shows in the path.
        if key.startswith("data.eval."):
            return not key.startswith(f"data.eval.{watched}.")  # Early stopping's data decides the end.
        if key == "duration":
            return new.total_steps >= old.total_steps
        return declared.has_trait(key, Trait.HARMLESS)

    changes = [
        Change(key, old.settings.get(key), new.settings.get(key), harmless(key))
        for key in old.settings | new.settings
        if not _same(old.settings.get(key), new.settings.get(key), old, new)
    ]
    # A schedule's samples say nothing new where the settings that it is built from have changed.
    explained = any(change.key.startswith("optimizer.") for change in changes)
    return changes if explained else changes + _compare_schedules(old, new)


def _compare_schedules(old: Record, new: Record) -> list[Change]:
    before = old.schedule or {}
    after = new.schedule or {}
    for step in before:
        if step in after and not math.isclose(before[step], after[step], rel_tol=1e-3, abs_tol=1e-9):
            # One that is stretched over a longer run keeps its peak, as nearly as the samples show it.
            same_peak = math.isclose(max(before.values()), max(after.values()), rel_tol=0.15)
            stretched = new.total_steps > old.total_steps and same_peak
            return [Change(f"optimizer.lr at step {step}", before[step], after[step], harmless=stretched)]
    return []


def _same(before: object, after: object, old: Record, new: Record) -> bool:
    if json.dumps(before) == json.dumps(after) or before == after:  # The first is for NaN.
        return True
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return all(_same(*pair, old, new) for pair in zip(before, after, strict=True))
    if not (old.project and new.project and isinstance(before, str) and isinstance(after, str)):
        return False
    if before.startswith("/") and after.startswith("/"):  # It may have moved with its project or its data.
        return not _ways_to(before, old.project).isdisjoint(_ways_to(after, new.project))
    # A config's text becomes an absolute path once that exists, as a cache does after the first start.
    full, written = (before, after) if before.startswith("/") else (after, before)
    return full.startswith("/") and full.endswith(os.path.normpath(f"/{written}"))


def _ways_to(path: str, project: Mapping[str, Any]) -> set[str]:
    folders = (project["folder"], project.get("data_dir"))
    return {os.path.relpath(path, folder) for folder in folders if folder}
