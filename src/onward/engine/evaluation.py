"""Evaluation and prediction over many batches, each read while the device works on the next."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from onward.engine.compiled import jit
from onward.engine.loss import Context, Measurement, UserFunction
from onward.engine.state import Purpose, TrainState, derive_key
from onward.engine.step import TrainStep
from onward.errors import UsageError, listing
from onward.utils.trees import PyTree, count_rows, named_leaves, widened

T = TypeVar("T")


class Evaluator:
    """Runs a train step's model in evaluation mode. It holds no arrays, and changes no state."""

    def __init__(self, train_step: TrainStep) -> None:
        self._train_step = train_step
        self._objective = train_step.objective
        self._placement = train_step.placement
        self._measure = jit(train_step, self._evaluate, out_shardings=self._placement.whole)
        # It is bounded, since a caller may pass a new lambda each time.
        self._compiled_predictor = functools.lru_cache(maxsize=8)(self._compile_predictor)

    def evaluate(
        self, state: TrainState, batches: Iterable[PyTree], context: Context | None
    ) -> Iterator[Measurement]:
        """What the loss comes to on each batch."""
        placed = enumerate(map(self._placement.batch, batches))
        return _one_behind(self._measure(state, batch, context, index) for index, batch in placed)

    def trace(self, state: TrainState, batch: PyTree, context: Context | None) -> jax.stages.Traced:
        """The program that `evaluate` runs on such a batch. It isn't traced again then."""
        return self._measure.trace(state, self._placement.batch(batch), context, 0)  # type: ignore[no-any-return]

    def predict(
        self,
        state: TrainState,
        batches: Iterable[PyTree],
        context: Context | None,
        function: Callable[..., Any] | None,
    ) -> PyTree:
        """What `function` returns for all the batches, as NumPy arrays with a row for each example."""
        predictor = self._compiled_predictor(function)

        def predict_batch(index: int, batch: PyTree) -> PyTree:
            output = predictor(state, self._placement.batch(batch), context, index)
            rows = count_rows(batch)
            for name, array in named_leaves(output).items():
                if array.shape[:1] != (rows,):
                    raise UsageError(
                        f"the output {name!r} has shape {array.shape} for a batch of {rows} examples. "
                        "Return one row for each example.",
                        "predict",
                    )
            return output

        outputs = _one_behind(predict_batch(index, batch) for index, batch in enumerate(batches))
        return concatenate(map(jax.device_get, outputs))

    def predictor(self, function: Callable[..., Any] | None) -> Callable[..., PyTree]:
        """`function` as a pure function of `(state, batch, context, index)`, not yet compiled."""
        # A built-in loss knows how to call the model.
        function = function or getattr(self._objective.loss.function, "outputs", _call_on_x)
        user = UserFunction(function, "predict")
        half = self._objective.model.mode.dtype

        def predict(state: TrainState, batch: PyTree, context: Context | None, index: int) -> PyTree:
            key = derive_key(state.counters["seed"], Purpose.EVALUATE, index)
            outputs = self._objective.predict(user, state, batch, context, key)
            # NumPy and most files have no bfloat16.
            return jax.tree.map(lambda y: widened(y) if half and y.dtype == half else y, outputs)

        return predict

    def _compile_predictor(self, function: Callable[..., Any] | None) -> Any:
        return jit(self._train_step, self.predictor(function), out_shardings=self._placement.whole)

    def _evaluate(self, state: TrainState, batch: PyTree, context: Context | None, index: int) -> Measurement:
        key = derive_key(state.counters["seed"], Purpose.EVALUATE, index)
        return self._objective.measure(state, batch, context, key, dropped=None)._replace(buffers={})


def concatenate(batches: Iterable[PyTree]) -> PyTree:
    """Joins the batches' rows. Arrays whose width follows the padding are filled with zeros to the widest."""

    def join(*parts: np.ndarray) -> np.ndarray:
        widest = np.max([rows.shape for rows in parts], axis=0)[1:]
        padded = []
        for rows in parts:
            gaps = [(0, 0), *((0, gap) for gap in widest - rows.shape[1:])]
            padded.append(np.pad(rows, gaps) if np.any(gaps) else rows)
        return np.concatenate(padded)

    return jax.tree.map(join, *batches)


def _one_behind(results: Iterable[T]) -> Iterator[T]:
    """Yields each result only when the next has been started, so that the device never waits."""
    waiting: list[T] = []
    for result in results:
        yield from waiting
        waiting = [result]
    yield from waiting


def _call_on_x(model: Any, batch: PyTree) -> PyTree:
    if not callable(model):
        reason = "the model isn't callable"
    elif not isinstance(batch, Mapping) or "x" not in batch:
        reason = f"the input has no field 'x', only {listing(map(repr, named_leaves(batch)))}"
    else:
        return model(batch["x"])
    raise UsageError(
        f"by default, Onward predicts with model(batch['x']), but {reason}. "
        "Pass a function of (model, batch) as `predict`.",
        "predict",
    )
