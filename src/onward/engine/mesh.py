"""Which devices a trainer uses, the mesh that they form, and how each array is split over it."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from onward.engine.settings import DATA, FSDP, Sharding
from onward.errors import UsageError, brief, listing
from onward.utils.patterns import matches, no_match


def choose_devices(given: Any) -> list[Any]:
    """`given` is a number of each process's devices, or a list of devices or of their places among those."""
    local: list[Any] = jax.local_devices()
    processes = jax.process_count()
    if given is None:
        has_default = jax.config.values["jax_default_device"] is not None
        return [jax.device_put(np.int32(0)).device] if has_default else jax.devices()
    if isinstance(given, numbers.Integral) and not isinstance(given, bool) and int(given) > 0:
        if processes > 1 and given == len(local):
            return jax.devices()
        if int(given) > len(local) or processes > 1:
            raise _lacking(f"{given} are asked for", local)
        return local[: int(given)]
    listed = list(given) if isinstance(given, Sequence) else [given] * isinstance(given, jax.Device)
    if not listed or not all(isinstance(each, numbers.Integral | jax.Device) for each in listed):
        raise UsageError(f"expected a number or a list such as [0, 2], but got {brief(given)}.", "devices")
    for place in (each for each in listed if not isinstance(each, jax.Device)):
        if place not in range(len(local)):
            raise _lacking(f"device {place} is asked for, counting from 0", local)
    devices = [each if isinstance(each, jax.Device) else local[each] for each in listed]
    if len(set(devices)) < len(devices):
        raise UsageError(f"{brief(given)} names a device twice. Remove one.", "devices")
    if not set(devices) <= set(local) and set(devices) != set(jax.devices()) and processes > 1:
        raise UsageError(
            "processes that train together use all their devices. Remove the setting.", "devices"
        )
    return devices


def _lacking(wish: str, local: Sequence[Any]) -> UsageError:
    repair = "Ask for those, or remove the setting."
    if local[0].platform == "cpu":
        repair = 'To simulate more, call jax.config.update("jax_num_cpu_devices", 8) before using JAX.'
    return UsageError(
        f"{wish}, but this process has {len(local)} x {local[0].device_kind}. {repair}", "devices"
    )


def mesh_shape(settings: Sharding, count: int) -> dict[str, int] | None:
    """Each axis's size on `count` devices, if they can form the mesh."""
    sizes = dict(settings.mesh)
    if DATA not in sizes:
        sizes = {DATA: 1 if -1 in sizes.values() else -1} | sizes
    rest = count // abs(math.prod(sizes.values()))
    sizes = {name: rest if size == -1 else size for name, size in sizes.items()}
    return sizes if math.prod(sizes.values()) == count else None


def make_mesh(settings: Sharding, devices: Sequence[Any]) -> Mesh:
    if (shape := mesh_shape(settings, len(devices))) is None:
        needed = abs(math.prod(settings.mesh.values()))
        many = (
            f"{needed}"
            if settings.mesh.get(DATA, -1) > 0 and -1 not in settings.mesh.values()
            else f"a multiple of {needed}"
        )
        problem = f"{describe_mesh(settings.mesh)} takes {many} devices, but the run has {len(devices)}."
        raise UsageError(f"{problem} Change the sizes, or the number of devices.", "sharding.mesh")
    return Mesh(_arranged(list(shape.values()), devices), tuple(shape), (AxisType.Auto,) * len(shape))


def _arranged(sizes: list[int], devices: Sequence[Any]) -> np.ndarray:
    """A TPU slice's wiring has an order of its own. Elsewhere the last axis stays within a host."""
    slices = {getattr(device, "slice_index", 0) for device in devices}
    if devices[0].platform == "tpu" and len(slices) == 1 and len(devices) == jax.device_count():
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return np.array(sorted(devices, key=lambda device: device.process_index)).reshape(sizes)


def describe_mesh(shape: Mapping[str, int]) -> str:
    return "{" + listing(f"{name}: {size}" for name, size in shape.items()) + "}"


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
