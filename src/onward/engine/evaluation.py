"""Evaluation and prediction over many batches, each read while the device works on the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from onward.engine.contract import Context
from onward.engine.program import Program
from onward.engine.state import State
from onward.errors import UsageError, listing
from onward.metrics import Tallies
from onward.utils.images import Images
from onward.utils.trees import Arrays, count_rows, named_leaves


def evaluate(
    program: Program, state: State, batches: Iterable[Any], context: Context | None
) -> Iterator[tuple[Tallies, Arrays, dict[str, Images]]]:
    """Each batch's tallies, its values by example, and its pictures."""
    placed = enumerate(map(program.placement.batch, batches))
    return _one_behind(program.evaluate(state, batch, context, index) for index, batch in placed)


def predict(
    program: Program,
    state: State,
    batches: Iterable[Any],
    context: Context | None,
    function: Callable[..., Any] | None,
) -> Any:
    predictor = predictor_of(program, function)

    def checked(index: int, batch: Any) -> Any:
        output = predictor(state, program.placement.batch(batch), context, index)
        for name, array in named_leaves(output).items():
            if array.shape[:1] != (rows := count_rows(batch),):
                problem = f"for a batch of {rows}, its output {name!r} has shape {array.shape}."
                raise UsageError(f"{problem} Return one row for each example.", "predict")
        return output

    return joined(map(jax.device_get, _one_behind(checked(*numbered) for numbered in enumerate(batches))))


def predictor_of(program: Program, function: Callable[..., Any] | None) -> Any:
    # A ready loss knows how to call the model.
    return program.predictor(function or getattr(program.objective.loss.function, "outputs", _call_on_x))


def joined(parts: Iterable[Any]) -> Any:
    def join(*batches: np.ndarray) -> np.ndarray:
        widest = np.max([rows.shape for rows in batches], axis=0)[1:]
        gaps = ([(0, 0), *((0, gap) for gap in widest - rows.shape[1:])] for rows in batches)
        return np.concatenate(
            [np.pad(rows, gap) if np.any(gap) else rows for rows, gap in zip(batches, gaps, strict=True)]
        )

    return jax.tree.map(join, *parts)


def _one_behind(results: Iterable[Any]) -> Iterator[Any]:
    waiting: list[Any] = []
    for result in results:
        yield from waiting
        waiting = [result]
    yield from waiting


def _call_on_x(model: Any, batch: Any) -> Any:
    if not callable(model) or not isinstance(batch, Mapping) or "x" not in batch:
        fields = listing(map(repr, named_leaves(batch)))
        reason = (
            f"the input has no field 'x', only {fields}" if callable(model) else "the model isn't callable"
        )
        problem = f"the default is model(batch['x']), but {reason}. Give a function of (model, batch)."
        raise UsageError(problem, "predict")
    return model(batch["x"])
