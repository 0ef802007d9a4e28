"""What the built-in losses share: finding the batch's fields, calling the model, and choosing metrics."""

import pkgutil
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import pydantic

from onward import adapters
from onward.adapters.base import Model
from onward.errors import UsageError, brief, listing, suggest
from onward.losses import host_metrics
from onward.losses.host_metrics import Rows, TargetKind
from onward.losses.scores import Score
from onward.losses.weights import SAMPLE_WEIGHT
from onward.metrics import TRACER_ERRORS, Mean, collect, mean
from onward.settings import Settings, as_list, describe, explained
from onward.utils.signatures import function_name, requested
from onward.utils.trees import PyTree, widened

Metric = Callable[..., Any]


class Comparison(NamedTuple):
    """The loss, and what the built-in metrics take: outputs and targets in one standard form."""

    loss: Mean
    outputs: jax.Array
    targets: jax.Array
    mask: jax.Array


class ReadyLoss(Settings):
    """The base class of the built-in losses."""

    model_config = pydantic.ConfigDict(validate_default=True)

    inputs: str = "x"
    target: str = "y"
    mask: str | None = None
    forward: Any = None
    metrics: Any = ()

    target_kind: ClassVar[TargetKind]
    ready_metrics: ClassVar[Mapping[str, Metric]]
    host_scores: ClassVar[Mapping[str, Score]]  # The built-in metrics that need all rows at once.

    def __init__(self, **options: Any) -> None:
        with explained("loss"):
            super().__init__(**options)

    @abstractmethod
    def _compare(
        self,
        outputs: jax.Array,
        targets: jax.Array,
        mask: jax.Array | None,
        sample_weight: jax.Array | None,
        training: bool,
    ) -> Comparison:
        """Computes the loss, and puts the outputs and targets in the form that built-in metrics take."""

    @property
    def needs_labels(self) -> bool:
        """Whether the loss can't train until its `for_labels` method has seen the training labels."""
        return False

    @property
    def weight_field(self) -> str | None:
        """The field that weights the training loss, if a batch has it. As the mask, it does so already."""
        return None if self.mask == SAMPLE_WEIGHT else SAMPLE_WEIGHT

    def __call__(
        self, model: Model, batch: PyTree, key: jax.Array, training: bool, state: PyTree = None
    ) -> tuple[Any, ...]:
        """Computes the loss on one batch. The trainer calls this method for you.

        Returns:
            `(loss, metrics)`, or `(loss, metrics, state)` if there is a `state`.
        """
        outputs, state = self._run(model, batch, key, training, state)
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, jax.Array):
            raise UsageError(
                f"the model returned a {type(outputs).__name__}, but the loss needs a single array. "
                "Set `forward` to a function of (model, batch) that returns that array.",
                "loss.forward",
            )
        outputs = widened(outputs)
        targets = self._field(batch, "target")
        sample_weight = self._sample_weight(batch) if training else None
        compared = self._compare(outputs, targets, self._mask_of(batch), sample_weight, training)
        if outputs.size == targets.size:  # A last axis of length 1 would broadcast against the targets.
            outputs = outputs.reshape(targets.shape)
        rows = self._rows(compared, batch)
        metrics: dict[str, object] = {}
        for name, metric in self.metrics.items():
            if not isinstance(metric, str):
                metrics[name] = _measure_users(metric, outputs, targets, rows)
            elif metric in self.host_scores:
                score = self.host_scores[metric]
                metrics[name] = collect(score, rows.outputs, rows.targets, rows.mask, where=rows.where)
            else:
                metrics[name] = _measure(self._ready_metric(metric), rows.outputs, rows.targets, rows.mask)
        if state is None:
            return compared.loss, metrics
        return compared.loss, metrics, state

    def outputs(
        self, model: Model, batch: PyTree, key: jax.Array, training: bool, state: PyTree = None
    ) -> PyTree:
        """Returns the model's outputs for one batch. `Trainer.predict` calls this method by default."""
        outputs, _ = self._run(model, batch, key, training, state)
        return getattr(outputs, "logits", outputs)

    def _run(self, model: Model, batch: PyTree, key: jax.Array, training: bool, state: PyTree) -> Any:
        """Calls the model, or the user's `forward`. Returns the outputs and the new state."""
        if self.forward is None:
            fields = self._fields(batch)
            about: dict[str, Any] = {"mask": fields.get(f"{self.inputs}_mask")}
            if "segments" in fields and "positions" in fields:
                about |= {"segments": fields["segments"], "positions": fields["positions"]}
            about = {name: array for name, array in about.items() if array is not None}
            return adapters.forward(model, self._field(batch, "inputs"), about, key, training, state)
        offered = {"key": key, "training": training}
        if state is not None:
            offered["state"] = state
        wanted = requested(self.forward, "loss.forward", ("model", "batch"), offered)
        result = self.forward(model, batch, **{name: offered[name] for name in wanted})
        if "state" not in wanted:
            return result, state
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                "this function has a `state` parameter, so it must return (outputs, state).", "loss.forward"
            )
        return result

    def _rows(self, compared: Comparison, batch: PyTree) -> Rows:
        """A row is one class label, or the targets along the last axis, unless that axis is padded."""
        where = compared.mask != 0
        padding = self._fields(batch).get(f"{self.target}_mask")
        is_padded = padding is not None and padding.ndim == where.ndim
        if self.target_kind != "classes" and where.ndim > 1 and not is_padded:
            where = where.any(-1)
        return Rows(self.target_kind, compared.outputs, compared.targets, compared.mask, where)

    def _mask_of(self, batch: PyTree) -> Any:
        if self.mask is not None:
            return self._field(batch, "mask")
        return self._fields(batch).get(f"{self.target}_mask")  # Padded targets come with such a field.

    def _sample_weight(self, batch: PyTree) -> Any:
        fields = self._fields(batch)
        if self.weight_field is None or self.weight_field not in fields:
            return None
        if fields[self.weight_field] is None:
            raise UsageError(f"the field {self.weight_field!r} holds text. Make it a number.", "loss")
        return fields[self.weight_field]

    @staticmethod
    def _fields(batch: PyTree) -> Mapping[str, Any]:
        if isinstance(batch, tuple | list):
            names = getattr(batch, "_fields", ("x", "y", "mask"))  # A named tuple has names of its own.
            return dict(zip(names, batch, strict=False))
        return batch if isinstance(batch, Mapping) else {"x": batch}

    def _field(self, batch: PyTree, role: str) -> Any:
        """Returns the field that the setting `role` names, which is `inputs`, `target` or `mask`."""
        name = getattr(self, role)
        fields = self._fields(batch)
        if name not in fields:
            raise UsageError(
                f"the batch has no field {name!r}, only {listing(map(repr, fields))}. "
                f"Set `{role}` to one of these fields.",
                f"loss.{role}",
            )
        if fields[name] is None:
            raise UsageError(f"the field {name!r} holds text. Encode it as numbers first.", f"loss.{role}")
        return fields[name]

    @classmethod
    def _ready_metric(cls, name: str) -> Metric:
        if name not in cls.ready_metrics:
            known = [*cls.ready_metrics, *cls.host_scores]
            raise UsageError(f"{cls.__name__} has no metric {name!r}. {suggest(name, known)}")
        return cls.ready_metrics[name]

    @pydantic.field_validator("metrics")
    @classmethod
    def _check_metrics(cls, given: object) -> dict[str, str | Metric]:
        metrics = _by_name(given)
        for metric in metrics.values():
            if not isinstance(metric, str):
                _takes_mask(metric, key="")  # This refuses a function with the wrong parameters.
            elif metric not in cls.host_scores:
                cls._ready_metric(metric)
        return metrics


def _by_name(given: object) -> dict[str, str | Metric]:
    """Turns the `metrics` argument into a dict, whose keys are the names to log the metrics under."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {name: _imported(metric) for name, metric in given.items()}
    items = [given] if callable(given) else as_list(given)
    if not isinstance(items, list):
        raise UsageError(f"expected a list of names and functions, but got {describe(given)}.")
    metrics = map(_imported, items)
    named = {metric if isinstance(metric, str) else function_name(metric): metric for metric in metrics}
    if len(named) < len(items):
        raise UsageError(
            f"two metrics in {brief(items)} have the same name. "
            "Pass a dict that maps a unique name to each metric."
        )
    return named


def _imported(metric: Any) -> Any:
    """Returns the function that a text such as `sklearn.metrics:f1_score` names, or else `metric` itself."""
    if not isinstance(metric, str) or not {".", ":"} & set(metric):
        return metric
    if not metric.startswith("sklearn."):
        raise UsageError(f"{metric!r} is not a built-in metric. In a config, write {{use: {metric}}}.")
    try:
        return pkgutil.resolve_name(metric)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"{metric!r} can't be imported: {error}. Check the name, and that scikit-learn is installed."
        ) from None


def _takes_mask(metric: Metric, key: str) -> bool:
    return "mask" in requested(metric, key, ("outputs", "targets"), offered=("mask",))


def _measure_users(metric: Metric, outputs: jax.Array, targets: jax.Array, rows: Rows) -> object:
    """Compiles the user's metric if it can be compiled, and otherwise has it called on the host."""
    takes_truth_first = host_metrics.takes_truth_first(metric)
    # Only where both have one shape can such a function work with its arguments the other way round.
    if host_metrics.is_from_sklearn(metric) or (takes_truth_first and outputs.shape != targets.shape):
        return host_metrics.collect_like_sklearn(metric, rows)
    try:
        value = _measure(metric, outputs, targets, rows.mask)
    except TRACER_ERRORS:
        if takes_truth_first:
            return host_metrics.collect_like_sklearn(metric, rows)
        takes_mask = _takes_mask(metric, "loss.metrics")
        return host_metrics.collect_for_numpy(metric, outputs, targets, rows, takes_mask)
    if takes_truth_first:
        warnings.warn(
            f"The metric {function_name(metric)} can be compiled, so it is called with (outputs, targets), "
            "and its `y_true` gets the outputs. Give it the parameters (outputs, targets), in that order.",
            stacklevel=1,
        )
    return value


def _measure(metric: Metric, outputs: jax.Array, targets: jax.Array, mask: jax.Array) -> object:
    """Calls a metric. If it doesn't take the mask and returns an array, the array is masked here."""
    if _takes_mask(metric, "loss.metrics"):
        return metric(outputs, targets, mask=mask)
    value = metric(outputs, targets)
    if not isinstance(value, jax.Array) or value.ndim == 0:
        return value
    reduced_axes = tuple(range(value.ndim, mask.ndim))
    return mean(value, where=mask.max(reduced_axes))
