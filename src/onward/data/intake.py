"""How a trainer reads data: its `preprocess`, and what was settled from its training data."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onward.data.buckets import Padding
from onward.data.collate import UnexpectedlyRagged
from onward.data.distributed import Devices, Share
from onward.data.lengths import known_lengths, lengths_of, measure
from onward.data.load import open_source
from onward.data.pipeline import Batch, Pipeline, Request, Stage
from onward.data.sources import Encoding, Source
from onward.data.spec import Spec, explaining_differences, spec_of
from onward.data.streams import Stream


def quietly(label: str, done: int, total: int) -> None:
    pass


class Intake:
    def __init__(self, preprocess: Callable[..., Any] | None = None) -> None:
        self.stages = () if preprocess is None else (Stage(preprocess, "preprocess"),)
        self.is_settled = False
        self.encoding: Encoding | None = None
        self.padding: Padding | None = None
        self.buckets: Any = None  # The setting that the padding came from.
        self._stream: Stream | None = None

    def saved(self) -> dict[str, Any] | None:
        padding = self.padding and dataclasses.asdict(self.padding)
        return (
            {"encoding": self.encoding, "padding": padding, "buckets": self.buckets}
            if self.is_settled
            else None
        )

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self.is_settled = saved is not None
        self.encoding = saved["encoding"] if saved else None
        self.padding = Padding(**saved["padding"]) if saved and saved["padding"] else None
        self.buckets = saved["buckets"] if saved else None

    def open_training(self, data: Any) -> Source:
        """A stream that was trained on before goes on where it is."""
        if self._stream is None or self._stream.data is not data:
            source = open_source(data, "train")
            self._stream = source if isinstance(source, Stream) else None
            return source
        return self._stream

    def reader(
        self,
        source: Source,
        batch_size: int,
        seed: int,
        devices: Devices | None = None,
        labelled: bool = True,
        limit: int | None = None,
    ) -> "Reader":
        encoded = source.encoded(self.encoding or source.own_encoding(), labelled)
        return Reader(
            Pipeline(encoded, seed, self.stages, self.padding), batch_size, devices, self.is_settled, limit
        )


@dataclasses.dataclass
class Reader:
    """Every example once, in order. Before any training, the data itself says which fields are ragged."""

    pipeline: Pipeline
    batch_size: int
    devices: Devices | None
    is_settled: bool
    limit: int | None = None  # In batches.

    def __post_init__(self) -> None:
        if not self.is_settled and self.source.size:
            self._adopt(known_lengths(self.pipeline, (), quietly))

    @property
    def source(self) -> Source:
        return self.pipeline.source

    @property
    def count(self) -> int | None:
        """How many batches there are, unless it is a stream."""
        if self.source.size is None:
            return None
        return min(-(-self.source.size // self.batch_size), self.limit or self.source.size)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, itertools.islice(self._requests(), self.limit))

    def ends(self) -> Iterator[Batch]:
        """The first batch and the last, which may be short."""
        if self.count is None:
            return itertools.islice(self, 1)
        return (self._batch(self._request(number)) for number in sorted({0, self.count - 1}))

    def compared_with(self, training: Spec) -> contextlib.AbstractContextManager[None]:
        # Whole, since the other processes of a group may not have met the error.
        return explaining_differences(
            self.source, lambda: spec_of(self._whole(next(self._requests())).fields), training
        )

    def _requests(self) -> Iterator[Request]:
        if not isinstance(self.source, Stream):
            yield from map(self._request, range(self.count or 0))
            return
        for number, examples in enumerate(self.source.in_order(self.batch_size, self.pipeline.seed)):
            yield Request(number * self.batch_size + np.arange(len(examples)), number, examples=examples)

    def _request(self, number: int) -> Request:
        """The last batch is short, never filled up."""
        start = number * self.batch_size
        return Request(np.arange(start, min(start + self.batch_size, len(self.source))), number)

    def _batch(self, request: Request) -> Batch:
        if (
            not self.is_settled or self.devices is None
        ):  # Unsettled, any row may yet show that a field is ragged.
            return self._whole(request)
        share = Share(self.devices, self.pipeline, with_ids=True)
        return share.joined(self.pipeline(share.narrowed(request)))

    def _whole(self, request: Request) -> Batch:
        try:
            return self.pipeline(request)
        except UnexpectedlyRagged:
            if self.is_settled or request.number:
                raise
        pipeline = self.pipeline
        self._adopt(
            measure(pipeline, (), quietly) if self.source.size else lengths_of(pipeline, [request], ())
        )
        return self.pipeline(request)

    def _adopt(self, lengths: Mapping[str, np.ndarray]) -> None:
        if lengths:
            self.pipeline = dataclasses.replace(
                self.pipeline, padding=Padding.fitted(lengths, None, self.source.blanks)
            )
