"""What can be asked of the current weights, by a trainer's owner and by a callback alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.data.intake import Intake, Reader
from onward.data.load import open_source
from onward.data.sources import ID
from onward.engine import evaluation as passes
from onward.engine.learner import Learner
from onward.errors import UsageError
from onward.metrics import Totals
from onward.train.settings import Batching
from onward.utils.images import Images


class Inference:
    """With `ema=True`, each method uses the moving average of the weights."""

    def __init__(self, learner: Learner, intake: Intake) -> None:
        self._learner, self._intake = learner, intake

    @property
    def state(self) -> Any:
        """A copy of the buffers that the loss passes by hand, or None."""
        return self._learner.hand_state()

    @property
    def ema_model(self) -> Any:
        """A native model with the moving average of the weights, and the current buffers."""
        return self._learner.model(ema=True)

    def evaluate(
        self, data: Any, batch_size: int = 256, *, context: Any = None, ema: bool = False
    ) -> dict[str, Any]:
        """The loss and its metrics over every example of `data`, with the model in evaluation mode."""
        reader = reader_of(self, data, batch_size)
        return evaluate_source(self._learner, reader, context=context, ema=ema).metrics

    def evaluate_examples(
        self, data: Any, batch_size: int = 256, *, context: Any = None, ema: bool = False
    ) -> dict[str, np.ndarray]:
        """Each example's own loss and metrics, in order, beside its `index` and any `id` that it has."""
        reader = reader_of(self, data, batch_size)
        return evaluate_source(self._learner, reader, context=context, ema=ema, by_example=True).examples

    def predict(
        self,
        data: Any,
        fn: Callable[..., Any] | None = None,
        batch_size: int = 256,
        *,
        context: Any = None,
        ema: bool = False,
    ) -> Any:
        """What `fn(model, batch)` returns, as NumPy arrays with one row per example, in order.

        `fn` may return a nest of arrays, and may name the same extra arguments as a loss. It defaults to
        `model(batch["x"])`. Outputs whose length follows the padding are filled up with zeros to the widest.
        """
        reader = reader_of(self, data, batch_size, labelled=False)
        return predict_source(self._learner, reader, fn, context=context, ema=ema)[0]


def learner_of(inference: Inference) -> Learner:
    """For Onward's own commands."""
    return inference._learner


def intake_of(inference: Inference) -> Intake:
    return inference._intake


def reader_of(
    inference: Inference, data: Any, batch_size: int, labelled: bool = True, limit: int | None = None
) -> Reader:
    batch_size = Batching.parse({"batch_size": batch_size}).batch_size
    learner, source = inference._learner, open_source(data, "data")
    return inference._intake.reader(source, batch_size, learner.seed, learner.placement, labelled, limit)


def predict_source(
    learner: Learner, reader: Reader, function: Callable[..., Any] | None, *, context: Any = None, ema: bool
) -> tuple[Any, list[np.ndarray]]:
    """The outputs, and each batch's ids if the data has any."""
    ids = []

    def batches() -> Iterator[Any]:
        for batch in reader:
            if ID in batch.identity:
                ids.append(batch.identity[ID])
            yield batch.fields

    state = learner.seen_as(ema)
    return passes.predict(learner.program, state, batches(), learner.context_of(context), function), ids


class Evaluated(NamedTuple):
    metrics: dict[str, Any]
    examples: dict[str, np.ndarray]  # Only if they were asked for.
    images: dict[str, Images]  # Of the first batch.


def evaluate_source(
    learner: Learner,
    reader: Reader,
    *,
    context: Any = None,
    ema: bool,
    by_example: bool = False,
    before_batch: Callable[[int], None] = lambda index: None,
) -> Evaluated:
    first_images: dict[str, Images] = {}
    identities: list[dict[str, np.ndarray]] = []
    totals, values = Totals(), []

    def batches() -> Iterator[Any]:
        before_batch(0)
        for index, batch in enumerate(reader, start=1):
            identities.extend([batch.identity] if by_example else [])
            yield batch.fields
            before_batch(index)

    state = learner.seen_as(ema)
    for tallies, examples, images in passes.evaluate(
        learner.program, state, batches(), learner.context_of(context)
    ):
        first_images = first_images or images
        totals.add(tallies)
        values += [jax.device_get(examples)] if by_example else []
    if not by_example:
        return Evaluated(totals.results(), {}, first_images)
    # A short last batch can be as long as some other axis by chance.
    common = set.intersection(*map(set, values))
    columns = passes.joined({name: batch[name] for name in common} for batch in values)
    identity = {name: np.concatenate([each[name] for each in identities]) for name in identities[0]}
    return Evaluated(totals.results(), beside(identity, columns), first_images)


def beside(identity: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """One table of who the examples are and what they came to, the loss first."""
    for name in values.keys() & {"step", *identity}:
        raise UsageError(f"a table of examples has its own column {name!r}. Rename that metric.", "loss")
    if not values:
        problem = "it returns only scalars, so no example has a value of its own."
        raise UsageError(f"{problem} Return the array before taking its mean.", "loss")
    return {**identity, **{name: values[name] for name in sorted(values, key=lambda n: (n != "loss", n))}}
