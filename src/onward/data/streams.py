"""Data without a length, read in order and resumed by its own state or by replay."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onward.data import stream_states
from onward.data.sources import Source
from onward.errors import UsageError
from onward.utils.seeding import borrowed_globals

Position = dict[str, Any]  # After a batch: the `examples` and `passes` so far, and any `state`.
Working = Callable[[str, int, int], None]  # Shows what is being done, and how much of it is.


class Stream(Source):
    """An iterable of examples, or a function that returns one."""

    runs_user_code = True

    def __init__(self, data: Any, key: str, label: str, first: Iterable[Any] | None = None) -> None:
        """`first` is what the function has returned already."""
        super().__init__(None, key, label)
        self.data, self._first = data, first
        self.is_one_shot = isinstance(data, Iterator)
        self._start = stream_states.read(data)
        self._cursor: Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"key": self.key, "label": self.label, "size": None}  # Workers are handed its examples.

    def open(self, passes: int = 0, state: Any = None, rewind: bool = True) -> tuple[Iterator[Any], Any]:
        """An iterator from the start of a pass or from `state`, and whatever keeps its state."""
        data, self._first = self._first, None
        if data is None:
            data = self.data if isinstance(self.data, Iterable) else self.data()
        if not isinstance(data, Iterable) or hasattr(data, "keys"):
            raise self.error(
                f"is a function that returns a {type(data).__name__}. Call it, and give the result."
            )
        if hasattr(data, "set_epoch"):
            data.set_epoch(passes)
        if state or (rewind and self._start):
            stream_states.write(data, state or self._start)
        iterator = iter(data)
        if stream_states.is_kept(data) or not stream_states.is_kept(iterator):
            return iterator, data
        if state:
            stream_states.write(iterator, state)
        return iterator, iterator

    def in_order(self, batch_size: int, seed: int) -> Iterator[list[Any]]:
        with borrowed_globals(seed, "open", 0):
            iterator, _ = self.open()
        for index in itertools.count():
            with borrowed_globals(seed, "stream", index):
                examples = list(itertools.islice(iterator, batch_size))
            if not examples and not index:
                raise self.error(
                    "has no examples. An iterator can be read only once: give a function that makes one."
                )
            if not examples:
                return
            yield examples

    def cursor(self, batch_size: int, seed: int) -> "Cursor":
        """The same one again, with whatever it has read ahead."""
        if self._cursor is None or (self._cursor.batch_size, self._cursor.seed) != (batch_size, seed):
            self._cursor = Cursor(self, batch_size, seed, self._cursor)
        return self._cursor


class Cursor:
    """The training batches by step. It keeps those that were read and may not have been trained on yet."""

    def __init__(self, stream: Stream, batch_size: int, seed: int, earlier: "Cursor | None") -> None:
        self.batch_size, self.seed, self._stream = batch_size, seed, stream
        self._batches: dict[int, list[Any]] = {}
        # By the number of batches before it.
        self._positions: dict[int, Position] = earlier._positions if earlier else {}
        self._next: int | None = None  # None while the iterator isn't at a batch's edge.
        self._failure: Exception | None = None
        self._count = self._passes = 0

    def seek(self, step: int, position: Position | None, working: Working) -> None:
        if step in self._positions and (
            self._next is not None or (self._failure and self._stream.is_one_shot)
        ):
            return
        # With no saved position, a stream goes on where training left it, and a new one is at its start.
        position = position or next(iter(self._positions.values()), {"examples": 0})
        state, was_read = position.get("state"), bool(self._positions)
        if was_read and self._stream.is_one_shot and not stream_states.is_kept(self._stream.data):
            raise self._stream.error(
                "is an iterator that was read ahead. Give a new one, or a function that makes one."
            )
        self._count, self._passes = (position["examples"], position["passes"]) if state else (0, 0)
        self._open(state)
        while (left := position["examples"] - self._count) > 0:
            working(f"Replaying {self._stream.label}", self._count, position["examples"])
            self._take(min(left, self.batch_size))
        self._batches, self._positions, self._next, self._failure = {}, {step: position}, step, None

    def batch(self, step: int) -> list[Any]:
        while step not in self._batches:
            if self._failure:  # It was met while reading ahead, and a generator doesn't raise twice.
                raise self._failure
            current, self._next = self._next, None
            assert current is not None
            try:
                self._batches[current] = self._take(self.batch_size)
            except Exception as error:
                self._failure = error
                raise
            position = {"examples": self._count, "passes": self._passes}
            self._positions[current + 1] = position | {"state": stream_states.read(self._keeper)}
            self._next = current + 1
        return self._batches[step]

    def position(self, step: int) -> Position:
        return self._positions[step]

    def forget_before(self, step: int) -> None:
        for earlier in [each for each in self._positions if each < step]:
            del self._positions[earlier], self._batches[earlier]

    def _open(self, state: Any = None, rewind: bool = True) -> None:
        with borrowed_globals(self.seed, "open", self._passes):
            self._iterator, self._keeper = self._stream.open(self._passes, state, rewind)

    def _take(self, count: int) -> list[Any]:
        examples: list[Any] = []
        with borrowed_globals(self.seed, "stream", self._count), self._blaming(examples):
            examples.extend(itertools.islice(self._iterator, count))
            while (before := len(examples)) < count:
                self._passes += 1
                for rewind in () if self._stream.is_one_shot else (False, True):  # Most start over unasked.
                    if len(examples) == before:
                        self._open(rewind=rewind)
                        examples.extend(itertools.islice(self._iterator, count - before))
                if len(examples) == before:
                    repair = "Shorten the duration, or give a function that makes the stream anew."
                    raise self._stream.error(f"ended after {self._count + before:,} examples. {repair}")
        self._count += count
        return examples

    @contextlib.contextmanager
    def _blaming(self, examples: list[Any]) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            error.add_note(f"Onward was reading example {self._count + len(examples)} of {self._stream.key}.")
            raise
