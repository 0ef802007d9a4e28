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
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from onward import errors
from onward.errors import OnwardError, UsageError, brief

LOST_PEER = "another process of the group failed or was killed"

_PIECE = 2**26  # Bytes sent at once, which is all the memory that sending takes on a device.


class ProcessGroup:
    def __init__(self, size: int = 1, index: int = 0) -> None:
        self.size, self.index, self.is_leader = size, index, index == 0
        self._in_step, self._last_met = 0, time.monotonic()

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Within this block the processes meet often, so that a long silence is a stall."""
        self._in_step, self._last_met = self._in_step + 1, time.monotonic()
        try:
            yield
        finally:
            self._in_step, self._last_met = self._in_step - 1, time.monotonic()

    def silence(self) -> float:
        """For how many seconds a meeting has been due."""
        return time.monotonic() - self._last_met if self._in_step else 0.0

    def post(self, row: np.ndarray) -> jax.Array:
        """Every process's row, stacked. It doesn't wait for them."""
        self._last_met = time.monotonic()
        stacked = jax.make_array_from_callback((self.size, len(row)), _by_process(), lambda _: row[None])
        return _replicator(_by_process().mesh)(stacked)

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in order."""
        if self.size == 1:
            return [value]
        message = json.dumps(value).encode()
        with self.in_step():
            longest = np.asarray(self.post(np.array([len(message)], np.int32))).max()
            rows = np.asarray(self.post(np.frombuffer(message.ljust(_rounded(longest)), np.uint8)))
        return [json.loads(row.tobytes()) for row in rows]

    def from_leader(self, work: Callable[[], Any]) -> Any:
        """The leader alone does `work`. Every process gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome, failure = {}, None
        with self.in_step():
            try:
                outcome = {"value": work() if self.is_leader else None}
            except OnwardError as error:
                failure, outcome = error, {"error": type(error).__name__, "text": str(error)}
            message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
            outcome = json.loads(self._broadcast(message, self.gather(len(message))[0]).tobytes())
        if "error" in outcome:
            raise failure or getattr(errors, outcome["error"], OnwardError)(outcome["text"])
        return outcome["value"]

    def leaders_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The arrays that the leader gives, on every host."""
        if self.size == 1:
            return dict(arrays)
        forms = self.from_leader(
            lambda: {name: (str(a.dtype), a.shape, a.nbytes) for name, a in arrays.items()}
        )
        shared = {}
        for name, (dtype, shape, size) in forms.items():
            content = np.ravel(arrays[name]).view(np.uint8) if self.is_leader else np.empty(0, np.uint8)
            content = self._broadcast(content, size)
            shared[name] = arrays[name] if self.is_leader else content.view(dtype).reshape(shape)
        return shared

    def check_same(self, values: Mapping[str, Any], repair: str) -> None:
        """Processes that differ in these would train on as if they agreed."""
        if self.size == 1:
            return
        own, leaders = json.loads(json.dumps(values)), self.from_leader(lambda: values)
        names = [name for name in own | leaders if repr(own.get(name)) != repr(leaders.get(name))]
        clashes = [f"{n} is {brief(own.get(n))}, and {brief(leaders.get(n))} in process 0" for n in names]
        for index, found in enumerate(self.gather(clashes[:1])):
            if found:
                raise UsageError(f"The processes differ. In process {index}, {found[0]}. {repair}")

    def _broadcast(self, content: np.ndarray, size: int) -> np.ndarray:
        received = np.empty(size, np.uint8)
        for start in range(0, size, _PIECE):
            length = min(_PIECE, size - start)
            piece = np.zeros(_rounded(length), np.uint8)
            if self.is_leader:
                piece[:length] = content[start : start + length]
            with self.in_step():
                piece = multihost_utils.broadcast_one_to_all(piece.view(np.uint32)).view(np.uint8)
            received[start : start + length] = piece[:length]
        return received


ALONE = ProcessGroup()


@functools.cache
def world() -> ProcessGroup:
    """All the processes that `jax.distributed` has joined."""
    return ProcessGroup(jax.process_count(), jax.process_index())


def is_lost_peer(error: BaseException) -> bool:
    """Whether it is only the echo of what happened to another process."""
    # XLA's errors begin with a status code, which tells them from those of the user's own connections.
    signs = r"(?s)^[A-Z_]+: .*(Gloo|NCCL|[Cc]oordination|Connection (reset|closed))"
    return (
        not isinstance(error, OnwardError)
        and isinstance(error, RuntimeError | ValueError)
        and bool(re.search(signs, str(error)))
    )


def whole(array: Any) -> Any:
    """`array` where this process can read all of it."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return array
    assert isinstance(array.sharding, NamedSharding)
    return _replicator(array.sharding.mesh)(array)


@functools.cache
def _replicator(mesh: Any) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.cache
def _by_process() -> NamedSharding:
    devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
    return NamedSharding(
        Mesh(devices.reshape(jax.process_count(), -1), ("process", "own")), PartitionSpec("process")
    )


def _rounded(size: int) -> int:
    """To a power of 4, so that only a few sizes are ever compiled."""
    return 1 << max(10, ((int(size) - 1).bit_length() + 1) // 2 * 2)
