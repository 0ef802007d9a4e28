"""Reads a dataset for evaluation or prediction: every example once, in order."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from onward.data.batches import BatchStream, with_batch_size
from onward.data.distributed import Devices, Share
from onward.data.lengths import find_known, measure, measure_all, measure_tokens, quietly
from onward.data.packing import Packing
from onward.data.pipeline import Batch, Pipeline, Request
from onward.data.schema import Schema, Spec, spec_of
from onward.data.sources import Source, with_targets
from onward.data.stages import Stage
from onward.data.streams import Stream
from onward.data.workers import Prefetcher
from onward.errors import UsageError, listing


class EvalLoader:
    """Iterates over batches that are read as `schema` says. The last one is short, and never filled up.

    Before any training there is no schema. The data itself then says how it is encoded and padded.

    Args:
        source: The examples.
        batch_size: Examples per batch, or None if the data is already batched.
        schema: What was learnt from the training data, if anything.
        stages: The trainer's `preprocess`, if it has one.
        seed: The trainer's seed.
        devices: Those that the batches are for. In a group, each process reads only its own rows.
        labelled: Whether the labels are needed.
        limit: The most batches to read.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int | None,
        schema: Schema | None,
        stages: tuple[Stage, ...],
        seed: int,
        devices: Devices,
        labelled: bool = True,
        limit: int | None = None,
    ) -> None:
        source = with_batch_size(source, batch_size, "batch_size")
        encoding = schema.encoding if schema and schema.encoding else source.own_encoding()
        encoded = source.encoded(encoding, labelled)
        self.source = with_targets(encoded, encoded)
        self._pack = schema.pack if schema and labelled else None
        self._batch_size = batch_size or 1
        self._limit = limit
        self._pipeline = Pipeline(self.source, seed, stages, schema.padding if schema else None)
        # Without a schema any row may yet show that a field is ragged, so every process reads them all.
        self._share = Share(devices, self._pipeline, with_ids=True) if schema else None
        self._workers: Prefetcher | None = None
        if schema is None and self.source.size:
            padding = find_known(self._pipeline, (), quietly).padding(buckets=None)
            self._pipeline = dataclasses.replace(self._pipeline, padding=padding)

    @property
    def count(self) -> int | None:
        """How many batches there are, or None for a stream."""
        rows = len(self._pipeline.packing) if self._pipeline.packing else self.source.size
        return count_batches(rows, self._batch_size, self._limit) if rows else None

    def packed(self) -> "EvalLoader":
        """Returns a loader that packs these examples if the training data was packed, and otherwise this one.

        Its batches all have one shape, since empty rows fill up the last. They give no per-example results.
        """
        if not self._pack or not self._share or not self.source.size:
            return self
        unpadded = dataclasses.replace(self._pipeline, padding=None)
        packing = Packing.of(measure_tokens(unpadded, quietly).lengths["x"], self._pack, self.source)
        loader = copy.copy(self)
        loader._pipeline = dataclasses.replace(unpadded, packing=packing)
        loader._share = dataclasses.replace(self._share, pipeline=loader._pipeline)
        loader._workers = None
        return loader

    @property
    def is_shuffled(self) -> bool:
        """Whether the examples are known to come in a random order."""
        loader = self.source.torch_loader if isinstance(self.source, BatchStream) else None
        return loader is not None and loader.is_shuffled

    def use_workers(self, workers: Prefetcher) -> str | None:
        """Has the training data's workers make the batches. Returns why they can't, if they can't."""
        # Arrays need no work, and a DataLoader has workers of its own.
        if self._share is None or self._pipeline.only_gathers or self.source.is_batched:
            return None
        problem = workers.share(self._pipeline, self._share.narrowed(next(self._requests())))
        if not problem:
            self._workers = workers
        return problem

    def __iter__(self) -> Iterator[Batch]:
        return self._batches(itertools.islice(self._requests(), self._limit))

    def ends(self) -> Iterator[Batch]:
        """The first batch and the last, which may be short. Of a stream, the first alone."""
        if self.count is None:
            return itertools.islice(self, 1)
        return self._batches(map(self._request, sorted({0, self.count - 1})))

    @contextlib.contextmanager
    def compared_with(self, training: Spec) -> Iterator[None]:
        """Where code that works on the training data fails on this data, says how the two differ.

        Differing isn't wrong in itself: inputs need no labels, and evaluation may use longer sequences.
        """
        try:
            yield
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            own = training
            with contextlib.suppress(Exception):  # If reading is what failed, the first error says so.
                # The batch is read whole, since the other processes of a group may not have met the error.
                own = spec_of(self._read_first(next(self._requests()))[0].fields)
            difference = _explain(error, own, training)
            if difference:
                raise self.source.error(difference) from error
            raise

    def _requests(self) -> Iterator[Request]:
        if isinstance(self.source, BatchStream):
            yield from self.source.requests(self._pipeline.seed)
            return
        if not isinstance(self.source, Stream):
            yield from map(self._request, range(self.count or 0))
            return
        for number, examples in enumerate(self.source.in_order(self._batch_size, self._pipeline.seed)):
            yield Request(number * self._batch_size + np.arange(len(examples)), number, examples=examples)

    def _request(self, number: int) -> Request:
        start = number * self._batch_size
        end = start + self._batch_size
        return Request(
            np.arange(start, end if self._pipeline.packing else min(end, len(self.source))), number
        )

    def _batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        pipeline = self._pipeline
        if self._share:
            own = map(self._share.narrowed, requests)
            batches = self._workers.batches(pipeline, own) if self._workers else map(pipeline, own)
            yield from map(self._share.joined, batches)
            return
        for request in requests:
            if request.number == 0:
                batch, pipeline = self._read_first(request)
                yield batch
            else:
                yield pipeline(request)

    def _read_first(self, request: Request) -> tuple[Batch, Pipeline]:
        """The first batch, and the pipeline for the rest, which pads if that batch showed a ragged field."""
        pipeline = self._pipeline
        if self._share is None and pipeline.padding is None:
            batch = pipeline.batch_if_even(request)
            if batch is not None:
                return batch, pipeline
            ragged = (
                measure_all(pipeline, (), quietly) if self.source.size else measure(pipeline, [request], ())
            )
            pipeline = dataclasses.replace(pipeline, padding=ragged.padding(buckets=None))
        return pipeline(request), pipeline


def count_batches(examples: int, batch_size: int, limit: int | None) -> int:
    return min(math.ceil(examples / batch_size), limit or examples)


def _explain(error: Exception, own: Spec, training: Spec) -> str | None:
    """The difference between the two datasets that is the likely cause of `error`, if there is one."""
    if isinstance(error, KeyError):
        if not any(error.args[:1] == (name,) for name in training.keys() - own.keys()):
            return None
        problem = f"has no field {error.args[0]!r}, only {listing(map(repr, own))}."
        return f"{problem} Use the same field names as in the training data."
    for name, field in own.items():
        if not field.resembles(training.get(name, field)):
            problem = f"has {name!r} as {field} per example, but the training data has {training[name]}."
            first_line = str(error).partition("\n")[0]
            return (
                f"{problem} Prepare both datasets in the same way. "
                f"The original error was {type(error).__name__}: {first_line}"
            )
    return None
