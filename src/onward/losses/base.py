"""What the ready losses share: finding the batch's fields, calling the model, and choosing metrics."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import pydantic

from onward import adapters
from onward.errors import UsageError, brief, listing, suggest
from onward.metrics import Mean, mean
from onward.settings import Settings, as_list, describe, explained
from onward.utils.signatures import function_name, requested
from onward.utils.trees import widened

Metric = Callable[..., Any]
_METRIC_PARAMETERS = ("outputs", "targets"), ("mask",)  # What one takes, and what it may ask for.


class Comparison(NamedTuple):
    """The loss, and what the ready metrics take: outputs and targets in one standard form."""

    loss: Mean
    outputs: jax.Array
    targets: jax.Array
    mask: jax.Array


class ReadyLoss(Settings):
    model_config = pydantic.ConfigDict(validate_default=True)

    inputs: str = "x"
    target: str = "y"
    mask: str | None = None
    forward: Any = None
    metrics: Any = ()

    ready_metrics: ClassVar[Mapping[str, Metric]]

    def __init__(self, **options: Any) -> None:
        with explained("loss"):
            super().__init__(**options)

    @abstractmethod
    def _compare(self, outputs: jax.Array, targets: jax.Array, mask: jax.Array | None) -> Comparison: ...

    def __call__(self, model: Any, batch: Any, key: jax.Array, training: bool, state: Any = None) -> Any:
        outputs, state = self._run(model, batch, key, training, state)
        if not isinstance(outputs, jax.Array):
            problem = f"the model returned {type(outputs).__name__}, and not one array."
            raise UsageError(f"{problem} Give a function of (model, batch) that picks it.", "loss.forward")
        outputs, targets = widened(outputs), self._field(batch, "target")
        compared = self._compare(outputs, targets, self._mask_of(batch))
        # A last axis of length 1 would broadcast against the targets.
        outputs = outputs.reshape(targets.shape) if outputs.size == targets.size else outputs
        metrics = {}
        for name, metric in self.metrics.items():
            function = self._ready(metric) if isinstance(metric, str) else metric
            given = (compared.outputs, compared.targets) if isinstance(metric, str) else (outputs, targets)
            metrics[name] = _measure(function, given[0], given[1], compared.mask)
        return (compared.loss, metrics) if state is None else (compared.loss, metrics, state)

    def outputs(self, model: Any, batch: Any, key: jax.Array, training: bool, state: Any = None) -> Any:
        """The model's outputs, which are what a trainer predicts by default."""
        return self._run(model, batch, key, training, state)[0]

    def _run(self, model: Any, batch: Any, key: jax.Array, training: bool, state: Any) -> Any:
        if self.forward is None:
            mask = self._fields(batch).get(f"{self.inputs}_mask")
            return adapters.forward(model, self._field(batch, "inputs"), mask, key, training, state)
        offered = {"key": key, "training": training} | ({} if state is None else {"state": state})
        wanted = requested(self.forward, "loss.forward", ("model", "batch"), offered)
        result = self.forward(model, batch, **{name: offered[name] for name in wanted})
        if "state" in wanted and not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError("it takes a state, so it must return (outputs, state).", "loss.forward")
        return result if "state" in wanted else (result, state)

    def _mask_of(self, batch: Any) -> Any:
        if self.mask is not None:
            return self._field(batch, "mask")
        return self._fields(batch).get(f"{self.target}_mask")  # Where the targets are padded.

    @staticmethod
    def _fields(batch: Any) -> Mapping[str, Any]:
        if isinstance(batch, tuple | list):
            return dict(zip(getattr(batch, "_fields", ("x", "y", "mask")), batch, strict=False))
        return batch if isinstance(batch, Mapping) else {"x": batch}

    def _field(self, batch: Any, role: str) -> Any:
        name, fields = getattr(self, role), self._fields(batch)
        if name not in fields:
            problem = f"the batch has no field {name!r}, only {listing(map(repr, fields))}."
            raise UsageError(f"{problem} Set `{role}` to the right one.", f"loss.{role}")
        if fields[name] is None:
            raise UsageError(f"the field {name!r} holds text. Encode it as numbers first.", f"loss.{role}")
        return fields[name]

    @classmethod
    def _ready(cls, name: str) -> Metric:
        if name not in cls.ready_metrics:
            raise UsageError(f"{cls.__name__} has no metric {name!r}. {suggest(name, cls.ready_metrics)}")
        return cls.ready_metrics[name]

    @pydantic.field_validator("metrics")
    @classmethod
    def _by_name(cls, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            items = [given] if callable(given) else as_list(() if given is None else given)
            if not isinstance(items, list):
                raise UsageError(f"expected a list of names and functions, but got {describe(given)}.")
            given = {item if isinstance(item, str) else function_name(item): item for item in items}
            if len(given) < len(items):
                raise UsageError(f"two in {brief(items)} share a name. Give a mapping of names to metrics.")
        for metric in given.values():
            requested(cls._ready(metric) if isinstance(metric, str) else metric, "", *_METRIC_PARAMETERS)
        return dict(given)


def _measure(metric: Metric, outputs: jax.Array, targets: jax.Array, mask: jax.Array) -> Any:
    """An array from a metric that doesn't take the mask is masked here."""
    if requested(metric, "loss.metrics", *_METRIC_PARAMETERS):
        return metric(outputs, targets, mask=mask)
    value = metric(outputs, targets)
    if not isinstance(value, jax.Array) or not value.ndim:
        return value
    return mean(value, where=mask.max(tuple(range(value.ndim, mask.ndim))))
