"""Calls the user's loss inside a trace: what it may ask for, what it may return, and the penalties added."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters import adapt, is_module
from onward.adapters.base import Adapter, Mode
from onward.adapters.pytree import PytreeAdapter
from onward.engine.model import ModelDef
from onward.engine.precision import lower_batch
from onward.engine.settings import TrainerSettings
from onward.engine.state import TrainState
from onward.errors import UsageError, brief
from onward.metrics import TRACER_ERRORS, Collected, Mean, Statistic, Tallies, as_mean
from onward.utils.images import Images
from onward.utils.integers import check_integers
from onward.utils.signatures import function_name, requested
from onward.utils.trees import Arrays, PyTree, count_rows, squared_norm, widened

BARE_LOSS = "loss_without_penalties"

_OFFERED = ("key", "step", "training", "ema", "context", "state")
_REPAIRS = {"ema": "ema=0.999", "context": "context=...", "state": "state=..."}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Arrays or a second model, taken apart so that they pass through `jit` as arguments."""

    params: Arrays
    buffers: Arrays
    adapter: Adapter = field(metadata={"static": True})

    @classmethod
    def of(cls, value: PyTree) -> "Context":
        # As arrays, Python's numbers can change from step to step without compiling again.
        def as_array(leaf: object) -> object:
            return np.asarray(leaf) if isinstance(leaf, int | float | np.generic) else leaf

        adapter, params, buffers, _ = adapt(jax.tree.map(as_array, value, is_leaf=is_module), "context")
        check_integers(buffers, "context")
        return cls(params, buffers, adapter)

    def assemble(self, key: jax.Array, mode: Mode) -> Any:
        # Plain arrays may be anything, such as class weights, and keep their precision.
        is_model = type(self.adapter) is not PytreeAdapter
        params = self.adapter.lowered(self.params, mode.dtype if is_model else None)
        return self.adapter.assemble(params | self.buffers, key, mode)


class UserFunction:
    """A loss or a predict function, and the extra arguments that its signature names."""

    def __init__(self, function: Callable[..., Any], role: str) -> None:
        self.wants = requested(function, role, ("model", "batch"), _OFFERED)
        self.function = function
        self.role = role

    def check_available(self, available: Mapping[str, object]) -> None:
        for name, is_required in self.wants.items():
            if is_required and name not in available:
                raise UsageError(
                    f"{function_name(self.function)} has a parameter called {name!r}, but the trainer has no "
                    f"{name}. Create the trainer with {_REPAIRS[name]}",
                    self.role,
                )

    def explain_tracer_error(self, error: Exception) -> UsageError:
        """Says what to do about code that needs an array's values while the function is being compiled."""
        cause = str(error).partition("\n")[0].rstrip(".")
        repair = "Use jax.numpy in place of NumPy, and jnp.where in place of `if` or a boolean index."
        if self.role != "predict":
            repair += (
                " For a metric from scikit-learn or NumPy, return onward.collect(function, targets, "
                "predictions) in the dict of metrics."
            )
        problem = (
            f"{function_name(self.function)} is compiled with jax.jit, so NumPy, scikit-learn and Python "
            f"can't read the values of its arrays. {repair} JAX raised {type(error).__name__}: {cause}."
        )
        return UsageError(problem, self.role).with_traceback(error.__traceback__)


class Measurement(NamedTuple):
    """What the loss comes to on one batch."""

    tallies: Tallies  # The sums of the loss and of each metric.
    examples: Arrays  # Each example's own value, for the metrics that have one.
    images: dict[str, Images]
    buffers: Arrays  # As the model left them.


@dataclass(frozen=True)
class Objective:
    """What training minimises: the user's loss on a model, plus the penalties."""

    model: ModelDef
    loss: UserFunction
    settings: TrainerSettings

    def _call(
        self,
        user: UserFunction,
        state: TrainState,
        batch: PyTree,
        context: Context | None,
        key: jax.Array,
        training: bool,
    ) -> tuple[Any, Any]:
        """Calls a function on a native model, within `ModelDef.run`.

        Returns its result, and the model as the call left it.
        """
        eval_mode = Mode(dtype=self.model.mode.dtype)
        mode = self.model.mode if training else eval_mode
        model_key, user_key, ema_key, context_key = jax.random.split(key, 4)
        batch = self._lowered(batch, training)
        with contextlib.ExitStack() as stack:
            model = self.model.assemble(state, model_key, mode)
            stack.enter_context(self.model.adapter.running(model, mode))
            extras: dict[str, Any] = {}
            for name in user.wants:
                if name == "key":
                    extras[name] = user_key
                elif name == "step":
                    extras[name] = state.counters["step"]
                elif name == "training":
                    extras[name] = training
                elif name == "ema" and state.ema:
                    extras[name] = self.model.assemble(state.averaged(), ema_key, eval_mode)
                    stack.enter_context(self.model.adapter.running(extras[name], eval_mode))
                elif name == "context" and context is not None:
                    extras[name] = context.assemble(context_key, eval_mode)
                    stack.enter_context(context.adapter.running(extras[name], eval_mode))
                elif name == "state" and self.model.hand_state is not None:
                    extras[name] = self.model.hand_state.fill(state.buffers | state.frozen)
            user.check_available(extras)
            try:
                return user.function(model, batch, **extras), model
            except TRACER_ERRORS as error:
                raise user.explain_tracer_error(error) from error

    def measure(
        self,
        state: TrainState,
        batch: PyTree,
        context: Context | None,
        key: jax.Array,
        dropped: Arrays | None,
    ) -> Measurement:
        """Runs the loss. `dropped` marks the weights that this update zeroes, and is None in evaluation."""
        measure = functools.partial(self._measure, state, batch, context, key, dropped)
        return self.model.run(measure, key, training=dropped is not None)

    def predict(
        self, user: UserFunction, state: TrainState, batch: PyTree, context: Context | None, key: jax.Array
    ) -> PyTree:
        """What a function returns for the model in evaluation mode."""

        def outputs() -> PyTree:
            return self._call(user, state, batch, context, key, training=False)[0]

        return self.model.run(outputs, key, training=False)

    def _measure(
        self,
        state: TrainState,
        batch: PyTree,
        context: Context | None,
        key: jax.Array,
        dropped: Arrays | None,
    ) -> Measurement:
        zeroed = {name: jnp.where(mask, 0, state.params[name]) for name, mask in (dropped or {}).items()}
        seen = state.replace(params=state.params | zeroed)
        training = dropped is not None
        result, model = self._call(self.loss, seen, batch, context, key, training)
        returned, hand_state = self._unpack(result)
        after = self.model.adapter.arrays_of(model) | hand_state
        if self.model.lora:  # A resume may have accepted another alpha.
            after |= self.model.lora.description()
        buffers = {name: _like(old, after[name], name) for name, old in state.buffers.items()}
        own_losses = self.model.adapter.own_losses(model)

        images = {}
        values: dict[str, Any] = {}
        for name, value in returned.items():
            if isinstance(value, Images) and name != "loss":
                images[name] = value
            elif isinstance(value, Collected) and name != "loss":
                if not training:  # An update never sees it, so no log window or checkpoint has to hold rows.
                    values[name] = value
            else:
                values[name] = _as_metric(name, value)
        penalties = self._penalties(state.params, own_losses)
        if penalties:
            if BARE_LOSS in values:
                raise UsageError(
                    f"the metric name {BARE_LOSS!r} is reserved, because Onward logs it. Rename your metric.",
                    "loss",
                )
            values[BARE_LOSS] = values["loss"]
            values["loss"] = values["loss"] + sum(penalties)

        rows = count_rows(batch)
        means = {name: value for name, value in values.items() if isinstance(value, Mean)}
        by_example = {name: mean.by_example(rows) for name, mean in means.items()}
        examples = {name: own for name, own in by_example.items() if own is not None}
        tallies = values | {name: mean.tally(rows) for name, mean in means.items()}
        return Measurement(tallies, examples, images, buffers)

    def _lowered(self, batch: PyTree, training: bool) -> PyTree:
        """The batch in the precision to compute in. A built-in loss names the fields that keep theirs."""
        target = str(getattr(self.loss.function, "target", "y"))
        lowered = lower_batch(batch, self.settings.precision, target, training)
        weight_field = getattr(self.loss.function, "weight_field", None)
        if isinstance(batch, dict) and weight_field in batch:
            return lowered | {weight_field: batch[weight_field]}
        return lowered

    def _unpack(self, result: object) -> tuple[dict[str, Any], Arrays]:
        """The loss and its metrics by name, and the arrays of any state that it returned."""
        layout = self.model.hand_state
        parts = result if isinstance(result, tuple) else (result, {})
        if len(parts) != (3 if layout else 2) or not isinstance(parts[1], Mapping):
            forms = "a value, or (value, {name: metric})"
            if layout:
                forms = "(value, {name: metric}, state), because it has a `state` parameter"
            kinds = ", ".join("array" if isinstance(p, jax.Array) else type(p).__name__ for p in parts)
            got = f"({kinds})" if isinstance(result, tuple) else "a single value"
            raise UsageError(f"the loss function must return {forms}, but it returned {got}.", "loss")
        for name in parts[1]:
            if not isinstance(name, str) or name in ("loss", ""):
                raise UsageError(
                    f"the loss function returned a metric named {brief(name)}. Use a non-empty string other "
                    "than 'loss', which is the name that the loss itself is logged under.",
                    "loss",
                )
        values = {"loss": parts[0], **parts[1]}
        if layout is None:
            return values, {}
        names = self.model.adapter.state_layout(parts[2]).names
        if names != layout.names:
            raise UsageError(
                f"the loss function received a state with the arrays {list(layout.names)}, but returned one "
                f"with {list(names)}. Return a state with the same structure.",
                "loss",
            )
        return values, layout.name(parts[2])

    def _penalties(self, params: Arrays, own_losses: list[jax.Array]) -> list[jax.Array]:
        penalties = [widened(loss).sum() for loss in own_losses] if self.settings.model_losses else []
        if self.settings.l2 and self.model.penalised:
            squares = squared_norm([params[name] for name in self.model.penalised])
            penalties.append(self.settings.l2.strength / 2 * squares)
        return penalties


def _like(old: jax.Array, new: jax.Array, name: str) -> jax.Array:
    if jnp.shape(new) != old.shape:
        raise UsageError(
            f"the loss function changed the shape of the buffer {name!r} from {old.shape} to "
            f"{jnp.shape(new)}. Create the buffer with its final shape.",
            "loss",
        )
    return jnp.asarray(new, old.dtype)


def _as_metric(name: str, value: Any) -> Any:
    if isinstance(value, Statistic) and name != "loss":
        return value
    try:
        return as_mean(value)
    except UsageError as error:
        raise UsageError(f"the loss function returned an invalid {name!r}: {error.problem}", "loss") from None
