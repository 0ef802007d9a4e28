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
from onward.utils.patterns import Aliases, matching, no_match

Device = Any  # Type checkers can't use `jax.Device`, which is defined in C++.
Shape = tuple[int, ...]
Split = tuple[tuple[str, ...], ...]  # For each of an array's axes, the mesh's axes that divide it.


def choose_devices(given: object) -> list[Device]:
    """Returns the devices that the setting `devices` asks for.

    Args:
        given: A number of each process's devices, a device, or a list of devices or of their indices among
            this process's. None means JAX's default device if one is set, and otherwise every device.

    Raises:
        UsageError: If `given` has another form, or asks for devices that can't be had.
    """
    local: list[Device] = jax.local_devices()
    is_distributed = jax.process_count() > 1
    if given is None:
        has_default = jax.config.values["jax_default_device"] is not None
        return [jax.device_put(np.int32(0)).device] if has_default else jax.devices()
    if isinstance(given, numbers.Integral) and not isinstance(given, bool) and int(given) > 0:
        if is_distributed and given == len(local):
            return jax.devices()
        if is_distributed or int(given) > len(local):
            raise _lacking(f"you asked for {given} devices", local)
        return local[: int(given)]
    devices = _listed_devices(given, local)
    if is_distributed and not set(devices) <= set(local) and set(devices) != set(jax.devices()):
        raise UsageError(
            "a multi-process run always uses all devices of every process. Remove the setting.", "devices"
        )
    return devices


def _listed_devices(given: object, local: Sequence[Device]) -> list[Device]:
    if isinstance(given, jax.Device):
        return [given]
    listed = list(given) if isinstance(given, Sequence) else []
    if not listed or not all(isinstance(entry, numbers.Integral | jax.Device) for entry in listed):
        raise UsageError(f"expected a number or a list such as [0, 2], but got {brief(given)}.", "devices")
    for entry in listed:
        if not isinstance(entry, jax.Device) and entry not in range(len(local)):
            raise _lacking(f"you asked for device {entry} (counting from 0)", local)
    devices = [entry if isinstance(entry, jax.Device) else local[entry] for entry in listed]
    if len(set(devices)) < len(devices):
        raise UsageError(f"{brief(given)} lists a device twice. Remove the duplicate.", "devices")
    return devices


def _lacking(request: str, local: Sequence[Device]) -> UsageError:
    problem = f"{request}, but this process has {len(local)} x {local[0].device_kind}."
    repair = "Choose among these devices, or remove the setting."
    if local[0].platform == "cpu":
        repair = (
            'To simulate more devices, call jax.config.update("jax_num_cpu_devices", 8) before using JAX.'
        )
    return UsageError(f"{problem} {repair}", "devices")


def mesh_shape(settings: Sharding, count: int) -> dict[str, int] | None:
    """Returns the size of each of the mesh's axes on `count` devices, or None if they can't form it.

    An axis of size -1 takes the devices that are left. If there is none, an unlisted data axis takes them.
    """
    sizes = dict(settings.mesh)
    if DATA not in sizes:
        data_size = 1 if -1 in sizes.values() else -1
        sizes = {DATA: data_size} | sizes
    rest = count // abs(math.prod(sizes.values()))
    sizes = {name: rest if size == -1 else size for name, size in sizes.items()}
    return sizes if math.prod(sizes.values()) == count else None


def make_mesh(settings: Sharding, devices: Sequence[Device]) -> Mesh:
    """Arranges the devices as the settings' mesh. Raises a `UsageError` if their number doesn't fit."""
    shape = mesh_shape(settings, len(devices))
    if shape is None:
        size = abs(math.prod(settings.mesh.values()))
        is_fixed = settings.mesh.get(DATA, -1) > 0 and -1 not in settings.mesh.values()
        needed = str(size) if is_fixed else f"a multiple of {size}"
        raise UsageError(
            f"the mesh {describe_mesh(settings.mesh)} needs {needed} devices, but the run has "
            f"{len(devices)}. Change the axis sizes or the number of devices.",
            "sharding.mesh",
        )
    return Mesh(_device_grid(list(shape.values()), devices), tuple(shape), (AxisType.Auto,) * len(shape))


def _device_grid(sizes: list[int], devices: Sequence[Device]) -> np.ndarray:
    # A TPU slice's wiring has an order of its own. Elsewhere the last axis stays within a host.
    slices = {getattr(device, "slice_index", 0) for device in devices}
    if devices[0].platform == "tpu" and len(slices) == 1 and len(devices) == jax.device_count():
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return np.array(sorted(devices, key=lambda device: device.process_index)).reshape(sizes)


def describe_mesh(shape: Mapping[str, int]) -> str:
    """Writes a mesh's shape as a config does: `{data: 4, model: 2}`."""
    return "{" + listing(f"{name}: {size}" for name, size in shape.items()) + "}"


@dataclass(frozen=True)
class Splits:
    """Decides how each array is split over the mesh: by the user's rules first, and then by FSDP.

    Attributes:
        settings: The rules, and whether FSDP is on.
        mesh: The size of each of the mesh's axes.
        ruled: The shape and split of each array that a rule covers, by the model's name for it.
    """

    settings: Sharding
    mesh: Mapping[str, int]
    ruled: Mapping[str, tuple[Shape, Split]] = field(default_factory=dict)

    @property
    def fsdp_axis(self) -> str | None:
        """The mesh's axis that FSDP splits arrays over, or None if it splits nothing."""
        if self.mesh.get(FSDP, 1) > 1:
            return FSDP
        if self.settings.fsdp and self.mesh[DATA] > 1:
            return DATA
        return None

    def for_model(
        self, arrays: Mapping[str, Any], aliases: Aliases | None = None, strict: bool = True
    ) -> "Splits":
        """Returns a copy that knows which rule covers which of a model's arrays.

        Args:
            arrays: The model's arrays by name.
            aliases: The further names of tied arrays.
            strict: Whether every rule must apply. Otherwise, as for a teacher, rules count where they fit.

        Raises:
            UsageError: If `strict`, and a rule has no effect or doesn't fit an array that it matches.
        """
        key = "sharding.rules"
        ruled = {}
        taken: set[str] = set()
        for pattern, axes in self.settings.rules.items():
            matched = sorted(matching(pattern, arrays, aliases))
            names = [name for name in matched if name not in taken]
            if strict and not matched:
                raise no_match(pattern, arrays, key, "array")
            if strict and not names:
                raise UsageError(
                    f"every array that {pattern!r} matches is already covered by an earlier rule, and only "
                    "the first matching rule applies. Move this rule up.",
                    key,
                )
            split = tuple(map(tuple, axes))
            for name in names:
                shape = np.shape(arrays[name])
                problem = self._misfit(shape, split)
                if not problem:
                    ruled[name] = (shape, split)
                elif strict:
                    raise UsageError(f"{pattern!r} matches {name}, of shape {shape}. {problem}", key)
            taken.update(names)
        return replace(self, ruled=ruled)

    def _misfit(self, shape: Shape, split: Split) -> str:
        """Says why an array of this shape can't be split so, or returns an empty text if it can."""
        if len(split) > len(shape):
            return (
                f"The rule has {len(split)} entries, but may have at most one for each axis. "
                "Shorten the rule, or narrow the pattern."
            )
        for length, axes in zip(shape, split, strict=False):
            if length % self.parts(axes):
                return (
                    f"An axis of length {length} can't be split evenly across {self.parts(axes)} devices. "
                    "Change the size, or shard another axis."
                )
        return ""

    def parts(self, axes: tuple[str, ...]) -> int:
        """Returns into how many parts these axes of the mesh divide an array."""
        return math.prod(self.mesh[axis] for axis in axes)

    def of(self, name: str, shape: Shape) -> Split:
        """Returns the split of an array of the model or of its optimizer."""
        split = list(self._by_rule(name, shape))
        split += [()] * (len(shape) - len(split))
        fsdp_axis = self.fsdp_axis
        if fsdp_axis and not any(fsdp_axis in axes for axes in split):
            parts = [self.parts((*axes, fsdp_axis)) for axes in split]
            divisible = [axis for axis, length in enumerate(shape) if length and length % parts[axis] == 0]
            if divisible:  # Prefer an axis that isn't split yet, and then the longest.
                best = max(divisible, key=lambda axis: (not split[axis], shape[axis]))
                split[best] += (fsdp_axis,)
        # JAX writes a result's sharding without whole axes at its end, and compares shardings by form.
        while split and not split[-1]:
            split.pop()
        return tuple(split)

    def _by_rule(self, name: str, shape: Shape) -> Split:
        # An optimizer's moment has its weight's shape, and a name that ends in its weight's.
        pieces = name.split("/")
        for start in range(len(pieces)):
            ruled_shape, split = self.ruled.get("/".join(pieces[start:]), (None, ()))
            if ruled_shape == shape:
                return split
        return ()
