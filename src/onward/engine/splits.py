"""Which axes of which arrays are split over which axes of the mesh."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onward.engine.settings import DATA, FSDP, Sharding
from onward.errors import UsageError
from onward.patterns import matches, no_match

Shape = tuple[int, ...]
Split = tuple[tuple[str, ...], ...]  # For each of an array's axes, the mesh's axes that divide it.


@dataclass(frozen=True)
class Splits:
    settings: Sharding
    mesh: Mapping[str, int]
    ruled: Mapping[str, tuple[Shape, Split]] = field(default_factory=dict)  # By the model's names.

    @property
    def fsdp_axis(self) -> str | None:
        axis = FSDP if self.mesh.get(FSDP, 1) > 1 else DATA if self.settings.fsdp else None
        return axis if axis and self.mesh[axis] > 1 else None

    def for_model(self, arrays: Mapping[str, Any], strict: bool = True) -> "Splits":
        """Looks the rules up. Without `strict`, as for a teacher, they count only where they fit."""
        ruled, taken = {}, set[str]()
        for pattern, axes in self.settings.rules.items():
            names = [name for name in arrays if matches(pattern, name)]
            if strict and not names:
                raise no_match(pattern, arrays, "sharding.rules", "array")
            if strict and taken.issuperset(names):
                problem = (
                    f"earlier rules take every array that {pattern!r} matches, and the first one counts."
                )
                raise UsageError(f"{problem} Move it up.", "sharding.rules")
            for name in (name for name in names if name not in taken):
                shape = np.shape(arrays[name])
                if not (problem := self._misfit(shape, tuple(map(tuple, axes)))):
                    ruled[name] = shape, tuple(map(tuple, axes))
                elif strict:
                    raise UsageError(
                        f"{pattern!r} matches {name}, of shape {shape}. {problem}", "sharding.rules"
                    )
            taken.update(names)
        return replace(self, ruled=ruled)

    def _misfit(self, shape: Shape, split: Split) -> str:
        if len(split) > len(shape):
            return f"The rule has {len(split)} entries, one for each axis. Narrow the pattern."
        for length, axes in zip(shape, split, strict=False):
            if length % (parts := self.parts(axes)):
                return (
                    f"{length} doesn't divide among {parts} devices. Change the size, or split another axis."
                )
        return ""

    def parts(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def of(self, name: str, shape: Shape) -> Split:
        """An optimizer's moment has its weight's shape, and a name that ends in its weight's."""
        parts = name.split("/")
        owners = (self.ruled.get("/".join(parts[start:])) for start in range(len(parts)))
        ruled = next((owner[1] for owner in owners if owner and owner[0] == shape), ())
        split = [*ruled, *[()] * (len(shape) - len(ruled))]
        if (axis := self.fsdp_axis) and not any(axis in axes for axes in split):
            free = [
                i for i, length in enumerate(shape) if length and not length % self.parts((*split[i], axis))
            ]
            if free:
                split[max(free, key=lambda i: (not split[i], shape[i]))] += (axis,)
        while split and not split[-1]:  # JAX writes a result's sharding without them, and compares by form.
            split.pop()
        return tuple(split)
