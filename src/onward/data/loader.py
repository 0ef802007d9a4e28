"""The training batches, by step."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from onward.data.buckets import Padding
from onward.data.collate import UnexpectedlyRagged
from onward.data.distributed import Devices, Share
from onward.data.intake import Intake, quietly
from onward.data.lengths import known_lengths, lengths_of, measure
from onward.data.load import open_source
from onward.data.pipeline import Batch, Pipeline, Request, Stage
from onward.data.sampler import BucketedOrder, ShuffledOrder
from onward.data.settings import Loading
from onward.data.sources import Lengths, Source
from onward.data.spec import Spec, spec_of
from onward.data.streams import Position, Stream, Working
from onward.data.workers import Prefetcher
from onward.errors import UsageError
from onward.utils.trees import named_leaves

_STREAM_SAMPLE = 1024  # The examples that a ragged stream's widths are chosen from.


class Feed:
    """`settle` comes first: it finds what the intake doesn't know yet, and tells it."""

    def __init__(
        self, intake: Intake, source: Source, loading: Loading, transform: Stage | None, seed: int
    ) -> None:
        self._intake, self._raw, self._loading, self._seed = intake, source, loading, seed
        self._stages = intake.stages + ((transform,) if transform else ())
        self._cursor = source.cursor(loading.batch_size, seed) if isinstance(source, Stream) else None
        self._order = ShuffledOrder(source.size or loading.batch_size, loading.batch_size, seed)
        self._first: tuple[int, Batch] | None = None  # Compiling looks at a batch before training uses it.
        self._ahead: tuple[int, Batch] | None = None
        self._prefetcher: Prefetcher | None = None
        self._share: Share | None = None
        self.pipeline = Pipeline(source, seed, self._stages)

    def settle(self, step: int, position: Position | None, working: Working) -> None:
        intake, loading = self._intake, self._loading
        if step == 0:
            intake.load(None)
        intake.encoding = intake.encoding or self._raw.own_encoding()
        self.pipeline = Pipeline(self._raw.encoded(intake.encoding), self._seed, self._stages, intake.padding)
        if self._cursor:
            self._cursor.seek(step, position, working)
        named = {*loading.ragged, *(intake.padding.widths if intake.padding else ())}
        if not self._cursor:
            self._pad_to(known_lengths(self.pipeline, named, working))
        is_outdated = self._cursor and loading.buckets != intake.buckets
        if (is_outdated or not self.pipeline.padding) and (named or loading.buckets):
            self._pad_to(self._measure(step, named, working))
            if not self.pipeline.padding:
                raise UsageError("no field's examples differ in their length. Remove the setting.", "buckets")
        try:
            self._first = step, self.pipeline(self._request(step))
        except UnexpectedlyRagged:
            if intake.is_settled or self.pipeline.padding:
                raise
            self._pad_to(self._measure(step, named, working))
            self._first = step, self.pipeline(self._request(step))
        intake.padding, intake.buckets, intake.is_settled = self.pipeline.padding, loading.buckets, True

    def _measure(self, step: int, named: set[str], working: Working) -> Lengths:
        if not self._cursor:
            return measure(self.pipeline, named, working)
        requests = [self._request(step)]
        with contextlib.suppress(Exception):  # A stream's end or failure is for its own step to report.
            while len(requests) * self._loading.batch_size < _STREAM_SAMPLE:
                requests.append(self._request(step + len(requests)))
        return lengths_of(self.pipeline, requests, named)

    def _pad_to(self, lengths: Lengths) -> None:
        if not lengths:
            return
        buckets, longest = self._loading.buckets, max(int(each.max()) for each in lengths.values())
        if isinstance(buckets, list) and buckets[-1] < longest:
            problem = f"the last width is {buckets[-1]}, but an example has a length of {longest}."
            raise UsageError(f"{problem} Add a width, or cut examples short in `preprocess`.", "buckets")
        padding = Padding.fitted(lengths, buckets, self.pipeline.source.blanks)
        self.pipeline = dataclasses.replace(self.pipeline, padding=padding)
        if not self._cursor:
            self._order = BucketedOrder(padding.buckets_of(lengths), self._loading.batch_size, self._seed)

    def _request(self, step: int) -> Request:
        if self._cursor:
            examples = self._cursor.batch(step)
            first = self._cursor.position(step)["examples"]
            request = Request(first + np.arange(len(examples)), step, 0, examples)
        else:
            request = Request(self._order.indices(step), step, step // self._order.steps_per_epoch)
        return self._share.narrowed(request) if self._share else request

    def start(self, end: int, devices: Devices, with_ids: bool, on_host: bool = False) -> None:
        """From here on, batches are made for these devices, and by workers if there are any.

        Workers also copy them there, unless they are wanted `on_host`.
        """
        assert self._first is not None
        (step, first), workers, is_alone = self._first, self._loading.workers, devices.group.size == 1
        self._share = None if is_alone else Share(devices, self.pipeline, with_ids)
        if (request := self._request(step)).whole is not None:
            first = self.pipeline(request)

        def place(fields: Any) -> Any:
            return devices.batch(fields, at_once=True) if is_alone and not on_host else fields

        self._first = step, first._replace(fields=place(first.fields)) if workers.count else first
        if workers.count:
            self._prefetcher = Prefetcher(self.pipeline, workers, self._request, place, end)
            if workers.kind == "process":
                _check_agreement(self._first[1], self._prefetcher.get(step))

    def batch(self, step: int, most: int = 1) -> Batch:
        """The batch that follows `step` earlier ones. Plain arrays give `most` batches at the cost of few."""
        ahead, self._ahead = self._ahead, None
        if self._first and self._first[0] == step:
            batch = self._first[1]
        elif ahead and ahead[0] == step and ahead[1].steps <= most:
            batch = ahead[1]
        elif most > 1 and self._can_join:
            batch = self._joined(step, most)
        else:
            batch = self._prefetcher.get(step) if self._prefetcher else self.pipeline(self._request(step))
        return self._share.joined(batch) if self._share else batch

    def look_ahead(self, step: int, most: int) -> None:
        """Prepares what `batch` will be asked for next, where that is quick and runs no user code."""
        if most > 1 and self._can_join:
            self._ahead = step, self._joined(step, most)

    @property
    def _can_join(self) -> bool:
        return self.pipeline.only_gathers and not (self._prefetcher or self._share)

    def _joined(self, step: int, steps: int) -> Batch:
        indices = np.concatenate([self._order.indices(each) for each in range(step, step + steps)])
        return self.pipeline(Request(indices, step))._replace(steps=steps)

    def queue_fill(self) -> float | None:
        return self._prefetcher.fill if self._prefetcher else None

    def consumed(self, step: int) -> Position | None:
        """Where a stream is after `step` batches, however far it has been read ahead."""
        if not self._cursor:
            return None
        self._cursor.forget_before(step)
        return self._cursor.position(step)

    def spec(self) -> Spec:
        assert self._first is not None
        spec, padding, encoding = spec_of(self._first[1].fields), self.pipeline.padding, self._intake.encoding
        for field, widths in padding.widths.items() if padding else ():
            for name in spec.keys() & {field, f"{field}_mask"}:
                spec[name] = dataclasses.replace(
                    spec[name], shape=(max(widths), *spec[name].shape[1:]), ragged=True
                )
        if encoding and encoding.get("classes") and "y" in spec:
            spec["y"] = dataclasses.replace(spec["y"], classes=tuple(encoding["classes"]))
        return spec

    def close(self) -> None:
        """Ends the workers. From here on, the calling thread reads."""
        if self._prefetcher:
            self._prefetcher.close()
        self._prefetcher = None


def _check_agreement(ours: Batch, theirs: Batch) -> None:
    """A worker imports the user's modules anew, and so misses whatever was put into them since."""
    own, other = (
        {name: np.asarray(rows).tobytes() for name, rows in named_leaves(batch.fields).items()}
        for batch in (ours, theirs)
    )
    for name in (name for name in own | other if own.get(name) != other.get(name)):
        problem = f"a worker process made the first batch's {name!r} differently from the trainer."
        cause = "The data may read a module's variable that was set at run time, or a generator of its own."
        raise UsageError(
            f"{problem} {cause} Keep such values in the data set, and draw from `rng`.", "workers"
        )


def data_spec(data: Any, preprocess: Callable[..., Any] | None = None) -> Spec:
    """Each field's `shape` without the batch axis, its `dtype`, any `classes`, and whether it is `ragged`.

    It is what a config gives a model as `spec`, were `data` the training data.
    """
    source = open_source(data, "data")
    feed = Feed(Intake(preprocess), source, Loading(batch_size=min(source.size or 32, 32)), None, seed=0)
    feed.settle(0, None, quietly)
    return feed.spec()
