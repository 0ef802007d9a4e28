"""Data without a length, read in order and resumed by its own state or by replay."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onward.data import stream_states
from onward.data.sources import Source
from onward.data.stream_states import State
from onward.errors import UsageError
from onward.utils.seeding import borrowed_globals
from onward.utils.signatures import named_parameters

Position = dict[str, Any]  # After a batch: the `examples` and `passes` so far, and any `state`.
Working = Callable[[str, int, int], None]  # Shows what is being done, and how much of it is.


def makes_batches(data: object) -> bool:
    """Whether it is a `DataLoader` or Keras's `PyDataset`. Names spare importing the optional libraries."""
    return any(kind.__name__ in ("DataLoader", "PyDataset") for kind in type(data).__mro__)


# A function that names these parameters returns one of so many disjoint parts of its stream.
WHOLE = {"shard_index": 0, "shard_count": 1}


def takes_shard(function: object) -> bool:
    """Whether a function can return one shard of its stream."""
    if not callable(function) or isinstance(function, Iterable):
        return False
    return WHOLE.keys() <= named_parameters(function).keys()


class Stream(Source):
    """A dataset that can only be read in order.

    Args:
        data: An iterable of examples, or a function that returns one.
        key: The argument or config key that errors are blamed on.
        label: How messages refer to the data.
        first: What the function has returned already, if it was called. The first pass uses it.
    """

    runs_user_code = True
    may_hold_batches = True

    def __init__(self, data: Any, key: str, label: str, first: Iterable[Any] | None = None) -> None:
        super().__init__(None, key, label)
        self.data = data
        self._first = first
        self.is_one_shot = isinstance(data, Iterator)
        self._start = stream_states.read(data)
        self._cursor: Cursor | None = None
        self._shards: dict[tuple[int, int], Stream] = {}
        self.shard_index = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"key": self.key, "label": self.label, "size": None}  # Workers are handed its examples.

    def take_first(self) -> Iterable[Any] | None:
        """Returns what the function has returned already, if no pass has used it yet."""
        first = self._first
        self._first = None
        return first

    def open(self, passes: int = 0, state: State = None, rewind: bool = True) -> tuple[Iterator[Any], object]:
        """Starts a pass over the data, or takes one up again.

        Args:
            passes: How many passes came before it. Data with a `set_epoch` method is told.
            state: A saved state to go on from.
            rewind: Whether to restore the state that the data had at first, if no `state` is given.

        Returns:
            The iterator, and the object that keeps its state, which is the data or the iterator.
        """
        data = self.take_first()
        if data is None:
            data = self.data if isinstance(self.data, Iterable) else self._call()
        if not isinstance(data, Iterable) or hasattr(data, "keys"):
            raise self.error(
                f"is a function that returns a {type(data).__name__}, not a stream of examples. "
                "Call the function yourself, and pass its result."
            )
        if makes_batches(data) and not self.is_batched:
            raise self.error(
                f"is a function that returns a {type(data).__name__}, which makes its own batches. Call the "
                "function yourself, and pass its result with batch_size=None."
            )
        if hasattr(data, "set_epoch"):
            data.set_epoch(passes)
        if state or rewind:
            stream_states.write(data, state or self._start)
        iterator = iter(data)
        if stream_states.is_kept(data) or not stream_states.is_kept(iterator):
            return iterator, data
        stream_states.write(iterator, state)
        return iterator, iterator

    def _call(self) -> Any:
        return self.data(**WHOLE) if takes_shard(self.data) else self.data()

    def shard_count(self, wanted: int) -> int:
        """Returns into how many shards it can be divided evenly, as nearly `wanted` as can be."""
        if takes_shard(self.data):
            return wanted
        return math.gcd(self.data.num_shards, wanted) if self._has_divisible_files else 1

    @property
    def _has_divisible_files(self) -> bool:
        is_hugging_face = type(self.data).__module__.startswith("datasets.")
        return is_hugging_face and not stream_states.goes_by_position(self.data)

    def shard(self, index: int, count: int) -> "Stream":
        """Returns one of its shards. The same arguments give the same one, which remembers where it is."""
        if (index, count) not in self._shards:
            label = f"shard {index} of {self.label}"
            shard = self._shards[index, count] = Stream(self._part(index, count), self.key, label)
            shard.shard_index = index
        return self._shards[index, count]

    def _part(self, index: int, count: int) -> Any:
        if takes_shard(self.data):
            return lambda: self.data(shard_index=index, shard_count=count)
        if not self._has_divisible_files:
            raise self.error(
                f"was read in {count} shards when the run began, but can no longer be divided. Pass the "
                "same kind of stream as then, or start a new run."
            )
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(self.data, index, count)

    def in_order(self, batch_size: int, seed: int) -> Iterator[list[Any]]:
        """Yields one pass as lists of examples, for evaluation and prediction. The last may be short."""
        with borrowed_globals(seed, "open", 0):
            iterator, _ = self.open()
        for index in itertools.count():
            with borrowed_globals(seed, "stream", index):
                examples = list(itertools.islice(iterator, batch_size))
            if not examples and index == 0:
                repair = "An iterator can be read only once, so pass a function that creates a new iterator."
                raise self.error(f"has no examples. {repair}")
            if not examples:
                return
            yield examples

    def cursor(self, batch_size: int, seed: int) -> "Cursor":
        """Returns the cursor for training. The same arguments give the same one, with what it read ahead."""
        if self._cursor is None or (self._cursor.batch_size, self._cursor.seed) != (batch_size, seed):
            self._cursor = Cursor(self, batch_size, seed, self._cursor)
        return self._cursor


class Cursor:
    """A stream's training batches by step. It keeps those that were read and may not have been trained on.

    A position is stored under the number of batches that come before it. A cursor takes over the positions
    of an `earlier` one, so that training goes on where it was when the batch size changes.
    """

    def __init__(self, stream: Stream, batch_size: int, seed: int, earlier: "Cursor | None") -> None:
        self.batch_size = batch_size
        self.seed = seed
        self._stream = stream
        self._batches: dict[int, list[Any]] = {}
        self._positions: dict[int, Position] = earlier._positions if earlier else {}
        self._next_step: int | None = None  # It is None while the iterator isn't at a batch's edge.
        self._failure: Exception | None = None
        self._examples_read = 0
        self._passes = 0

    def seek(self, step: int, position: Position | None, working: Working) -> None:
        """Gets ready to give the batch of `step`, by restoring the stream's state or by replaying it.

        Args:
            step: The number of batches that were trained on.
            position: What `position(step)` returned then, if it was saved.
            working: Shows the progress of a replay.
        """
        has_failed_for_good = self._failure is not None and self._stream.is_one_shot
        if step in self._positions and (self._next_step is not None or has_failed_for_good):
            return
        if self._positions and self._stream.is_one_shot and not stream_states.is_kept(self._stream.data):
            raise self._stream.error(
                "is an iterator that was already read past this step, and it can't be rewound. "
                "Pass a new iterator, or a function that creates one."
            )
        # With no saved position, a stream goes on where training left it, and a new one is at its start.
        position = position or next(iter(self._positions.values()), self._first_position(step))
        self._positions = {step: self._go_to(position, working)}
        self._batches = {}
        self._next_step = step
        self._failure = None

    def batch(self, step: int) -> list[Any]:
        """Returns the examples of the batch that follows `step` earlier ones, and reads on if need be."""
        while step not in self._batches:
            if self._failure:  # It was met while reading ahead, and a generator doesn't raise twice.
                raise self._failure
            current = self._next_step
            assert current is not None
            self._next_step = None
            try:
                self._batches[current] = self._take(self.batch_size)
            except Exception as error:
                self._failure = error
                raise
            self._positions[current + 1] = self._position()
            self._next_step = current + 1
        return self._batches[step]

    def position(self, step: int) -> Position:
        """Returns where the stream was after `step` batches, as JSON for a checkpoint."""
        return self._positions[step]

    def forget_before(self, step: int) -> None:
        """Drops the batches that have been trained on."""
        for earlier in [each for each in self._positions if each < step]:
            del self._positions[earlier], self._batches[earlier]

    def _first_position(self, step: int) -> Position:
        return {"examples": 0}

    def _position(self) -> Position:
        state = stream_states.read(self._keeper)
        return {"examples": self._examples_read, "passes": self._passes, "state": state}

    def _go_to(self, position: Position, working: Working) -> Position:
        """Restores the position's state, or replays the stream up to it. Returns the position reached."""
        state: Any = position.get("state")
        self._examples_read = position["examples"] if state else 0
        self._passes = position["passes"] if state else 0
        self._open(state)
        while self._examples_read < position["examples"]:
            working(f"Replaying {self._stream.label}", self._examples_read, position["examples"])
            self._take(min(position["examples"] - self._examples_read, self.batch_size))
        return position

    def _open(self, state: State = None, rewind: bool = True) -> None:
        with borrowed_globals(self.seed, "open", self._passes):
            self._iterator, self._keeper = self._stream.open(self._passes, state, rewind)

    def _take(self, count: int) -> list[Any]:
        examples: list[Any] = []
        shard = self._stream.shard_index
        purpose = f"stream shard {shard}" if shard else "stream"  # Otherwise all shards would draw alike.
        with borrowed_globals(self.seed, purpose, self._examples_read):
            try:
                examples.extend(itertools.islice(self._iterator, count))
                while len(examples) < count:
                    self._fill_from_next_pass(examples, count)
            except Exception as error:
                if not isinstance(error, UsageError):
                    index = self._examples_read + len(examples)
                    error.add_note(f"Onward was reading example {index} of {self._stream.key}.")
                raise
        self._examples_read += count
        return examples

    def _fill_from_next_pass(self, examples: list[Any], count: int) -> None:
        before = len(examples)
        self._passes += 1
        if not self._stream.is_one_shot:
            for rewind in (False, True):  # Most streams start over without being rewound.
                self._open(rewind=rewind)
                examples.extend(itertools.islice(self._iterator, count - before))
                if len(examples) > before:
                    return
        repair = (
            "Shorten the duration, or pass a function that creates the stream, so that it can be restarted."
        )
        raise self._stream.error(f"ended after {self._examples_read + before:,} examples. {repair}")
