"""What can be asked of the current weights, by a trainer's owner and by a callback alike."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from onward.data.eval_loader import EvalLoader
from onward.data.load import open_source
from onward.data.outputs import id_column, with_columns
from onward.data.pipeline import Batch
from onward.data.schema import Spec
from onward.data.sources import ID, Source
from onward.engine.evaluation import concatenate
from onward.engine.loss import Context, Measurement
from onward.engine.state import Purpose, TrainState, derive_key
from onward.errors import UsageError
from onward.metrics import Totals
from onward.train import generation
from onward.train.bad_labels import LabelError
from onward.train.batch_checks import Call, trace, whole_outputs
from onward.train.classes import find_classifier
from onward.train.core import TrainerCore
from onward.train.settings import Batching, Generating
from onward.utils.images import Images
from onward.utils.integers import overflowing
from onward.utils.trees import Arrays, PyTree


class _Default(int):
    """A default that can be told from the same number given by the caller."""


DEFAULT_BATCH_SIZE = _Default(256)


class Inference:
    """The methods that `Trainer` and `RunView` share. None of them changes the weights."""

    def __init__(self, core: TrainerCore) -> None:
        self._core = core
        # `load_run` sets these from the run's config and record.
        self._default_predict: Callable[..., Any] | None = None
        self._spec: Spec = {}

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
        return copy_model(self._core, ema=True)

    def evaluate(
        self,
        data: object,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        *,
        context: PyTree = None,
        ema: bool = False,
    ) -> dict[str, Any]:
        """Computes the loss and its metrics over every example of a dataset, in evaluation mode.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"w": 2.0}, lambda model, batch: (model["w"] - batch["y"]) ** 2)
        >>> trainer.evaluate({"y": np.array([1.0, 5.0])})
        {'loss': 5.0}

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts. It is read and preprocessed in the
                same way as the training data.
            batch_size: The number of examples in each batch. It doesn't affect the result. Pass `None` if
                the data is already batched. A `DataLoader` needs no batch size.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            The `loss` and each metric by name. Each value is a float, unless the metric's own function
            returns an array.

        Raises:
            UsageError: The data can't be read, a label is no class, or `ema` is set and the trainer keeps
                no EMA.
        """
        loader = self._open(data, batch_size)
        return evaluate(self._core, loader, context=context, ema=ema).metrics

    def evaluate_examples(
        self,
        data: object,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        *,
        context: PyTree = None,
        ema: bool = False,
    ) -> dict[str, np.ndarray]:
        """Computes the loss and metrics of each individual example in a dataset.

        Use it to find the examples that the model does worst on.

        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"w": 2.0}, lambda model, batch: (model["w"] - batch["y"]) ** 2)
        >>> trainer.evaluate_examples({"y": np.array([1.0, 5.0])})["loss"].tolist()
        [1.0, 9.0]

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts.
            batch_size: The number of examples in each batch, or `None` if the data is already batched.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            A dict of arrays with one row for each example, in the order of the data. The keys are `index`,
            `id` if the data has that field, `loss`, and the name of each metric.

        Raises:
            UsageError: The data can't be read, or the loss returns only scalars.
        """
        loader = self._open(data, batch_size)
        self._warn_if_shuffled(loader)
        found = evaluate(self._core, loader, context=context, ema=ema, by_example=True, in_total=False)
        return found.examples

    def predict(
        self,
        data: object,
        fn: Callable[..., Any] | None = None,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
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
                same optional parameters as a loss. The default is `model(batch["x"])`, or the config's
                `predict` function for a trainer from `load_run`.
            batch_size: The number of examples in each batch, or `None` if the data is already batched.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            The outputs of `fn` as NumPy arrays, with one row for each example, in the order of the data.
            Outputs whose length depends on the batch's padded length are padded with zeros to the longest.

        Raises:
            UsageError: The data can't be read, or `fn` doesn't return one row per example.
        """
        loader = self._open(data, batch_size, labelled=False)
        self._warn_if_shuffled(loader)
        function = self._default_predict if fn is None else fn
        outputs, _ = predict(self._core, loader, function, context=context, ema=ema)
        return outputs

    def classify(
        self,
        data: object,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        *,
        context: PyTree = None,
        ema: bool = False,
    ) -> dict[str, np.ndarray]:
        """Predicts the class of every example in a dataset, and the probability of each class.

        >>> import numpy as np, onward
        >>> loss = onward.losses.Classification(forward=lambda model, batch: model["w"] * batch["x"])
        >>> table = onward.Trainer({"w": 2.0}, loss).classify({"x": np.array([-1.0, 3.0])})
        >>> list(table), table["class"].tolist()
        (['class', 'probability_0', 'probability_1'], [0, 1])

        Args:
            data: The dataset, in any form that `Trainer.fit` accepts. It needs no labels.
            batch_size: The number of examples in each batch, or `None` if the data is already batched.
            context: Overrides the trainer's context, for this call only.
            ema: Whether to use the EMA (exponential moving average) of the weights.

        Returns:
            A dict of columns with one row for each example, ready for `pandas.DataFrame`. It has any id, the
            likeliest `class`, and `probability_NAME` for each class. Classes are named as in the training
            data, or else numbered. With `MultiLabel`, `class_NAME` has a 0 or 1 for each label.

        Raises:
            UsageError: The data can't be read, or the loss is neither `Classification` nor `MultiLabel`. A
                trainer from `load_run` may also have your own cross-entropy loss.
        """
        core = self._core
        classifier = find_classifier(core, self._spec)
        repair = "Call `predict` for the model's outputs, and apply a softmax or a sigmoid to them yourself."
        if classifier is None:
            raise UsageError(
                "classify needs the loss Classification or MultiLabel, which tells it what the model's "
                f"outputs mean. {repair}"
            )
        loader = self._open(data, batch_size, labelled=False)
        self._warn_if_shuffled(loader)
        outputs, ids = predict(core, loader, None, context=context, ema=ema)
        classified = classifier.read(outputs)
        if classified is None:
            raise UsageError(f"classify needs outputs of the shape (examples, classes). {repair}")
        encoding = core.schema.encoding if core.schema else None
        return with_columns(id_column(encoding or {}, ids), classified.columns())

    def generate(self, prompts: object, *, ema: bool = False, **options: Any) -> list[str]:
        """Generates text with a causal language model of Transformers, which uses its key-value cache.

        The prompts are read with the tokenizer of the training data. After training on chats, each prompt
        is put into the chat template as the user's turn.

        Args:
            prompts: A list of strings or chats, or the path of a file like the training file.
            ema: Whether to use the EMA (exponential moving average) of the weights.
            options: `max_new_tokens`, `batch_size`, and other options of Transformers' `generate`. The search
                is greedy unless `do_sample` is set. Sampling is seeded by the trainer's seed.

        Returns:
            The generated text for each prompt, without the prompt.

        Raises:
            UsageError: The model is of another kind, it wasn't trained on text, or an option is unknown.
        """
        core = self._core
        settings = Generating.parse(options, "generate")
        opened = generation.read_prompts(core, open_source(prompts, "prompts"), settings)
        for note in opened.notes:
            core.checks.warn_once(note, f"The prompts: {note}.")
        return generation.generate(copy_model(core, ema), opened, settings, core.state.seed)

    def _open(self, data: object, batch_size: int | None, labelled: bool = True) -> EvalLoader:
        """Opens the data, and says once what reading it skipped or filled in."""
        loader = make_eval_loader(self._core, data, batch_size, labelled)
        for note in loader.source.notes:
            self._core.checks.warn_once(note, f"{loader.source.label}: {note}.")
        return loader

    def _warn_if_shuffled(self, loader: EvalLoader) -> None:
        if loader.is_shuffled:
            self._core.warn(
                "The DataLoader shuffles its examples, so the results aren't in the order of its dataset. "
                "Create it with shuffle=False."
            )


def copy_model(core: TrainerCore, ema: bool) -> Any:
    """The model as an object of its own library, with any LoRA factors merged in."""
    key = derive_key(np.uint32(core.state.seed), Purpose.EVALUATE)
    model = core.train_step.objective.model
    held = state_to_evaluate(core, ema).model_arrays()
    arrays: Arrays = {}
    for name in model.own_names(held):  # One at a time, so that merged kernels aren't all held twice.
        arrays |= core.placement.own({name: model.own_array(name, held)})
    return model.adapter.native(arrays, key)


def make_eval_loader(
    core: TrainerCore, data: object, batch_size: int | None, labelled: bool = True, limit: int | None = None
) -> EvalLoader:
    """Reads `data` the way the trainer read its training data."""
    source = open_source(data, "data")
    if batch_size is DEFAULT_BATCH_SIZE and source.is_batched:
        batch_size = None
    batch_size = Batching.parse({"batch_size": batch_size}).batch_size
    seed = core.state.seed
    return EvalLoader(source, batch_size, core.schema, core.stages, seed, core.placement, labelled, limit)


def eval_batch_size(source: Source, own: int | None, training: int | None) -> int | None:
    """The batch size for one of a run's datasets, given its `own` setting and that of the training data."""
    if own or source.is_batched:
        return own
    if training is None and not source.may_hold_batches:
        return int(DEFAULT_BATCH_SIZE)
    return training


def state_to_evaluate(core: TrainerCore, ema: bool) -> TrainState:
    """The state, with either the weights or their moving average."""
    if not ema:
        return core.state.for_evaluation()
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
    state = state_to_evaluate(core, ema)
    placed_context = place_context(core, context)
    predictor = core.placement.within(core.evaluator.predictor(function))
    ids = []
    too_large: list[tuple[int, dict[int, np.ndarray]]] = []  # A batch's first row, and its `whole_outputs`.

    def outputs_of(state: TrainState, fields: PyTree, context: Context | None) -> PyTree:
        return predictor(state, fields, context, 0)

    def batches() -> Iterator[PyTree]:
        traced = None
        rows = 0
        for batch in loader:
            if ID in batch.identity:
                ids.append(batch.identity[ID])
            if overflowing(batch.ranges):
                traced = traced or trace(outputs_of, state, batch.fields, placed_context)
                too_large.append((rows, whole_outputs(traced, batch)))
            rows += len(batch.identity["index"])
            yield batch.fields

    outputs, structure = jax.tree.flatten(core.evaluator.predict(state, batches(), placed_context, function))
    for first_row, columns in too_large:
        for place, column in columns.items():
            outputs[place] = outputs[place].astype(column.dtype, copy=False)
            outputs[place][first_row:][tuple(map(slice, column.shape))] = column
    return jax.tree.unflatten(structure, outputs), ids


class Evaluated(NamedTuple):
    metrics: dict[str, Any]  # It is empty without `in_total`.
    examples: dict[str, np.ndarray]  # It is empty without `by_example`.
    images: dict[str, Images]  # Those of the first batch.


def evaluate(
    core: TrainerCore,
    loader: EvalLoader,
    *,
    context: PyTree = None,
    ema: bool,
    by_example: bool = False,
    in_total: bool = True,
    before_batch: Callable[[int], None] = lambda index: None,
) -> Evaluated:
    """The loss over all the loader's batches. `before_batch` is told how many of them have been read."""
    identities = []

    def batches() -> Iterator[Batch]:
        before_batch(0)
        for index, batch in enumerate(loader, start=1):
            if by_example:
                identities.append(batch.identity)
            yield batch
            before_batch(index)

    totals = Totals()
    images: dict[str, Images] = {}
    values = []
    state = state_to_evaluate(core, ema)
    for measured in measure(core, state, batches(), place_context(core, context), loader.source.key):
        images = images or measured.images
        if in_total:
            totals.add(measured.tallies)
        if by_example:
            values.append(jax.device_get(measured.examples))
    metrics = totals.results(warn=lambda message: core.checks.warn_once(message, message))
    if not by_example:
        return Evaluated(metrics, {}, images)
    # A short last batch can be as long as some other axis by chance.
    common = set.intersection(*map(set, values))
    columns = concatenate({name: batch[name] for name in common} for batch in values)
    identity = {name: np.concatenate([each[name] for each in identities]) for name in identities[0]}
    return Evaluated(metrics, example_table(identity, columns), images)


def measure(
    core: TrainerCore, state: TrainState, batches: Iterable[Batch], context: Context | None, key: str
) -> Iterator[Measurement]:
    """What the loss comes to on each batch. A label that is no class is blamed on the dataset `key`."""
    call = Call(lambda: state, context, False, lambda fields: core.evaluator.trace(state, fields, context))
    unmeasured: deque[Batch] = deque()

    def checked() -> Iterator[PyTree]:
        for batch in batches:
            core.checks.check(call, batch)
            unmeasured.append(batch)
            yield batch.fields

    is_explained = False
    try:
        for measured in core.evaluator.evaluate(state, checked(), context):
            batch = unmeasured.popleft()
            if not is_explained and np.isnan(np.asarray(measured.tallies["loss"])).any():
                core.checks.explain_nan(call, batch)
                is_explained = True  # It has another cause, which the later batches are likely to share.
            yield measured
    except LabelError as error:
        raise LabelError(error.problem, key) from None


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
