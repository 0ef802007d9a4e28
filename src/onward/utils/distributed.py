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
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from onward import errors
from onward.errors import OnwardError, UsageError, brief

_LOST_PEER = "another process of the multi-process run failed, was killed or can't be reached"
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
        return [json.loads(message) for message in self.gather_bytes(json.dumps(value).encode())]

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Returns every process's `message`, in order."""
        with self.in_step():
            # JAX would cut a 64-bit length down to 32 bits.
            own_length = np.array([len(message)], np.int64).view(np.uint8)
            lengths = np.array(self.post(own_length)).view(np.int64)[:, 0].tolist()
            pieces: list[list[bytes]] = [[] for _ in lengths]
            piece_size = _padded_size(_PIECE // (4 * self.size))
            for start in range(0, max(lengths), piece_size):
                size = _padded_size(min(piece_size, max(lengths) - start))
                padded = message[start : start + size].ljust(size)
                rows = np.asarray(self.post(np.frombuffer(padded, np.uint8)))
                for received, row, length in zip(pieces, rows, lengths, strict=True):
                    received.append(row[: max(0, length - start)].tobytes())
        return [b"".join(received) for received in pieces]

    def in_each(self, work: Callable[[], object]) -> list[Any]:
        """Calls `work` in every process. Each returns all the results, or raises the first `OnwardError`."""
        if self.size == 1:
            return [work()]
        outcome, failure = _attempt(work)
        return [_result_of(each, failure) for each in self.gather(outcome)]

    def from_leader(self, work: Callable[[], object]) -> Any:
        """Calls `work` in the leader alone. Every process returns its result, or raises its `OnwardError`."""
        if self.size == 1:
            return work()
        with self.in_step():
            outcome, failure = _attempt(work if self.is_leader else lambda: None)
            message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
            size = self.gather(len(message))[0]
            outcome = json.loads(self._broadcast(message, size).tobytes())
        return _result_of(outcome, failure)

    def leaders_array(self, array: np.ndarray) -> np.ndarray:
        """Returns the leader's `array` in every process. The others pass one of the same shape and dtype."""
        received = self._broadcast(np.ravel(array).view(np.uint8), array.nbytes)
        return received.view(array.dtype).reshape(array.shape)

    def shares(self, path: Path) -> bool:
        """Tells whether `path` is the very same file or folder in every process, as on a shared disk."""
        # Unlike its content and its time of modification, a file's time of change can't be copied.
        try:
            changed = path.stat().st_ctime_ns
        except OSError:
            changed = None
        seen = set(self.gather(changed))
        return len(seen) == 1 and None not in seen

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


def _attempt(work: Callable[[], object]) -> tuple[dict[str, Any], OnwardError | None]:
    """Returns what came of `work` as JSON for the other processes, and its error if it raised one."""
    try:
        return {"value": work()}, None
    except OnwardError as error:
        return {"error": type(error).__name__, "text": str(error)}, error


def _result_of(outcome: Mapping[str, Any], own_failure: OnwardError | None) -> Any:
    if "error" in outcome:
        raise own_failure or getattr(errors, outcome["error"], OnwardError)(outcome["text"])
    return outcome["value"]


@functools.cache
def world() -> ProcessGroup:
    """Returns the group of all the processes that `jax.distributed` has joined."""
    return ProcessGroup(jax.process_count(), jax.process_index())


def is_lost_peer(error: BaseException) -> bool:
    """Whether `error` only reports that another process of the group has failed."""
    if isinstance(error, OnwardError) or not isinstance(error, RuntimeError | ValueError):
        return False
    return bool(_LOST_PEER_SIGNS.search(str(error)))


def describe_lost_peer(error: BaseException) -> str:
    """Keeps the error's own text, since NCCL reports a bad network or driver in the same way."""
    return f"{_LOST_PEER} ({' '.join(str(error).split())})"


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
