"""What differs between a run's recorded settings and those that it is resumed with."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onward.errors import brief
from onward.runs.environment import digest
from onward.runs.record import Record
from onward.settings import Settings, Trait

CHECKSUM = "(checksum)"
# The settings that every score depends on.
_MEASURING = re.compile(r"data\.preprocess|(phases\.[^.]+\.)?loss\.(?!metrics|class_weight)")
_WATCHERS = ("early_stopping", "plateau")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    harmless: bool
    is_of_schedule: bool = False

    def __str__(self) -> str:
        text = f"{self.key}: {_shown(self.old)} -> {_shown(self.new)}"
        if self.key.endswith(CHECKSUM) and self.old and self.new:
            text += " (the dataset's content has changed)"
        return text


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


def with_current_checksums(
    old: Record, new: Record, recorded_then: Mapping[str, str | None]
) -> dict[str, Any]:
    """Returns the settings of a run from before format 3, with today's checksum for each unchanged dataset.

    Args:
        old: The run's record.
        new: The record of the run that is about to start.
        recorded_then: By key, the checksum that the earlier format would record for today's data.
    """
    settings = dict(old.settings)
    for key, checksum in recorded_then.items():
        path = key.removesuffix(CHECKSUM) + "path"
        if key in old.settings:
            is_unchanged = old.settings[key] == checksum
        else:  # It kept none for this kind of data, so only the path can tell.
            is_unchanged = _same(old.settings.get(path), new.settings.get(path), old, new)
        if is_unchanged and key in new.settings:
            settings[key] = new.settings[key]
    return settings


def evaluation_bases(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest for each evaluation dataset, of the settings that its scores depend on."""
    names = [key[len("eval.") : -len(".every")] for key in settings if re.fullmatch(r"eval\..+\.every", key)]
    shared = {key: value for key, value in settings.items() if _MEASURING.match(key)}
    bases = {}
    for name in names:
        prefix = f"data.eval.{name}."
        basis = shared | {key: value for key, value in settings.items() if key.startswith(prefix)}
        if prefix + CHECKSUM in basis:
            basis.pop(prefix + "path", None)
        # Files may have moved along with the run.
        basis = {
            key: os.path.basename(value) if isinstance(value, str) else value for key, value in basis.items()
        }
        examples = settings.get(f"{prefix}(examples)", math.inf)
        batches = settings.get(f"eval.{name}.batches", math.inf)
        basis["evaluated"] = min(examples, batches * settings.get(f"eval.{name}.batch_size", 1))
        basis["ema"] = settings.get(f"eval.{name}.ema")
        bases[name] = digest(json.dumps(basis, sort_keys=True).encode())[:16]
    return bases


def compare(old: Record, new: Record, declared: type[Settings]) -> list[Change]:
    """Each setting that differs between two records, and whether it leaves the weights alone."""
    # The data that early stopping or a plateau watches decides what is trained.
    watched = {rule: new.settings.get(f"{rule}.metric", "").partition("/")[0] for rule in _WATCHERS}
    watched_data = tuple(f"data.eval.{name}." for name in watched.values())
    # A plateau counts values, so it matters how often they come.
    paces = {f"eval.{watched['plateau']}.{name}" for name in ("every", "ema")}
    if watched["plateau"] == "train":
        paces = {"log.every"}

    def harmless(key: str) -> bool:
        checksum = re.sub(r"(path|split|footer|quotes)$", "", key) + CHECKSUM
        if checksum in old.settings and checksum in new.settings:
            return True  # A file is judged by its checksum, wherever it lies and however it is selected.
        if key.endswith(CHECKSUM) and (key not in old.settings or key not in new.settings):
            return True  # A dataset object has none, so there is nothing to compare.
        if key.startswith("data.eval."):
            return not key.startswith(watched_data)
        if key in paces:
            return False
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
            return [
                Change(
                    f"optimizer.lr at step {step}", before[step], after[step], stretched, is_of_schedule=True
                )
            ]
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
