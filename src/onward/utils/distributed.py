"""The processes that train together, and what their hosts tell each other.

Every process must make the same calls in the same order, from one thread. Messages travel as arrays, so
they need nothing but JAX, and they are JSON: nothing that arrives is unpickled.
"""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from onward import errors
from onward.errors import OnwardError, UsageError, brief

LOST_PEER = "another process of the multi-process run failed or was killed"

_PIECE = 2**26  # This many bytes are sent at once, which is all the memory that sending takes on a device.
_SHORTEST_MESSAGE = 1024
# XLA's errors begin with a status code, which tells them from those of the user's own connections.
_LOST_PEER_SIGNS = re.compile(r"(?s)^[A-Z_]+: .*(Gloo|NCCL|[Cc]oordination|Connection (reset|closed))")


class ProcessGroup:
    """`size` processes, of which this one has the rank `index`. Process 0 is the leader."""

    def __init__(self, size: int = 1, index: int = 0) -> None:
        self.size = size
        self.index = index
        self.is_leader = index == 0
        self._in_step_depth = 0
        self._last_met = time.monotonic()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Marks a block within which the processes meet often, so that a long silence is a stall."""
        # The time comes first, or the watchdog's thread could take the quiet before the block for a stall.
        self._last_met = time.monotonic()
        self._in_step_depth += 1
        try:
            yield
        finally:
            self._in_step_depth -= 1
            self._last_met = time.monotonic()

    def silence(self) -> float:
        """Returns the seconds since the processes last met, or 0 outside `in_step`."""
        return time.monotonic() - self._last_met if self._in_step_depth else 0.0

    def post(self, row: np.ndarray) -> jax.Array:
        """Returns every process's `row`, stacked. It doesn't wait for them, but reading the result does."""
        self._last_met = time.monotonic()
        stacked = jax.make_array_from_callback((self.size, len(row)), _by_process(), lambda _: row[None])
        return _replicator(_by_process().mesh)(stacked)

    def gather(self, value: object) -> list[Any]:
        """Returns every process's `value`, in order. In a group, the values pass through JSON."""
        if self.size == 1:
            return [value]
        message = json.dumps(value).encode()
        with self.in_step():
            lengths = np.asarray(self.post(np.array([len(message)], np.int32)))
            padded = message.ljust(_padded_size(lengths.max()))
            rows = np.asarray(self.post(np.frombuffer(padded, np.uint8)))
        return [json.loads(row.tobytes()) for row in rows]

    def from_leader(self, work: Callable[[], object]) -> Any:
        """Calls `work` in the leader alone. Every process returns its result, or raises its `OnwardError`."""
        if self.size == 1:
            return work()
        failure = None
        with self.in_step():
            try:
                outcome: dict[str, Any] = {"value": work() if self.is_leader else None}
            except OnwardError as error:
                failure = error
                outcome = {"error": type(error).__name__, "text": str(error)}
            message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
            size = self.gather(len(message))[0]
            outcome = json.loads(self._broadcast(message, size).tobytes())
        if "error" in outcome:
            raise failure or getattr(errors, outcome["error"], OnwardError)(outcome["text"])
        return outcome["value"]

    def leaders_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the leader's `arrays` in every process. What the others pass is ignored."""
        if self.size == 1:
            return dict(arrays)
        forms = self.from_leader(
            lambda: {name: (str(array.dtype), array.shape, array.nbytes) for name, array in arrays.items()}
        )
        shared = {}
        for name, (dtype, shape, size) in forms.items():
            content = np.ravel(arrays[name]).view(np.uint8) if self.is_leader else np.empty(0, np.uint8)
            content = self._broadcast(content, size)
            shared[name] = arrays[name] if self.is_leader else content.view(dtype).reshape(shape)
        return shared

    def check_same(self, values: Mapping[str, object], repair: str) -> None:
        """Raises a `UsageError` that ends with `repair` if any process's `values` differ from the leader's.

        Processes that differ in them would otherwise train on as if they agreed.
        """
        if self.size == 1:
            return
        own = json.loads(json.dumps(values))
        leaders = self.from_leader(lambda: values)
        names = [name for name in own | leaders if repr(own.get(name)) != repr(leaders.get(name))]
        clashes = [
            f"{n} is {brief(own.get(n))}, but it is {brief(leaders.get(n))} in process 0" for n in names
        ]
        for index, found in enumerate(self.gather(clashes[:1])):
            if found:
                raise UsageError(
                    f"The processes of this run differ. In process {index}, {found[0]}. {repair}"
                )

    def _broadcast(self, content: np.ndarray, size: int) -> np.ndarray:
        received = np.empty(size, np.uint8)
        for start in range(0, size, _PIECE):
            length = min(_PIECE, size - start)
            piece = np.zeros(_padded_size(length), np.uint8)
            if self.is_leader:
                piece[:length] = content[start : start + length]
            with self.in_step():
                piece = multihost_utils.broadcast_one_to_all(piece.view(np.uint32)).view(np.uint8)
            received[start : start + length] = piece[:length]
        return received


ALONE = ProcessGroup()


@functools.cache
def world() -> ProcessGroup:
    """Returns the group of all the processes that `jax.distributed` has joined."""
    return ProcessGroup(jax.process_count(), jax.process_index())


def is_lost_peer(error: BaseException) -> bool:
    """Whether `error` only reports that another process of the group has failed."""
    if isinstance(error, OnwardError) or not isinstance(error, RuntimeError | ValueError):
        return False
    return bool(_LOST_PEER_SIGNS.search(str(error)))


def whole(array: Any) -> Any:
    """Returns `array` so that this process can read all of it, by gathering the others' shards if need be."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return _replicator(array.sharding.mesh)(array)


@functools.cache
def _replicator(mesh: Mesh | AbstractMesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def _by_process() -> NamedSharding:
    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    mesh = Mesh(devices.reshape(jax.process_count(), -1), ("process", "own"))
    return NamedSharding(mesh, PartitionSpec("process"))


def _padded_size(size: int) -> int:
    """Rounds up to a power of 4, so that only a few sizes are ever compiled."""
    padded = _SHORTEST_MESSAGE
    while padded < size:
        padded *= 4
    return padded
