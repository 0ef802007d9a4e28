"""The loss contract: what the user's functions may ask for, and what a loss may return."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters import adapt, is_module
from onward.adapters.base import Adapter, Mode
from onward.adapters.pytree import PytreeAdapter
from onward.engine.precision import lower_batch
from onward.engine.settings import Precision
from onward.engine.state import State, averaged
from onward.errors import UsageError, brief
from onward.utils.signatures import function_name, requested
from onward.utils.trees import Arrays, TreeLayout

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
    def of(cls, value: Any) -> "Context":
        # As arrays, Python's numbers can change from step to step without compiling again.
        value = jax.tree.map(
            lambda leaf: np.asarray(leaf) if isinstance(leaf, int | float | np.generic) else leaf,
            value,
            is_leaf=is_module,
        )
        adapter, params, buffers, _ = adapt(value, "context")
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

    def arguments(self, available: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        for name, required in self.wants.items():
            if required and name not in available:
                asks = f"{function_name(self.function)} asks for {name!r}, but the trainer has none."
                raise UsageError(f"{asks} Give it one with {_REPAIRS[name]}", self.role)
        return {name: available[name]() for name in self.wants if name in available}


class Returned(NamedTuple):
    """What a call of the loss comes to."""

    values: dict[str, Any]  # The loss and its metrics.
    own_losses: list[Any]
    buffers: Arrays


@dataclass(frozen=True)
class Caller:
    """Calls the user's functions on a native model, inside a trace."""

    adapter: Adapter
    hand_state: TreeLayout | None
    mode: Mode  # Of an update.
    precision: Precision
    target: str  # The batch's field that keeps its precision by default.
    statistics: frozenset[str]  # The names of the model's buffers.

    def call(
        self,
        user: UserFunction,
        state: State,
        batch: Any,
        context: Context | None,
        key: jax.Array,
        training: bool,
    ) -> tuple[Any, Any]:
        """Returns the function's result, and the model as the call left it."""
        evaluation = Mode(dtype=self.mode.dtype)
        mode, hand_state = self.mode if training else evaluation, self.hand_state
        model_key, user_key, ema_key, context_key = jax.random.split(key, 4)
        running = contextlib.ExitStack()

        def run(adapter: Adapter, model: Any, mode: Mode) -> Any:
            running.enter_context(adapter.running(model, mode))
            return model

        available: dict[str, Callable[[], Any]] = {
            "key": lambda: user_key,
            "step": lambda: state["counters"]["step"],
            "training": lambda: training,
        }
        if state["ema"]:
            available["ema"] = lambda: run(
                self.adapter, self._assemble(averaged(state), ema_key, evaluation), evaluation
            )
        if context is not None:
            available["context"] = lambda: run(
                context.adapter, context.assemble(context_key, evaluation), evaluation
            )
        if hand_state is not None:
            available["state"] = lambda: hand_state.fill(state["buffers"] | state["frozen"])
        batch = lower_batch(batch, self.precision, self.target, training)
        with running:
            model = run(self.adapter, self._assemble(state, model_key, mode), mode)
            return user.function(model, batch, **user.arguments(available)), model

    def call_loss(
        self,
        loss: UserFunction,
        state: State,
        batch: Any,
        context: Context | None,
        key: jax.Array,
        training: bool,
    ) -> Returned:
        result, model = self.call(loss, state, batch, context, key, training)
        values, hand_state = self._unpack(result)
        after = self.adapter.arrays_of(model) | hand_state
        buffers = {name: _like(old, after[name], name) for name, old in state["buffers"].items()}
        return Returned(values, self.adapter.own_losses(model), buffers)

    def _assemble(self, state: State, key: jax.Array, mode: Mode) -> Any:
        # Statistics keep their precision, frozen or not.
        statistics = {name: array for name, array in state["frozen"].items() if name in self.statistics}
        weights = self.adapter.lowered(state["params"] | state["frozen"], mode.dtype)
        return self.adapter.assemble(weights | statistics | state["buffers"], key, mode)

    def _unpack(self, result: Any) -> tuple[dict[str, Any], Arrays]:
        parts = result if isinstance(result, tuple) else (result, {})
        if self.hand_state is None:
            fits, forms = len(parts) == 2, "a value, or (value, {name: metric})"
        else:
            fits, forms = len(parts) == 3, "(value, {name: metric}, state), since it takes a state"
        if not fits or not isinstance(parts[1], Mapping):
            got = ", ".join("array" if isinstance(p, jax.Array) else type(p).__name__ for p in parts)
            got = f"({got})" if isinstance(result, tuple) else "a single value"
            raise UsageError(f"it must return {forms}, but it returned {got}.", "loss")
        for name in parts[1]:
            if not isinstance(name, str) or name in ("loss", ""):
                problem = f"it returned a metric named {brief(name)}. Use text other than 'loss'"
                raise UsageError(f"{problem}: the value itself is logged under that name.", "loss")
        hand_state = self._name_state(parts[2], self.hand_state) if self.hand_state else {}
        return {"loss": parts[0], **parts[1]}, hand_state

    def _name_state(self, state: Any, layout: TreeLayout) -> Arrays:
        returned = self.adapter.state_layout(state)
        if returned.names != layout.names:
            problem = f"it was given {list(layout.names)} but returned {list(returned.names)}."
            raise UsageError(f"{problem} Return a state with the same structure.", "loss")
        return layout.name(state)


def _like(old: jax.Array, new: Any, name: str) -> jax.Array:
    if jnp.shape(new) != old.shape:
        problem = f"it changed the shape of the buffer {name!r} from {old.shape} to {jnp.shape(new)}."
        raise UsageError(f"{problem} Create the buffer in the shape that it will keep.", "loss")
    return jnp.asarray(new, old.dtype)
