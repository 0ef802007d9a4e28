"""Turns a step into its training batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.data.batch_fields import checksum_batch
from onward.data.batches import BatchCursor, BatchStream, with_batch_size
from onward.data.distributed import Devices, Share, rows_to_read
from onward.data.dividing import dividing_among
from onward.data.lengths import RaggedFields, find_known, measure, measure_all, measure_tokens, quietly
from onward.data.load import open_source
from onward.data.packing import PACK, Packing
from onward.data.pipeline import Batch, Pipeline, Request
from onward.data.sampler import BucketedOrder, ShuffledOrder
from onward.data.schema import Schema, Spec, spec_of
from onward.data.settings import PREPROCESS, Loading
from onward.data.shards import ShardCursor, saved_shard_count
from onward.data.sources import Encoding, Source, with_targets
from onward.data.stages import Stage, for_training
from onward.data.streams import Cursor, Position, Stream, Working
from onward.data.text.encoding import is_of_text
from onward.data.workers import Prefetcher, differing_field
from onward.errors import UsageError
from onward.utils.distributed import ALONE, ProcessGroup
from onward.utils.trees import PyTree

_STREAM_SAMPLE = 1024  # A ragged stream's widths are chosen from so many examples.


@dataclass(frozen=True)
class TrainingData:
    """The training examples, and all that decides their batches."""

    source: Source
    settings: Loading
    stages: tuple[Stage, ...]  # `preprocess` and then `transform`, where they are given.
    seed: int
    accepts_changes: bool = False  # Whether to go on with batched data that can't be resumed exactly.

    def __post_init__(self) -> None:
        batch_size = self.settings.batch_size
        object.__setattr__(self, "source", with_batch_size(self.source, batch_size, "batch_size"))
        if self.source.has_tokenizer:
            encoded = self.source.encoded(self.encoding())
            object.__setattr__(self, "source", with_targets(self.source, encoded))
        if self.settings.pack and self.source.size is None:
            problem = f"{self.source.label} is a stream, and packing needs the lengths of all examples."
            raise UsageError(
                f"{problem} Pass a dataset that has a length, or pack the stream yourself.", PACK
            )
        for ingredient in self.source.mixture:
            if not ingredient.size:
                raise self.source.error(
                    f"has no example of {ingredient.name!r} left to train on. Split each dataset before you "
                    "mix them."
                )
        size = self.rows
        if size and batch_size and batch_size > size:
            unit = "packed rows" if self.packing else "examples"
            problem = f"{batch_size} is more than the {size} {unit} in {self.source.label}."
            raise UsageError(f"{problem} Use a batch size of {size} or less.", "batch_size")

    def encoding(self, known: Encoding | None = None) -> Encoding | None:
        """How the data is read, given what earlier training has learnt, if there was any."""
        if known and not self.source.has_tokenizer:
            return known
        own = self.source.own_encoding()
        if not is_of_text(own):
            return own
        if is_of_text(known):
            self.source.encoded(known)  # This refuses another tokenizer. The same one may have moved.
            own |= {"targets": known["targets"], "classes": known["classes"]}
        return own | {"pack": self.settings.pack}

    @functools.cached_property
    def token_lengths(self) -> RaggedFields:
        """The lengths that packing goes by. A `transform` is left out, since it differs in each epoch."""
        stages = tuple(stage for stage in self.stages if stage.role == PREPROCESS)
        return measure_tokens(Pipeline(self.source.encoded(self.encoding()), self.seed, stages), quietly)

    @functools.cached_property
    def packing(self) -> Packing | None:
        if not self.settings.pack:
            return None
        return Packing.of(self.token_lengths.lengths["x"], self.settings.pack, self.source)

    @property
    def rows(self) -> int | None:
        """How many rows there are to make batches of. Without packing, each is an example."""
        return len(self.packing) if self.packing else self.source.size

    @property
    def steps_per_epoch(self) -> int | None:
        """It is None if the data has no length."""
        if isinstance(self.source, BatchStream):
            return self.source.batches
        assert self.settings.batch_size
        return self.rows // self.settings.batch_size if self.rows else None

    @property
    def batch_sizes(self) -> set[int]:
        """The sizes of the batches, as far as they are known without reading any."""
        if self.settings.batch_size:
            return {self.settings.batch_size}
        loader = self.source.torch_loader if isinstance(self.source, BatchStream) else None
        return loader.batch_sizes() if loader else set()


@dataclass(frozen=True)
class Delivery:
    """Where a run's batches go. A loader without one reads whole batches on the calling thread."""

    devices: Devices
    end: int  # Workers read no further than this step.
    with_ids: bool  # Whether the processes of a group tell each other their examples' ids.
    place: Callable[[PyTree], PyTree]  # It starts to copy a batch's fields to the devices, where that helps.


class Loader:
    """The training batches by step. Close it to end its workers.

    Making one reads the batch at `step`, and learns from the data whatever `schema` doesn't say.

    Args:
        data: The examples, and how to batch them.
        schema: What earlier training learnt from the data. At step 0 everything is learnt anew.
        step: The first step whose batch will be asked for.
        position: Where a stream was at that step.
        delivery: The devices to make batches for, by workers if `data` has any.
        working: Shows the progress of measuring or replaying.
        group: The processes that divide the measuring among them. By default, those of the `delivery`.

    Attributes:
        schema: How the data is read. Evaluation and prediction read theirs the same way.
        spec: The shape and type of each field.
        workers: The data workers, while there are any.
    """

    def __init__(
        self,
        data: TrainingData,
        schema: Schema | None = None,
        step: int = 0,
        position: Position | None = None,
        delivery: Delivery | None = None,
        working: Working = quietly,
        group: ProcessGroup = ALONE,
    ) -> None:
        self.data = data
        self._group = delivery.devices.group if delivery else group
        source = data.source
        self._batch_size = batch_size = data.settings.batch_size or 1  # Batched data has one item for a step.
        known = schema if step else None
        packing = data.packing
        encoding = data.encoding(known.encoding if known else None)
        padding = known.padding if known and not source.is_batched and not packing else None
        stages = for_training(data.stages, source, encoding)
        self.pipeline = Pipeline(source.encoded(encoding), data.seed, stages, padding, packing)
        mixture = packing.mixture if packing else source.mixture
        self._order = ShuffledOrder(data.rows or batch_size, batch_size, data.seed, mixture)
        self._cursor: Cursor | ShardCursor | None = None
        if isinstance(source, BatchStream):
            self._cursor = source.batch_cursor(data.seed)
        elif isinstance(source, Stream):
            self._cursor = source.cursor(batch_size, data.seed)
        self._share: Share | None = None
        self.workers: Prefetcher | None = None
        self._ahead: tuple[int, Batch] | None = None
        self._delivery = delivery
        shards = self._shard_cursor(position)
        if self._cursor:
            # Every process learns the schema from the start of the whole stream, and so learns the same.
            self._cursor.seek(step, None if shards else position, working)
        if isinstance(self._cursor, BatchCursor) and self._cursor.replay_differed:
            self._report_inexact_resume(self._cursor, step)
        # It is kept, because the dry run looks at this batch before training uses it.
        self._first_step = step
        self._first = self._read_first(known, working)
        padding = data.token_lengths.padding(buckets=None) if packing else self.pipeline.padding
        self.schema = Schema(encoding, padding, data.settings.buckets, data.settings.pack)
        self.spec = self.schema.describe(spec_of(self._first.fields))
        if shards:
            shards.seek(step, position, working)
            self._cursor = shards
        if delivery:
            self._deliver(delivery)

    def batch(self, step: int, most: int = 1) -> Batch:
        """The batch that follows `step` earlier ones. Plain arrays give `most` batches at the cost of few."""
        ahead = self._ahead
        self._ahead = None
        if step == self._first_step:
            batch = self._first
        elif ahead and ahead[0] == step and ahead[1].steps <= most:
            batch = ahead[1]
        elif most > 1 and self._can_gather:
            batch = self._gather(step, most)
        elif self.workers:
            batch = self.workers.get(step)
        else:
            batch = self._placed(self.pipeline(self._request(step)))
        return self._share.joined(batch) if self._share else batch

    def check_workers(self) -> None:
        """Waits for the worker processes to start, and checks that they make the same first batch."""
        if not self.workers or self.data.settings.workers.kind != "process":
            return
        field = differing_field(self._first, self.workers.get(self._first_step))
        if field:
            raise UsageError(
                f"a data loader worker and the main process produced different values for {field!r} in "
                "the first batch. The dataset may depend on a module-level variable that was set at run "
                "time, or on its own random generator. Store such values in the dataset object, and draw "
                "random numbers from the `rng` argument of `transform`.",
                "workers",
            )

    def look_ahead(self, step: int, most: int) -> Batch | None:
        """Prepares and returns what `batch` will give next, where that is quick and runs no user code."""
        if most < 1 or not self._can_gather:
            return None
        batch = self._gather(step, most)
        if most == 1:
            batch = self._placed(batch)
        self._ahead = step, batch
        return batch

    def consumed(self, step: int) -> Position | None:
        """Lets a stream forget the batches before `step`, and returns its position there."""
        if not self._cursor:
            return None
        self._cursor.forget_before(step)
        return self._cursor.position(step)

    @property
    def queue_fill(self) -> float:
        """The share of the workers' queue that was ready for the latest batch."""
        return self.workers.fill if self.workers else 0.0

    def close(self) -> None:
        """Ends the workers. From here on, the calling thread reads."""
        if self.workers:
            self.workers.close()
        self.workers = None
        if isinstance(self._cursor, BatchCursor):
            self._cursor.close()

    def _shard_cursor(self, position: Position | None) -> ShardCursor | None:
        """Returns a cursor if the stream is read in shards. A new run has one for each process's rows."""
        stream = self.data.source
        if not self._delivery or not isinstance(stream, Stream) or isinstance(stream, BatchStream):
            return None
        rows = rows_to_read(self._delivery.devices, self.pipeline, self._batch_size)
        if position:
            count = saved_shard_count(position)
        else:
            wanted = 1 if rows is None else self._batch_size // len(rows)
            count = self._group.from_leader(lambda: stream.shard_count(wanted))
        return ShardCursor(stream, count, self._batch_size, rows, self.data.seed) if count > 1 else None

    def _placed(self, batch: Batch) -> Batch:
        if self._share or not self._delivery:
            return batch
        return batch._replace(fields=self._delivery.place(batch.fields))

    def _report_inexact_resume(self, cursor: BatchCursor, step: int) -> None:
        source = self.data.source
        if self.data.accepts_changes:
            source.notes.append(
                f"its batches up to step {step:,} differ from those that were trained on, so the resumed run "
                "won't be bit-for-bit identical to an uninterrupted one"
            )
            return
        cursor.forget_position()
        raise source.error(
            f"can't be resumed exactly: read again up to step {step:,}, it gave other batches than those "
            "that the run was trained on. Either the data has changed, or it depends on a random generator "
            "or a state that Onward can't restore. Draw from the global generators of NumPy, PyTorch or "
            "Python, which Onward seeds. To resume anyway, use accept_changes (--accept-changes)."
        )

    def _read_first(self, known: Schema | None, working: Working) -> Batch:
        """Chooses the padding. Examples are all read for it only if something shows that they are ragged."""
        if self.pipeline.packing:
            return self.pipeline(self._request(self._first_step))
        buckets = self.data.settings.buckets
        named = set(self.data.settings.ragged)
        if self.pipeline.padding:
            named |= self.pipeline.padding.widths.keys()
        if not self._cursor:
            with dividing_among(self._group):
                self._pad(find_known(self.pipeline, named, working))
        # A stream keeps the widths that it began with, since its next examples might suggest others.
        is_outdated = self._cursor and known and buckets != known.buckets
        if (named or buckets) and (is_outdated or not self.pipeline.padding):
            self._pad(self._measure(named, working))
            if not self.pipeline.padding:
                raise UsageError(
                    "the data has no variable-length field to pad. Remove the setting.", "buckets"
                )
        if known is None and not self.pipeline.padding and not self.data.source.is_batched:
            batch = self.pipeline.batch_if_even(self._request(self._first_step))
            if batch is not None:
                return batch
            self._pad(self._measure(named, working))
        return self.pipeline(self._request(self._first_step))

    def _measure(self, named: set[str], working: Working) -> RaggedFields:
        if not self._cursor:
            with dividing_among(self._group):
                return measure_all(self.pipeline, named, working)
        requests = [self._request(self._first_step)]
        with contextlib.suppress(Exception):  # A stream's end or failure is for its own step to report.
            while len(requests) * self._batch_size < _STREAM_SAMPLE:
                requests.append(self._request(self._first_step + len(requests)))
        return measure(self.pipeline, requests, named)

    def _pad(self, ragged: RaggedFields) -> None:
        settings = self.data.settings
        longest = max((int(each.max()) for each in ragged.lengths.values()), default=0)
        if isinstance(settings.buckets, list) and settings.buckets[-1] < longest:
            raise UsageError(
                f"the largest padded length is {settings.buckets[-1]}, but an example has length {longest}. "
                "Add a larger length, or truncate the examples in `preprocess`.",
                "buckets",
            )
        padding = ragged.padding(settings.buckets)
        if padding is None:
            return
        self.pipeline = dataclasses.replace(self.pipeline, padding=padding)
        if not self._cursor:
            buckets = padding.buckets_of(ragged.lengths)
            self._order = BucketedOrder(buckets, self._batch_size, self.data.seed, self._order.mixture)

    def _deliver(self, delivery: Delivery) -> None:
        if delivery.with_ids and self.pipeline.packing:
            raise UsageError(
                "a packed row holds several examples, so training has no loss for each one. Remove this "
                "setting or `pack`. After training, `onward eval --per-example` gives each example's loss.",
                "log.examples",
            )
        devices = delivery.devices
        if devices.group.size > 1:
            self._share = Share(devices, self.pipeline, delivery.with_ids)
        if self._share or isinstance(self._cursor, ShardCursor):
            request = self._request(self._first_step)
            if self.data.source.is_batched:
                devices.group.check_same(
                    {"the checksum of the first batch": checksum_batch(request.examples, 0)},
                    "Give every process the same whole batches, without a DistributedSampler.",
                )
            if request.whole is not None or isinstance(self._cursor, ShardCursor):
                self._first = self.pipeline(request)
        workers = self.data.settings.workers
        if not workers.count:
            return
        self._first = self._placed(self._first)
        self.workers = Prefetcher(self.pipeline, workers, self._request, self._placed, delivery.end)
        if workers.kind == "process":  # They take seconds to start, which can pass while the model compiles.
            self.workers.read_ahead(self._first_step)

    def _request(self, step: int) -> Request:
        if isinstance(self._cursor, BatchCursor):
            request = self._cursor.request(step)
        elif self._cursor:
            examples = self._cursor.batch(step)
            first = self._cursor.position(step)["examples"]
            request = Request(first + np.arange(len(examples)), step, 0, examples)
        else:
            # A mix repeats examples within an epoch, and each repeat must be augmented anew.
            epoch = step if self._order.mixture else step // self._order.steps_per_epoch
            request = Request(self._order.indices(step), step, epoch)
        return self._share.narrowed(request) if self._share else request

    @property
    def _can_gather(self) -> bool:
        return self.pipeline.only_gathers and not (self.workers or self._share)

    def _gather(self, step: int, steps: int) -> Batch:
        indices = np.concatenate([self._order.indices(each) for each in range(step, step + steps)])
        return self.pipeline(Request(indices, step))._replace(steps=steps)


def data_spec(data: object, preprocess: Callable[..., Any] | None = None) -> Spec:
    """Returns the shape and dtype of each field of a dataset, so that you can size a model from its data.

    In a config, a model function that has a parameter called `spec` receives this description of the training
    data.

    Args:
        data: Any data that `Trainer.fit` accepts. Unless it is a `DataLoader`, its items are taken for
            single examples.
        preprocess: A function that is applied to each example or batch, like the `preprocess` argument of
            `Trainer`.

    Returns:
        A dict that maps each field's name to an object with four attributes. `shape` is the shape without the
        batch axis, and `dtype` is the dtype. `classes` holds the class names, if the data has them. `ragged`
        is true for a variable-length field.

    Raises:
        UsageError: If the data can't be read, or its examples can't be stacked into a batch.

    Examples:
        >>> import numpy as np, onward
        >>> spec = onward.data_spec({"x": np.zeros((100, 28, 28), np.float32), "y": np.arange(100)})
        >>> spec["x"].shape, spec["x"].ragged
        ((28, 28), False)
    """
    source = open_source(data, "data")
    settings = Loading(batch_size=None if source.is_batched else min(source.size or 32, 32))
    training = TrainingData(source, settings, Stage.of(preprocess=preprocess), seed=0)
    with contextlib.closing(Loader(training)) as loader:
        return loader.spec
