"""Looks on the host for the mistakes that a compiled loss would silently train on.

For each kind of batch, it reads the trace of the program that is about to run. After that, a batch costs only
a look at the smallest and largest of its integers. The loss is traced or run again only on suspicion.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.data.fields import field_name
from onward.data.pipeline import Batch
from onward.engine.broadcasts import find_broadcast, may_broadcast
from onward.engine.compiled import jit
from onward.engine.dataflow import INPUT, Graph
from onward.engine.flops import live_inputs
from onward.engine.gradients import split_microbatches
from onward.engine.labels import Labels, find_labels
from onward.engine.loss import Context, Measurement
from onward.engine.state import TrainState
from onward.engine.step import TrainStep
from onward.errors import UsageError
from onward.metrics import ratio
from onward.train.bad_labels import BadLabels, LabelError, find_bad_labels
from onward.utils.distributed import whole
from onward.utils.integers import describe_overflow, overflowing
from onward.utils.seeding import borrowed_globals
from onward.utils.trees import PyTree, count_rows, key_for

# A batch of this many times the rows still divides among the devices, and is unlike any other axis.
_UNUSUAL_FACTOR = 37


class IntegerOverflowError(UsageError):
    """A field holds an integer that a device can't."""


class Trace(NamedTuple):
    """What a function does with a batch."""

    graph: Graph
    is_used: list[bool]  # For each of the batch's leaves.


class Call(NamedTuple):
    """How the loss is called on a batch.

    Attributes:
        state: Returns the training state, which few checks need.
        context: The loss's context.
        training: Whether the call is for an update.
        program: Traces the program that makes the call, which takes the state and the batch first.
    """

    state: Callable[[], TrainState]
    context: Context | None
    training: bool
    program: Callable[[PyTree], jax.stages.Traced]


class BatchChecks:
    """Checks batches against one loss. It gives each warning once.

    Args:
        train_step: The step whose loss the batches are for.
        warn: Shows a warning.
    """

    def __init__(self, train_step: TrainStep, warn: Callable[[str], None]) -> None:
        self._objective = train_step.objective
        self._placement = train_step.placement
        self._microbatches_in_update = train_step.microbatches
        self._warn = warn
        self._labels: dict[Hashable, list[Labels]] = {}  # By the kind of batch.
        self._is_used: dict[Hashable, list[bool]] = {}  # Likewise.
        self._traces: dict[Hashable, Trace] = {}  # By the shapes of a batch.
        self._tried: set[Hashable] = set()  # The ranges of invalid labels that need no second look.
        self._warned: set[Hashable] = set()
        self._noisy_loss = jit(
            train_step, self._loss_with_noise, static_argnums=0, out_shardings=self._placement.whole
        )

    def check(self, call: Call, batch: Batch, skips: bool = False) -> None:
        """Checks a batch that the loss is about to get.

        Args:
            call: How the loss gets it.
            batch: The batch, or those of several steps.
            skips: Whether a step with a NaN loss is skipped, so that its cause is only worth a warning.

        Raises:
            IntegerOverflowError: The loss uses an integer that doesn't fit in 32 bits.
            LabelError: It uses a label that is no class.
        """
        leaves, structure = jax.tree.flatten(batch.fields)
        # A single example shows no broadcast, so it doesn't stand for larger batches.
        is_single = bool(leaves) and getattr(leaves[0], "shape", ())[:1] == (1,)
        kind = call.training, structure, is_single
        is_new = kind not in self._labels
        uses = self._survey(call, batch) if is_new else self._labels[kind]
        for place, value in overflowing(batch.ranges).items():
            if kind not in self._is_used:
                self._is_used[kind] = self._trace(call, self._outline(batch, call.training)).is_used
            if self._is_used[kind][place]:
                raise _overflow_error(batch.fields, place, value)
        untried = {(call.training, skips, each) for each in _invalid_ranges(uses, batch)} - self._tried
        # Trying labels out takes all processes, and each knows the ranges of only its own rows.
        if is_new or (untried and self._placement.group.size == 1):
            for bad, message in self._bad_labels(call, batch, uses, loss_was_nan=False):
                if bad.is_certain and not (skips and bad.makes_nan):
                    raise LabelError(message)
                self.warn_once(bad.use.field, message)
            self._tried |= untried
        self._labels[kind] = uses

    def warn_of_mistakes(self, call: Call, batch: Batch) -> None:
        """Checks a batch for someone who wants to look at it even if it can't be trained on."""
        try:
            self.check(call, batch)
        except (LabelError, IntegerOverflowError) as error:
            self.warn_once(type(error).__name__, str(error))

    def explain_nan(self, call: Call, batch: Batch) -> None:
        """Raises a `LabelError` if a label is why this batch's loss was NaN."""
        uses = self._survey(call, batch)
        for _, message in self._bad_labels(call, batch, uses, loss_was_nan=True):
            raise LabelError(message)

    def _survey(self, call: Call, batch: Batch) -> list[Labels]:
        """Warns of a broadcast, and returns the fields that the loss reads as labels."""
        fields = self._outline(batch, call.training)
        if self._microbatches(call.training) > 1:  # The update hides the loss in a loop.
            graph = self._trace(call, fields).graph
        else:
            graph = Graph.of(call.program(batch.part(0).fields).jaxpr.jaxpr, call.state(), fields)
        if "broadcast" not in self._warned and may_broadcast(graph, count_rows(fields)):
            self._check_broadcast(call, fields)
        return find_labels(graph)

    def _check_broadcast(self, call: Call, fields: PyTree) -> None:
        rows = count_rows(fields)
        found = find_broadcast(self._trace(call, fields).graph, rows)
        if found is None:
            return
        # Another axis may be as long as the batch by chance. A loss for one fixed size can't be asked.
        with contextlib.suppress(Exception):
            larger = self._trace(call, _with_rows(fields, rows * _UNUSUAL_FACTOR))
            if find_broadcast(larger.graph, rows * _UNUSUAL_FACTOR) is None:
                return
        location = found.result.location.rpartition("/")[2]
        self.warn_once(
            "broadcast",
            f"The loss broadcasts an array of shape {found.column} against one of shape ({rows},), at "
            f"{location}. The result has shape {found.result.shape}, so every example is compared with "
            "every other. Give both arrays the same shape, for example with outputs[:, 0]. If you do want "
            "all pairs, write a[:, None] and b[None, :].",
        )

    def _trace(self, call: Call, fields: PyTree) -> Trace:
        """The loss by itself, without the gradients and the optimizer around it."""
        form = call.training, jax.tree.structure(fields), *map(np.shape, jax.tree.leaves(fields))
        if form not in self._traces:
            loss = self._placement.within(functools.partial(self._measure, call.training))
            self._traces[form] = trace(loss, call.state(), fields, call.context)
        return self._traces[form]

    def _bad_labels(
        self, call: Call, batch: Batch, uses: list[Labels], loss_was_nan: bool
    ) -> Iterator[tuple[BadLabels, str]]:
        """Yields the labels that spoil the loss, with a message."""
        for part in self._parts(batch, call.training) if uses else ():
            leaves = jax.tree.leaves(part.fields)
            columns = {use.field: np.asarray(whole(leaves[use.field])) for use in uses}
            if not any(use.suspects(columns[use.field], loss_was_nan).any() for use in uses):
                continue
            # The number of classes may follow the batch's shape, as where a label is a position.
            for use in find_labels(self._trace(call, part.fields).graph):
                labels = np.asarray(whole(leaves[use.field]))
                loss_with = functools.partial(self._loss_with, call, part.fields, use.field)
                bad = find_bad_labels(use, labels, loss_with, loss_was_nan)
                if bad:
                    yield bad, bad.describe(_field_names(part.fields)[use.field], part.identity.get("index"))

    def _microbatches(self, training: bool) -> int:
        return self._microbatches_in_update if training else 1

    def _outline(self, batch: Batch, training: bool) -> PyTree:
        """The shapes and dtypes of the `_parts`. Unlike their values, these need no other process."""
        microbatches = self._microbatches(training)

        def first_part(fields: PyTree) -> PyTree:
            if microbatches == 1:
                return fields
            return jax.tree.map(operator.itemgetter(0), split_microbatches(fields, microbatches))

        return jax.eval_shape(first_part, batch.part(0).fields)

    def _parts(self, batch: Batch, training: bool) -> Iterator[Batch]:
        """Yields what the loss gets at one time, which is a step's batch or one of its microbatches."""
        microbatches = self._microbatches(training)
        for step in range(batch.steps):
            own = batch.part(step)
            if microbatches == 1:
                yield own
                continue
            stacked = split_microbatches(jax.tree.map(_as_array, own.fields), microbatches)
            for place in range(microbatches):
                identity = {name: np.split(each, microbatches)[place] for name, each in own.identity.items()}
                yield Batch(jax.tree.map(operator.itemgetter(place), stacked), identity, own.padding)

    def _loss_with(self, call: Call, fields: PyTree, place: int, labels: np.ndarray) -> float:
        leaves, structure = jax.tree.flatten(fields)
        leaves[place] = labels
        changed = self._placement.batch(jax.tree.unflatten(structure, leaves))
        return float(self._noisy_loss(call.training, call.state(), changed, call.context))

    def _measure(
        self, training: bool, state: TrainState, fields: PyTree, context: Context | None
    ) -> Measurement:
        return self._objective.measure(state, fields, context, jax.random.key(0), {} if training else None)

    def _loss_with_noise(
        self, training: bool, state: TrainState, fields: PyTree, context: Context | None
    ) -> jax.Array:
        """Weights that start at zero give every class the same loss, and would hide which labels count."""
        params = {}
        for name, weights in state.params.items():
            noise = 0.01 * jax.random.uniform(key_for(name, jax.random.key(0)), weights.shape)
            params[name] = weights + noise.astype(weights.dtype)
        measured = self._measure(training, state.replace(params=params), fields, context)
        return ratio(measured.tallies["loss"])

    def warn_once(self, subject: Hashable, message: str) -> None:
        """Shows a warning, unless there has been one about this subject."""
        if subject not in self._warned:
            self._warned.add(subject)
            self._warn(message)


def trace(function: Callable[..., Any], state: TrainState, fields: PyTree, context: Context | None) -> Trace:
    """Traces `function(state, fields, context)`."""
    with borrowed_globals(0, "check", 0):  # If the function draws from them, its real trace must not notice.
        jaxpr = jax.make_jaxpr(function)(state, fields, context).jaxpr
    is_used = live_inputs(jaxpr)[len(jax.tree.leaves(state)) :]
    return Trace(Graph.of(jaxpr, state, fields), is_used)


def whole_outputs(traced: Trace, batch: Batch) -> dict[int, np.ndarray]:
    """The outputs of a predict function that are fields too large for a device, such as ids, by their place.

    Raises:
        UsageError: The function computes something from such a field.
    """
    leaves = jax.tree.leaves(batch.fields)
    outputs = {}
    for place, value in overflowing(batch.ranges).items():
        for position, output in enumerate(traced.graph.outputs):
            if place not in output.fields or not traced.is_used[place]:
                continue
            if output.op != INPUT or not isinstance(leaves[place], np.ndarray):
                raise _overflow_error(batch.fields, place, value)
            outputs[position] = leaves[place]
    return outputs


def _with_rows(fields: PyTree, rows: int) -> PyTree:
    """The outline of a batch like this one, with another number of examples."""
    own_rows = count_rows(fields)

    def resized(leaf: Any) -> Any:
        if np.shape(leaf)[:1] != (own_rows,):
            return leaf
        return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)

    return jax.tree.map(resized, fields)


def _invalid_ranges(uses: list[Labels], batch: Batch) -> set[Hashable]:
    """How far each field of labels reaches beyond its classes, if it does."""
    ranges: set[Hashable] = set()
    for use in uses:
        last = use.classes - 1
        low, high, _ = batch.ranges.get(use.field, (0, 0, None))
        if low < 0 or high > last:
            ranges.add((use, min(low, 0), max(high, last)))
    return ranges


def _as_array(leaf: Any) -> Any:
    return whole(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)


def _field_names(fields: PyTree) -> list[str]:
    return [field_name(path) for path, _ in jax.tree.leaves_with_path(fields)]


def _overflow_error(fields: PyTree, place: int, value: int) -> UsageError:
    return IntegerOverflowError(describe_overflow(f"The field {_field_names(fields)[place]!r}", value))
