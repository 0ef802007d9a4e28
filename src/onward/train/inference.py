"""What can be asked of the current weights, by a trainer's owner and by a callback alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.adapters.base import Mode
from onward.data.eval_loader import EvalLoader
from onward.data.load import open_source
from onward.data.sources import ID
from onward.engine.evaluation import concatenate
from onward.engine.loss import Context
from onward.engine.state import Purpose, TrainState, derive_key
from onward.errors import UsageError
from onward.metrics import Totals
from onward.train.core import TrainerCore
from onward.train.settings import Batching
from onward.utils.images import Images
from onward.utils.trees import PyTree


class Inference:
    """The methods that `Trainer` and `RunView` share. None of them changes the weights."""

    def __init__(self, core: TrainerCore) -> None:
        self._core = core

    @property
    def state(self) -> PyTree:
        """A copy of the buffers that the loss receives as `state`, or `None` if there are none."""
        layout = self._core.train_step.objective.model.hand_state
        if layout is None:
            return None
        arrays = self._core.state.model_arrays()
        return layout.fill(self._core.placement.own({name: arrays[name] for name in layout.names}))

    @property
    def ema_model(self) -> Any:
        """A copy of the model that uses the EMA (exponential moving average) of the weights.

        Its buffers, such as BatchNorm statistics, have their current values.

        Raises:
            UsageError: The trainer was built without `ema`.
        """
        return self._copy_model(ema=True)

    def evaluate(
        self, data: object, batch_size: int = 256, *, context: PyTree = None, ema: bool = False
    ) -> dict[str, Any]:
        """Computes the loss and its metrics over every example of a dataset, in evaluation mode.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"w": 2.0}, lambda model, batch: (model["w"] - batch["y"]) ** 2)
        >>> trainer.evaluate({"y": np.array([1.0, 5.0])})
        {'loss': 5.0}

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts. It is read and preprocessed in the
                same way as the training data.
            batch_size: The number of examples in each batch. It doesn't affect the result.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            The `loss` and each metric by name. Each value is a float, unless an `onward.statistic`
            returns an array.

        Raises:
            UsageError: The data can't be read, or `ema` is set and the trainer keeps no EMA.
        """
        loader = make_eval_loader(self._core, data, batch_size)
        return evaluate(self._core, loader, context=context, ema=ema).metrics

    def evaluate_examples(
        self, data: object, batch_size: int = 256, *, context: PyTree = None, ema: bool = False
    ) -> dict[str, np.ndarray]:
        """Computes the loss and metrics of each individual example in a dataset.

        Use it to find the examples that the model does worst on.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"w": 2.0}, lambda model, batch: (model["w"] - batch["y"]) ** 2)
        >>> trainer.evaluate_examples({"y": np.array([1.0, 5.0])})["loss"].tolist()
        [1.0, 9.0]

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts.
            batch_size: The number of examples in each batch.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            A dict of arrays with one row for each example, in the order of the data. The keys are `index`,
            `id` if the data has that field, `loss`, and the name of each metric.

        Raises:
            UsageError: The data can't be read, or the loss returns only scalars.
        """
        loader = make_eval_loader(self._core, data, batch_size)
        return evaluate(self._core, loader, context=context, ema=ema, by_example=True).examples

    def predict(
        self,
        data: object,
        fn: Callable[..., Any] | None = None,
        batch_size: int = 256,
        *,
        context: PyTree = None,
        ema: bool = False,
    ) -> PyTree:
        """Runs the model on every example of a dataset, in evaluation mode.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"w": 2.0}, lambda model, batch: 0.0)
        >>> trainer.predict(np.array([1.0, 5.0]), lambda model, x: model["w"] * x).tolist()
        [2.0, 10.0]

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts. It needs no labels.
            fn: A function of `(model, batch)` that returns an array or a pytree of arrays. It can have the
                same optional parameters as a loss. The default is `model(batch["x"])`.
            batch_size: The number of examples in each batch.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            The outputs of `fn` as NumPy arrays, with one row for each example, in the order of the data.
            Outputs whose length depends on the batch's padded length are padded with zeros to the longest.

        Raises:
            UsageError: The data can't be read, or `fn` doesn't return one row per example.
        """
        loader = make_eval_loader(self._core, data, batch_size, labelled=False)
        outputs, _ = predict(self._core, loader, fn, context=context, ema=ema)
        return outputs

    def _copy_model(self, ema: bool) -> Any:
        core = self._core
        key = derive_key(np.uint32(core.state.seed), Purpose.EVALUATE)
        arrays = core.placement.own(state_to_evaluate(core, ema).model_arrays())
        return core.train_step.objective.model.adapter.assemble(arrays, key, Mode())


def make_eval_loader(
    core: TrainerCore, data: object, batch_size: int, labelled: bool = True, limit: int | None = None
) -> EvalLoader:
    """Reads `data` the way the trainer read its training data."""
    batch_size = Batching.parse({"batch_size": batch_size}).batch_size
    source = open_source(data, "data")
    seed = core.state.seed
    return EvalLoader(source, batch_size, core.schema, core.stages, seed, core.placement, labelled, limit)


def state_to_evaluate(core: TrainerCore, ema: bool) -> TrainState:
    """The state, with either the weights or their moving average."""
    if not ema:
        return core.state
    if core.train_step.objective.settings.ema is None:
        raise UsageError(
            "the trainer keeps no EMA (exponential moving average) of the weights. Train with the ema "
            "setting, for example ema=0.999.",
            "ema",
        )
    return core.state.averaged()


def place_context(core: TrainerCore, given: PyTree) -> Context | None:
    """A context that is given for a single call, on the devices, or else the trainer's own."""
    if given is None:
        return core.context
    context = Context.of(given)
    placement = core.placement
    if placement.splits_state:
        placement = placement.for_model(context.params | context.buffers, strict=False)
    return placement.place(context)


def predict(
    core: TrainerCore,
    loader: EvalLoader,
    function: Callable[..., Any] | None,
    *,
    context: PyTree = None,
    ema: bool,
) -> tuple[PyTree, list[np.ndarray]]:
    """The outputs, and each batch's ids if the data has any."""
    ids = []

    def batches() -> Iterator[PyTree]:
        for batch in loader:
            if ID in batch.identity:
                ids.append(batch.identity[ID])
            yield batch.fields

    state = state_to_evaluate(core, ema)
    return core.evaluator.predict(state, batches(), place_context(core, context), function), ids


class Evaluated(NamedTuple):
    metrics: dict[str, Any]
    examples: dict[str, np.ndarray]  # It is empty unless they were asked for.
    images: dict[str, Images]  # Those of the first batch.


def evaluate(
    core: TrainerCore,
    loader: EvalLoader,
    *,
    context: PyTree = None,
    ema: bool,
    by_example: bool = False,
    before_batch: Callable[[int], None] = lambda index: None,
) -> Evaluated:
    """The loss over all the loader's batches. `before_batch` is told how many of them have been read."""
    identities = []

    def batches() -> Iterator[PyTree]:
        before_batch(0)
        for index, batch in enumerate(loader, start=1):
            if by_example:
                identities.append(batch.identity)
            yield batch.fields
            before_batch(index)

    totals = Totals()
    images: dict[str, Images] = {}
    values = []
    state = state_to_evaluate(core, ema)
    for measured in core.evaluator.evaluate(state, batches(), place_context(core, context)):
        images = images or measured.images
        totals.add(measured.tallies)
        if by_example:
            values.append(jax.device_get(measured.examples))
    if not by_example:
        return Evaluated(totals.results(), {}, images)
    # A short last batch can be as long as some other axis by chance.
    common = set.intersection(*map(set, values))
    columns = concatenate({name: batch[name] for name in common} for batch in values)
    identity = {name: np.concatenate([each[name] for each in identities]) for name in identities[0]}
    return Evaluated(totals.results(), example_table(identity, columns), images)


def example_table(identity: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """One table of who the examples are and what they came to, the loss first."""
    clashes = values.keys() & {"step", *identity}
    if clashes:
        raise UsageError(
            f"the metric name {min(clashes)!r} is reserved for a column of the per-example results. Rename "
            "that metric.",
            "loss",
        )
    if not values:
        problem = "the loss returns only scalars, so there are no per-example values."
        raise UsageError(
            f"{problem} Return an array with one value for each example, without taking its mean.", "loss"
        )
    names = sorted(values, key=lambda name: (name != "loss", name))
    return {**identity, **{name: values[name] for name in names}}
