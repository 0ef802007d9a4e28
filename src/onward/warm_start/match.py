"""Pairs a source's arrays with a model's by name, and reports what came of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.errors import UsageError, listing
from onward.utils.patterns import no_match, select
from onward.utils.trees import is_floating
from onward.warm_start import torch_layout
from onward.warm_start.settings import WarmStart
from onward.warm_start.sources import read_source


@dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]  # In the model, and not in the source.
    skipped: list[str]
    unused: list[str]  # In the source, under its own names, and not loaded.

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.skipped)
        lines = [f"Warm start: loaded {len(self.loaded):,} of the model's {total:,} arrays."]
        rest = {"missing from the source": self.missing, "skipped": self.skipped, "unused": self.unused}
        lines += [f"  {len(names):,} {kind}: {listing(names, 6)}" for kind, names in rest.items() if names]
        return "\n".join(lines)


def match_weights(settings: WarmStart, model: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], LoadReport]:
    """The source's arrays, under the model's names and in its types."""
    source, skipped = read_source(settings), select(settings.skip, model, "warm_start.skip")
    paths, own_names = _renamed(source, settings.rename or {}), {_as_path(name): name for name in model}
    is_torch = settings.layout == "torch"
    origins: dict[str, str] = {}
    for origin, path in paths.items():
        choices = torch_layout.names_for(path) if is_torch else [path]
        name = next((own_names[choice] for choice in choices if choice in own_names), None)
        if name in origins:
            problem = f"{origins[name]!r} and {origin!r} would both be loaded into {name!r}."
            raise UsageError(f"{problem} Rename one of them to something else.", "warm_start.rename")
        if name is not None and name not in skipped:
            origins[name] = origin
    if not origins:
        problem = f"none of the source's names fits the model. It has {listing(paths.values(), 5) or 'none'}"
        repair = "Add rules under `rename`" + ("." if is_torch else ", and `layout: torch` for PyTorch's.")
        raise UsageError(f"{problem}, and the model has {listing(model, 5)}. {repair}", "warm_start")

    arrays = {name: source[origin] for name, origin in origins.items()}
    if is_torch:
        arrays = {n: torch_layout.arranged(a, origins[n], n, model[n].shape) for n, a in arrays.items()}
    _check_forms(arrays, model)
    report = LoadReport(
        loaded=sorted(arrays),
        missing=sorted(model.keys() - arrays.keys() - skipped),
        skipped=sorted(skipped),
        unused=sorted(source.keys() - origins.values()),
    )
    return {name: array.astype(model[name].dtype, copy=False) for name, array in arrays.items()}, report


def _as_path(name: str) -> str:
    return name.replace(".", "/").strip("/")


def _renamed(names: Collection[str], rules: Mapping[str, str]) -> dict[str, str]:
    """A rule's left side is a whole name or its first parts. Each sees what the ones before it made."""
    paths = {name: _as_path(name) for name in names}
    for old, new in rules.items():
        start = "(.*?)".join(map(re.escape, _as_path(old).split("*")))
        rule, pieces = re.compile(f"{start}(/.*|)" if start else "(.*)"), _as_path(new).split("*")
        matches = {name: match for name, path in paths.items() if (match := rule.fullmatch(path))}
        if not matches:
            raise no_match(old, list(paths.values()), "warm_start.rename", "name in the source")
        for name, match in matches.items():
            *stars, rest = match.groups()
            head = "".join(piece + star for piece, star in zip(pieces[:-1], stars, strict=False)) + pieces[-1]
            paths[name] = f"{head}/{rest.lstrip('/')}".strip("/")
    return paths


def _check_forms(arrays: Mapping[str, np.ndarray], model: Mapping[str, Any]) -> None:
    def form(array: Any) -> str:
        return f"{array.dtype}{list(array.shape)}"

    clashes = [
        f"{name} is {form(array)} in the source and {form(model[name])} in the model"
        for name, array in sorted(arrays.items())
        if array.shape != model[name].shape or is_floating(array) != is_floating(model[name])
    ]
    if clashes:
        repair = "Change the model to fit, or list what should stay as it was built under `skip`."
        raise UsageError(f"{listing(clashes, 3)}. {repair}", "warm_start")
