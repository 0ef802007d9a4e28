"""Puts the state and the batches on the devices. The compiler works out what has to pass between them."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from onward.cpu.chunks import Chunk
from onward.engine.mesh import Split, Splits, choose_devices, describe_mesh, make_mesh
from onward.engine.settings import DATA, FSDP, Sharding
from onward.errors import sizes_near
from onward.utils.distributed import ALONE, world
from onward.utils.patterns import Aliases
from onward.utils.trees import KeyPath, as_raw, count_rows, from_raw, is_key

T = TypeVar("T")


class Placement:
    """Where each array goes. The rest of the engine is written as if for one device.

    Attributes:
        mesh: The devices.
        platform: The platform that programs are written for.
        group: The processes that the devices belong to.
        whole: The sharding that gives every device all of an array.
        is_plain: Whether it is one device, without a mesh that the user has named.
        is_chosen: Whether the user asked for these devices, or got them by default.
        splits_state: Whether a device holds only a part of the state.
    """

    def __init__(self, settings: Sharding, devices: Any) -> None:
        self.mesh = make_mesh(settings, choose_devices(devices))
        self.platform = jax.default_backend()
        self._is_named = settings != Sharding()
        self.is_plain = self.mesh.size == 1 and not self._is_named
        self._splits = Splits(settings, dict(self.mesh.shape))
        self._row_axes = tuple(axis for axis in (DATA, FSDP) if axis in self.mesh.shape)
        self.whole = self._sharding(())
        self._by_rows = self._sharding((self._row_axes,))
        self.group = ALONE if self.whole.is_fully_addressable else world()
        self.is_chosen = devices is not None or self._is_named or self.group.size > 1
        self._row_parts = self._splits.parts(self._row_axes)
        self.splits_state = self.mesh.size > 1 and bool(self._splits.fsdp_axis or settings.rules)

    def for_model(
        self, arrays: Mapping[str, Any], aliases: Aliases | None = None, strict: bool = True
    ) -> "Placement":
        """The same placement, with the sharding rules looked up among these arrays."""
        fitted = copy.copy(self)
        fitted._splits = self._splits.for_model(arrays, aliases, strict)
        return fitted

    def for_platform(self, platform: str) -> "Placement":
        other = copy.copy(self)
        other.platform = platform
        return other

    def describe(self) -> str:
        text = f"{self.mesh.size} x {self.mesh.devices.flat[0].device_kind}"
        if self.group.size > 1:
            text += f" in {self.group.size} processes"
        if len(self.mesh.shape) > 1:
            text += f", as {describe_mesh(self.mesh.shape)}"
        return text

    def misfit(self, batch_size: int) -> str | None:
        """Why batches of this size can't be divided among the devices, or None if they can."""
        if not batch_size % self._row_parts:
            return None
        sizes = sizes_near(batch_size, self._row_parts)
        return (
            f"A batch of {batch_size} can't be split evenly across {self._row_parts} devices. "
            f"Use a batch size of {sizes}."
        )

    def within(self, function: Callable[..., T]) -> Callable[..., T]:
        """Lets the user's code name the mesh's axes, as in `with_sharding_constraint(x, P("data"))`."""

        @functools.wraps(function)
        def wrapped(*arguments: Any) -> T:
            if not self._is_named:
                return function(*arguments)
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*arguments)

        return wrapped

    def own(self, tree: T) -> T:
        """A copy on the devices that shares no memory with `tree`, and so can be donated.

        Every array that enters the state passes through here, and comes out committed and strongly typed
        like an update's results. Otherwise the second update would compile again.
        """

        def owned(leaf: Any, sharding: jax.sharding.Sharding) -> Any:
            if not isinstance(leaf, jax.Array) or getattr(leaf, "weak_type", False):
                # The CPU uses an aligned NumPy array where it lies, even when told not to.
                leaf = np.array(leaf, copy=True if self.platform == "cpu" else None)
            # While it changes the sharding, JAX shares a buffer even when told not to.
            placed = leaf if self.is_plain else self._put(leaf, sharding)
            return jax.device_put(placed, sharding, may_alias=False)

        return self._map(owned, tree)

    def take_over(self, tree: T) -> T:
        """Like `own`, but it puts the copies into `tree`'s own dicts, one by one.

        An original that nobody else holds is then freed before the next is copied.
        """
        for group in jax.tree.leaves(tree, is_leaf=_is_group):
            for name in sorted(group):  # That is the order in which compiled programs return them.
                group.update(jax.block_until_ready(self.own({name: group.pop(name)})))
        return tree

    def adopt(self, results: T) -> T:
        """Like `own`, without a copy. It is for a program's results that share no memory with its inputs."""

        def adopted(array: Any, sharding: jax.sharding.Sharding) -> Any:
            is_in_place = getattr(array, "committed", False) and array.sharding == sharding
            return array if is_in_place else self._put(array, sharding)

        return self._map(adopted, results)

    def place(self, tree: T) -> T:
        """Puts arrays that are only read on the devices. Unlike `own`, it may share their memory."""
        return tree if self.is_plain else self._map(self._put, tree)

    def pin(self, tree: T) -> T:
        """Inside a trace, keeps each array where `own` puts it."""
        return tree if self.is_plain else self._map(jax.lax.with_sharding_constraint, tree)

    def pin_microbatches(self, parts: T) -> T:
        """Every device works on every microbatch, where a plain reshape would give each to a few."""
        if self.is_plain:
            return parts
        sharding = self._sharding(((), self._row_axes))
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda leaf: jax.lax.with_sharding_constraint(leaf, sharding) if leaf.ndim > 1 else leaf, parts
        )

    def batch(self, batch: T) -> T:
        """Divides the rows among the devices. If they don't divide, every device works on all of them."""
        if self.is_plain:  # A call takes its arguments to one CPU device more quickly by itself.
            return batch if self.platform == "cpu" else jax.device_put(batch, self.whole)
        if isinstance(batch, Chunk):
            return self._chunk(batch)  # type: ignore[return-value]
        rows = count_rows(batch)
        by_rows = self.whole if rows % self._row_parts else self._by_rows
        return jax.tree.map(  # type: ignore[no-any-return]
            lambda leaf: self._put(leaf, by_rows if np.shape(leaf)[:1] == (rows,) else self.whole), batch
        )

    def _chunk(self, chunk: Chunk) -> Chunk:
        rows = jax.tree.leaves(chunk.batches)[0].shape[1]
        by_rows = self.whole if rows % self._row_parts else self._sharding(((), self._row_axes))
        return Chunk(jax.device_put(chunk.batches, by_rows), jax.device_put(chunk.count, self.whole))

    def own_rows(self, rows: int) -> np.ndarray | None:
        """The rows of a batch that this process's devices take, or None if they take all."""
        if self.group.size == 1 or rows % self._row_parts:
            return None
        places = self._by_rows.addressable_devices_indices_map((rows,)).values()
        own = np.unique(np.concatenate([np.arange(rows)[place] for place in places]))
        return own if len(own) < rows else None

    def from_own_rows(self, batch: T, rows: int) -> T:
        """The whole batch on the devices, from the rows that each process has read."""

        def join(leaf: np.ndarray) -> Any:
            return jax.make_array_from_process_local_data(self._by_rows, leaf, (rows, *leaf.shape[1:]))

        return jax.tree.map(join, batch)  # type: ignore[no-any-return]

    def _sharding(self, split: Split) -> Any:
        if self.is_plain:
            return make_single_device_sharding(self.mesh.devices.item())
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in split)))

    def _map(self, function: Callable[[Any, Any], Any], tree: T) -> T:
        """`tree` holds flat dicts of arrays by name."""

        def apply(path: KeyPath, leaf: Any) -> Any:
            if not self.splits_state or not path or is_key(leaf):
                return function(leaf, self.whole)
            return function(leaf, self._sharding(self._splits.of(path[-1].key, np.shape(leaf))))

        return jax.tree.map_with_path(apply, tree)  # type: ignore[no-any-return]

    def _put(self, leaf: Any, sharding: jax.sharding.Sharding) -> Any:
        if self.group.size == 1 or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return jax.device_put(leaf, sharding)
        if is_key(leaf):
            return from_raw(self._put(as_raw(leaf), sharding), like=leaf)
        # `device_put` would first send the whole array to every process, to compare it.
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda place: array[place])


def _is_group(node: object) -> bool:
    """Whether it is a flat dict of arrays."""
    return isinstance(node, dict) and not any(isinstance(value, dict) for value in node.values())


def bytes_per_device(arrays: Mapping[str, jax.Array]) -> int:
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays.values())


def share_per_device(arrays: Mapping[str, jax.Array]) -> float:
    """How much of their bytes one device holds."""
    return bytes_per_device(arrays) / max(1, sum(array.nbytes for array in arrays.values()))
