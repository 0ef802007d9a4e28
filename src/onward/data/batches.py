"""Data that is already batched. It is read in its own order, as a stream whose items are whole batches."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from onward.data import stream_states
from onward.data.batch_fields import as_batch, checksum_batch
from onward.data.checksums import combine
from onward.data.fields import by_field
from onward.data.pipeline import Request
from onward.data.sources import Source, is_list, plain
from onward.data.streams import Cursor, Position, Stream, Working
from onward.data.torch_loaders import TorchLoader, is_torch_loader
from onward.errors import UsageError
from onward.utils.seeding import borrowed_globals
from onward.utils.trees import PyTree, count_rows


def with_batch_size(source: Source, batch_size: int | None, key: str) -> Source:
    """Returns the source to read: a `BatchStream` if there is no batch size, and otherwise `source` itself.

    Raises:
        UsageError: The data is batched and has a batch size too, or has neither. It blames the setting `key`.
    """
    if batch_size is not None:
        if isinstance(source, BatchStream):
            raise UsageError(
                f"{source.label} is a {source.kind}, which makes its own batches, so it can't be given a "
                f"batch size of {batch_size} as well. Pass batch_size=None, which is `batch_size: null` in a "
                "config. Pass the loader's dataset instead if you want Onward to batch the examples.",
                key,
            )
        return source
    if source.is_batched:
        return source
    if not source.may_hold_batches:
        raise UsageError(
            f"None means that the data is already batched, but {source.label} holds single examples. Give a "
            "number such as 32, or pass a list of batches, an iterable of batches or a DataLoader.",
            key,
        )
    if source.as_batches is None:  # It is kept, since a stream must have only one reader.
        if isinstance(source, Stream):
            source.as_batches = BatchStream(source.data, source.key, source.label, source.take_first())
        else:
            source.as_batches = BatchStream(IndexedBatches(source), source.key, source.label)
    return source.as_batches


def holds_batches_of(source: Source, examples: Source) -> bool:
    """Whether `source` is a list whose fields all have one axis more than those of `examples`.

    It doesn't look where that would run the user's code, which may draw from a generator of its own.
    """
    if not source.may_hold_batches or source.runs_user_code or examples.runs_user_code:
        return False
    try:
        batch = by_field(as_batch(source.examples(np.array([0]))[0], source))
        example = by_field(jax.tree.map(np.asarray, plain(examples[0]), is_leaf=is_list))
    except ValueError:  # Either is made of something other than regular arrays.
        return False
    return batch.keys() == example.keys() and all(
        batch[name].ndim == example[name].ndim + 1 for name in batch
    )


class IndexedBatches:
    """A dataset whose items are batches, in order. Its state is the next index, so a resume seeks there."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._next = 0

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        while self._next < len(self.source):
            [batch] = self.source.examples(np.array([self._next]))
            self._next += 1
            yield batch
        self._next = 0

    def get_state(self) -> int:
        return self._next

    def set_state(self, index: int) -> None:
        self._next = index


class KerasBatches:
    """A Keras `PyDataset`, in order. Its hooks, which often shuffle it, are called around each pass."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        self._dataset.on_epoch_begin()
        yield from self._dataset
        self._dataset.on_epoch_end()


class BatchStream(Stream):
    """An iterable of batches, or a function that returns one.

    Attributes:
        kind: What messages call the data, if its class showed that it is batched.
        batches: How many batches a pass has, or None if the data has no length.
        torch_loader: The data, if it is a PyTorch loader that doesn't keep a state of its own.
    """

    is_batched = True

    def __init__(self, data: Any, key: str, label: str, first: Iterable[Any] | None = None) -> None:
        self.kind = "PyDataset" if isinstance(data, KerasBatches) else "DataLoader"
        self.batches = None
        with contextlib.suppress(TypeError):  # Even a loader that has `__len__` may have no length.
            self.batches = len(data)
        self.torch_loader = None
        if is_torch_loader(data) and not stream_states.is_kept(data):
            self.torch_loader = TorchLoader(data)
        super().__init__(self.torch_loader or data, key, label, first)
        if self.batches == 0:
            raise self.error("has no batches. Check that it has enough examples to fill one.")

    def checksum(self) -> str | None:
        content = None
        if self.torch_loader:
            content = self.torch_loader.checksum()
        elif isinstance(self.data, IndexedBatches):
            content = self.data.source.checksum()
        return combine([self.batches, content])

    def requests(self, seed: int) -> Iterator[Request]:
        """Yields one pass, for evaluation and prediction."""
        first_row = 0
        for number, [item] in enumerate(self.in_order(1, seed)):
            batch = as_batch(item, self)
            rows = count_rows(batch)
            yield Request(first_row + np.arange(rows), number, examples=[batch])
            first_row += rows

    def batch_cursor(self, seed: int) -> "BatchCursor":
        """Returns the cursor for training. The same seed gives the same one, with what it read ahead."""
        if not isinstance(self._cursor, BatchCursor) or self._cursor.seed != seed:
            self._cursor = BatchCursor(self, seed, self._cursor)
        return self._cursor


class BatchCursor(Cursor):
    """A cursor that takes one item for each step, so that its position's `examples` counts batches.

    Data without a state of its own is resumed by replay: from its first batch, or from the start of the
    current pass if passes are independent. A position has that `start`, and a `checksum` of the batches
    since, which shows whether the replay gave the same ones. Its `rows` counts the examples of the pass.

    Attributes:
        replay_differed: Whether the latest `seek` was given other batches than the run was trained on.
    """

    _stream: BatchStream

    def __init__(self, stream: BatchStream, seed: int, earlier: Cursor | None) -> None:
        super().__init__(stream, 1, seed, earlier)
        loader = stream.torch_loader
        self._replays_one_pass = bool(loader and loader.has_independent_passes)
        self._start = {"examples": 0, "passes": 0}
        self._rows = 0
        self._checksum = 0
        self.replay_differed = False

    def seek(self, step: int, position: Position | None, working: Working) -> None:
        self.replay_differed = False
        is_of_batches = position is not None and "start" in position
        super().seek(step, position if is_of_batches else None, working)

    def request(self, step: int) -> Request:
        """Returns the request for the batch that follows `step` earlier ones."""
        [batch] = self.batch(step)
        after = self.position(step + 1)
        indices = np.arange(after["rows"] - count_rows(batch), after["rows"])
        return Request(indices, step, after["passes"], [batch])

    def forget_position(self) -> None:
        """Makes the next `seek` replay again, so that it doesn't take a refused position for granted."""
        self._next_step = None

    def close(self) -> None:
        """Ends a PyTorch loader's workers, by letting go of its iterator."""
        loader = self._stream.torch_loader
        if not (loader and loader.has_workers and self._replays_one_pass):
            return
        self._iterator = iter(())
        if self._examples_read - self._start["examples"] != self._stream.batches:
            self.forget_position()  # The rest of this pass has to be replayed.

    def _first_position(self, step: int) -> Position:
        """Where it is cheap, new data begins as if it had been trained on from the first step."""
        stream = self._stream
        is_indexed = isinstance(stream.data, IndexedBatches)
        if not stream.batches or not (is_indexed or self._replays_one_pass):
            return {"examples": 0, "start": {"examples": 0, "passes": 0}}
        passes, taken = divmod(step, stream.batches)
        position = {"examples": step, "passes": passes, "start": {"examples": step - taken, "passes": passes}}
        return position | {"state": [taken]} if is_indexed else position

    def _go_to(self, position: Position, working: Working) -> Position:
        state = position.get("state")
        self._start = position["start"]
        origin = position if state else self._start
        self._examples_read = origin["examples"]
        self._passes = origin["passes"]
        self._rows = origin.get("rows", 0)
        self._checksum = origin.get("checksum", 0)
        self._open(state)
        first = self._examples_read
        while self._examples_read < position["examples"]:
            working(
                f"Replaying {self._stream.label}", self._examples_read - first, position["examples"] - first
            )
            self._take(1)
        self.replay_differed = position.get("checksum", self._checksum) != self._checksum
        return position if state else self._position()

    def _position(self) -> Position:
        return super()._position() | {"start": self._start, "rows": self._rows, "checksum": self._checksum}

    def _take(self, count: int) -> list[PyTree]:
        items = self._next_item()
        if not items and not self._stream.is_one_shot:
            self._passes += 1
            self._rows = 0
            if self._replays_one_pass:
                self._start = {"examples": self._examples_read, "passes": self._passes}
                self._checksum = 0
            for rewind in (False, True):  # Most data starts over without being rewound.
                self._open(rewind=rewind)
                items = self._next_item()
                if items:
                    break
        if not items:
            raise self._stream.error(
                f"ended after {self._examples_read:,} batches. Shorten the duration, or pass a list or a "
                "function that creates the iterator, so that it can be restarted."
            )
        batch = as_batch(items[0], self._stream)
        self._examples_read += 1
        self._rows += count_rows(batch)
        self._checksum = checksum_batch(batch, self._checksum)
        return [batch]

    def _next_item(self) -> list[object]:
        """The pass's next item, or nothing at its end."""
        with borrowed_globals(self.seed, "stream", self._examples_read):
            try:
                return list(itertools.islice(self._iterator, 1))
            except Exception as error:
                error.add_note(f"Onward was reading batch {self._examples_read} of {self._stream.key}.")
                raise
